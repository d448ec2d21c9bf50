#pragma once

#include <cstdint>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_scan.cuh>

namespace jax_prune::cuda {

struct Sums {
  uint32_t before, total;
};

// Sums `value` over the lanes before this one, and over the warp.
__device__ inline Sums scan_warp(uint32_t value) {
  cub::WarpScan<uint32_t>::TempStorage unused;  // by whole warps, which shuffle
  Sums sums;
  cub::WarpScan<uint32_t>(unused).ExclusiveSum(value, sums.before, sums.total);
  return sums;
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
