// Slots lie end to end on both sides of a copy, so running sums say where each begins.
#pragma once

#include "common/slots.h"
#include "cuda/rows/copy.cuh"

namespace jax_prune::cuda {

__device__ inline uint32_t sum_over_warp(uint32_t count) {
  const uint32_t high = __reduce_add_sync(kAllLanes, count >> 16);
  const uint32_t low = __reduce_add_sync(kAllLanes, count & 0xffff);
  return min((min(high, kLost >> 16) << 16) + low, uint32_t{kLost});
}

__device__ inline Rows sum_over_warp(Rows rows) {
  return {sum_over_warp(rows.from), sum_over_warp(rows.to)};
}

__device__ inline Rows from_earlier_lane(Rows rows, int distance) {
  const Rows earlier = {__shfl_up_sync(kAllLanes, rows.from, distance),
                        __shfl_up_sync(kAllLanes, rows.to, distance)};
  return lane() >= distance ? earlier : Rows{};
}

__device__ inline Rows running_sum_over_warp(Rows sum) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    sum = sum + from_earlier_lane(sum, distance);
  return sum;
}

// The sum of `own` over the first `warps` warps of the block, which each give one. It holds one
// barrier, and needs another before the next call.
__device__ inline Rows sum_over_warps(Rows own, int warps) {
  __shared__ Rows totals[kCopyThreads / kWarpSize];
  if (lane() == kWarpSize - 1) totals[threadIdx.x / kWarpSize] = own;
  __syncthreads();
  return sum_over_warp(lane() < warps ? totals[lane()] : Rows{});
}

__device__ inline Rows sum_over_block(Rows own) {
  return sum_over_warps(sum_over_warp(own), kCopyThreads / kWarpSize);
}

// A slot is its `Lengths` as they were loaded, so that several loads can be in flight at once.
template <class Lengths, bool kTransposed>
struct RunSlot {
  Lengths lengths;

  __device__ Run run() const { return kTransposed ? lengths.run().transposed() : lengths.run(); }
  __device__ Rows extent() const { return run().extent; }
  __device__ int32_t source(uint32_t place, uint32_t start, uint32_t length) const {
    return run().source(place, start, length);
  }
};

// In shared memory, where each of up to kCapacity slots begins, and where the last one ends.
template <class Slot, int kSlotsPerThread>
class Directory {
 public:
  static constexpr uint32_t kCapacity = kSlotsPerThread * kCopyThreads;

  // A thread's share of the slots.
  struct Loaded {
    Slot own[kSlotsPerThread] = {};

    template <class Slots>
    __device__ Loaded(Slots slot_at, uint32_t count) {
#pragma unroll
      for (int i = 0; i < kSlotsPerThread; ++i) {
        const uint32_t number = threadIdx.x * kSlotsPerThread + i;
        if (number < count) own[i] = slot_at(number);
      }
    }
  };

  // Called by the whole block. It ends with a barrier.
  __device__ void build(const Loaded& loaded, uint32_t count, Rows start) {
    const uint32_t first = threadIdx.x * kSlotsPerThread;
    Rows ends[kSlotsPerThread] = {}, sum = {}, before = {};
    const bool warp_has_slots = first - lane() * kSlotsPerThread < count;
    if (warp_has_slots) {
      const auto& own = loaded.own;
      if constexpr (kHoldsSlots) slots_[first] = own[0];
#pragma unroll
      for (int i = 0; i < kSlotsPerThread; ++i) ends[i] = sum = sum + own[i].extent();
      sum = running_sum_over_warp(sum);
      if constexpr (kSlotsPerThread > 1) before = from_earlier_lane(sum, 1);
      if constexpr (kSlotsPerThread == 1) ends[0] = sum;
    }
    before = before + start + sum_over_warps(sum, threadIdx.x / kWarpSize);
    if (threadIdx.x == 0) starts_[0] = start;
#pragma unroll
    for (int i = 0; i < kSlotsPerThread; ++i) {
      if (first + i < count) starts_[spread(first + i + 1)] = before + ends[i];
    }
    __syncthreads();
  }

  template <class Slots>
  __device__ Slot slot(uint32_t number, Slots slot_at) const {
    return kHoldsSlots ? slots_[number] : slot_at(number);
  }

  __device__ Rows start(uint32_t slot) const { return starts_[spread(slot)]; }

  // Which of `count` slots holds the result's `row`.
  __device__ uint32_t slot_of(uint32_t row, uint32_t count) const {
    uint32_t slot = 0;
    for (uint32_t step = kLost >> __clz(count); step; step /= 2) {
      if (start(min(slot + step, count)).to <= row) slot += step;
    }
    return slot;
  }

 private:
  static constexpr bool kHoldsSlots = kSlotsPerThread == 1;

  // Gaps keep the threads' stores in different banks.
  HOST_DEVICE static constexpr uint32_t spread(uint32_t slot) {
    return kSlotsPerThread == 1 ? slot : slot + slot / 16;
  }

  Rows starts_[kCapacity + kCapacity / 16 + 1];
  Slot slots_[kHoldsSlots ? kCapacity : 1];
};

}  // namespace jax_prune::cuda
