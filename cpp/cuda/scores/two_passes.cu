// Token scores from queries and keys, in two passes over the logits.
#include <algorithm>

#include "cuda/common/partial_sums.cuh"
#include "cuda/common/tile_width.h"
#include "cuda/scores/normalisers.cuh"
#include "cuda/scores/votes.cuh"

namespace jax_prune::cuda {
namespace {

using namespace two_passes;

template <class Products>
void run(const QkScores& p, const Plan& plan, cudaStream_t stream) {
  using S = Sum<typename Products::Element>;
  const Attention& a = p.attention;
  const S scale = a.scale * kLog2E;
  Grid grid{plan.queries.blocks(a.examples), kTileThreads, Products::kSharedBytes};
  launch(find_normalisers<Products>, grid, stream, p, plan, scale);
  if (plan.queries.splits.value() > 1) {
    const int log_lanes =
        ceil_log2(std::min<int>(ceil_div(plan.queries.splits.value(), kTotalsInFlight), kWarpSize));
    const int64_t blocks = (a.examples * plan.padded_queries << log_lanes) / kTileThreads;
    launch(merge_normalisers<S>, {blocks, kTileThreads}, stream, p, plan, log_lanes);
  }
  if (plan.stored_queries) {
    constexpr int kThreads = 256;
    const Divisor blocks(ceil_div(a.key.size[0], kThreads));
    return launch(add_stored_votes<S>, {a.examples * blocks.value(), kThreads}, stream, p, plan,
                  blocks, scale);
  }
  grid.blocks = plan.keys.blocks(a.examples);
  launch(add_votes<Products>, grid, stream, p, plan, scale);
  if (plan.keys.splits.value() == 1) return;
  const S* parts = reinterpret_cast<S*>(a.scratch.data) + a.examples * plan.size;
  launch_partial_sums<S>(
      {parts, plan.keys.splits.value(), a.key.size[0], Groups::singles(a.examples), p.scores},
      stream);
}

int64_t scratch_bytes(const Plan& plan, int64_t keys, int itemsize) {
  return round_up((plan.size + plan.part_size(keys)) * std::max(itemsize, 4), 32);
}

}  // namespace

int64_t two_passes_scratch_bytes(int64_t examples, int64_t queries, int64_t keys, int itemsize) {
  return scratch_bytes({kWantedBlocks / std::max<int64_t>(examples, 1), queries, keys}, keys,
                       itemsize);
}

void score_in_two_passes(const QkScores& p, cudaStream_t stream) {
  const Attention& a = p.attention;
  const int64_t queries = a.query.size[0], keys = a.key.size[0], dim = a.query.size[1];
  // A shard of the batch has the space that was planned for the whole, which splits less.
  const auto fits = [&](const Plan& plan) {
    return a.examples * scratch_bytes(plan, keys, a.query.itemsize) <= a.scratch.bytes;
  };
  const bool is_wide = p.suits_tiles() && dim * a.query.itemsize > 256;
  Plan plan((is_wide ? kWantedWideBlocks : kWantedBlocks) / a.examples, queries, keys);
  if (!fits(plan)) plan = {1, queries, keys};
  require(fits(plan), "scratch is too small");

  visit_float(a.query.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) >= 4) {
      if (!p.suits_tiles()) return run<PlainProducts<T>>(p, plan, stream);
    }
    visit_tile_width<T>(dim, [&](auto width) { run<TensorProducts<T, width()>>(p, plan, stream); });
  });
}

}  // namespace jax_prune::cuda
