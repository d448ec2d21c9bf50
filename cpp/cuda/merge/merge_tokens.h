#pragma once

#include <cuda_runtime_api.h>

#include "common/merging.h"

namespace jax_prune::cuda {

void match_tokens(const MatchTask& task, cudaStream_t stream);

// Writes `merges`, and each token's place.
void assign_tokens(const ChosenMatches& matches, const Merges& merges, const Tensor& assignment,
                   cudaStream_t stream);

void mean_tokens(const Merges& merges, const Means& means, cudaStream_t stream);

}  // namespace jax_prune::cuda
