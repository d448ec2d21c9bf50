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
constexpr Costs kSmallTile{5.0, 0.48, 0.67, 0.25, 4}, kLargeTile{6.4, 0.41, 3.6, 0.58, 2};
constexpr double kStartCostPerRank = 0.25, kSplitCostPerBlock = 0.003;
constexpr double kSortCost = 5, kSortCostPerRank = 0.19;
// What grouping adds to a block's start, and to that for each place of its window.
constexpr double kGroupingCost = 0.8, kGroupingCostPerPlace = 0.001, kBusyShareOfGrouping = 0.38;
constexpr double kStepShareOfCopy = 0.1;  // for each further copy that 16 bytes of a factor take
// Unsorted, the kernel's gradient passes over all items for each own rank.
constexpr double kStepShareOfPassing = 0.5;
// It reads so many items at once, and then waits this long for each slot of a further one.
constexpr int64_t kPassedAtOnce = 512;
constexpr double kPassingCostPerSlot = 0.002;

// Tiles lose up to so many items, and so many products if every slot holds a pair.
constexpr int64_t kFewItems = 600, kFewProducts = 3'000'000;

struct Cut {
  int tile_size, splits;
  bool sorts;
  int window = tile_size;
};

// The products of one launch: for each item and rank, `terms` into `columns`, and perhaps the outer
// products of the kernel's gradient.
struct Work {
  int64_t terms, columns;
  bool has_outer_products;
  int ranks_in_small_step = 1;
  int64_t least_share = 0;  // of the items, for a block of outer products
};

double estimate(const RankTask& task, Work work, int itemsize, Cut cut, int processors) {
  Costs costs = cut.tile_size == 64 ? kSmallTile : kLargeTile;
  const auto further_copies = [&](int64_t width) {
    return kVectorBytes / std::gcd(width * itemsize, kVectorBytes) - 1;
  };
  const double slowdown =
      1 + kStepShareOfCopy * (further_copies(task.x.width) + further_copies(task.out.width));
  costs.start += task.ranks * kStartCostPerRank;
  costs.step *= slowdown;
  costs.busy_step *= slowdown;
  const int64_t ranks = task.ranks, size = cut.tile_size, terms = 128 / itemsize;
  const int64_t lists = task.lists.count, window = cut.sorts ? task.length : cut.window;
  // The last tile of each rank is half empty.
  const int64_t tiles =
      ceil_div(task.length, window) * std::max(ceil_div(window, size) + ranks / 2, ranks);
  const int64_t blocks = lists * ceil_div(work.columns, size) * cut.splits * tiles;
  if (cut.window > size) {
    const double grouping = kGroupingCost + window * kGroupingCostPerPlace;
    costs.start += grouping;
    costs.busy_start += grouping * kBusyShareOfGrouping;
  }
  const int64_t groups = ceil_div(ranks, size == 64 ? work.ranks_in_small_step : 1);
  const int64_t steps = ceil_div(groups * ceil_div(work.terms, terms), cut.splits);
  const int64_t passed = cut.sorts ? 0 : work.least_share - kPassedAtOnce;
  const double waiting = std::max(
      ceil_div(blocks, processors * costs.resident_blocks) * (costs.start + steps * costs.step),
      costs.start + passed * ranks * kPassingCostPerSlot);
  double busy = ceil_div(blocks, processors) * (costs.busy_start + steps * costs.busy_step);
  if (work.has_outer_products) {
    const double pair_steps =
        ceil_div(task.length, terms) * (cut.sorts ? 1 : 1 + ranks * kStepShareOfPassing);
    busy += (pair_steps * costs.busy_step + ranks * costs.busy_start) * ranks * lists *
            ceil_div(task.x.width, size) * ceil_div(task.out.width, size) / processors;
  }
  return std::hypot(waiting, busy) + cut.sorts * (kSortCost + ranks * kSortCostPerRank) +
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
  const auto consider_orders = [&](int tile_size, int splits) {
    for (const bool sorts : {false, true}) consider({tile_size, splits, sorts});
    if (task.ranks >= kMaxGroupedClasses) return;
    for (int most = kMaxWindow; most >= 2 * tile_size; most /= 2) {
      const int window = ceil_div(task.length, ceil_div(task.length, most));
      consider({tile_size, splits, false, std::max(window, tile_size)});
    }
  };
  for (int splits = 1; splits <= kMaxClusterBlocks; ++splits) consider_orders(64, splits);
  if (fits_large) consider_orders(128, 1);
  return fastest;
}

