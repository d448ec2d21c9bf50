// Reads the two selection calls, for the handlers of every platform.
#pragma once

#include "common/selection.h"
#include "ffi/call.h"

namespace jax_prune {

inline Selection read_selection(const Call& call, Goal goal) {
  Selection selection{};
  selection.x = call.tensor("x", Element::any(), {Size()});
  const int64_t length = selection.x.size[0], k = call.option<int64_t>("k");
  require(selection.x.dtype >= DType::kSigned && selection.x.dtype <= DType::kF64,
          "x must hold integers or floats");
  require(length <= INT32_MAX && k >= 0 && k <= length, "k or the row's length is out of range");
  selection.rows = call.examples();
  selection.length = length;
  selection.k = k;
  selection.goal = goal;
  selection.dtype = selection.x.dtype;
  selection.largest = call.option<bool>("largest");
  selection.sample_margin = call.option<double>("sample_margin");
  selection.filler = call.option<int64_t>("filler");
  selection.values = call.tensor("values", Element::of(selection.x), {selection.width()});
  selection.indices = call.tensor("indices", Element::int32(), {selection.width()});
  selection.where = call.optional("where", Element::boolean(), {Size::or_one(length)});
  selection.scratch = call.scratch();
  return selection;
}

inline Selection read_kthvalue(const Call& call) {
  const bool with_next = call.option<bool>("with_next");
  Selection selection = read_selection(call, with_next ? Goal::kRankAndNext : Goal::kRank);
  selection.ranks = call.optional("ranks", Element::int32(), {});
  require(!selection.ranks || selection.k == 0, "k must be 0 if ranks are given");
  return selection;
}

inline Selection read_top_k(const Call& call) {
  const Goal goal = call.option<bool>("by_index") ? Goal::kTopByIndex : Goal::kTopByValue;
  return read_selection(call, goal);
}

}  // namespace jax_prune
