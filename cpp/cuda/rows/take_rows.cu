#include "cuda/rows/copy.cuh"

namespace jax_prune::cuda {
namespace {

__global__ void __launch_bounds__(kCopyThreads, kCopyBlocksResident)
    copy_by_index(const __grid_constant__ CopyPlan plan, const __grid_constant__ Tensor indices) {
  const Tile tile = plan.tile(blockIdx.x);
  const int64_t stride = indices.stride[0];
  const int32_t* own = indices.example<int32_t>(tile.example) + tile.first_row * stride;
  TileCopy(plan, tile).run([&](uint32_t i) { return own[i * stride]; });
}

// Each block reads all indices of its example.
__global__ void __launch_bounds__(kCopyThreads, kCopyBlocksResident)
    copy_to_index(const __grid_constant__ CopyPlan plan, const __grid_constant__ Tensor indices,
                  const __grid_constant__ Tensor places) {
  constexpr int kInFlight = 4;
  __shared__ int32_t sources[kMaxTileRows];
  __shared__ uint32_t is_taken[kMaxPlaces / 32];
  const Tile tile = plan.tile(blockIdx.x);
  for (uint32_t i = threadIdx.x; i < tile.rows; i += kCopyThreads) sources[i] = plan.length;
  for (uint32_t i = threadIdx.x; 32 * i < plan.count; i += kCopyThreads) is_taken[i] = 0;
  __syncthreads();

  const int32_t* given = indices.example<int32_t>(tile.example);
  bool is_bad = false;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < plan.length; first += kInFlight * kCopyThreads) {
    int32_t loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t source = first + i * kCopyThreads;
      loaded[i] = source < plan.length ? given[source * indices.stride[0]] : kFilled;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t row = loaded[i], bit = 1u << row % 32;
      is_bad |= loaded[i] < 0;
      if (row >= plan.count) continue;
      if (atomicOr(&is_taken[row / 32], bit) & bit) {
        is_bad = true;
      } else if (row - tile.first_row < tile.rows) {
        sources[row - tile.first_row] = first + i * kCopyThreads;
      }
    }
  }
  const TileCopy copy(plan, tile);
  is_bad = __syncthreads_or(is_bad);
  const auto source_of = [&](uint32_t i) { return is_bad ? kInvalid : sources[i]; };
  for (uint32_t i = threadIdx.x; tile.leads() && i < tile.rows; i += kCopyThreads) {
    places.example<int32_t>(tile.example)[(tile.first_row + i) * places.stride[0]] = source_of(i);
  }
  copy.run(source_of);
}

}  // namespace

void take_rows(const RowCopy& copy, const Tensor& indices, cudaStream_t stream) {
  const CopyPlan plan(copy);
  launch(copy_by_index, plan.grid(), stream, plan, indices);
}

void place_rows(const RowCopy& copy, const Tensor& indices, const Tensor& places,
                cudaStream_t stream) {
  require(places.size[0] <= kMaxPlaces, "too many places for one block");
  const CopyPlan plan(copy, kCopiedPerRead * sizeof(int32_t) * indices.size[0]);
  launch(copy_to_index, plan.grid(), stream, plan, indices, places);
}

}  // namespace jax_prune::cuda
