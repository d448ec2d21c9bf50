#include "cuda/rank/tile.cuh"

namespace jax_prune::cuda {
namespace {

// Marks the first of each `group` of layers if any of them is `filled`.
__device__ uint32_t first_of_groups(uint32_t filled, uint32_t group) {
  for (uint32_t distance = 1; distance < group; distance *= 2) filled |= filled >> distance;
  return filled & (group == 2 ? 0x5555 : group == 4 ? 0x1111 : 0x0101);
}

template <class Kind>
__global__ void __launch_bounds__(kTileThreads, Kind::resident_blocks)
    mix(const __grid_constant__ RankTask task, const __grid_constant__ ItemTiles tiles) {
  using T = typename Kind::Element;
  const ItemTile<Kind::size> tile(task, tiles, blockIdx.x);
  fill_unranked<T>(tile, task.out);
  const uint32_t* own_rows = tile.own_rows(task.out);
  if (!__syncthreads_or(tile.has_item)) return;

  const uint32_t features = task.x.width;
  const Matrix<T> weights = tile.template weights<T>().from(tile.first_column);
  BlockProduct<Kind, Adjacent::kTerms, Adjacent::kLines> product;
  tile.for_all_neighbours(task.x, [&](const auto& layers, uint32_t filled, uint32_t first_rank) {
    const int log_bytes = Kind::size == 64 ? log_layer_bytes(features * sizeof(T)) : 7;
    const bool is_narrow = log_bytes < 7;
    if (is_narrow) filled = first_of_groups(filled, 128 >> log_bytes);
    Cursor<T> next(filled, features, tile.split, tiles.splits);
    const auto load_narrow = [&](auto left, auto right) {
      const uint32_t layer = next.layer();
      left.load_side_by_side(matrix_of<T>(task.x), log_bytes,
                             [&](int r, int further) { return layers.rows[layer + further][r]; });
      right.load(weights, [&](int r) {
        const uint32_t byte = r * sizeof(T), other = first_rank + layer + (byte >> log_bytes);
        const uint32_t term = (byte & ((1 << log_bytes) - 1)) / sizeof(T);
        const bool exists = term < features && other <= task.ranks;
        return exists ? tile.first_weight(tile.rank, other) + term : kNoRow;
      });
      next.advance();
    };
    if (is_narrow) return product.add(next.steps, load_narrow, [] {});
    const auto load = [&](auto left, auto right) {
      const uint32_t* neighbours = layers.rows[next.layer()];
      const uint32_t first = tile.first_weight(tile.rank, first_rank + next.layer()) + next.term;
      left.load(matrix_of<T>(task.x).from(next.term), [&](int r) { return neighbours[r]; });
      right.load(weights, [&](int r) { return next.term + r < features ? first + r : kNoRow; });
      next.advance();
    };
    product.add(next.steps, load, [] {});
  });
  const Matrix<T> out = matrix_of<T>(task.out).from(tile.first_column);
  const auto row_at = [&](int r) { return own_rows[r]; };
  if constexpr (Kind::size == 64) {
    if (tiles.splits.value() > 1)
      return product.store_sum_of_cluster(out, row_at, tile.split, tiles.splits.value());
  }
  product.store(out, row_at);
}

}  // namespace

void mix_neighbours(const RankTask& task, cudaStream_t stream) {
  visit_product(task.dtype, task.full_precision, task.tile_size, [&]<class Kind>(Kind) {
    const int splits = task.splits > 1 ? std::min(task.splits, max_cluster_blocks(mix<Kind>)) : 1;
    const ItemTiles tiles(task, task.out.width, splits);
    launch(mix<Kind>, product_grid(task, tiles.blocks, splits), stream, task, tiles);
  });
}

}  // namespace jax_prune::cuda
