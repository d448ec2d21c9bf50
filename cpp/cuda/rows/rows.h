#pragma once

#include <cuda_runtime_api.h>

#include "common/tensor.h"

namespace jax_prune::cuda {

// Rows of any dtype: `x` is [length, width] and `rows` is [count, width].
struct RowCopy {
  int64_t examples;
  uint64_t marker[2];  // the invalid marker, repeated over 16 bytes
  Tensor x, rows;
};

// rows[i] = x[indices[i]]; zeros for an index past the end, and the marker for a negative one.
void take_rows(const RowCopy& copy, const Tensor& indices, cudaStream_t stream);

constexpr int kMaxPrunedLength = 4096, kMaxRankedTokens = 512;

struct Pruning {
  bool keep_first, keep_order;
  Tensor scores;                // float32
  Tensor mask, keep, num_keep;  // optional
  Tensor indices, in_use;       // results
};

void prune_tokens(const RowCopy& copy, const Pruning& pruning, cudaStream_t stream);

struct ServingStep {
  bool speculative;
  Tensor lengths, encoder_lengths, decoder_lengths;
  Tensor starts;          // optional; replaces the running sum of `lengths`
  Tensor sources, count;  // results: the index of each row as take_rows reads it, and the count
};

void rebuild_padding(const RowCopy& copy, const ServingStep& step, cudaStream_t stream);

}  // namespace jax_prune::cuda
