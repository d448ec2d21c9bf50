// Reads the sparse attention calls, for the handlers of every platform.
#pragma once

#include <algorithm>
#include <string>

#include "common/attention.h"
#include "ffi/call.h"

namespace jax_prune {

// The buffers whose names begin with `prefix`.
inline Pattern read_pattern(const Call& call, const std::string& prefix, int64_t rows) {
  Pattern pattern{call.tensor(prefix + "indptr", Element::int32(), {rows + 1}),
                  call.tensor(prefix + "indices", Element::int32(), {Size()}),
                  call.optional(prefix + "tile_ends", Element::int32(), {Size(), Size()})};
  if (!pattern.tile_ends) return pattern;
  const auto [segments, windows, _] = pattern.tile_ends.size;
  require(segments > 0 && rows % segments == 0 && windows == ceil_div(rows / segments, kTileSide),
          "the pattern's windows do not cover its rows");
  pattern.tile_indices =
      call.tensor(prefix + "tile_indices", Element::int32(), {Size(), kTileSide});
  pattern.tile_bitmaps = call.tensor(prefix + "tile_bitmaps", {DType::kUnsigned, 4},
                                     {pattern.tile_indices.size[0], kBitmapWords});
  pattern.segment_rows = Divisor(rows / segments);
  pattern.segment_windows = Divisor(windows);
  pattern.all_tiled = call.option<bool>(prefix + "all_tiled");
  return pattern;
}

// All but the pattern.
inline Attention read_dense_attention(const Call& call) {
  Attention a{call.examples(), call.interleaved("query"), call.option<double>("scale")};
  a.query = call.tensor("query", Element::any(), {Size(), Size()});
  a.key = call.tensor("key", Element::of(a.query), {Size(), a.query.size[1]});
  const int64_t queries = a.query.size[0], keys = a.key.size[0];
  a.value = call.optional("value", Element::of(a.query), {keys, Size()});
  require(std::max(a.query.size[1], a.value.size[1]) <= kMaxHeadSize, "heads are too large");
  a.key_mask = call.optional("key_mask", Element::boolean(), {Size::or_one(keys)});
  a.query_mask = call.optional("query_mask", Element::boolean(), {Size::or_one(queries)});
  a.mask = call.optional("mask", Element::boolean(), {Size::or_one(queries), Size::or_one(keys)});
  a.query_offset = call.optional("query_offset", Element::int32(), {});
  a.has_masks = a.key_mask || a.query_mask || a.mask || a.query_offset;
  a.scratch = call.scratch();
  return a;
}

inline Attention read_attention(const Call& call) {
  Attention a = read_dense_attention(call);
  a.rows = read_pattern(call, "", a.query.size[0]);
  a.invalid_rows = call.tensor("invalid_rows", Element::boolean(), {a.query.size[0]});
  return a;
}

inline AttentionResults read_attention_results(const Call& call, const Attention& a) {
  require(static_cast<bool>(a.value), "value is missing");
  const Tensor out = call.tensor("out", Element::of(a.query), {a.query.size[0], a.value.size[1]});
  return {out, call.tensor("lse", Element::sum_of(a.query), {a.query.size[0]}),
          optional_like(call, "remainder", out)};
}

inline Tensor read_attention_weights(const Call& call, const Attention& a) {
  return call.tensor("weights", Element::of(a.query), {a.rows.indices.size[0]});
}

inline AttentionGradients read_attention_gradients(const Call& call, const Attention& a) {
  AttentionGradients g{};
  g.d_out = a.value ? call.tensor("d_out", Element::of(a.query), {a.query.size[0], a.value.size[1]})
                    : call.tensor("d_weights", Element::of(a.query), {a.rows.indices.size[0]});
  g.d_query = optional_like(call, "d_query", a.query);
  g.d_key = optional_like(call, "d_key", a.key);
  g.d_value = optional_like(call, "d_value", a.value);
  g.columns = read_pattern(call, "column_", a.key.size[0]);
  if (g.d_key || g.d_value) g.key_groups = call.groups(g.d_key ? "d_key" : "d_value");
  return g;
}

}  // namespace jax_prune
