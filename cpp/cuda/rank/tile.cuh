// For the result and the gradient for x, a block takes a tile of items with one own rank and a band
// of columns. It multiplies once for each rank among the items' neighbours.
#pragma once

#include "cuda/common/block_product.cuh"
#include "cuda/rank/window.cuh"

namespace jax_prune::cuda {

struct ItemTiles {
  Divisor splits, bands, window_tiles, tiles;
  int64_t blocks;

  ItemTiles(const RankTask& task, uint32_t columns, int splits)
      : splits(splits),
        bands(ceil_div(columns, task.tile_size)),
        window_tiles(task.window > task.tile_size
                         ? most_tiles(task.window, task.ranks + 1, task.tile_size)
                         : task.ranks + 1),
        tiles(task.sorted.items ? task.sorted.tile_count
                                : ceil_div(task.length, task.window) * window_tiles.value()),
        blocks(task.lists.count * tiles.value() * ceil_div(columns, task.tile_size) * splits) {}
};

// Whether the card has the shared memory for large tiles, or for small ones in a deep pipeline.
inline bool has_ample_shared_memory() {
  constexpr int kListBytes = 10 * 1024;
  return product_shared_bytes(128) + kListBytes <= max_shared_bytes();
}

inline Grid product_grid(const RankTask& task, int64_t blocks, int cluster_blocks = 1) {
  const bool is_deep = task.tile_size == 64 && cluster_blocks == 1 &&
                       blocks <= 2 * multiprocessors() && has_ample_shared_memory();
  const int bytes = product_shared_bytes(task.tile_size, is_deep ? kDeepStages : kPlainStages);
  return {blocks, kTileThreads, bytes, cluster_blocks};
}

// Row numbers in shared memory. A tile has its neighbours here, in a layer for each rank.
template <int kSize>
struct Layers {
  static constexpr int kCount = 16;

  uint32_t rows[kCount][kSize];

  __device__ static Layers& of_block() {
    __shared__ Layers layers;
    return layers;
  }
};

// For the result, narrow rows of several layers share a step. Each has 2^this of its 128 bytes.
HOST_DEVICE int log_layer_bytes(uint32_t row_bytes) {
  return row_bytes <= 16 ? 4 : row_bytes <= 32 ? 5 : row_bytes <= 64 ? 6 : 7;
}

// Walks through the layers that hold any neighbour, and through each in steps.
template <class T>
struct Cursor {
  uint32_t layers, terms, term = 0, steps;

  // Takes one of `splits` even parts of the steps.
  __device__ Cursor(uint32_t filled, uint32_t terms, uint32_t split, const Divisor& splits)
      : layers(filled), terms(terms) {
    const uint32_t layer_steps = ceil_div(terms, kStepTerms<T>), all = __popc(layers) * layer_steps;
    uint32_t skipped = all * split / splits;
    steps = all * (split + 1) / splits - skipped;
    for (; skipped > 0 && skipped >= layer_steps; skipped -= layer_steps) layers &= layers - 1;
    term = skipped * kStepTerms<T>;
  }

  __device__ int layer() const { return __ffs(layers) - 1; }
  __device__ bool ends_layer() const { return term + kStepTerms<T> >= terms; }

  __device__ void advance() {
    if (ends_layer()) layers &= layers - 1;
    term = ends_layer() ? 0 : term + kStepTerms<T>;
  }
};

// The first kSize threads have one of the tile's places each.
template <int kSize>
struct ItemTile {
  const RankTask& task;
  uint32_t split, list, first_column, rank;
  bool has_item;                   // to multiply for
  bool has_unranked_item, is_bad;  // one without a rank, or with a bad pair
  Item item;

  __device__ ItemTile(const RankTask& task, const ItemTiles& blocks, uint32_t block)
      : task(task), split(block % blocks.splits) {
    block = block / blocks.splits;
    list = block / blocks.bands / blocks.tiles;
    first_column = block % blocks.bands * kSize;
    const uint32_t number = block / blocks.bands % blocks.tiles;
    uint32_t place = kNoRow;
    if (task.sorted.items) {
      const Span span = task.sorted.tiles[block / blocks.bands];
      rank = span.rank;
      if (span.begin + threadIdx.x < span.end) place = span.begin + threadIdx.x;
    } else {
      const uint32_t begin = number / blocks.window_tiles * task.window;
      const uint32_t size = min(task.window, task.length - begin);
      Member member{number % blocks.window_tiles, threadIdx.x};
      if (task.window > kSize) member = group_window<kSize>(task, list, begin, size, member.rank);
      rank = member.rank;
      if (member.place < size) place = begin + member.place;
    }
    item = Item(task, place != kNoRow ? listed_item(task, list, place) : 0);
    // Sorting has put the items with a bad pair in class 0.
    const bool is_known = task.sorted.items && rank != 0;
    is_bad = !is_known && place != kNoRow && item.is_bad(task);
    const bool is_own =
        place != kNoRow && (task.sorted.items || class_of(task, item.own_rank()) == rank);
    has_item = is_own && rank != 0 && !is_bad;
    has_unranked_item = is_own && !has_item;
  }

