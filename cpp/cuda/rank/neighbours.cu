// The result and the gradient for x. A block takes a tile of items with one own rank and a band of
// columns, and multiplies once for each rank among the items' neighbours.
#include "cuda/common/block_product.cuh"
#include "cuda/rank/item.cuh"

namespace jax_prune::cuda {
namespace {

struct Blocks {
  Divisor bands, tiles, classes;

  Blocks(const RankTask& task, uint32_t columns)
      : bands(ceil_div(columns, task.tile_size)),
        tiles(task.sorted.items ? task.sorted.tile_count
                                : ceil_div(task.length, task.tile_size) * (task.ranks + 1)),
        classes(task.ranks + 1) {}

  Grid grid(const RankTask& task) const {
    return {task.lists.count * tiles.value() * bands.value(), kTileThreads,
            product_shared_bytes(task.tile_size)};
  }
};

// The neighbours of a tile's items, in a layer for each of some consecutive ranks.
template <int kSize>
struct Layers {
  static constexpr int kCount = 16;

  uint32_t rows[kCount][kSize];
};

// Walks through the layers that hold any neighbour, and through each in steps.
template <class T>
struct Cursor {
  uint32_t layers, terms, term = 0;

  __device__ uint32_t steps() const { return __popc(layers) * ceil_div(terms, kStepTerms<T>); }
  __device__ int layer() const { return __ffs(layers) - 1; }
  __device__ bool ends_layer() const { return term + kStepTerms<T> >= terms; }

  __device__ void advance() {
    if (ends_layer()) layers &= layers - 1;
    term = ends_layer() ? 0 : term + kStepTerms<T>;
  }
};

// The first kSize threads have one of the tile's places each.
template <int kSize>
struct Tile {
  const RankTask& task;
  uint32_t list, first_column, rank;
  bool has_item;
  Item item;

  __device__ Tile(const RankTask& task, const Blocks& blocks)
      : task(task),
        list(blockIdx.x / blocks.bands / blocks.tiles),
        first_column(blockIdx.x % blocks.bands * kSize) {
    const uint32_t number = blockIdx.x / blocks.bands % blocks.tiles;
    const uint32_t begin = number / blocks.classes * kSize;
    Span span{number % blocks.classes, begin, min(begin + kSize, task.length)};
    if (task.sorted.items) span = task.sorted.tiles[blockIdx.x / blocks.bands];
    rank = span.rank;
    has_item = span.begin + threadIdx.x < span.end;
    item = Item(task, has_item ? listed_item(task, list, span.begin + threadIdx.x) : 0);
    if (!task.sorted.items) has_item &= item.sound_rank(task) == rank;
  }

  // Where the items lie in `task.out`. Other threads may read this after a barrier.
  __device__ const uint32_t* own_rows() const {
    __shared__ uint32_t rows[kSize];
    if (threadIdx.x < kSize) rows[threadIdx.x] = has_item ? item.row_in(task.out) : kNoRow;
    return rows;
  }

  template <class T>
  __device__ Matrix<T> weights() const {
    return {task.kernel.example<T>(task.lists.first(list)), task.out.width};
  }

