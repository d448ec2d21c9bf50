#pragma once

#include "common/merging.h"
#include "cpu/common/workers.h"

namespace jax_prune::cpu {

void match_tokens(const MatchTask& task, const Workers& workers);

// Writes `merges`, and each token's place.
void assign_tokens(const ChosenMatches& matches, const Merges& merges, const Tensor& assignment);

void mean_tokens(const Merges& merges, const Means& means, const Workers& workers);

}  // namespace jax_prune::cpu