  // Where the items lie in `rows`. Other threads may read this after a barrier.
  __device__ const uint32_t* own_rows(const StackedRows& rows) const {
    __shared__ uint32_t numbers[kSize];
    if (threadIdx.x < kSize) numbers[threadIdx.x] = has_item ? item.row_in(rows) : kNoRow;
    return numbers;
  }

  template <class T>
  __device__ Matrix<T> weights() const {
    return {task.kernels.of<T>(task.lists.first_example(list)), task.out.width};
  }

  // The first row of `weights` for a pair of ranks.
  __device__ uint32_t first_weight(uint32_t own_rank, uint32_t other_rank) const {
    return ((own_rank - 1) * task.ranks + other_rank - 1) * task.x.width;
  }

  // Calls `use(layers, filled, first_rank)` until all neighbours have been in a layer, as rows of
  // `rows`. A rank that an item repeats comes again. `use` must end with a barrier.
  template <class Use>
  __device__ void for_all_neighbours(const StackedRows& rows, Use use) const {
    constexpr uint32_t kCount = Layers<kSize>::kCount, kRepeats = 1 << kCount;
    auto& layers = Layers<kSize>::of_block();
    __shared__ uint4 by_warp;
    const uint32_t first_row = rows.first(item.example);
    for (uint32_t first = 0, repeat = 0; first < task.ranks;) {
      if (threadIdx.x < kSize) {
#pragma unroll
        for (auto& layer : layers.rows) layer[threadIdx.x] = kNoRow;
      }
      uint32_t filled = 0, seen = 0, next_rank = item.rank(0), next_row = item.neighbour(0);
#pragma unroll 1
      for (uint32_t slot = 0; has_item && slot < task.ranks; ++slot) {
        const uint32_t layer = next_rank - (first + 1), row = next_row;
        if (slot + 1 < task.ranks)
          next_rank = item.rank(slot + 1), next_row = item.neighbour(slot + 1);
        if (layer >= kCount) continue;
        const uint32_t earlier = seen >> layer & 1 ? item.equal_ranks_before(slot) : 0;
        seen |= 1 << layer;
        if (earlier == repeat) layers.rows[layer][threadIdx.x] = first_row + row;
        filled |= earlier == repeat ? 1 << layer : earlier > repeat ? kRepeats : 0;
      }
      filled = __reduce_or_sync(kAllLanes, filled);
      if (lane() == 0) (&by_warp.x)[threadIdx.x / kWarpSize] = filled;
      __syncthreads();
      filled = by_warp.x | by_warp.y | by_warp.z | by_warp.w;
      use(layers, filled % kRepeats, first + 1);
      repeat = filled & kRepeats ? repeat + 1 : 0;
      if (repeat == 0) first += kCount;
    }
  }
};

// Items without a rank get zeros, and those with a bad pair NaN.
template <class T, int kSize>
__device__ void fill_unranked(const ItemTile<kSize>& tile, const StackedRows& to) {
  uint32_t lanes = __ballot_sync(kAllLanes, tile.has_unranked_item);
  if (tile.split > 0 || !lanes) return;
  const uint32_t own_row = tile.item.row_in(to);
  const uint32_t end = min(tile.first_column + kSize, to.width);
  for (; lanes; lanes &= lanes - 1) {
    const int owner = __ffs(lanes) - 1;
    T* row = matrix_of<T>(to).at(__shfl_sync(kAllLanes, own_row, owner), 0);
    const T value = static_cast<T>(__shfl_sync(kAllLanes, tile.is_bad ? NAN : 0.f, owner));
    for (uint32_t c = tile.first_column + lane(); c < end; c += kWarpSize) row[c] = value;
  }
}

}  // namespace jax_prune::cuda
