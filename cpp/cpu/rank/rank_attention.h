#pragma once

#include "common/ranking.h"
#include "cpu/common/workers.h"

namespace jax_prune::cpu {

void rank_offsets(const RankOffsets& offsets);

void rank_attention(const RankAttention& attention, const Tensor& out, const Workers& workers);

void rank_attention_grad(const RankAttention& attention, const RankGradients& gradients,
                         const Workers& workers);

}  // namespace jax_prune::cpu
