#include "cuda/rows/copy.cuh"

namespace jax_prune::cuda {
namespace {

struct ByIndex {
  Tensor indices;

  __device__ void find(int64_t example, int64_t first, int count, bool, int32_t* sources) const {
    const int32_t* own = indices.example<int32_t>(example);
    for (int i = threadIdx.x; i < count; i += kCopyThreads) {
      sources[i] = own[(first + i) * indices.stride[0]];
    }
  }
};

}  // namespace

void take_rows(const RowCopy& copy, const Tensor& indices, cudaStream_t stream) {
  launch_copy(copy, ByIndex{indices}, 0, stream);
}

}  // namespace jax_prune::cuda
