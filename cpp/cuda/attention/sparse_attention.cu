// Chooses between tiles and rows, and divides the scratch space.
#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "cuda/attention/plan.h"
#include "cuda/attention/sparse_attention.h"
#include "cuda/common/launch.cuh"

namespace jax_prune::cuda {
namespace {

int env(const char* name, int value) { return getenv(name) ? atoi(getenv(name)) : value; }

// Measured on an H100.
struct Tuning {
  // Cuts in all: about two for each block that runs at a time.
  static constexpr int kCuts = 1024;
  // Fewer tiles do not repay the start of a block and the merge.
  static constexpr int kMinStep = 8;

  static constexpr int kTileCost = 112;

  // Neighbouring blocks take enough heads to use whole cache lines.
  static constexpr int kLineBytes = 128;
};

// The cuts for each of `count` groups, whose patterns have room for `tiles` and `width` columns.
int64_t cuts_for(int64_t count, int64_t members, int64_t tiles, int64_t width) {
  if (ceil_div(width, kTileSide) * members <= 2 * Tuning::kMinStep) return 0;
  const int64_t cuts =
      std::min(env("CUTS", Tuning::kCuts) / count, tiles * members / Tuning::kMinStep);
  return cuts > 1 ? cuts : 0;
}

// Each cut has a counter, and room for a part.
int64_t cut_bytes(int width, bool is_gradient) {
  return sizeof(uint32_t) * 2 + part_bytes(width, 1 + is_gradient);
}

int64_t mean_bytes(int64_t queries) { return round_up(queries * int64_t{sizeof(double)}, 16); }

int width_of(const Attention& a) { return tile_width(std::max(a.query.size[1], a.value.size[1])); }

// The same in every pass, so that the gradient finds the logits that the forward pass had.
bool suits_tiles(const Attention& a) {
  const int64_t stride = std::max(
      {a.query.stride[0], a.key.stride[0], a.value.stride[0], a.interleaved * a.value.size[1]});
  return a.rows.tile_ends && a.query.itemsize <= 4 &&
         std::max(a.query.size[1], a.value.size[1]) <= kMaxTiledHeadSize &&
         stride * a.query.itemsize <= UINT32_MAX &&
         least_shared_bytes(width_of(a), a.query.itemsize) <=
             device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) &&
         !env("ROWS", 0);
}

Pass pass_by_rows(const Attention& a, const Groups& groups, int64_t interleaved) {
  require(a.query.size[1] % 8 == 0 && (!a.value || a.value.size[1] % 8 == 0),
          "head sizes must be padded to multiples of 8");
  return {groups, std::max<int64_t>(interleaved, 1)};
}

// How many single pairs take as long as a tile. A full tile has 64 or more, and reads no more rows
// than they do. So it loses only where reading is cheap and its products show.
int tile_cost(const Attention& a, int64_t width) {
  const int64_t features = std::max(a.query.size[1], a.value.size[1]);
  const int64_t gathered_bytes = 2 * width * a.interleaved * features * a.query.itemsize;
  const bool is_cached = gathered_bytes <= device_attribute(cudaDevAttrL2CacheSize);
  const bool is_cheap = a.query.itemsize == 2 ? features <= 8 : features <= 16 || is_cached;
  return is_cheap ? Tuning::kTileCost : 0;
}

// `width` counts the pattern's columns.
Pass plan_pass(const Attention& a, const Pattern& pattern, int64_t width, const Groups& groups,
               int64_t interleaved, int64_t max_cuts) {
  Pass pass = pass_by_rows(a, groups, interleaved);
  if (!suits_tiles(a)) return pass;
  const int64_t row_bytes = std::max<int64_t>(a.query.size[1], 1) * a.query.itemsize;
  pass.has_tiles = true;
  pass.tile_cost = env("COST", tile_cost(a, width));
  pass.has_rows = !pattern.all_tiled || pass.tile_cost > 0;
  pass.together = Divisor(
      env("TOG", std::min(ceil_div(int64_t{Tuning::kLineBytes}, row_bytes), pass.interleaved)));
  pass.cuts = std::min(cuts_for(groups.count, groups.members, pattern.tile_indices.size[0], width),
                       max_cuts / groups.count);
  pass.by_cuts = Divisor(pass.cuts);
  pass.by_windows = Divisor(pattern.windows());
  // Parts are merged one after the other, so they should be no more than each has tiles.
  const int64_t balanced = std::sqrt(ceil_div(width, kTileSide) * groups.members);
  pass.min_step = ceil_div(std::max<int64_t>(balanced, Tuning::kMinStep), groups.members);
  return pass;
}

// The passes run one after the other, so they share the room for parts.
void place_cuts(std::initializer_list<Pass*> passes, char* room, cudaStream_t stream) {
  uint32_t* arrivals = reinterpret_cast<uint32_t*>(room);
  int64_t cuts = 0;
  for (Pass* pass : passes) {
    pass->arrivals = arrivals + cuts;
    cuts += pass->cuts * pass->groups.count;
  }
  for (Pass* pass : passes) pass->parts = room + round_up(cuts * sizeof(uint32_t), 16);
  if (cuts) check(cudaMemsetAsync(arrivals, 0, cuts * sizeof(uint32_t), stream));
}

Pass plan_query_pass(const Attention& a, int64_t max_cuts) {
  return plan_pass(a, a.rows, a.key.size[0], Groups::singles(a.examples), a.interleaved, max_cuts);
}

}  // namespace

