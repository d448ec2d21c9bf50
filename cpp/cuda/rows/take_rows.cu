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

}  // namespace

void take_rows(const RowCopy& copy, const Tensor& indices, cudaStream_t stream) {
  const CopyPlan plan(copy);
  launch(copy_by_index, plan.tight_grid(), stream, plan, indices);
}

}  // namespace jax_prune::cuda