RankTask describe(const RankAttention& p, const Tensor& out, const Groups& lists) {
  check_sizes(p);
  const int64_t items = p.x.size[0], ranks = p.kernel.size[0];
  return {.dtype = p.x.dtype,
          .full_precision = p.full_precision,
          .ranks = static_cast<uint32_t>(ranks),
          .items = Divisor(items),
          .table = StackedRows(p.rank_offset),
          .x = StackedRows(p.x),
          .out = StackedRows(out),
          .kernels = Kernels(p.kernel),
          .lists = {lists.count, BatchMap32(lists.first), BatchMap32(lists.member_offset)},
          .length = static_cast<uint32_t>(lists.members * items)};
}

bool are_few(const RankAttention& p) {
  const int64_t items = p.examples * p.x.size[0], ranks = p.kernel.size[0];
  return items <= kFewItems && p.kernel.elements > 0 && ranks <= kMaxFewRanks &&
         items * ranks * p.kernel.size[2] <= kFewProducts;
}

// May sort the items, into the front of `scratch`.
void cut_into_tiles(RankTask& task, Work work, int itemsize, bool checks_pairs, Scratch& scratch,
                    cudaStream_t stream) {
  const Cut cut = fastest_cut(task, work, itemsize);
  task.tile_size = cut.tile_size;
  task.splits = cut.splits;
  task.window = cut.window;
  // Blocks that share a tile of a gradient add their parts with atomics.
  if (cut.sorts) sort_items(task, checks_pairs && cut.splits == 1, scratch, stream);
}

}  // namespace

void rank_attention(const RankAttention& p, const Tensor& out, cudaStream_t stream) {
  if (out.elements == 0) return;
  RankTask task = describe(p, out, p.kernel_groups);
  if (are_few(p)) return mix_few_items(task, p.examples, stream);
  Scratch scratch = p.scratch;
  const Work work{p.x.size[1], p.outputs, false,
                  128 >> log_layer_bytes(p.x.size[1] * p.x.itemsize)};
  cut_into_tiles(task, work, p.x.itemsize, false, scratch, stream);
  mix_neighbours(task, stream);
}

void rank_attention_grad(const RankAttention& p, const RankGradients& g, cudaStream_t stream) {
  if (p.x.elements == 0 || p.kernel.elements == 0) {
    clear(g.d_x, stream);
    return clear(g.d_kernel, stream);
  }
  if (g.d_kernel) clear_spare_copies(g.d_kernel, g.d_kernel_groups, stream);
  const Groups& lists = g.lists(p);
  RankTask task = describe(p, g.d_out, lists);
  if (are_few(p) && p.x.size[0] * task.ranks <= kMaxFewPairs &&
      (!g.d_kernel || lists.members == 1)) {
    return differentiate_few_items(task, p.examples, g.d_x, g.d_kernel, stream);
  }
  Scratch scratch = p.scratch;
  void* d_x_sums = p.x.itemsize < 4 ? scratch.take<float>(g.d_x.elements) : g.d_x.data;
  require(scratch.bytes >= 0, "too little scratch space");
  Work work{p.outputs, g.d_x ? p.x.size[1] : 0, static_cast<bool>(g.d_kernel)};
  if (g.d_kernel) {  // each share of a list needs room for its sums
    const int64_t pairs = int64_t{task.ranks} * task.ranks;
    const int64_t share_bytes = lists.count * pairs * p.kernel.size[2] * std::max(p.x.itemsize, 4);
    work.least_share = task.length / std::max<int64_t>(scratch.bytes / share_bytes, 1);
  }
  cut_into_tiles(task, work, p.x.itemsize, true, scratch, stream);
  sum_gradients(task, g.d_x, d_x_sums, g.d_kernel, scratch, stream);
}

}  // namespace jax_prune::cuda
