// Chooses the size of tiles, and whether to sort the items first.
#include "cuda/common/block_product.cuh"
#include "cuda/rank/plan.h"

namespace jax_prune::cuda {
namespace {

// Measured on an H100, in steps of a small tile on each multiprocessor.
struct Tuning {
  static constexpr double kStepsToSort = 24, kStepsToStartTile = 6;
  static constexpr double kLargeStep = 2.3;  // it does the work of four small ones
};

// The products of one launch: for each item and rank, `terms` into `columns`, and perhaps the outer
// products of the kernel's gradient.
struct Work {
  int64_t terms, columns;
  bool has_outer_products;
};

double steps_for(const RankTask& task, Work work, int itemsize, int size, bool is_sorted) {
  const int64_t ranks = task.ranks, tiles = ceil_div(task.length, size), terms = 128 / itemsize;
  const int64_t blocks = task.lists.count * ceil_div(work.columns, size) *
                         (is_sorted ? tiles + (ranks - 1) / 2 : tiles * ranks);
  double steps = ceil_div(blocks, multiprocessors()) *
                 (ranks * ceil_div(work.terms, terms) + Tuning::kStepsToStartTile);
  if (work.has_outer_products) {
    // Unsorted, each own rank passes over all items, at about a quarter of the cost of a step.
    const double pair_steps = ceil_div(task.length, terms) * (is_sorted ? 1 : 1 + ranks / 4.);
    steps += (pair_steps + ranks * Tuning::kStepsToStartTile) * ranks * task.lists.count *
             ceil_div(task.x.width, size) * ceil_div(task.out.width, size) / multiprocessors();
  }
  return steps * (size == 64 ? 1 : Tuning::kLargeStep) + is_sorted * Tuning::kStepsToSort;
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
                .kernel = p.kernel,
                .lists = lists,
                .length = static_cast<uint32_t>(lists.members * items)};

  const auto steps = [&](int size, bool sorts) {
    return steps_for(task, work, p.x.itemsize, size, sorts);
  };
  bool sorts = steps(64, true) < steps(64, false);
  if (getenv("S")) sorts = atoi(getenv("S"));  // TUNE
  constexpr int kListBytes = 10 * 1024;
  const bool fits_large =
      p.x.itemsize < 8 && product_shared_bytes(128) + kListBytes <= max_shared_bytes();
  task.tile_size = fits_large && steps(128, sorts) < steps(64, sorts) ? 128 : 64;
  if (getenv("TS")) task.tile_size = atoi(getenv("TS"));                        // TUNE
  if (sorts) sort_items(task, checks_pairs && !getenv("NM"), scratch, stream);  // TUNE
  return task;
}

}  // namespace

void rank_attention(const RankAttention& p, const Tensor& out, cudaStream_t stream) {
  if (out.elements == 0) return;
  Scratch scratch = p.scratch;
  const Work work{p.x.size[1], p.outputs, false};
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
