// Launching kernels. Nothing here allocates or waits, so every handler fits into a CUDA graph.
#pragma once

#include <cuda_runtime.h>

#include "common/tensor.h"

namespace jax_prune::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffff;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_blocks = 1;
};

// Kernels that the driver compiled from sm_80 code have no clusters, even on a card that has.
template <class... Parameters>
int max_cluster_blocks(void (*kernel)(Parameters...)) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion >= 90 ? 8 : 1;
}

// The most dynamic shared memory that a kernel may ask for: every supported card has it.
constexpr int kMaxSharedBytes = 96 * 1024;

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= INT32_MAX, "the input needs more than 2^31 thread blocks");
  if (grid.shared_bytes > 32 * 1024) {
    // Always the same limit, as other threads may launch this kernel at the same time.
    check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes));
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  config.attrs = &cluster;
  config.numAttrs = grid.cluster_blocks > 1;
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

inline void clear(const Tensor& tensor, cudaStream_t stream) {
  if (tensor.elements)
    check(cudaMemsetAsync(tensor.data, 0, tensor.elements * tensor.itemsize, stream));
}

inline void clear_spare_copies(const Tensor& sums, const Groups& groups, cudaStream_t stream) {
  if (groups.has_spare_copies(sums)) clear(sums, stream);
}

__device__ inline char* dynamic_shared_memory() {
  extern __shared__ uint4 shared_words[];
  return reinterpret_cast<char*>(shared_words);
}

__device__ inline int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

__device__ inline int lane() { return threadIdx.x % kWarpSize; }

}  // namespace jax_prune::cuda
