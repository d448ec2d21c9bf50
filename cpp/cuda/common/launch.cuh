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

constexpr int kMaxClusterBlocks = 8;

// Kernels that the driver compiled from sm_80 code have no clusters, even on a card that has.
template <class... Parameters>
int max_cluster_blocks(void (*kernel)(Parameters...)) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion >= 90 ? kMaxClusterBlocks : 1;
}

// The shared memory that a block may ask for on this card.
inline int max_shared_bytes() { return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin); }

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= INT32_MAX, "the input needs more than 2^31 thread blocks");
  if (grid.shared_bytes > 32 * 1024) {
    // Always the same limit, as other threads may launch this kernel at the same time.
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel));
    const int limit = max_shared_bytes() - attributes.sharedSizeBytes;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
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
  extern __shared__ __align__(1024) uint4 shared_words[];
  return reinterpret_cast<char*>(shared_words);
}

// Shared memory by its own 32-bit addresses, which tensor cores and asynchronous copies take.
__device__ inline uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

template <class T>
__device__ T* shared_pointer(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

__device__ inline int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// Keeps a value in its register, where the compiler would compute it again at each use.
template <class T>
__device__ T kept(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
#endif
  return value;
}

// Spares a pointer that comes from memory the slower generic accesses.
template <class T>
__device__ T* in_global_memory(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Tells the compiler that all lanes hold this value, so that branches on it keep the warp together.
template <class T>
__device__ T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

__device__ inline int lane() { return threadIdx.x % kWarpSize; }

}  // namespace jax_prune::cuda
