// Chooses the size of tiles, and whether to sort the items first.
#include "cuda/common/block_product.cuh"
#include "cuda/rank/plan.h"

namespace jax_prune::cuda {
namespace {

// Measured on an H100, in steps of a small tile on each multiprocessor.
struct Tuning {
  static constexpr int kStepsToSort = 24, kStepsToStartTile = 6;
};

RankTask make_task(const RankAttention& p, const Tensor& out, const Groups& lists) {
  const int64_t items = p.x.size[0], ranks = p.kernel.size[0];
  require(p.examples * items <= INT32_MAX, "all examples together may hold 2^31 - 1 items");
  require(std::max(p.x.size[1], p.outputs) * 8 <= INT32_MAX && ranks * ranks * p.x.size[1] <= INT32_MAX,
          "the kernel's axes are too long");
  constexpr int kListBytes = 10 * 1024;
  const bool has_large_tiles = p.x.itemsize < 8 && product_shared_bytes(128) + kListBytes <= max_shared_bytes();
  return {p.x.dtype, p.full_precision, static_cast<uint32_t>(ranks), Divisor(items),
          Rows(p.rank_offset), Rows(p.x), Rows(out), p.kernel, lists,
          static_cast<uint32_t>(lists.members * items), has_large_tiles};
}

// For a product of `terms` for each neighbour, into `columns`.
void plan_tiles(RankTask& task, int64_t terms, int64_t columns, int itemsize, Scratch& scratch,
                cudaStream_t stream) {
  const auto blocks = [&](int size, bool is_sorted) {
    const int64_t tiles = ceil_div(task.length, size), ranks = task.ranks;
    return task.lists.count * ceil_div(columns, size) *
           (is_sorted ? tiles + (ranks - 1) / 2 : tiles * ranks);
  };
  const int64_t steps = task.ranks * ceil_div(terms * itemsize, 128) + Tuning::kStepsToStartTile;
  const int64_t spared = ceil_div(blocks(64, false), multiprocessors()) - ceil_div(blocks(64, true), multiprocessors());
  bool sorts = spared * steps > Tuning::kStepsToSort;
  if (getenv("S")) sorts = atoi(getenv("S")); //TUNE
  task.tile_size = faster_tile_size(task, [&](int size) { return blocks(size, sorts); }, multiprocessors());
  if (getenv("TS")) task.tile_size = atoi(getenv("TS")); //TUNE
  if (sorts) sort_items(task, scratch, stream);
}

}  // namespace

void rank_attention(const RankAttention& p, const Tensor& out, cudaStream_t stream) {
  if (out.elements == 0) return;
  RankTask task = make_task(p, out, p.kernel_groups);
  Scratch scratch = p.scratch;
  plan_tiles(task, p.x.size[1], p.outputs, p.x.itemsize, scratch, stream);
  mix_neighbours(task, stream);
}

void rank_attention_grad(const RankAttention& p, const RankGradients& g, cudaStream_t stream) {
  if (p.x.elements == 0 || p.kernel.elements == 0) {
    clear(g.d_x, stream);
    return clear(g.d_kernel, stream);
  }
  Scratch scratch;
  const auto plan_for = [&](const Groups& lists) {
    RankTask task = make_task(p, g.d_out, lists);
    scratch = p.scratch;
    plan_tiles(task, p.outputs, p.x.size[1], p.x.itemsize, scratch, stream);
    return task;
  };
  RankTask task = plan_for(g.d_kernel ? g.d_kernel_groups : p.kernel_groups);
  if (g.d_kernel) {
    clear_spare_copies(g.d_kernel, g.d_kernel_groups, stream);
    sum_outer_products(task, g.d_kernel, scratch, stream);
  }
  if (!g.d_x) return;
  if (task.lists != p.kernel_groups) task = plan_for(p.kernel_groups);
  clear(g.d_x, stream);
  scatter_to_neighbours(task, g.d_x, stream);
}

}  // namespace jax_prune::cuda