int64_t attention_scratch_bytes(int64_t examples, int64_t queries, int64_t keys, int dim,
                                int64_t tiles, bool is_gradient) {
  const int64_t means = is_gradient ? mean_bytes(queries) : 0;
  if (!tiles || dim > kMaxTiledHeadSize) return means;
  // Any number of examples may turn out to share their keys.
  const int64_t cuts = is_gradient ? cuts_for(1, examples, tiles, std::max(queries, keys))
                                   : cuts_for(examples, 1, tiles, keys) * examples;
  const int64_t bytes = cuts ? cuts * cut_bytes(tile_width(dim), is_gradient) + 16 : 0;
  return means + round_up(ceil_div(bytes, examples), 16);
}

void sparse_attention(const Attention& a, const AttentionResults& results, cudaStream_t stream) {
  if (a.examples == 0) return;
  Pass pass = plan_query_pass(a, (a.scratch.bytes - 16) / cut_bytes(width_of(a), false));
  place_cuts({&pass}, a.scratch.data, stream);
  if (pass.has_tiles) attend_by_tiles(a, results, pass, stream);
  if (pass.has_rows) attend_by_rows(a, results, pass, stream);
}

void sparse_attention_weights(const Attention& a, const Tensor& weights, cudaStream_t stream) {
  clear(weights, stream);
  weigh_by_rows(a, weights, pass_by_rows(a, Groups::singles(a.examples), a.interleaved), stream);
}

void sparse_attention_grad(const Attention& a, const AttentionResults& results,
                           const AttentionGradients& g, cudaStream_t stream) {
  clear_spare_copies(g.d_key, g.key_groups, stream);
  clear_spare_copies(g.d_value, g.key_groups, stream);
  if (a.examples == 0) return;
  const int64_t means = a.examples * mean_bytes(a.query.size[0]);
  require(a.scratch.bytes >= means, "scratch is too small");
  const int64_t max_cuts = (a.scratch.bytes - means - 16) / cut_bytes(width_of(a), true);
  const int64_t key_heads = a.key.stride[0] / std::max<int64_t>(a.key.size[1], 1);
  Pass queries = plan_query_pass(a, max_cuts);
  Pass keys = plan_pass(a, g.columns, a.query.size[0], g.key_groups, key_heads, max_cuts);
  place_cuts({&queries, &keys}, a.scratch.data + means, stream);

  if (queries.has_tiles) query_gradient_by_tiles(a, results, g, queries, stream);
  if (queries.has_rows) query_gradient_by_rows(a, results, g, queries, stream);
  if (!g.d_key && !g.d_value) return;
  if (keys.has_tiles) key_gradients_by_tiles(a, results, g, keys, stream);
  if (keys.has_rows) key_gradients_by_rows(a, results, g, keys, stream);
}

}  // namespace jax_prune::cuda
