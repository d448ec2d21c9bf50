// The tensor-core instructions of sm_80 and later, for one warp.
#pragma once

#include "cuda/common/numbers.cuh"

namespace jax_prune::cuda {

// Rounds to nearest; the tensor cores would truncate, which biases sums.
__device__ inline uint32_t to_tf32(float x) {
  uint32_t rounded;
#if __CUDA_ARCH__ >= 900  // one instruction instead of three
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
#endif
  return rounded;
}

// Four matrices of 8 rows of 16 bytes from shared memory. Each lane names one row.
template <bool kTransposed = false>
__device__ Vector<uint32_t, 4> load_matrices(uint32_t address) {
  Vector<uint32_t, 4> m;
#define LOAD_MATRICES(order)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                            \
               : "r"(address)                                                              \
               : "memory")
  if constexpr (kTransposed) {
    LOAD_MATRICES(".trans");
  } else {
    LOAD_MATRICES("");
  }
#undef LOAD_MATRICES
  return m;
}

// sums[16 x 8] += a[16 x 32 bytes] * b[32 bytes x 8], spread over a warp. Floats are TF32.
template <class T>
__device__ void mma(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1) {
#define MMA(shape, type)                                                \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type           \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) MMA("m16n8k16", "f16");
  if constexpr (std::is_same_v<T, __nv_bfloat16>) MMA("m16n8k16", "bf16");
  if constexpr (std::is_same_v<T, float>) MMA("m16n8k8", "tf32");
#undef MMA
}

// One instruction, where `exp2f` takes three more to keep subnormal results.
__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace jax_prune::cuda
