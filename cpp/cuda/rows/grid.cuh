// Kernels whose blocks all run at the same time, and so can wait for each other.
#pragma once

#include <cooperative_groups.h>

#include "cuda/common/launch.cuh"

namespace jax_prune::cuda {

__device__ inline void sync_grid() { cooperative_groups::this_grid().sync(); }

// Launches as many of `grid.blocks` as the device holds at once.
template <class... Parameters>
void launch_together(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream,
                     const Parameters&... arguments) {
  if (grid.blocks == 0) return;
  int resident = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, grid.threads, 0));
  const int64_t blocks = std::min<int64_t>(grid.blocks, resident * multiprocessors());
  void* pointers[] = {const_cast<Parameters*>(&arguments)...};
  check(cudaLaunchCooperativeKernel(kernel, blocks, grid.threads, pointers, 0, stream));
}

}  // namespace jax_prune::cuda
