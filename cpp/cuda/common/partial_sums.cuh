// Adds up what several blocks computed, in a fixed order, so that results repeat bit for bit.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/numbers.cuh"

namespace jax_prune::cuda {

// `parts` is [groups, splits, width]. Each group's sum goes to its first example in `out`.
struct PartialSums {
  static constexpr int kWarps = 8;

  const void* parts;
  int64_t splits, width;
  Groups groups;
  Tensor out;
};

template <class T>
__global__ void add_partial_sums(const __grid_constant__ PartialSums p) {
  __shared__ Sum<T> by_warp[PartialSums::kWarps][kWarpSize];
  const int64_t tiles = ceil_div(p.width, kWarpSize);
  const int64_t group = blockIdx.x / tiles, column = blockIdx.x % tiles * kWarpSize + lane();
  const int warp = threadIdx.x / kWarpSize;

  Sum<T> sum = 0;
  if (column < p.width) {
    const Sum<T>* parts = static_cast<const Sum<T>*>(p.parts) + group * p.splits * p.width + column;
#pragma unroll 4
    for (int64_t s = warp; s < p.splits; s += PartialSums::kWarps) sum += parts[s * p.width];
  }
  by_warp[warp][lane()] = sum;
  __syncthreads();
  if (warp != 0 || column >= p.width) return;
  for (int w = 1; w < PartialSums::kWarps; ++w) sum += by_warp[w][lane()];
  p.out.example<T>(p.groups.first(group))[column] = static_cast<T>(sum);
}

template <class T>
void launch_partial_sums(const PartialSums& sums, cudaStream_t stream) {
  const Grid grid{sums.groups.count * ceil_div(sums.width, kWarpSize),
                  PartialSums::kWarps * kWarpSize};
  launch(add_partial_sums<T>, grid, stream, sums);
}

}  // namespace jax_prune::cuda
