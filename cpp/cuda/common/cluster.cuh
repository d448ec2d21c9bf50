// Hopper's clusters: blocks that run at the same time and reach each other's shared memory.
// On earlier cards `launch` never forms one, and nothing here is called.
#pragma once

#include <cuda_runtime.h>

namespace jax_prune::cuda {

// The two halves of a barrier for the whole cluster. Work between them hides its latency.
__device__ inline void arrive_at_cluster() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive();
#endif
}

__device__ inline void wait_for_cluster() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_wait();
#endif
}

__device__ inline void sync_cluster() {
  arrive_at_cluster();
  wait_for_cluster();
}

// A block's shared memory goes with it, so it waits until no other reads that. Orders no writes.
__device__ inline void leave_cluster() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive_relaxed();
#endif
  wait_for_cluster();
}

// The same shared variable in another block of the cluster.
template <class T>
__device__ T* in_block(T* variable, [[maybe_unused]] int block) {
#if __CUDA_ARCH__ >= 900
  return static_cast<T*>(__cluster_map_shared_rank(variable, block));
#else
  return variable;
#endif
}

}  // namespace jax_prune::cuda
