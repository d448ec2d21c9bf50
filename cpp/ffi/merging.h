// Reads the merging calls, for the handlers of every platform.
#pragma once

#include "common/merging.h"
#include "ffi/call.h"

namespace jax_prune {

inline MatchTask read_match_task(const Call& call) {
  MatchTask p{call.examples(), wants_full_precision(call)};
  p.metric = call.tensor("metric", Element::any(), {Size(), Size()});
  const int64_t length = p.metric.size[0];
  p.norms = call.tensor("norms", Element::sum_of(p.metric), {length});
  p.similarity = call.tensor("similarity", Element::of(p.norms), {ceil_div(length, 2)});
  p.targets = call.tensor("targets", Element::int32(), {ceil_div(length, 2)});
  return p;
}

inline Merges read_merges(const Call& call, int64_t length) {
  Merges merges{call.examples(), call.tensor("kept", Element::int32(), {Size()})};
  require(merges.kept.size[0] <= length, "more tokens are kept than there are");
  merges.moved = call.tensor("moved", Element::int32(), {length - merges.kept.size[0]});
  merges.moved_to = call.tensor("moved_to", Element::int32(), {merges.moved.size[0]});
  return merges;
}

inline Tensor read_assignment(const Call& call) {
  return call.tensor("assignment", Element::int32(), {Size()});
}

inline ChosenMatches read_matches(const Call& call, const Merges& merges) {
  const int64_t length = merges.kept.size[0] + merges.moved.size[0];
  ChosenMatches p{call.tensor("chosen", Element::int32(), {merges.moved.size[0]})};
  p.targets = call.tensor("targets", Element::int32(), {Size()});
  p.mask = call.optional("mask", Element::boolean(), {length});
  p.order = call.optional("order", Element::int32(), {length});
  return p;
}

inline Means read_means(const Call& call) {
  Means p{call.tensor("x", Element::any(), {Size(), Size()})};
  const int64_t k = read_merges(call, p.x.size[0]).kept.size[0];
  p.sizes = call.tensor("sizes", Element::sum_of(p.x), {p.x.size[0]});
  p.means = call.tensor("means", Element::of(p.x), {k, p.x.size[1]});
  p.totals = call.tensor("totals", Element::of(p.sizes), {k});
  return p;
}

}  // namespace jax_prune
