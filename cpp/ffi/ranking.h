// Reads the rank calls, for the handlers of every platform.
#pragma once

#include "common/ranking.h"
#include "ffi/call.h"

namespace jax_prune {

// `result` names the output or its cotangent.
inline RankAttention read_rank_attention(const Call& call, const char* result, Tensor& out) {
  RankAttention p{call.examples()};
  p.full_precision = wants_full_precision(call);
  p.x = call.tensor("x", Element::any(), {Size(), Size()});
  out = call.tensor(result, Element::of(p.x), {p.x.size[0], Size()});
  p.outputs = out.size[1];
  p.rank_offset = call.tensor("rank_offset", Element::int32(), {p.x.size[0], Size()});
  require(p.rank_offset.size[1] % 2 == 1, "rank_offset must have an odd number of columns");
  const int64_t ranks = p.rank_offset.size[1] / 2;
  p.kernel = call.tensor("kernel", Element::of(p.x), {ranks, ranks, p.x.size[1] * p.outputs});
  p.kernel_groups = call.groups("kernel");
  p.scratch = call.scratch();
  return p;
}

inline RankOffsets read_rank_offsets(const Call& call) {
  RankOffsets p{call.examples(), call.tensor("page_ids", Element::any(), {Size()})};
  p.ranks = call.tensor("ranks", Element::int32(), {p.page_ids.size[0]});
  p.table = call.tensor("table", Element::int32(),
                        {p.ranks.size[0], 2 * call.option<int64_t>("max_rank") + 1});
  p.scratch = call.scratch();
  return p;
}

inline RankAttention read_rank_gradients(const Call& call, RankGradients& g) {
  const RankAttention p = read_rank_attention(call, "d_out", g.d_out);
  g.d_x = optional_like(call, "d_x", p.x);
  const auto [own_ranks, ranks, block] = p.kernel.size;
  g.d_kernel = call.optional("d_kernel", Element::of(p.x), {own_ranks, ranks, block});
  if (g.d_kernel) g.d_kernel_groups = call.groups("d_kernel");
  return p;
}

}  // namespace jax_prune
