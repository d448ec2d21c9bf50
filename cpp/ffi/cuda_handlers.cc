#include "ffi/cuda_handlers.h"

#include "cuda/attention/sparse_attention.h"
#include "cuda/rank/rank_attention.h"
#include "cuda/rows/rows.h"
#include "cuda/scores/token_scores.h"
#include "cuda/select/select.h"
#include "ffi/selection.h"

namespace jax_prune::cuda_handlers {
namespace {

const Size kAny;

cuda::RowCopy read_row_copy(const Call& call) {
  cuda::RowCopy copy{call.examples()};
  copy.marker[0] = call.option<int64_t>("marker_low");
  copy.marker[1] = call.option<int64_t>("marker_high");
  copy.x = call.tensor("x", Element::any(), {kAny, kAny});
  copy.rows = call.tensor("rows", Element::of(copy.x), {kAny, copy.x.size[1]});
  return copy;
}

cuda::Attention read_attention(const Call& call) {
  cuda::Attention a{call.examples(), call.interleaved("query"), call.option<double>("scale")};
  a.query = call.tensor("query", Element::any(), {kAny, kAny});
  a.key = call.tensor("key", Element::of(a.query), {kAny, a.query.size[1]});
  const int64_t queries = a.query.size[0], keys = a.key.size[0];
  a.value = call.optional("value", Element::of(a.query), {keys, kAny});
  require(std::max(a.query.size[1], a.value.size[1]) <= cuda::kMaxHeadSize, "heads are too large");
  a.indptr = call.tensor("indptr", Element::int32(), {queries + 1});
  a.indices = call.tensor("indices", Element::int32(), {kAny});
  a.invalid_rows = call.tensor("invalid_rows", Element::boolean(), {queries});
  a.key_mask = call.optional("key_mask", Element::boolean(), {Size::or_one(keys)});
  a.query_mask = call.optional("query_mask", Element::boolean(), {Size::or_one(queries)});
  a.mask = call.optional("mask", Element::boolean(), {Size::or_one(queries), Size::or_one(keys)});
  a.query_offset = call.optional("query_offset", Element::int32(), {});
  return a;
}

cuda::AttentionResults read_attention_results(const Call& call, const cuda::Attention& a) {
  require(static_cast<bool>(a.value), "value is missing");
  return {call.tensor("out", Element::of(a.query), {a.query.size[0], a.value.size[1]}),
          call.tensor("lse", Element::sum_of(a.query), {a.query.size[0]})};
}

// `result` names the output or its cotangent.
cuda::RankAttention read_rank_attention(const Call& call, const char* result, Tensor& out) {
  cuda::RankAttention p{call.examples()};
  p.full_precision = call.option<std::string_view>("precision") == "HIGHEST";
  p.x = call.tensor("x", Element::any(), {kAny, kAny});
  out = call.tensor(result, Element::of(p.x), {p.x.size[0], kAny});
  p.outputs = out.size[1];
  p.rank_offset = call.tensor("rank_offset", Element::int32(), {p.x.size[0], kAny});
  require(p.rank_offset.size[1] % 2 == 1, "rank_offset must have an odd number of columns");
  const int64_t ranks = p.rank_offset.size[1] / 2;
  p.kernel = call.tensor("kernel", Element::of(p.x), {ranks, ranks, p.x.size[1] * p.outputs});
  return p;
}

}  // namespace

void kthvalue(const Call& call, cudaStream_t stream) { cuda::select(read_kthvalue(call), stream); }

void top_k(const Call& call, cudaStream_t stream) { cuda::select(read_top_k(call), stream); }

void take_rows(const Call& call, cudaStream_t stream) {
  const cuda::RowCopy copy = read_row_copy(call);
  cuda::take_rows(copy, call.tensor("indices", Element::int32(), {copy.rows.size[0]}), stream);
}

void rebuild_padding(const Call& call, cudaStream_t stream) {
  const cuda::RowCopy copy = read_row_copy(call);
  cuda::ServingStep step{call.option<bool>("speculative")};
  step.lengths = call.tensor("lengths", Element::int32(), {kAny});
  const int64_t batch = step.lengths.size[0];
  step.encoder_lengths = call.tensor("encoder_lengths", Element::int32(), {batch});
  step.decoder_lengths = call.tensor("decoder_lengths", Element::int32(), {batch});
  step.starts = call.optional("starts", Element::int32(), {batch});
  step.sources = call.tensor("sources", Element::int32(), {copy.rows.size[0]});
  step.count = call.tensor("count", Element::int32(), {});
  cuda::rebuild_padding(copy, step, stream);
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

void sparse_attention(const Call& call, cudaStream_t stream) {
  const cuda::Attention a = read_attention(call);
  cuda::sparse_attention(a, read_attention_results(call, a), stream);
}

void sparse_attention_weights(const Call& call, cudaStream_t stream) {
  const cuda::Attention a = read_attention(call);
  const Tensor weights = call.tensor("weights", Element::of(a.query), {a.indices.size[0]});
  cuda::sparse_attention_weights(a, weights, stream);
}

void sparse_attention_grad(const Call& call, cudaStream_t stream) {
  const cuda::Attention a = read_attention(call);
  const cuda::AttentionResults results = read_attention_results(call, a);
  const auto shaped_like = [&](const char* name, const Tensor& like) {
    return call.optional(name, Element::of(like), {like.size[0], like.size[1]});
  };
  cuda::AttentionGradients g;
  g.column_indptr = call.tensor("column_indptr", Element::int32(), {a.key.size[0] + 1});
  g.column_indices = call.tensor("column_indices", Element::int32(), {kAny});
  g.d_out = call.tensor("d_out", Element::of(a.query), {a.query.size[0], a.value.size[1]});
  g.d_query = shaped_like("d_query", a.query);
  g.d_key = shaped_like("d_key", a.key);
  g.d_value = shaped_like("d_value", a.value);
  if (g.d_key || g.d_value) g.key_groups = call.groups(g.d_key ? "d_key" : "d_value");
  g.scratch = call.scratch();
  cuda::sparse_attention_grad(a, results, g, stream);
}

void rank_attention(const Call& call, cudaStream_t stream) {
  Tensor out;
  const cuda::RankAttention p = read_rank_attention(call, "out", out);
  cuda::rank_attention(p, out, stream);
}

void rank_attention_grad(const Call& call, cudaStream_t stream) {
  cuda::RankGradients g;
  const cuda::RankAttention p = read_rank_attention(call, "d_out", g.d_out);
  g.d_x = call.optional("d_x", Element::sum_of(p.x), {p.x.size[0], p.x.size[1]});
  const auto [own_ranks, ranks, block] = p.kernel.size;
  g.d_kernel = call.optional("d_kernel", Element::of(p.x), {own_ranks, ranks, block});
  if (g.d_kernel) g.kernel_groups = call.groups("d_kernel");
  g.scratch = call.scratch();
  cuda::rank_attention_grad(p, g, stream);
}

}  // namespace jax_prune::cuda_handlers
