// The first few ranks of a long row. One pass notes the least key of each segment. The k segments
// with the least of those hold all k winners, so the second kernel reads few others.
#include <algorithm>

#include "cuda/select/lists.cuh"
#include "cuda/select/sort.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kThreads = 128;

template <class Bits>
constexpr int kSegment = kSegmentBytes / sizeof(Bits);

template <class Bits>
constexpr int kItems = sizeof(Bits) == 8 ? 16 : 32;

template <class Bits>
constexpr int kWarpSegments = kItems<Bits> / Row<Bits>::kPerVector;

template <class Bits>
__device__ uint32_t segment_count(const Row<Bits>& row) {
  return ceil_div(row.head + row.length, kSegment<Bits>);
}

template <class Bits, Reads kReads>
__global__ void __launch_bounds__(kThreads)
    screen_segments(const __grid_constant__ Selection selection,
                    const __grid_constant__ SiftPlan plan, uint32_t blocks_per_row) {
  using Key = KeyOf<Bits>;
  constexpr int kPerVector = Row<Bits>::kPerVector;
  const int64_t number = blockIdx.x / blocks_per_row;
  const uint32_t warp = (blockIdx.x % blocks_per_row * kThreads + threadIdx.x) / kWarpSize;
  const uint32_t first = warp * kWarpSegments<Bits>;
  const Row<Bits> row(selection, number, kReads);
  auto tile =
      row.template load<kItems<Bits>>(first * kSegment<Bits> + lane() * kPerVector, kSegment<Bits>);
  lose_invalid(tile.keys, tile.valid);

  Key own_least;
  bool own_is_empty;
#pragma unroll
  for (int s = 0; s < kWarpSegments<Bits>; ++s) {
    Key least = tile.keys[s * kPerVector];
#pragma unroll
    for (int i = 1; i < kPerVector; ++i) least = min(least, tile.keys[s * kPerVector + i]);
    least = least_in_warp(least);
    const bool is_empty =
        !__any_sync(kAllLanes, tile.valid >> s * kPerVector & (1 << kPerVector) - 1);
    if (s == 0 || lane() == s) own_least = least, own_is_empty = is_empty;
  }
  if (lane() >= kWarpSegments<Bits> || first + lane() >= segment_count(row)) return;
  const List<Bits> list(plan, 0, number);
  list.keys[first + lane()] = own_least;
  if (row.where) list.indices[first + lane()] = own_is_empty;
}

constexpr int kLogPickThreads = 9, kPickThreads = 1 << kLogPickThreads;
constexpr int kMaxGroups = 2 * kMaxScreenedK;

// Cuts entries down to a few more than the k least, without a histogram. Dealt into at least 2k
// groups, the k-th least of the groups' least entries has k entries at or before it, and few more.
template <class Key>
class Shortlist {
 public:
  static constexpr int kCapacity = 1536;

  struct Memory {
    Entry<Key> list[kCapacity + 32];  // a whole tile may begin in the last place
    Entry<Key> least[kMaxGroups];
    Entry<Key> bound;
    uint32_t listed;
  };

  __device__ Shortlist(Memory& memory, int k, int log_groups)
      : memory_(memory),
        k_(k),
        groups_(1 << log_groups),
        helpers_(kPickThreads >> log_groups),
        group_(threadIdx.x >> (kLogPickThreads - log_groups)),
        helper_(threadIdx.x & (helpers_ - 1)) {}

  // A bound that the k least of `entry_at(0..count)` lie before.
  template <class EntryAt>
  __device__ Entry<Key> bound_for(uint32_t count, EntryAt entry_at) {
    Entry<Key> least = Entry<Key>::end();
#pragma unroll 2
    for (uint32_t i = helper_ * groups_ + group_; i < count; i += kPickThreads) {
      least = lesser(least, entry_at(i));
    }
    for (int distance = 1; distance < helpers_; distance *= 2) {
      least = lesser(least, shuffle_xor(least, distance));
    }
    if (helper_ == 0) memory_.least[group_] = least;
    if (threadIdx.x == 0) memory_.bound = Entry<Key>::end();
    __syncthreads();
    if (rank_of(least, memory_.least, groups_) == k_ - 1 && helper_ == 0 && !least.is_end()) {
      memory_.bound = {least.index + 1, least.key};
    }
    __syncthreads();
    return memory_.bound;
  }

