#pragma once

#include <cuda_runtime_api.h>

#include "common/tensor.h"

namespace jax_prune::cuda {

constexpr int kMaxHeadSize = 256;

// An example is one query head.
struct Attention {
  int64_t examples;
  int64_t interleaved;  // so many examples have their rows side by side in memory
  double scale;
  Tensor query, key, value;  // [tokens, dim]; no value is needed for the weights
  Tensor indptr, indices, invalid_rows;
  // Optional. The offset is present in causal attention.
  Tensor key_mask, query_mask, mask, query_offset;
};

// The output, and each query's log-sum-exp.
struct AttentionResults {
  Tensor out, lse;
};

struct AttentionGradients {
  Tensor column_indptr, column_indices;  // the transposed pattern
  Tensor d_out;
  Tensor d_query, d_key, d_value;  // each optional
  Groups key_groups;               // the examples that add to one gradient of keys and values
  Scratch scratch;                 // one sum for each query
};

void sparse_attention(const Attention& attention, const AttentionResults& results,
                      cudaStream_t stream);

void sparse_attention_weights(const Attention& attention, const Tensor& weights,
                              cudaStream_t stream);

void sparse_attention_grad(const Attention& attention, const AttentionResults& results,
                           const AttentionGradients& gradients, cudaStream_t stream);

}  // namespace jax_prune::cuda
