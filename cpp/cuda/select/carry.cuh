#pragma once

#include <cstdint>

namespace jax_prune::cuda {

// 2 * mask + (the carry of a + b). This builds a mask of comparisons with one instruction on the
// integer pipe for each, where the compiler's own choice takes two and a half.
__device__ inline uint32_t shift_in_carry(uint32_t mask, uint32_t a, uint32_t b) {
  asm("{ .reg .u32 sum; add.cc.u32 sum, %1, %2; addc.u32 %0, %0, %0; }"
      : "+r"(mask)
      : "r"(a), "r"(b));
  return mask;
}

__device__ inline uint32_t shift_in_carry(uint32_t mask, uint64_t a, uint64_t b) {
  return 2 * mask + (a + b < a);
}

// count + (the carry of a + b).
__device__ inline uint32_t add_carry(uint32_t count, uint64_t a, uint64_t b) {
  asm("{ .reg .u64 sum; add.cc.u64 sum, %1, %2; addc.u32 %0, %0, 0; }"
      : "+r"(count)
      : "l"(a), "l"(b));
  return count;
}

}  // namespace jax_prune::cuda
