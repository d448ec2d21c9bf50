#pragma once

#include <cuda_runtime_api.h>

#include "common/scores.h"

namespace jax_prune::cuda {

// The scratch bytes for each example, whose heads and queries make up `rows`.
int64_t token_scores_scratch_bytes(int64_t examples, int64_t rows, int64_t keys, int itemsize);

void token_scores(const TokenScores& scores, cudaStream_t stream);

}  // namespace jax_prune::cuda
