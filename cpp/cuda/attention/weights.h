// The steps behind the probabilities and their gradient. They hand each other a number for each
// entry of the pattern.
#pragma once

#include "cuda/attention/plan.h"

namespace jax_prune::cuda {

// In scratch space, and in the type of the sums.
struct EntryValues {
  char* data;
  int64_t example_bytes;

  template <class S>
  HOST_DEVICE S* of(int64_t example) const {
    return reinterpret_cast<S*>(data + example * example_bytes);
  }
};

// In base 2. These ignore the masks, which the softmax applies.
void logits_by_entries(const Attention& a, EntryValues logits, const Pass& pass,
                       cudaStream_t stream);
void logits_by_tiles(const Attention& a, EntryValues logits, const Pass& pass, cudaStream_t stream);

void softmax(const Attention& a, EntryValues logits, const Tensor& weights, cudaStream_t stream);
void softmax_gradient(const Attention& a, const Tensor& weights, const Tensor& d_weights,
                      EntryValues d_logits, cudaStream_t stream);

// From the order of the rows to that of the columns.
void transpose_entries(const Attention& a, const Pattern& columns, EntryValues from, EntryValues to,
                       cudaStream_t stream);

// Gives each query the sum of its keys, times the entries' `factors` and the scale.
void sum_keys_by_rows(const Attention& a, EntryValues factors, const Tensor& sums, const Pass& pass,
                      cudaStream_t stream);
void sum_keys_by_tiles(const Attention& a, EntryValues factors, const Tensor& sums,
                       const Pass& pass, cudaStream_t stream);

}  // namespace jax_prune::cuda
