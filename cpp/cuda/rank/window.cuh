// Sorting a list takes two launches. For a short one it is faster that each block reads the own
// ranks in a window of it, and picks the items of its tile.
#pragma once

#include "cuda/common/async_copy.cuh"
#include "cuda/common/scan.cuh"
#include "cuda/rank/item.cuh"

namespace jax_prune::cuda {

// A thread's item in a tile. Its place in the window lies past the end if it has none.
struct Member {
  uint32_t rank, place;
};

// Called by a whole warp, whose lanes stand for `count` consecutive units each. Gives the lane that
// has `unit`, or kWarpSize, and makes `unit` count from that lane's first.
__device__ inline uint32_t lane_of_unit(uint32_t count, uint32_t& unit) {
  const Sums sums = scan_warp(count);
  uint32_t found = 0;
#pragma unroll
  for (uint32_t step = kWarpSize / 2; step; step /= 2) {
    if (__shfl_sync(kAllLanes, sums.before, found + step) <= unit) found += step;
  }
  const bool exists = unit < sums.total;
  unit -= __shfl_sync(kAllLanes, sums.before, found);
  return exists ? found : kWarpSize;
}

// Where set bit number `n` of `bits` stands.
__device__ inline uint32_t nth_bit(uint32_t bits, uint32_t n) {
  uint32_t found = 0;
#pragma unroll
  for (uint32_t step = 16; step; step /= 2) {
    if (__popc(bits & ((1u << (found + step)) - 1)) <= n) found += step;
  }
  return found;
}

// Each class of own ranks fills tiles of kSize in turn; this is number `tile`. It uses the front of
// the dynamic shared memory until the next barrier.
template <int kSize>
__device__ Member group_window(const RankTask& task, uint32_t list, uint32_t begin, uint32_t size,
                               uint32_t tile) {
  static_assert(kMaxWindow == kWarpSize * kWarpSize && kMaxGroupedClasses == kWarpSize);
  struct Memory {
    uint32_t own_ranks[kMaxWindow];
    uint32_t members[kWarpSize][kMaxGroupedClasses + 1];  // a bit for each of 32 places
    uint32_t counts[kTileThreads];                        // of each class, by warp
  };
  Memory& memory = *reinterpret_cast<Memory*>(dynamic_shared_memory());
#pragma unroll 1
  for (uint32_t place = threadIdx.x; place < size; place += kTileThreads) {
    const Item item(task, unsorted_item(task, list, begin + place));
    start_copy<4>(shared_address(&memory.own_ranks[place]), item.entries, true);
  }
  wait_for_copies();

  // From the ballots of a rank's bits, lane c finds the places of class c.
  uint32_t count = 0;
#pragma unroll 2
  for (uint32_t place = threadIdx.x; place - lane() < size; place += kTileThreads) {
    const uint32_t rank = place < size ? class_of(task, memory.own_ranks[place]) : 0;
    uint32_t members = __ballot_sync(kAllLanes, place < size);
#pragma unroll
    for (uint32_t bit = 1; bit < kMaxGroupedClasses; bit *= 2) {
      members &= __ballot_sync(kAllLanes, rank & bit) ^ (lane() & bit ? 0 : ~0u);
    }
    memory.members[place / kWarpSize][lane()] = members;
    count += __popc(members);
  }
  memory.counts[threadIdx.x] = count;
  __syncthreads();

  count = 0;
#pragma unroll
  for (int first = 0; first < kTileThreads; first += kWarpSize)
    count += memory.counts[first + lane()];
  const uint32_t rank = lane_of_unit(ceil_div(count, kSize), tile);
  if (rank == kWarpSize) return {0, size};
  const uint32_t members = lane() * kWarpSize < size ? memory.members[lane()][rank] : 0;
  uint32_t order = tile * kSize + threadIdx.x;
  const uint32_t word = lane_of_unit(__popc(members), order);
  const uint32_t place = word * kWarpSize + nth_bit(__shfl_sync(kAllLanes, members, word), order);
  return {rank, threadIdx.x < kSize ? place : size};
}

}  // namespace jax_prune::cuda
