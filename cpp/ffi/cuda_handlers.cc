#include "ffi/cuda_handlers.h"

#include "cuda/attention/sparse_attention.h"
#include "cuda/merge/merge_tokens.h"
#include "cuda/rank/rank_attention.h"
#include "cuda/rows/rows.h"
#include "cuda/scores/qk_scores.h"
#include "cuda/scores/token_scores.h"
#include "cuda/select/select.h"
#include "ffi/attention.h"
#include "ffi/merging.h"
#include "ffi/ranking.h"
#include "ffi/rows.h"
#include "ffi/scores.h"
#include "ffi/selection.h"

namespace jax_prune::cuda_handlers {

void kthvalue(const Call& call, cudaStream_t stream) { cuda::select(read_kthvalue(call), stream); }

void top_k(const Call& call, cudaStream_t stream) { cuda::select(read_top_k(call), stream); }

void take_rows(const Call& call, cudaStream_t stream) {
  const RowCopy copy = read_row_copy(call);
  cuda::take_rows(copy, call.tensor("indices", Element::int32(), {copy.rows.size[0]}), stream);
}

void place_rows(const Call& call, cudaStream_t stream) {
  const RowCopy copy = read_row_copy(call);
  cuda::place_rows(copy, read_placing(call, copy), stream);
}

void prune_tokens(const Call& call, cudaStream_t stream) {
  const RowCopy copy = read_row_copy(call);
  const int64_t length = copy.x.size[0], k = copy.rows.size[0];
  cuda::Pruning p{call.option<bool>("keep_first"), call.option<bool>("keep_order")};
  p.scores = call.tensor("scores", {DType::kF32, 4}, {length});
  p.mask = call.optional("mask", Element::boolean(), {Size::or_one(length)});
  p.keep = call.optional("keep", Element::boolean(), {Size::or_one(length)});
  p.num_keep = call.optional("num_keep", Element::int32(), {});
  p.indices = call.tensor("indices", Element::int32(), {k});
  p.in_use = call.tensor("in_use", Element::boolean(), {k});
  cuda::prune_tokens(copy, p, stream);
}

void match_tokens(const Call& call, cudaStream_t stream) {
  cuda::match_tokens(read_match_task(call), stream);
}

void assign_tokens(const Call& call, cudaStream_t stream) {
  const Tensor assignment = read_assignment(call);
  const Merges merges = read_merges(call, assignment.size[0]);
  cuda::assign_tokens(read_matches(call, merges), merges, assignment, stream);
}

void mean_tokens(const Call& call, cudaStream_t stream) {
  const Means p = read_means(call);
  cuda::mean_tokens(read_merges(call, p.x.size[0]), p, stream);
}

void pack(const Call& call, cudaStream_t stream) {
  const RowCopy copy = read_row_copy(call);
  cuda::pack(copy, read_labelled_packing(call, copy), stream);
}

void unpack(const Call& call, cudaStream_t stream) {
  const RowCopy copy = read_row_copy(call);
  cuda::unpack(copy, read_packing(call, copy.rows), stream);
}

void rebuild_padding(const Call& call, cudaStream_t stream) {
  cuda::rebuild_padding(read_row_copy(call), read_rebuilding(call), stream);
}

void rebuild_by_offsets(const Call& call, cudaStream_t stream) {
  const RowCopy copy = read_row_copy(call);
  cuda::PaddingOffsets p{call.option<int64_t>("max_length"), read_serving_step(call)};
  p.slot_offsets = call.tensor("slot_offsets", Element::int32(), {p.step.lengths.size[0]});
  p.row_offsets = call.optional("row_offsets", Element::int32(), {copy.rows.size[0]});
  p.sources = call.tensor("sources", Element::int32(), {copy.rows.size[0]});
  cuda::rebuild_by_offsets(copy, p, stream);
}

void token_scores(const Call& call, cudaStream_t stream) {
  cuda::token_scores(read_token_scores(call), stream);
}

void token_scores_from_qk(const Call& call, cudaStream_t stream) {
  cuda::qk_scores({read_qk_scores(call)}, stream);
}

void token_scores_from_qk_grad(const Call& call, cudaStream_t stream) {
  const cuda::QkScores p{read_qk_operands(call)};
  cuda::qk_scores_grad(p, read_qk_gradients(call, p.attention), stream);
}

void sparse_attention(const Call& call, cudaStream_t stream) {
  const Attention a = read_attention(call);
  cuda::sparse_attention(a, read_attention_results(call, a), stream);
}

void sparse_attention_weights(const Call& call, cudaStream_t stream) {
  const Attention a = read_attention(call);
  cuda::sparse_attention_weights(a, read_attention_weights(call, a), stream);
}

void sparse_attention_weights_grad(const Call& call, cudaStream_t stream) {
  const Attention a = read_attention(call);
  cuda::sparse_attention_weights_grad(a, read_attention_weights(call, a),
                                      read_attention_gradients(call, a), stream);
}

void sparse_attention_grad(const Call& call, cudaStream_t stream) {
  const Attention a = read_attention(call);
  cuda::sparse_attention_grad(a, read_attention_results(call, a), read_attention_gradients(call, a),
                              stream);
}

void rank_offsets(const Call& call, cudaStream_t stream) {
  cuda::rank_offsets(read_rank_offsets(call), stream);
}

void rank_attention(const Call& call, cudaStream_t stream) {
  Tensor out;
  const RankAttention p = read_rank_attention(call, "out", out);
  cuda::rank_attention(p, out, stream);
}

void rank_attention_grad(const Call& call, cudaStream_t stream) {
  RankGradients g;
  const RankAttention p = read_rank_gradients(call, g);
  cuda::rank_attention_grad(p, g, stream);
}

}  // namespace jax_prune::cuda_handlers
