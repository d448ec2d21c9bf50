#include "ffi/cuda_handlers.h"

#include "cuda/attention/sparse_attention.h"
#include "cuda/merge/merge_tokens.h"
#include "cuda/rank/rank_attention.h"
#include "cuda/rows/rows.h"
#include "cuda/scores/qk_scores.h"
#include "cuda/scores/token_scores.h"
#include "cuda/select/select.h"
#include "ffi/attention.h"
#include "ffi/ranking.h"
#include "ffi/rows.h"
#include "ffi/selection.h"

namespace jax_prune::cuda_handlers {
namespace {

const Size kAny;

cuda::QkScores read_qk_scores(const Call& call) {
  return {read_dense_attention(call), Divisor(call.option<int64_t>("repeats")),
          wants_full_precision(call)};
}

cuda::Merges read_merges(const Call& call, int64_t length) {
  cuda::Merges merges{call.examples(), call.tensor("kept", Element::int32(), {kAny})};
  require(merges.kept.size[0] <= length, "more tokens are kept than there are");
  merges.moved = call.tensor("moved", Element::int32(), {length - merges.kept.size[0]});
  merges.moved_to = call.tensor("moved_to", Element::int32(), {merges.moved.size[0]});
  return merges;
}

}  // namespace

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
  cuda::Matching p{call.examples(), wants_full_precision(call)};
  p.metric = call.tensor("metric", Element::any(), {kAny, kAny});
  const int64_t length = p.metric.size[0];
  p.norms = call.tensor("norms", Element::sum_of(p.metric), {length});
  p.similarity = call.tensor("similarity", Element::of(p.norms), {ceil_div(length, 2)});
  p.targets = call.tensor("targets", Element::int32(), {ceil_div(length, 2)});
  cuda::match_tokens(p, stream);
}

void assign_tokens(const Call& call, cudaStream_t stream) {
  const Tensor assignment = call.tensor("assignment", Element::int32(), {kAny});
  const cuda::Merges merges = read_merges(call, assignment.size[0]);
  cuda::Matches p{call.tensor("chosen", Element::int32(), {merges.moved.size[0]})};
  p.targets = call.tensor("targets", Element::int32(), {kAny});
  p.mask = call.optional("mask", Element::boolean(), {assignment.size[0]});
  p.order = call.optional("order", Element::int32(), {assignment.size[0]});
  cuda::assign_tokens(p, merges, assignment, stream);
}

void mean_tokens(const Call& call, cudaStream_t stream) {
  cuda::Means p{call.tensor("x", Element::any(), {kAny, kAny})};
  const cuda::Merges merges = read_merges(call, p.x.size[0]);
  p.sizes = call.tensor("sizes", Element::sum_of(p.x), {p.x.size[0]});
  p.means = call.tensor("means", Element::of(p.x), {merges.kept.size[0], p.x.size[1]});
  p.totals = call.tensor("totals", Element::of(p.sizes), {merges.kept.size[0]});
  cuda::mean_tokens(merges, p, stream);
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
  cuda::TokenScores p{call.examples()};
  p.weights = call.tensor("weights", Element::any(), {kAny, kAny, kAny});
  const auto [heads, queries, keys] = p.weights.size;
  p.scores = call.tensor("scores", Element::sum_of(p.weights), {keys});
  p.mask = call.optional("mask", Element::any(),
                         {Size::or_one(heads), Size::or_one(queries), Size::or_one(keys)});
  require(!p.mask || p.mask.dtype == DType::kBool || p.mask.dtype == p.weights.dtype,
          "mask must be boolean or have the weights' dtype");
  p.query_mask = call.optional("query_mask", Element::boolean(), {Size::or_one(queries)});
  p.scratch = call.scratch();
  cuda::token_scores(p, stream);
}

void token_scores_from_qk(const Call& call, cudaStream_t stream) {
  cuda::QkScores p = read_qk_scores(call);
  p.scores = call.tensor("scores", Element::sum_of(p.attention.query), {p.attention.key.size[0]});
  cuda::qk_scores(p, stream);
}

void token_scores_from_qk_grad(const Call& call, cudaStream_t stream) {
  const cuda::QkScores p = read_qk_scores(call);
  const Tensor &query = p.attention.query, &key = p.attention.key;
  cuda::QkGradients g{call.tensor("d_scores", Element::sum_of(key), {key.size[0]}),
                      optional_like(call, "d_query", query), optional_like(call, "d_key", key)};
  if (g.d_key) g.key_groups = call.groups("d_key");
  cuda::qk_scores_grad(p, g, stream);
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
