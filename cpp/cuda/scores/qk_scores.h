#pragma once

#include <cuda_runtime_api.h>

#include "common/scores.h"
#include "cuda/common/tile_width.h"

namespace jax_prune::cuda {

struct QkScores : jax_prune::QkScores {
  bool suits_tiles() const {
    const Tensor& key = attention.key;
    return has_tile_width(key.size[1], key.itemsize) && (key.itemsize == 2 || !full_precision);
  }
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