  // Calls `offer(bound)`, which must `add` the entries before `bound`, until those are few. Even a
  // list that overflowed gives a tighter bound. Returns their number.
  template <class Offer>
  __device__ uint32_t collect(Entry<Key>& bound, Offer offer) {
    for (;;) {
      if (threadIdx.x == 0) memory_.listed = 0;
      __syncthreads();
      offer(bound);
      __syncthreads();
      const uint32_t count = memory_.listed;
      if (count <= groups_) return count;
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

  // Calls `use(rank, entry)` for the first `count` entries of `list`, at most one for each group.
  template <class Use>
  __device__ void for_each_ranked(const Entry<Key>* list, int count, Use use) const {
    const Entry<Key> entry = group_ < count ? list[group_] : Entry<Key>::end();
    const int rank = rank_of(entry, list, count);
    if (group_ < count && helper_ == 0) use(rank, entry);
  }

 private:
  // A group's threads share the counting.
  __device__ int rank_of(Entry<Key> entry, const Entry<Key>* list, int count) const {
    int later = 0;
#pragma unroll 1
    for (int first = 8 * helper_; first < count && !entry.is_end(); first += 8 * helpers_) {
      later += first + 8 <= count ? count_after(entry, list + first, 8)
                                  : count_after(entry, list + first, count - first);
    }
    for (int distance = 1; distance < helpers_; distance *= 2)
      later += shuffle_xor(later, distance);
    return count - 1 - later;
  }

  Memory& memory_;
  int k_, groups_, helpers_, group_, helper_;
};

template <class Bits, Reads kReads>
__global__ void __launch_bounds__(kPickThreads, 2)
    pick_from_segments(const __grid_constant__ Selection selection,
                       const __grid_constant__ SiftPlan plan, int log_groups) {
  using Key = KeyOf<Bits>;
  __shared__ typename Shortlist<Key>::Memory memory;
  __shared__ uint32_t chosen[kMaxGroups];
  Shortlist<Key> shortlist(memory, selection.k, log_groups);
  const Row<Bits> row(selection, blockIdx.x, kReads);
  const List<Bits> segments(plan, 0, blockIdx.x);

  const auto segment_at = [&](uint32_t i) {
    return row.where && segments.indices[i] ? Entry<Key>::end() : Entry<Key>{i, segments.keys[i]};
  };
  Entry<Key> bound = shortlist.bound_for(segment_count(row), segment_at);
  const uint32_t chosen_count = shortlist.collect(bound, [&](Entry<Key> before) {
#pragma unroll 2
    for (uint32_t i = threadIdx.x; i < segment_count(row); i += kPickThreads) {
      HeldTile<Key, 1> one;
      one.set(0, segment_at(i), true);
      shortlist.add(one, Entry<Key>{one.indices()[0], one.keys[0]} < before);
    }
  });
  if (threadIdx.x < chosen_count) chosen[threadIdx.x] = memory.list[threadIdx.x].index;
  __syncthreads();

  // No winner has a greater key than the last of these segments.
  bound = bound.is_end() || bound.key + 1 == 0 ? Entry<Key>::end() : Entry<Key>{0, bound.key + 1};
  uint32_t count = shortlist.collect(bound, [&](Entry<Key> before) {
    constexpr int kPickItems = sizeof(Bits) <= 2 ? 32 : 16 * 4 / sizeof(Bits);
    constexpr int kLanes = kSegment<Bits> / kPickItems, kPerVector = Row<Bits>::kPerVector;
    for (uint32_t i = threadIdx.x / kLanes; i < chosen_count; i += kPickThreads / kLanes) {
      const uint32_t offset = chosen[i] * kSegment<Bits> + threadIdx.x % kLanes * kPerVector;
      const auto tile = row.template load<kPickItems>(offset, kLanes * kPerVector);
      shortlist.add(tile, mask_before(tile, before));
    }
  });

  const Entry<Key>* list = memory.list;
  if (selection.goal == Goal::kTopByIndex) {
    shortlist.for_each_ranked(
        list, count, [&](int rank, Entry<Key> entry) { memory.least[rank] = {entry.index, 0}; });
    __syncthreads();
    list = memory.least;
    count = min(count, selection.width());
  }
  const Results<Bits> results(selection, blockIdx.x);
  const uint32_t skipped = selection.is_top_k() ? 0 : selection.k - 1;
  shortlist.for_each_ranked(list, count, [&](uint32_t rank, Entry<Key> entry) {
    if (rank - skipped < selection.width()) results.put(rank - skipped, entry.index);
  });
  if (threadIdx.x < selection.width() && skipped + threadIdx.x >= count) results.fill(threadIdx.x);
}

}  // namespace

void select_by_screening(const Selection& selection, const SiftPlan& plan, cudaStream_t stream) {
  visit_width(selection.x.itemsize, [&](auto bits) {
    using Bits = decltype(bits);
    visit_layout(selection, [&](auto reads) {
      const uint32_t blocks_per_row = ceil_div(row_slots(selection), kThreads * kItems<Bits>);
      launch(screen_segments<Bits, reads()>, {selection.rows * blocks_per_row, kThreads}, stream,
             selection, plan, blocks_per_row);
      launch(pick_from_segments<Bits, reads()>, {selection.rows, kPickThreads}, stream, selection,
             plan, std::max(ceil_log2(2 * selection.k), 6));
    });
  });
}

}  // namespace jax_prune::cuda
