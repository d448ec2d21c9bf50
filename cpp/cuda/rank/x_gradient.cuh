// Where pairs are mutual, an item gathers its gradient as it gathered its result. Otherwise it may
// be the neighbour of any others, which add to its sums with atomics.
#pragma once

#include "cuda/rank/tile.cuh"

namespace jax_prune::cuda {

struct XGradient {
  StackedRows rows;
  char* sums;  // laid out as `rows`
  ItemTiles tiles;
};

template <class S, int N>
__device__ void add_first(Vector<S, N> run, S* to, int count) {
#if __CUDA_ARCH__ >= 900
  if constexpr (std::is_same_v<S, float>) {
    if (count >= N && run.fits(to)) {
      atomicAdd(reinterpret_cast<float4*>(to), bit_cast<float4>(run));
      return;
    }
  }
#endif
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < count) atomicAdd(to + i, run[i]);
  }
}

template <class Kind>
__device__ void find_x_gradient(const RankTask& task, const XGradient& d_x, uint32_t block) {
  using T = typename Kind::Element;
  const ItemTile<Kind::size> tile(task, d_x.tiles, block);
  const bool gathers = has_mutual_pairs(task, tile.list);
  if (gathers) fill_unranked<T>(tile, d_x.rows);
  const uint32_t* own_rows = tile.own_rows(gathers ? d_x.rows : task.out);
  if (!__syncthreads_or(tile.has_item)) return;

  const Matrix<T> weights = tile.template weights<T>();
  const auto sums = Matrix<Sum<T>>(d_x.sums, task.x.width).from(tile.first_column);
  BlockProduct<Kind, Adjacent::kTerms, Adjacent::kTerms> product;
  const auto add_layers = [&](const auto& layers, uint32_t filled, uint32_t first_rank) {
    Cursor<T> next(filled, task.out.width, tile.split, d_x.tiles.splits), added = next;
    const auto load = [&](auto left, auto right) {
      const uint32_t* neighbours = layers.rows[next.layer()];
      const uint32_t other = first_rank + next.layer();
      const uint32_t first = tile.first_column + (gathers ? tile.first_weight(other, tile.rank)
                                                          : tile.first_weight(tile.rank, other));
      // A row of the product that has no neighbour is not scattered, so it may hold anything.
      const uint32_t* rows = gathers ? neighbours : own_rows;
      left.load(matrix_of<T>(task.out).from(next.term), [&](int r) { return rows[r]; });
      right.load(weights.from(next.term),
                 [&](int r) { return r < sums.width() ? first + r : kNoRow; });
      next.advance();
    };
    product.add(next.steps, load, [&] {
      if (!gathers && (--added.steps == 0 || added.ends_layer())) {
        product.write([&](int r) {
          const uint32_t neighbour = layers.rows[added.layer()][r];
          Sum<T>* row = sums.at(neighbour, 0);
          const int width = neighbour == kNoRow ? 0 : sums.width();
          return [=](int column, auto run) { add_first(run, row + column, width - column); };
        });
        product.clear();
      }
      added.advance();
    });
  };
  tile.for_all_neighbours(gathers ? task.out : d_x.rows, add_layers);
  if (!gathers) return;
  product.store(matrix_of<T>(d_x.rows).from(tile.first_column), [&](int r) { return own_rows[r]; });
}

// The elements of the gradient in runs of four, `rows` of a list's items to a block.
struct RunBlocks {
  static constexpr int kThreads = 256, kMostBlocks = 1024;

  Divisor row_runs, list_blocks;
  uint32_t rows;

  explicit RunBlocks(const RankTask& task) : row_runs(ceil_div(task.x.width, 4)) {
    const int64_t even_share = ceil_div(task.length, ceil_div(kMostBlocks, task.lists.count));
    rows = std::max<int64_t>(even_share, ceil_div(kThreads, row_runs.value()));
    list_blocks = Divisor(ceil_div(task.length, rows));
  }
};

// Before the atomics, clears the sums. After them, rounds the sums to T.
template <class T, bool kClears>
__global__ void __launch_bounds__(RunBlocks::kThreads)
    pass_over_sums(const __grid_constant__ RankTask task, const __grid_constant__ XGradient d_x,
                   RunBlocks blocks) {
  const uint32_t list = blockIdx.x / blocks.list_blocks, width = task.x.width;
  if (has_mutual_pairs(task, list)) return;
  const uint32_t first = blockIdx.x % blocks.list_blocks * blocks.rows;
  const uint32_t runs = min(blocks.rows, task.length - first) * blocks.row_runs.value();
#pragma unroll 2
  for (uint32_t run = threadIdx.x; run < runs; run += RunBlocks::kThreads) {
    const uint32_t column = run % blocks.row_runs * 4;
    const int64_t at =
        int64_t{unsorted_item(task, list, first + run / blocks.row_runs)} * width + column;
    Sum<T>* sums = reinterpret_cast<Sum<T>*>(d_x.sums) + at;
    if constexpr (kClears) {
      Vector<Sum<T>, 4>{}.store_first(sums, width - column);
    } else {
      const auto loaded = Packed<Sum<T>, 4>::load_first(sums, width - column);
      convert<T>(loaded).store_first(reinterpret_cast<T*>(d_x.rows.data) + at, width - column);
    }
  }
}

}  // namespace jax_prune::cuda
