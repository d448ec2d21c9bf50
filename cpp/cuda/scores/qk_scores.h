#pragma once

#include <cuda_runtime_api.h>

#include "common/attention.h"
#include "cuda/common/tile_width.h"

namespace jax_prune::cuda {

// The column sums of one head's attention weights. It has no values and no pattern.
struct QkScores {
  Attention attention;
  Divisor repeats;  // so many neighbouring queries share a position
  bool full_precision;
  Tensor scores;

  bool suits_tiles() const {
    const Tensor& key = attention.key;
    return has_tile_width(key.size[1], key.itemsize) && (key.itemsize == 2 || !full_precision);
  }
};

struct QkGradients {
  Tensor d_scores;
  Tensor d_query, d_key;  // each optional
  Groups key_groups;      // the examples that add to one gradient of the keys
};

inline void check_heads(const QkScores& problem) {
  const Tensor& query = problem.attention.query;
  require(query.size[1] % 8 == 0, "head sizes must be padded to multiples of 8");
  require(query.stride[0] * query.itemsize <= UINT32_MAX, "a token has too many heads");
}

// Only for a problem that suits tiles. Its scratch takes two floats for each query, in whole tiles.
void qk_scores_grad(const QkScores& problem, const QkGradients& gradients, cudaStream_t stream);

// For each example.
int64_t qk_scores_scratch_bytes(int64_t examples, int64_t queries, int64_t keys, int itemsize);

void qk_scores(const QkScores& problem, cudaStream_t stream);

// The two ways between which it chooses.
bool suits_one_pass(const QkScores& problem);
int64_t one_pass_scratch_bytes(int64_t examples, int64_t queries, int64_t keys);
void score_in_one_pass(const QkScores& problem, cudaStream_t stream);
int64_t two_passes_scratch_bytes(int64_t examples, int64_t queries, int64_t keys, int itemsize);
void score_in_two_passes(const QkScores& problem, cudaStream_t stream);

}  // namespace jax_prune::cuda
