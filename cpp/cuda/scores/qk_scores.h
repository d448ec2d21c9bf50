#pragma once

#include <cuda_runtime_api.h>

#include "common/attention.h"

namespace jax_prune::cuda {

// The column sums of one head's attention weights. It has no values and no pattern.
struct QkScores {
  Attention attention;
  Divisor repeats;  // so many neighbouring queries share a position
  bool full_precision;
  Tensor scores;
};

// For each example.
int64_t qk_scores_scratch_bytes(int64_t examples, int64_t queries, int64_t keys, int itemsize);

void qk_scores(const QkScores& problem, cudaStream_t stream);

}  // namespace jax_prune::cuda
