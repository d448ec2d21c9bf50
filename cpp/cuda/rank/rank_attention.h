#pragma once

#include <cuda_runtime_api.h>

#include "common/tensor.h"

namespace jax_prune::cuda {

struct RankAttention {
  int64_t examples;
  int64_t outputs;  // columns of the result
  bool full_precision;
  Tensor x;              // [items, features]
  Tensor rank_offset;    // [items, 2 * ranks + 1]
  Tensor kernel;         // [ranks, ranks, features * outputs]
  Groups kernel_groups;  // the examples that share a kernel
  Scratch
      scratch;  // for a 16-bit d_x in floats; then for sorted items and partial sums, as they fit
};

struct RankGradients {
  Tensor d_out;
  Tensor d_x;              // optional
  Tensor d_kernel;         // optional
  Groups d_kernel_groups;  // the examples that add to one gradient of the kernel
};

void rank_attention(const RankAttention& attention, const Tensor& out, cudaStream_t stream);

void rank_attention_grad(const RankAttention& attention, const RankGradients& gradients,
                         cudaStream_t stream);

}  // namespace jax_prune::cuda
