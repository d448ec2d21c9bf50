// Scoring problems, as the kernels of every platform get them.
#pragma once

#include "common/attention.h"

namespace jax_prune {

struct TokenScores {
  int64_t examples;
  Tensor weights;     // [heads, queries, keys]
  Tensor scores;      // [keys]
  Tensor mask;        // optional; broadcasts to the weights; boolean, or additive in their dtype
  Tensor query_mask;  // optional; [queries]
  Scratch scratch;
};

// The column sums of one head's attention weights. It has no values and no pattern.
struct QkScores {
  Attention attention;
  Divisor repeats;  // so many neighbouring queries share a position
  bool full_precision;
  Tensor scores;
};

struct QkGradients {
  Tensor d_scores;
  Tensor d_query, d_key;  // each optional
  Groups key_groups;      // the examples that add to one gradient of the keys
};

}  // namespace jax_prune
