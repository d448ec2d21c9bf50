#pragma once

#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "cuda/common/launch.cuh"

namespace jax_prune::cuda {

struct Sums {
  uint32_t before, total;
};

// The inclusive running sum over each group of `width` neighbouring lanes.
__device__ inline uint32_t scan_lanes(uint32_t value, int width = kWarpSize) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= width) break;
    const uint32_t earlier = __shfl_up_sync(kAllLanes, value, distance, width);
    if ((lane() & (width - 1)) >= distance) value += earlier;
  }
  return value;
}

// Sums `value` over the lanes before this one, and over the warp.
__device__ inline Sums scan_warp(uint32_t value) {
  const uint32_t through = scan_lanes(value);
  return {through - value, __shfl_sync(kAllLanes, through, kWarpSize - 1)};
}

// Sums `value` over the threads before this one, and over the block. It begins with a barrier.
template <int kThreads>
__device__ Sums scan_block(uint32_t value) {
  using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  Sums sums;
  __syncthreads();
  Scan(storage).ExclusiveSum(value, sums.before, sums.total);
  return sums;
}

}  // namespace jax_prune::cuda
