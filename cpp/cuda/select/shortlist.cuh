// Cuts entries down to a few more than the k least, without a histogram. Dealt into more than k
// groups, the k-th least of the groups' least entries has k entries at or before it, and few more.
#pragma once

#include "cuda/select/plan.h"
#include "cuda/select/sort.cuh"
#include "cuda/select/tiles.cuh"

namespace jax_prune::cuda {

// The block needs at least 2k threads, and a power of two.
template <class Key, int kCapacity>
class Shortlist {
  static constexpr int kMaxGroups = 2 * kMaxShortlistK, kMaxLogHelpers = 3;

 public:
  struct Memory {
    Entry<Key> list[kCapacity + 32];  // a whole tile may begin in the last place
    Entry<Key> least[kMaxGroups];
    Entry<Key> bound;
    uint32_t listed;
  };

  // More groups take longer to rank, and give a tighter bound.
  __device__ Shortlist(Memory& memory, int k, int groups)
      : memory_(memory), k_(k), log_helpers_(log_helpers_for(groups)) {}

  // A bound that the k least entries lie before, from the least of each thread's.
  __device__ Entry<Key> bound_from(Entry<Key> least) {
#pragma unroll 1
    for (int distance = 1; distance < 1 << log_helpers_; distance *= 2) {
      least = lesser(least, shuffle_xor(least, distance));
    }
    const bool leads = (threadIdx.x & ((1 << log_helpers_) - 1)) == 0;
    if (leads) memory_.least[threadIdx.x >> log_helpers_] = least;
    if (threadIdx.x == 0) memory_.bound = Entry<Key>::end();
    __syncthreads();
    const int rank = rank_in(memory_.least, blockDim.x >> log_helpers_, least, log_helpers_);
    if (leads && rank == k_ - 1 && !least.is_end()) memory_.bound = {least.index + 1, least.key};
    if (threadIdx.x == 0) memory_.listed = 0;
    __syncthreads();
    return memory_.bound;
  }

  // The same for `entry_at(0..count)`. Neighbours go to different groups, as the best are often
  // side by side.
  template <class EntryAt>
  __device__ Entry<Key> bound_for(uint32_t count, EntryAt entry_at) {
    const uint32_t helper = threadIdx.x & ((1 << log_helpers_) - 1);
    Entry<Key> least = Entry<Key>::end();
#pragma unroll 2
    for (uint32_t i = (helper * blockDim.x + threadIdx.x) >> log_helpers_; i < count;
         i += blockDim.x) {
      least = lesser(least, entry_at(i));
    }
    return bound_from(least);
  }

  // Empties the list, as a new bound does.
  __device__ void clear() {
    __syncthreads();
    if (threadIdx.x == 0) memory_.listed = 0;
    __syncthreads();
  }

  // Calls `offer(bound)`, which must `add` the entries before `bound`, until those are few. Even a
  // list that overflowed gives a tighter bound. Returns their number.
  template <class Offer>
  __device__ uint32_t collect(Entry<Key>& bound, Offer offer) {
    for (;;) {
      offer(bound);
      __syncthreads();
      const uint32_t count = memory_.listed;
      if (count <= min(blockDim.x, uint32_t{kMaxGroups})) return count;
      bound =
          bound_for(min(count, uint32_t{kCapacity}), [&](uint32_t i) { return memory_.list[i]; });
    }
  }

  template <class Tile>
  __device__ void add(const Tile& tile, uint32_t mask) {
    if (!mask) return;
    const uint32_t place = atomicAdd(&memory_.listed, __popc(mask));
    if (place < kCapacity) store_entries(tile, mask, memory_.list + place);
  }

  template <class Bits, class View>
  __device__ void put_winners(const SelectionOn<View>& selection,
                              const Results<Bits, View>& results, uint32_t count) {
    const Entry<Key>* list = memory_.list;
    if (selection.goal == Goal::kTopByIndex) {
      for_each_ranked(list, count,
                      [&](int rank, Entry<Key> entry) { memory_.least[rank] = {entry.index, 0}; });
      __syncthreads();
      list = memory_.least;
      count = min(count, selection.width());
    }
    const uint32_t skipped = k_ - selection.width();
    for_each_ranked(list, count, [&](uint32_t rank, Entry<Key> entry) {
      if (rank - skipped < selection.width()) results.put(rank - skipped, entry.index);
    });
    if (threadIdx.x < selection.width() && skipped + threadIdx.x >= count)
      results.fill(threadIdx.x);
  }

 private:
  // How many threads share the counting for each of `count` entries.
  __device__ static int log_helpers_for(uint32_t count) {
    return min(__clz(max(count, 1u) - 1) - __clz(blockDim.x - 1), kMaxLogHelpers);
  }

  template <class Use>
  __device__ static void for_each_ranked(const Entry<Key>* list, int count, Use use) {
    const int log_helpers = log_helpers_for(count);
    const Entry<Key> entry = entry_or_end(list, threadIdx.x >> log_helpers, count);
    if (__all_sync(kAllLanes, entry.is_end())) return;
    const int rank = rank_in(list, count, entry, log_helpers);
    if (!entry.is_end() && (threadIdx.x & ((1 << log_helpers) - 1)) == 0) use(rank, entry);
  }

  Memory& memory_;
  int k_, log_helpers_;
};

}  // namespace jax_prune::cuda