  // Calls `use(layers, filled, first_weight)` until all neighbours have been in a layer, as rows of
  // `rows`. A rank that an item repeats comes again. `use` must end with a barrier.
  template <class Use>
  __device__ void for_all_neighbours(const Rows& rows, Use use) const {
    constexpr uint32_t kCount = Layers<kSize>::kCount, kRepeats = 1 << kCount;
    __shared__ Layers<kSize> layers;
    __shared__ uint4 by_warp;
    const uint32_t first_row = rows.first(item.example);
    for (uint32_t first = 0, repeat = 0; first < task.ranks;) {
      if (threadIdx.x < kSize) {
#pragma unroll
        for (auto& layer : layers.rows) layer[threadIdx.x] = kNoRow;
      }
      uint32_t filled = 0, seen = 0;
#pragma unroll 4
      for (uint32_t slot = 0; has_item && slot < task.ranks; ++slot) {
        const uint32_t layer = item.rank(slot) - (first + 1), row = item.neighbour(slot);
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
      use(layers, filled % kRepeats, ((rank - 1) * task.ranks + first) * task.x.width);
      repeat = filled & kRepeats ? repeat + 1 : 0;
      if (repeat == 0) first += kCount;
    }
  }
};

// Items without a rank get zeros, and those with a bad pair NaN.
template <class T, int kSize>
__device__ void fill_unranked(const Tile<kSize>& tile) {
  const RankTask& task = tile.task;
  const bool is_bad = tile.has_item && tile.item.is_bad(task);
  const uint32_t own_row = tile.item.row_in(task.out);
  const uint32_t end = min(tile.first_column + kSize, task.out.width);
  for (uint32_t lanes = __ballot_sync(kAllLanes, tile.has_item); lanes; lanes &= lanes - 1) {
    const int owner = __ffs(lanes) - 1;
    T* row = matrix_of<T>(task.out).at(__shfl_sync(kAllLanes, own_row, owner), 0);
    const T value = static_cast<T>(__shfl_sync(kAllLanes, is_bad ? NAN : 0.f, owner));
    for (uint32_t c = tile.first_column + lane(); c < end; c += kWarpSize) row[c] = value;
  }
}

template <class Kind>
__global__ void __launch_bounds__(kTileThreads, Kind::size == 64 ? 3 : 2)
    mix(const __grid_constant__ RankTask task, const __grid_constant__ Blocks blocks) {
  using T = typename Kind::Element;
  const Tile<Kind::size> tile(task, blocks);
  if (tile.rank == 0) return fill_unranked<T>(tile);
  const uint32_t* own_rows = tile.own_rows();
  if (!__syncthreads_or(tile.has_item)) return;

  const uint32_t features = task.x.width;
  const Matrix<T> weights = tile.template weights<T>().from(tile.first_column);
  BlockProduct<Kind, Adjacent::kTerms, Adjacent::kLines> product;
  tile.for_all_neighbours(task.x, [&](const auto& layers, uint32_t filled, uint32_t first_weight) {
    Cursor<T> next{filled, features};
    const auto load = [&](auto left, auto right) {
      const uint32_t* neighbours = layers.rows[next.layer()];
      const uint32_t first = first_weight + next.layer() * features + next.term;
      left.load(matrix_of<T>(task.x).from(next.term), [&](int r) { return neighbours[r]; });
      right.load(weights, [&](int r) { return next.term + r < features ? first + r : kNoRow; });
      next.advance();
    };
    product.add(next.steps(), load, [] {});
  });

  const Matrix<T> out = matrix_of<T>(task.out).from(tile.first_column);
  product.write([&](int r) {
    T* row = out.at(own_rows[r], 0);
    const int width = own_rows[r] == kNoRow ? 0 : out.width();
    return [=](int column, auto run) {
      run.template as<T>().store_first(row + column, width - column);
    };
  });
}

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

// An item may be the neighbour of any others, so its gradient takes atomics.
template <class Kind>
__global__ void __launch_bounds__(kTileThreads, Kind::size == 64 ? 3 : 2)
    scatter(const __grid_constant__ RankTask task, const __grid_constant__ Blocks blocks,
            const __grid_constant__ Rows d_x) {
  using T = typename Kind::Element;
  const Tile<Kind::size> tile(task, blocks);
  const uint32_t* own_rows = tile.own_rows();
  if (tile.rank == 0 || !__syncthreads_or(tile.has_item)) return;

  const uint32_t features = task.x.width;
  const Matrix<T> weights = tile.template weights<T>();
  const auto sums = matrix_of<Sum<T>>(d_x).from(tile.first_column);
  BlockProduct<Kind, Adjacent::kTerms, Adjacent::kTerms> product;
  tile.for_all_neighbours(d_x, [&](const auto& layers, uint32_t filled, uint32_t first_weight) {
    Cursor<T> next{filled, task.out.width}, added = next;
    const auto load = [&](auto left, auto right) {
      const uint32_t* neighbours = layers.rows[next.layer()];
      const uint32_t first = first_weight + next.layer() * features + tile.first_column;
      left.load(matrix_of<T>(task.out).from(next.term),
                [&](int r) { return neighbours[r] == kNoRow ? kNoRow : own_rows[r]; });
      right.load(weights.from(next.term),
                 [&](int r) { return r < sums.width() ? first + r : kNoRow; });
      next.advance();
    };
    product.add(next.steps(), load, [&] {
      if (added.ends_layer()) {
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
  });
}

}  // namespace

void mix_neighbours(const RankTask& task, cudaStream_t stream) {
  const Blocks blocks(task, task.out.width);
  visit_product(task.dtype, task.full_precision, task.tile_size, [&](auto kind) {
    launch(mix<decltype(kind)>, blocks.grid(task), stream, task, blocks);
  });
}

void scatter_to_neighbours(const RankTask& task, const Tensor& d_x, cudaStream_t stream) {
  const Blocks blocks(task, task.x.width);
  visit_product(task.dtype, task.full_precision, task.tile_size, [&](auto kind) {
    launch(scatter<decltype(kind)>, blocks.grid(task), stream, task, blocks, Rows(d_x));
  });
}

}  // namespace jax_prune::cuda
