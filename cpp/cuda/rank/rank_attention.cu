// Chooses how to cut the work into blocks, by an estimate of its time.
#include <cmath>
#include <numeric>

#include "cuda/rank/tile.cuh"

namespace jax_prune::cuda {
namespace {

// Microseconds on an H100, for a block with a small or a large tile.
struct Costs {
  double start, step;            // as long as it takes
  double busy_start, busy_step;  // as long as it keeps its multiprocessor from other blocks
  int resident_blocks;
};
constexpr Costs kSmallTile{2.5, 0.38, 1.0, 0.19, 4}, kLargeTile{3.5, 0.55, 2.2, 0.5, 2};
constexpr double kSortCost = 6, kSplitCostPerBlock = 0.008;
constexpr double kStepShareOfCopy = 0.15;  // for each further copy that 16 bytes of a factor take

struct Cut {
  int tile_size, splits;
  bool sorts;
};

// The products of one launch: for each item and rank, `terms` into `columns`, and perhaps the outer
// products of the kernel's gradient.
struct Work {
  int64_t terms, columns;
  bool has_outer_products;
  int ranks_in_small_step = 1;
};

double estimate(const RankTask& task, Work work, int itemsize, Cut cut, int processors) {
  Costs costs = cut.tile_size == 64 ? kSmallTile : kLargeTile;
  const auto further_copies = [&](int64_t width) {
    return kVectorBytes / std::gcd(width * itemsize, kVectorBytes) - 1;
  };
  const double slowdown =
      1 + kStepShareOfCopy * (further_copies(task.x.width) + further_copies(task.out.width));
  costs.step *= slowdown;
  costs.busy_step *= slowdown;
  const int64_t ranks = task.ranks, size = cut.tile_size, terms = 128 / itemsize;
  const int64_t tiles = ceil_div(task.length, size), lists = task.lists.count;
  const int64_t blocks = lists * ceil_div(work.columns, size) * cut.splits *
                         (cut.sorts ? tiles + (ranks - 1) / 2 : tiles * ranks);
  const int64_t groups = ceil_div(ranks, size == 64 ? work.ranks_in_small_step : 1);
  const int64_t steps = ceil_div(groups * ceil_div(work.terms, terms), cut.splits);
  const double waiting =
      ceil_div(blocks, processors * costs.resident_blocks) * (costs.start + steps * costs.step);
  double busy = ceil_div(blocks, processors) * (costs.busy_start + steps * costs.busy_step);
  if (work.has_outer_products) {
    // Unsorted, each own rank passes over all items, at about a quarter of the cost of a step.
    const double pair_steps = ceil_div(task.length, terms) * (cut.sorts ? 1 : 1 + ranks / 4.);
    busy += (pair_steps * costs.busy_step + ranks * costs.busy_start) * ranks * lists *
            ceil_div(task.x.width, size) * ceil_div(task.out.width, size) / processors;
  }
  return std::hypot(waiting, busy) + cut.sorts * kSortCost +
         (cut.splits > 1) * blocks * kSplitCostPerBlock;
}

Cut fastest_cut(const RankTask& task, Work work, int itemsize) {
  const bool fits_large = itemsize < 8 && has_ample_shared_memory();
  const int processors = multiprocessors();
  Cut fastest;
  double least = INFINITY;
  const auto consider = [&](Cut cut) {
    const double time = estimate(task, work, itemsize, cut, processors);
    if (time < least) least = time, fastest = cut;
  };
  for (const bool sorts : {false, true}) {
    for (int splits = 1; splits <= kMaxClusterBlocks; ++splits) consider({64, splits, sorts});
    if (fits_large) consider({128, 1, sorts});
  }
  return fastest;
}

// May sort the items, into the front of `scratch`.
RankTask plan(const RankAttention& p, const Tensor& out, const Groups& lists, Work work,
              bool checks_pairs, Scratch& scratch, cudaStream_t stream) {
  const int64_t items = p.x.size[0], features = p.x.size[1], ranks = p.kernel.size[0];
  require(p.examples * items <= INT32_MAX, "all examples together may hold 2^31 - 1 items");
  require(std::max(features, p.outputs) * 8 <= INT32_MAX && ranks * ranks * features <= INT32_MAX,
          "the kernel's axes are too long");
  RankTask task{.dtype = p.x.dtype,
                .full_precision = p.full_precision,
                .ranks = static_cast<uint32_t>(ranks),
                .items = Divisor(items),
                .table = Rows(p.rank_offset),
                .x = Rows(p.x),
                .out = Rows(out),
                .kernels = Kernels(p.kernel),
                .lists = {lists.count, SmallMap(lists.first), SmallMap(lists.member_offset)},
                .length = static_cast<uint32_t>(lists.members * items)};

  const Cut cut = fastest_cut(task, work, p.x.itemsize);
  task.tile_size = cut.tile_size;
  task.splits = cut.splits;
  // Blocks that share a tile of a gradient add their parts with atomics.
  if (cut.sorts) sort_items(task, checks_pairs && cut.splits == 1, scratch, stream);
  return task;
}

}  // namespace

void rank_attention(const RankAttention& p, const Tensor& out, cudaStream_t stream) {
  if (out.elements == 0) return;
  Scratch scratch = p.scratch;
  const Work work{p.x.size[1], p.outputs, false,
                  128 >> log_layer_bytes(p.x.size[1] * p.x.itemsize)};
  mix_neighbours(plan(p, out, p.kernel_groups, work, false, scratch, stream), stream);
}

void rank_attention_grad(const RankAttention& p, const RankGradients& g, cudaStream_t stream) {
  if (p.x.elements == 0 || p.kernel.elements == 0) {
    clear(g.d_x, stream);
    return clear(g.d_kernel, stream);
  }
  if (g.d_kernel) clear_spare_copies(g.d_kernel, g.d_kernel_groups, stream);
  Scratch scratch = p.scratch;
  void* d_x_sums = p.x.itemsize < 4 ? scratch.take<float>(g.d_x.elements) : g.d_x.data;
  require(scratch.bytes >= 0, "too little scratch space");
  // Examples that add to one gradient of the kernel also share the kernel.
  const Groups& lists = g.d_kernel ? g.d_kernel_groups : p.kernel_groups;
  const Work work{p.outputs, g.d_x ? p.x.size[1] : 0, static_cast<bool>(g.d_kernel)};
  const RankTask task = plan(p, g.d_out, lists, work, true, scratch, stream);
  sum_gradients(task, g.d_x, d_x_sums, g.d_kernel, scratch, stream);
}

}  // namespace jax_prune::cuda
