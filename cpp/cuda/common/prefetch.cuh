// A short kernel that must read a table to learn which rows it needs waits for memory twice. If the
// rows are few, it asks for all of them at once, and then finds its own in the L2 cache.
#pragma once

#include "cuda/common/launch.cuh"

namespace jax_prune::cuda {

class Prefetch {
 public:
  // Nothing is fetched of a tensor above `most_bytes`.
  Prefetch(const Tensor& tensor, int64_t most_bytes) : data_(static_cast<char*>(tensor.data)) {
    const int64_t bytes = tensor.elements * tensor.itemsize;
    const bool suits = bytes <= most_bytes && reinterpret_cast<uintptr_t>(data_) % kUnit == 0;
    bytes_ = suits ? bytes / kUnit * kUnit : 0;
  }

  // Called by the whole grid. Only Hopper and later cards have the instruction.
  __device__ void start() const {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x + 1 != blockDim.x) return;  // the first warp has the most to do
#pragma unroll 1
    for (uint64_t at = uint64_t{blockIdx.x} * kChunk; at < bytes_;
         at += gridDim.x * uint64_t{kChunk}) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data_ + at),
                   "r"(min(bytes_ - static_cast<uint32_t>(at), kChunk)));
    }
#endif
  }

 private:
  static constexpr uint32_t kUnit = 16, kChunk = 8192;

  const char* data_;
  uint32_t bytes_;
};

}  // namespace jax_prune::cuda
