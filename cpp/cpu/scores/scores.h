#pragma once

#include "common/scores.h"
#include "cpu/common/workers.h"

namespace jax_prune::cpu {

// Takes no additive mask.
void token_scores(const TokenScores& problem, const Workers& workers);

void qk_scores(const QkScores& problem, const Workers& workers);

void qk_scores_grad(const QkScores& problem, const QkGradients& gradients, const Workers& workers);

}  // namespace jax_prune::cpu
