// A bitonic sort of what neighbouring threads hold in their registers.
#pragma once

#include "cuda/select/sort.cuh"

namespace jax_prune::cuda {

// Sorts the first N items, which rise and then fall or are a rotation of that.
template <int N, class T, int kItems>
__device__ void sort_bitonic(Vector<T, kItems>& items) {
#pragma unroll
  for (int gap = N / 2; gap >= 1; gap /= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (!(i & gap)) put_in_order(items[i], items[i + gap]);
    }
  }
}

// Compares the first N items with those of the thread `distance` away, and keeps one side. Across
// warps, they pass through the dynamic shared memory.
template <int N, bool kMirrored, bool kMayCrossWarps = false, class T, int kItems>
__device__ void exchange(Vector<T, kItems>& items, int distance, bool keeps_greater) {
  Vector<T, N> theirs;
  const auto offered = [&](int i) { return items[kMirrored ? N - 1 - i : i]; };
  if (kMayCrossWarps && distance >= kWarpSize) {
    auto* by_thread = reinterpret_cast<Vector<T, N>*>(dynamic_shared_memory());
#pragma unroll
    for (int i = 0; i < N; ++i) theirs[i] = offered(i);
    __syncthreads();
    by_thread[threadIdx.x] = theirs;
    __syncthreads();
    theirs = by_thread[threadIdx.x ^ distance];
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) theirs[i] = shuffle_xor(offered(i), distance);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (std::is_integral_v<T>) {
      items[i] = keeps_greater ? max(items[i], theirs[i]) : min(items[i], theirs[i]);
    } else {
      if ((items[i] < theirs[i]) == keeps_greater) items[i] = theirs[i];
    }
  }
}

// In each group of `threads`, leaves rank r in item r % kItems of thread r / kItems.
template <bool kMayCrossWarps, class T, int kItems>
__device__ void sort_across_threads(Vector<T, kItems>& items, int threads) {
  sort_registers(items);
  NO_UNROLL for (int half = 1; half < threads; half *= 2) {
    exchange<kItems, true, kMayCrossWarps>(items, 2 * half - 1, threadIdx.x & half);
    NO_UNROLL for (int gap = half / 2; gap >= 1; gap /= 2) {
      exchange<kItems, false, kMayCrossWarps>(items, gap, threadIdx.x & gap);
    }
    sort_bitonic<kItems>(items);
  }
}

}  // namespace jax_prune::cuda
