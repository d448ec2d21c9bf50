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
