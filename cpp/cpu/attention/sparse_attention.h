#pragma once

#include "common/attention.h"
#include "cpu/common/workers.h"

namespace jax_prune::cpu {

void sparse_attention(const Attention& attention, const AttentionResults& results,
                      const Workers& workers);

void sparse_attention_weights(const Attention& attention, const Tensor& weights,
                              const Workers& workers);

void sparse_attention_weights_grad(const Attention& attention, const Tensor& weights,
                                   const AttentionGradients& gradients, const Workers& workers);

void sparse_attention_grad(const Attention& attention, const AttentionResults& results,
                           const AttentionGradients& gradients, const Workers& workers);

}  // namespace jax_prune::cpu
