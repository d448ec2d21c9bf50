// Copies from global to shared memory that bypass the registers.
#pragma once

#include <cstdint>

namespace jax_prune::cuda {

// Starts to copy 4, 8 or 16 bytes. If the source does not exist, it is not read and gives zeros.
template <int kBytes>
__device__ void start_copy(uint32_t address, const void* from, bool exists) {
  const uint32_t bytes = exists ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(from),
                 "r"(bytes), "n"(kBytes)
                 : "memory");
  }
}

__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last `kPending` groups.
template <int kPending>
__device__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Waits for all of this thread's.
__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace jax_prune::cuda
