#pragma once

#include <cuda_runtime_api.h>

#include "common/ranking.h"

namespace jax_prune::cuda {

void rank_offsets(const RankOffsets& offsets, cudaStream_t stream);

void rank_attention(const RankAttention& attention, const Tensor& out, cudaStream_t stream);

void rank_attention_grad(const RankAttention& attention, const RankGradients& gradients,
                         cudaStream_t stream);

}  // namespace jax_prune::cuda
