// Chooses between tiles and rows, and divides the scratch space.
#include <algorithm>
#include <cmath>

#include "cuda/attention/plan.h"
#include "cuda/attention/sparse_attention.h"
#include "cuda/attention/weights.h"
#include "cuda/common/launch.cuh"

namespace jax_prune::cuda {
namespace {

// Measured on an H100.
struct Tuning {
  // Cuts in all: at least two for each block that runs at a time. More shorten the longest task,
  // but each starts a block, so they stay few beside the windows.
  static constexpr int64_t kFewestCuts = 1024, kMostCuts = 4096, kWindowsPerCut = 3;
  // Fewer tiles do not repay the start of a block and the merge.
  static constexpr int kMinStep = 8;
  // Half as many do where the windows cannot fill the GPU.
  static constexpr int kFewWindows = 132;

  // The single pairs that take as long as a tile, where their rows are cheap to read.
  static constexpr int kTileCost = 112;
  // So many pairs repay the start of a row.
  static constexpr int kCheapRow = 32;
  // So many tiles in all end before the row kernel has walked its longest rows.
  static constexpr int64_t kFewTiles = 4096;

  // A thread for each pair finds the weights' logits sooner than tiles, up to so many products.
  static constexpr int64_t kFewProducts = 1 << 23;

  // Neighbouring blocks take enough heads to use whole cache lines.
  static constexpr int64_t kLineBytes = 128;
};

// Scratch space holds the means of a gradient, two flags, two counters for each cut, and a part
// for each cut. This covers the flags and the parts' alignment.
constexpr int kSpareBytes = 32;

int64_t mean_bytes(int64_t queries) { return round_up(queries * int64_t{sizeof(double)}, 16); }

int64_t cut_bytes(int width, bool is_gradient) {
  return 2 * sizeof(uint32_t) + part_bytes(is_gradient ? std::min(2 * width, kMaxHeadSize) : width);
}

int64_t all_windows(int64_t examples, int64_t queries) {
  return examples * ceil_div(queries, kTileSide);
}

// Parts are merged one after the other, so they should be no more than each has tiles.
int64_t least_step(int64_t windows, int64_t longest) {
  return std::max<int64_t>(std::sqrt(longest), Tuning::kMinStep) >>
         (windows <= Tuning::kFewWindows);
}

// The cuts that are worth having in all, if the patterns have room for `tiles` each, and a window
// of all examples that share it can have `longest`.
int64_t useful_cuts(int64_t examples, int64_t queries, int64_t tiles, int64_t longest) {
  if (longest <= 2 * Tuning::kMinStep) return 0;
  const int64_t windows = all_windows(examples, queries);
  return std::min(
      std::clamp(windows / Tuning::kWindowsPerCut, Tuning::kFewestCuts, Tuning::kMostCuts),
      examples * tiles / least_step(windows, 0));
}

// The same in every pass, so that the gradient finds the logits that the forward pass had.
bool suits_tiles(const Attention& a) {
  const int64_t stride = std::max<int64_t>(a.interleaved, 1) * head_size(a) * a.query.itemsize;
  const int width = tile_width(head_size(a));
  return a.rows.tile_ends && has_tile_width(width, a.query.itemsize) && stride <= UINT32_MAX &&
         least_shared_bytes(width, a.query.itemsize) <= max_shared_bytes();
}

// A tile reads no more rows than its pairs would, so it loses only where reading is cheap and its
// products show.
int tile_cost(const Attention& a, const Pattern& pattern, int64_t columns) {
  if (!a.value) return 0;  // the weights take longer if two kernels share them
  const int64_t gathered_bytes = 2 * columns * a.interleaved * head_size(a) * a.query.itemsize;
  const bool is_cached = gathered_bytes <= device_attribute(cudaDevAttrL2CacheSize);
  const bool are_long = pattern.indices.size[0] >= Tuning::kCheapRow * pattern.indptr.size[0];
  const bool are_many = a.examples * pattern.tile_indices.size[0] > Tuning::kFewTiles;
  const bool is_cheap =
      a.query.itemsize == 4 && ((head_size(a) <= 16 && are_many) || (is_cached && are_long));
  return is_cheap ? Tuning::kTileCost : 0;
}

Pass plan_pass(const Attention& a, const Pattern& pattern, int64_t columns, const Groups& groups,
               int64_t interleaved, int64_t room_for_cuts) {
  require(a.query.size[1] % 8 == 0 && (!a.value || a.value.size[1] % 8 == 0),
          "head sizes must be padded to multiples of 8");
  Pass pass{groups, std::max<int64_t>(interleaved, 1)};
  if (!suits_tiles(a)) return pass;
  require(room_for_cuts >= 0, "scratch is too small");
  pass.has_tiles = true;
  // If even the most tiles that the pattern could have would pay, no window asks.
  const int cost = tile_cost(a, pattern, columns);
  pass.tile_cost = pattern.indices.size[0] < cost * pattern.tile_indices.size[0] ? cost : 0;
  pass.has_rows = !pattern.all_tiled || pass.tile_cost > 0;
  const int64_t row_bytes = std::max<int64_t>(head_size(a) * a.query.itemsize, 1);
  pass.together = Divisor(std::min(ceil_div(Tuning::kLineBytes, row_bytes), pass.interleaved));
  pass.by_windows = Divisor(pattern.windows());

  const int64_t longest = ceil_div(columns, kTileSide) * groups.members;
  const int64_t useful =
      useful_cuts(a.examples, a.query.size[0], pattern.tile_indices.size[0], longest);
  const int64_t cuts = std::min(useful, room_for_cuts) / groups.count;
  pass.cuts = cuts > 1 ? cuts : 0;
  pass.by_cuts = Divisor(pass.cuts);
  pass.min_step =
      ceil_div(least_step(all_windows(a.examples, a.query.size[0]), longest), groups.members);
  return pass;
}

Pass plan_query_pass(const Attention& a, int64_t room_for_cuts) {
  const Groups singles = Groups::singles(a.examples);
  return plan_pass(a, a.rows, a.key.size[0], singles, a.interleaved, room_for_cuts);
}

Pass plan_key_pass(const Attention& a, const AttentionGradients& g, int64_t room_for_cuts) {
  const int64_t key_heads = a.key.stride[0] / std::max<int64_t>(a.key.size[1], 1);
  return plan_pass(a, g.columns, a.query.size[0], g.key_groups, key_heads, room_for_cuts);
}

// Takes so many bytes for each example from the front of `scratch`.
char* take(Scratch& scratch, const Attention& a, int64_t example_bytes) {
  const int64_t bytes = a.examples * example_bytes;
  require(scratch.bytes >= bytes, "scratch is too small");
  scratch = {scratch.data + bytes, scratch.bytes - bytes};
  return scratch.data - bytes;
}

EntryValues take_entries(Scratch& scratch, const Attention& a) {
  const int64_t bytes =
      round_up(a.rows.indices.size[0] * std::max<int64_t>(a.query.itemsize, 4), 16);
  return {take(scratch, a, bytes), bytes};
}

// The factors are 0 for masked pairs. The keys' mask still keeps NaN in padding out of the tiles.
void sum_keys(Attention a, EntryValues factors, const Tensor& sums, const Pass& pass,
              cudaStream_t stream) {
  a.query_mask = a.mask = a.query_offset = {};
  a.has_masks = static_cast<bool>(a.key_mask);
  if (pass.has_tiles) sum_keys_by_tiles(a, factors, sums, pass, stream);
  if (pass.has_rows) sum_keys_by_rows(a, factors, sums, pass, stream);
}

Attention transposed(Attention a, const Pattern& columns) {
  std::swap(a.query, a.key);
  std::swap(a.query_mask, a.key_mask);
  a.rows = columns;
  return a;
}

int64_t room_for_cuts(const Attention& a, int64_t bytes, bool is_gradient) {
  if (bytes < kSpareBytes) return -1;
  return (bytes - kSpareBytes) / cut_bytes(tile_width(head_size(a)), is_gradient);
}

// The passes run one after the other, so they share the room for parts.
void assign_scratch(std::initializer_list<Pass*> passes, char* scratch, cudaStream_t stream) {
  uint32_t* words = reinterpret_cast<uint32_t*>(scratch);
  int64_t used = 0;
  for (Pass* pass : passes) {
    if (pass->has_tiles && pass->has_rows) pass->leaves_rows = words + used++;
    pass->arrivals = words + used;
    used += pass->cuts * pass->groups.count;
  }
  for (Pass* pass : passes) pass->parts = scratch + round_up(used * sizeof(uint32_t), 16);
  if (used) check(cudaMemsetAsync(words, 0, used * sizeof(uint32_t), stream));
}

}  // namespace

int64_t attention_scratch_bytes(int64_t examples, int64_t queries, int64_t keys, int dim,
                                int64_t tiles, int64_t entry_bytes, bool is_gradient) {
  // Any number of examples may turn out to share their keys.
  const int64_t longest = is_gradient ? ceil_div(std::max(queries, keys), kTileSide) * examples
                                      : ceil_div(keys, kTileSide);
  const int64_t cuts = useful_cuts(examples, queries, tiles, longest);
  const int64_t for_cuts = ceil_div(cuts * cut_bytes(tile_width(dim), is_gradient), examples);
  const int64_t for_entries = (1 + is_gradient) * round_up(entry_bytes, 16);
  return for_entries + is_gradient * mean_bytes(queries) + kSpareBytes + round_up(for_cuts, 16);
}

void sparse_attention(const Attention& a, const AttentionResults& results, cudaStream_t stream) {
  if (a.examples == 0) return;
  Pass pass = plan_query_pass(a, room_for_cuts(a, a.scratch.bytes, false));
  assign_scratch({&pass}, a.scratch.data, stream);
  if (pass.has_tiles) attend_by_tiles(a, results, pass, stream);
  if (pass.has_rows) attend_by_rows(a, results, pass, stream);
}

void sparse_attention_weights(const Attention& a, const Tensor& weights, cudaStream_t stream) {
  clear(weights, stream);
  if (a.examples == 0) return;
  Scratch scratch = a.scratch;
  const EntryValues logits = take_entries(scratch, a);
  const bool are_few = weights.elements * head_size(a) <= Tuning::kFewProducts;
  Pass pass = are_few ? Pass{} : plan_query_pass(a, room_for_cuts(a, scratch.bytes, false));
  assign_scratch({&pass}, scratch.data, stream);
  if (pass.has_tiles) logits_by_tiles(a, logits, pass, stream);
  if (pass.has_rows) logits_by_entries(a, logits, pass, stream);
  softmax(a, logits, weights, stream);
}

void sparse_attention_weights_grad(const Attention& a, const Tensor& weights,
                                   const AttentionGradients& g, cudaStream_t stream) {
  clear_spare_copies(g.d_key, g.key_groups, stream);
  if (a.examples == 0) return;
  Scratch scratch = a.scratch;
  const EntryValues by_row = take_entries(scratch, a), by_column = take_entries(scratch, a);
  const int64_t room = room_for_cuts(a, scratch.bytes, true);
  Pass queries = plan_query_pass(a, room), keys = g.d_key ? plan_key_pass(a, g, room) : Pass{};
  assign_scratch({&queries, &keys}, scratch.data, stream);

  softmax_gradient(a, weights, g.d_out, by_row, stream);
  if (g.d_query) sum_keys(a, by_row, g.d_query, queries, stream);
  if (!g.d_key) return;
  transpose_entries(a, g.columns, by_row, by_column, stream);
  sum_keys(transposed(a, g.columns), by_column, g.d_key, keys, stream);
}

void sparse_attention_grad(const Attention& a, const AttentionResults& results,
                           const AttentionGradients& g, cudaStream_t stream) {
  clear_spare_copies(g.d_key, g.key_groups, stream);
  clear_spare_copies(g.d_value, g.key_groups, stream);
  if (a.examples == 0) return;
  Scratch scratch = a.scratch;
  take(scratch, a, mean_bytes(a.query.size[0]));
  const int64_t room = room_for_cuts(a, scratch.bytes, true);
  Pass queries = plan_query_pass(a, room), keys = plan_key_pass(a, g, room);
  assign_scratch({&queries, &keys}, scratch.data, stream);

  if (queries.has_tiles) query_gradient_by_tiles(a, results, g, queries, stream);
  if (queries.has_rows) query_gradient_by_rows(a, results, g, queries, stream);
  if (!g.d_key && !g.d_value) return;
  if (keys.has_tiles) key_gradients_by_tiles(a, results, g, keys, stream);
  if (keys.has_rows) key_gradients_by_rows(a, results, g, keys, stream);
}

}  // namespace jax_prune::cuda
