// Each handler checks its buffers and calls down to the kernels of the same name.
#pragma once

#include <cuda_runtime_api.h>

#include "ffi/call.h"

namespace jax_prune::cuda_handlers {

void kthvalue(const Call& call, cudaStream_t stream);
void top_k(const Call& call, cudaStream_t stream);
void take_rows(const Call& call, cudaStream_t stream);
void place_rows(const Call& call, cudaStream_t stream);
void prune_tokens(const Call& call, cudaStream_t stream);
void match_tokens(const Call& call, cudaStream_t stream);
void assign_tokens(const Call& call, cudaStream_t stream);
void mean_tokens(const Call& call, cudaStream_t stream);
void pack(const Call& call, cudaStream_t stream);
void unpack(const Call& call, cudaStream_t stream);
void rebuild_padding(const Call& call, cudaStream_t stream);
void rebuild_by_offsets(const Call& call, cudaStream_t stream);
void token_scores(const Call& call, cudaStream_t stream);
void token_scores_from_qk(const Call& call, cudaStream_t stream);
void token_scores_from_qk_grad(const Call& call, cudaStream_t stream);
void sparse_attention(const Call& call, cudaStream_t stream);
void sparse_attention_weights(const Call& call, cudaStream_t stream);
void sparse_attention_weights_grad(const Call& call, cudaStream_t stream);
void sparse_attention_grad(const Call& call, cudaStream_t stream);
void rank_offsets(const Call& call, cudaStream_t stream);
void rank_attention(const Call& call, cudaStream_t stream);
void rank_attention_grad(const Call& call, cudaStream_t stream);

}  // namespace jax_prune::cuda_handlers
