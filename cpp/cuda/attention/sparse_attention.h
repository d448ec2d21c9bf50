#pragma once

#include <cuda_runtime_api.h>

#include "common/attention.h"

namespace jax_prune::cuda {

// For each example. `dim` is the greater head size, and `tiles` the room in the pattern, if any.
// `entry_bytes` holds a sum for each pair if the weights are wanted, and is 0 otherwise.
int64_t attention_scratch_bytes(int64_t examples, int64_t queries, int64_t keys, int dim,
                                int64_t tiles, int64_t entry_bytes, bool is_gradient);

void sparse_attention(const Attention& attention, const AttentionResults& results,
                      cudaStream_t stream);

void sparse_attention_weights(const Attention& attention, const Tensor& weights,
                              cudaStream_t stream);

void sparse_attention_weights_grad(const Attention& attention, const Tensor& weights,
                                   const AttentionGradients& gradients, cudaStream_t stream);

void sparse_attention_grad(const Attention& attention, const AttentionResults& results,
                           const AttentionGradients& gradients, cudaStream_t stream);

}  // namespace jax_prune::cuda
