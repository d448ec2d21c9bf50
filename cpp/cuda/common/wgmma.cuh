// Hopper's tensor-core instructions, for four warps together. They run in the background.
#pragma once

#include "cuda/common/numbers.cuh"

namespace jax_prune::cuda::wgmma {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kAvailable = true;
#define WGMMA_ASM(...) asm volatile(__VA_ARGS__)
#else
constexpr bool kAvailable = false;
#define WGMMA_ASM(...)
#endif

// Describes a swizzled matrix in shared memory: panels of 64 rows that are `pitch` bytes wide.
__device__ inline uint64_t describe(uint32_t address, int pitch) {
  const uint32_t panel_bytes = 64 * pitch, eight_rows = 8 * pitch, swizzle = pitch == 128 ? 1 : 2;
  return uint64_t{swizzle << 30 | eight_rows / 16} << 32 |
         ((panel_bytes / 16 << 16) + address / 16);
}

// The same matrix, from so many bytes on.
__device__ inline uint64_t advance(uint64_t matrix, int bytes) {
  return matrix >> 32 << 32 | (static_cast<uint32_t>(matrix) + bytes / 16);
}

// Lets the tensor cores see what this thread wrote to shared memory, after the next barrier.
__device__ inline void publish() { WGMMA_ASM("fence.proxy.async.shared::cta;" :: : "memory"); }

// The compiler does not know when the tensor cores use a register. This pins all accesses.
template <class T, int N>
__device__ void pin(Vector<T, N>& registers) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      WGMMA_ASM("" : "+f"(registers[i])::"memory");
    } else {
      WGMMA_ASM("" : "+r"(registers[i])::"memory");
    }
  }
}

__device__ inline void begin_group() { WGMMA_ASM("wgmma.fence.sync.aligned;" :: : "memory"); }
__device__ inline void end_group() { WGMMA_ASM("wgmma.commit_group.sync.aligned;" :: : "memory"); }

// Waits for all but the last `kPending` groups.
template <int kPending>
__device__ void wait() {
  WGMMA_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 \
  FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_64                                                                     \
  FIRST_32                                                                           \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PRODUCT(shape, type) "wgmma.mma_async.sync.aligned." shape ".f32." type "." type

// sums[64 x N] = a[64 x 32 bytes] * b[N x 32 bytes]^T, plus the old sums if `adds`. A 16-bit
// factor may lie transposed.
template <class T, int N = 64, bool kTransposedA = false, bool kTransposedB = false>
__device__ void multiply(float* sums, uint64_t a, uint64_t b, bool adds) {
  static_assert((N == 64 || N == 128) && (sizeof(T) == 2 || !(kTransposedA || kTransposedB)));
#define FACTORS "l"(a), "l"(b), "r"(int{adds}), "n"(int{kTransposedA}), "n"(int{kTransposedB})
#define MULTIPLY(terms, type, narrow_order, wide_order)                                      \
  if constexpr (N == 64) {                                                                   \
    WGMMA_ASM("{.reg .pred adds; setp.ne.b32 adds, %34, 0;" PRODUCT(                         \
                  "m64n64" terms, type) " {" FIRST_32 "}, %32, %33, adds, 1, 1" narrow_order \
                                        ";}" : SUMS_16(0),                                   \
              SUMS_16(16) : FACTORS);                                                        \
  } else {                                                                                   \
    WGMMA_ASM("{.reg .pred adds; setp.ne.b32 adds, %66, 0;" PRODUCT(                         \
                  "m64n128" terms, type) " {" FIRST_64 "}, %64, %65, adds, 1, 1" wide_order  \
                                         ";}" : SUMS_16(0),                                  \
              SUMS_16(16), SUMS_16(32), SUMS_16(48) : FACTORS);                              \
  }
  if constexpr (std::is_same_v<T, __half>) {
    MULTIPLY("k16", "f16", ", %35, %36", ", %67, %68")
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    MULTIPLY("k16", "bf16", ", %35, %36", ", %67, %68")
  } else {
    MULTIPLY("k8", "tf32", "", "")
  }
#undef MULTIPLY
#undef FACTORS
}

// sums[64 x N] += a[64 x 16] * b[16 x N], with `a` in registers. There is none for TF32.
template <class T, int N>
__device__ void multiply_add(float* sums, const uint32_t* a, uint64_t b) {
  static_assert(sizeof(T) == 2 && (N == 32 || N == 64));
#define FACTORS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
#define MULTIPLY(type)                                                                             \
  if constexpr (N == 32) {                                                                         \
    WGMMA_ASM(PRODUCT("m64n32k16",                                                                 \
                      type) " {" FIRST_16                                                          \
                            "}, {%16, %17, %18, %19}, %20, 1, 1, 1, 1;" : SUMS_16(0) : FACTORS);   \
  } else {                                                                                         \
    WGMMA_ASM(PRODUCT("m64n64k16", type) " {" FIRST_32                                             \
                                         "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;" : SUMS_16(0), \
              SUMS_16(16) : FACTORS);                                                              \
  }
  if constexpr (std::is_same_v<T, __half>) {
    MULTIPLY("f16")
  } else {
    MULTIPLY("bf16")
  }
#undef MULTIPLY
#undef FACTORS
}

// Adds each row of a[64 x 16] to all eight of its sums. `ones` are 128 bytes of them.
template <class T>
__device__ void add_rows(float* sums, const uint32_t* a, uint32_t ones) {
#define ADD_ROWS(type)                                                                           \
  WGMMA_ASM(                                                                                     \
      PRODUCT("m64n8k16", type) " {%0, %1, %2, %3}, {%4, %5, %6, %7}, %8, 1, 1, 1, 0;" : SUMS_4( \
          0) : "r"(a[0]),                                                                        \
      "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(uint64_t{ones / 16}))
  if constexpr (std::is_same_v<T, __half>) ADD_ROWS("f16");
  if constexpr (std::is_same_v<T, __nv_bfloat16>) ADD_ROWS("bf16");
#undef ADD_ROWS
}

#undef PRODUCT
#undef FIRST_64
#undef FIRST_32
#undef FIRST_16
#undef SUMS_16
#undef SUMS_4
#undef WGMMA_ASM

}  // namespace jax_prune::cuda::wgmma
