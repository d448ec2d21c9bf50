// Reads the scoring calls, for the handlers of every platform.
#pragma once

#include "common/scores.h"
#include "ffi/attention.h"

namespace jax_prune {

inline TokenScores read_token_scores(const Call& call) {
  TokenScores p{call.examples()};
  p.weights = call.tensor("weights", Element::any(), {Size(), Size(), Size()});
  const auto [heads, queries, keys] = p.weights.size;
  p.scores = call.tensor("scores", Element::sum_of(p.weights), {keys});
  p.mask = call.optional("mask", Element::any(),
                         {Size::or_one(heads), Size::or_one(queries), Size::or_one(keys)});
  require(!p.mask || p.mask.dtype == DType::kBool || p.mask.dtype == p.weights.dtype,
          "mask must be boolean or have the weights' dtype");
  p.query_mask = call.optional("query_mask", Element::boolean(), {Size::or_one(queries)});
  p.scratch = call.scratch();
  return p;
}

// All but the scores.
inline QkScores read_qk_operands(const Call& call) {
  return {read_dense_attention(call), Divisor(call.option<int64_t>("repeats")),
          wants_full_precision(call)};
}

inline QkScores read_qk_scores(const Call& call) {
  QkScores p = read_qk_operands(call);
  p.scores = call.tensor("scores", Element::sum_of(p.attention.query), {p.attention.key.size[0]});
  return p;
}

inline QkGradients read_qk_gradients(const Call& call, const Attention& a) {
  QkGradients g{call.tensor("d_scores", Element::sum_of(a.key), {a.key.size[0]}),
                optional_like(call, "d_query", a.query), optional_like(call, "d_key", a.key)};
  if (g.d_key) g.key_groups = call.groups("d_key");
  return g;
}

}  // namespace jax_prune
