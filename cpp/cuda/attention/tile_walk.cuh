// Walks along the tiles of one window, and loads the next ones while a kernel multiplies.
#pragma once

#include <cfloat>

#include "cuda/attention/tile_task.cuh"
#include "cuda/common/tile_math.cuh"

namespace jax_prune::cuda {

// The log-sum-exp of a query that is padded or sees no key.
constexpr float kNoKeys = -FLT_MAX;

// Bit i tells whether a thread's sum i of a tile is a pair.
using Cells = uint32_t;

// The cells of one of a thread's two rows.
__device__ constexpr Cells cells_of_half(int half) { return 0x33333333u << 2 * half; }

// Beyond this, a logit must be rounded before its peak or log-sum-exp is subtracted, and alike in
// every pass, or it would miss them. Below it, one fused instruction does both.
constexpr float kHugeLogit = 1024;

// The products of a tile, which become logits in base 2 when multiplied by `scale`. That is not 0.
struct Logits {
  TileSums<kTileSide> products;
  float scale;

  // Leaves -inf where there is no pair.
  __device__ void keep(Cells cells) {
    if (__all_sync(kAllLanes, cells == ~0u)) return;
    const float lowest = copysignf(INFINITY, -scale);
#pragma unroll
    for (int i = 0; i < kTileSide / 2; ++i) {
      if (!(cells >> i & 1)) products[i] = lowest;
    }
  }

  __device__ void round() {
#pragma unroll
    for (float& product : products.items) product *= scale;
    scale = 1;
  }

  __device__ float weight(int i, float relative_to) const {
    return fast_exp2(fmaf(products[i], scale, -relative_to));
  }
};

inline float logit_scale(const Attention& a) {
  const float scale = a.scale * kLog2E;
  return scale == 0 ? FLT_MIN : scale;
}

struct WalkShape {
  int own_tiles;    // that hold the window's own rows
  int stages;       // one or two, that each hold two tiles of gathered rows
  bool of_columns;  // a window of keys, whose tiles gather queries
};

// What a walk over columns also needs of each gathered query.
struct alignas(8) QuerySums {
  float lse, mean;
};

template <class T, int kWidth, WalkShape kShape>
class TileWalk {
 public:
  using Tile = SharedTile<T, kWidth>;

  // Where the example's arrays are. What few tiles need stays in shared memory.
  struct Sources {
    Matrix<T> own[2], gathered[2];
    const uint32_t *indices, *bitmaps;
    const float* query_sums[2];
    Span rows;
    Masks masks;
  };

  static constexpr int kTileBytes = (kShape.own_tiles + 2 * kShape.stages) * Tile::kBytes;
  static constexpr int kSumsBytes =
      kShape.of_columns * kShape.stages * kTileSide * sizeof(QuerySums);
  static constexpr int kSharedBytes = kTileBytes + kSumsBytes + sizeof(Sources);

  // Keys and values, or queries and the output's gradient.
  struct Stage {
    Tile first, second;
    const QuerySums* sums;
  };

  __device__ Tile own_tile(uint32_t i) const { return {shared_ + i * Tile::kBytes}; }

  // Starts to load. `d_out` and `lse` are read only where the shape has a place for them.
  __device__ TileWalk(const Attention& a, const Pattern& pattern, const Tensor& d_out,
                      const Tensor& lse, int64_t example, Span rows, Span tiles)
      : a_(a), left_(tiles.size()) {
    Sources& found = sources();
    Matrix<T>* by_query = kShape.of_columns ? found.gathered : found.own;
    Matrix<T>* by_key = kShape.of_columns ? found.own : found.gathered;
    // Finding an example takes divisions, so each warp does a few.
    if (threadIdx.x == 0) {
      by_query[0] = {a.query, example};
      if constexpr (kShape.own_tiles == 2) by_query[1] = {d_out, example};
    } else if (threadIdx.x == kWarpSize) {
      by_key[0] = {a.key, example};
      found.rows = rows;
      if (a.has_masks) found.masks = {a, example};
    } else if (threadIdx.x == 2 * kWarpSize) {
      by_key[1] = {a.value, example};
    } else if (threadIdx.x == 3 * kWarpSize) {
      found.indices = pattern.tile_indices.example<uint32_t>(example);
      found.bitmaps = pattern.tile_bitmaps.example<uint32_t>(example);
      found.query_sums[0] = lse.example<float>(example);
      found.query_sums[1] = means_of<float>(a, example);
    }
    __syncthreads();

    const uint64_t first = tiles.begin;
    indices_ = kept(found.indices + first * kTileSide + Tile::own_row(0));
    bitmap_ = kept(found.bitmaps + first * kBitmapWords + threadIdx.x % 4 * 32 + threadIdx.x / 4);
    if (left_ > 0) read_ahead();
    OwnRows own;
#pragma unroll
    for (int pass = 0; pass < Tile::kPasses; ++pass) {
      const uint32_t row = rows.begin + Tile::own_row(pass);
      own[pass] = has_row(row) ? row : kNone;
    }
#pragma unroll
    for (int i = 0; i < kShape.own_tiles; ++i) own_tile(i).gather({found.own[i], rows.end}, own);
#pragma unroll
    for (int i = 0; i < 2; ++i) gathered_[i] = {found.gathered[i], columns()};
    skip_masked();
    fetch(0);
  }

  // Whether one of the window's tokens exists and is no padding.
  __device__ bool has_row(uint32_t row) const {
    if (row >= sources().rows.end) return false;
    const Masks& masks = sources().masks;
    return !a_.has_masks || (kShape.of_columns ? masks.has_key(row) : masks.has_query(row));
  }

  // Calls `use(stage, cells, prefetch)` for each tile. `use` calls `prefetch` once, when it has
  // started its first products. Afterwards the shared memory is free.
  template <class Use>
  __device__ void for_each_tile(Use use) {
    if constexpr (sizeof(T) == 4) {
      wait_for_copies();
#pragma unroll
      for (int i = 0; i < kShape.own_tiles; ++i) own_tile(i).round_for_tensor_cores();
    }
    for (uint32_t number = 0; is_fetched_; number = (number + 1) % kShape.stages) {
      const Stage stage = stage_of(number);
      skip_masked();
      wait_for_copies();
      stage.first.round_for_tensor_cores();
      stage.second.round_for_tensor_cores();
      publish_tiles();
      use(stage, Cells{cells_}, [&] {
        if constexpr (kShape.stages > 1) fetch((number + 1) % kShape.stages);
      });
      if constexpr (kShape.stages == 1) {
        __syncthreads();
        fetch(0);
      }
    }
    wait_for_copies();
    __syncthreads();
  }

 private:
  using OwnRows = typename Tile::OwnRows;
  static constexpr uint32_t kNone = ~0u;

  __device__ static Sources& sources() {
    return *reinterpret_cast<Sources*>(dynamic_shared_memory() + kTileBytes + kSumsBytes);
  }

  __device__ uint32_t columns() const { return (kShape.of_columns ? a_.query : a_.key).size[0]; }

  __device__ uint32_t sums_address(uint32_t stage) const {
    return shared_ + kTileBytes + stage * kTileSide * sizeof(QuerySums);
  }

  __device__ Stage stage_of(uint32_t number) const {
    const uint32_t first = kShape.own_tiles + 2 * number;
    return {own_tile(first), own_tile(first + 1), shared_pointer<QuerySums>(sums_address(number))};
  }

  // Reads the plan of the next tile, one step before its rows can be asked for.
  __device__ void read_ahead() {
#pragma unroll
    for (int pass = 0; pass < Tile::kPasses; ++pass) {
      next_columns_[pass] = __ldg(indices_ + pass * Tile::kPassRows);
    }
    next_cells_ = __ldg(bitmap_);
  }

  __device__ void move_on() {
    if (--left_ == 0) return;
    indices_ += kTileSide;
    bitmap_ += kBitmapWords;
    read_ahead();
  }

  // Moves on to a tile of which the masks leave something. Call it while few registers are in use.
  __device__ void skip_masked() {
    if (!a_.has_masks) return;
    while (left_ > 0 && !apply_masks()) move_on();
  }

  // Starts to load the next tile, if there is one.
  __device__ void fetch(uint32_t number) {
    is_fetched_ = left_ > 0;
    if (!is_fetched_) return;
#ifndef NOLOAD
    gather(number);
#endif
    cells_ = next_cells_;
    move_on();
  }

  __device__ void gather(uint32_t number) const {
    const Stage stage = stage_of(number);
    stage.first.gather(gathered_[0], next_columns_, own_offset_);
    stage.second.gather(gathered_[1], next_columns_, own_offset_);
    if constexpr (kShape.of_columns) {
      // The threads that share some rows each take one of their sums.
      static_assert(Tile::kRowThreads == 2 * Tile::kPasses);
      const uint32_t pass = threadIdx.x % Tile::kRowThreads / 2, which = threadIdx.x % 2;
      uint32_t query = next_columns_[0];
#pragma unroll
      for (int i = 1; i < Tile::kPasses; ++i) query = pass == i ? next_columns_[i] : query;
      start_copy<sizeof(float)>(
          sums_address(number) + (2 * Tile::own_row(pass) + which) * sizeof(float),
          sources().query_sums[which] + query, query < columns());
    }
  }

  // Drops the next tile's columns and cells that the masks refuse. Tells whether a column is left.
  __device__ bool apply_masks() {
    const Masks masks = sources().masks;
    const Span rows = sources().rows;
    const auto reaches = [&](int32_t row, int32_t column) {
      return kShape.of_columns ? masks.reaches(column, row) : masks.reaches(row, column);
    };
    bool is_thinned = static_cast<bool>(a_.mask);
    uint32_t listed[2];  // each warp holds all columns
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t column = __ldg(indices_ - Tile::own_row(0) + half * kWarpSize + lane());
      listed[half] = kNone;
      if (column >= columns()) continue;
      const bool exists =
          kShape.of_columns ? sources().query_sums[0][column] != kNoKeys : masks.has_key(column);
      const bool first = reaches(rows.begin, column), last = reaches(rows.end - 1, column);
      is_thinned |= !(exists && first && last);
      if (exists && (first || last)) listed[half] = column;
    }
    if (!__any_sync(kAllLanes, (listed[0] & listed[1]) != kNone)) return false;
    if (!__any_sync(kAllLanes, is_thinned)) return true;
#pragma unroll
    for (int pass = 0; pass < Tile::kPasses; ++pass) {
      next_columns_[pass] =
          __shfl_sync(kAllLanes, listed[pass * Tile::kPassRows / kWarpSize], Tile::own_row(pass));
    }
    keep_cells(listed, [&](uint32_t row, uint32_t column) {
      return (column != kNone) & reaches(row, column);
    });
    if (!a_.mask) return true;
    keep_cells(listed, [&](uint32_t row, uint32_t column) {
      // Loads that need no branch are all in flight at once.
      row = min(row, rows.end - 1);
      column = min(column, columns() - 1);
      return kShape.of_columns ? masks.mask_at(column, row) : masks.mask_at(row, column);
    });
    return true;
  }

  template <class Allows>
  __device__ void keep_cells(const uint32_t (&listed)[2], Allows allows) {
    const uint32_t row = sources().rows.begin + row_of_half(0);
#pragma unroll 1
    for (int first = 0; first < kTileSide / 2; first += 16) {
      Cells refused = 0;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (half_of(i)) continue;
        const uint32_t column = __shfl_sync(kAllLanes, first ? listed[1] : listed[0], column_of(i));
        if (!allows(row, column)) refused |= 1 << i;
        if (!allows(row + 8, column)) refused |= 4 << i;
      }
      next_cells_ &= ~(refused << first);
    }
  }

  const Attention& a_;
  const uint32_t shared_ = uniform(Tile::number(0).address);
  const uint32_t own_offset_ = kept(Tile::own_offset());
  typename Tile::Source gathered_[2];

  // The next tile to fetch, and how many are left with it.
  const uint32_t *indices_, *bitmap_;
  uint32_t left_;
  OwnRows next_columns_;
  Cells next_cells_;

  // The tile that is on its way.
  bool is_fetched_;
  Cells cells_;
};

// Writes a window's `finish(sum, half)` through a tile, so that whole sectors leave.
template <class T, int kWidth, class Finish>
__device__ void store_window(const Matrix<T>& to, Span rows, SharedTile<T, kWidth> tile,
                             const TileSums<kWidth>& sums, Finish finish) {
  put(tile, sums, finish);
  __syncthreads();
  tile.store(to, rows.begin, rows.size());
}

}  // namespace jax_prune::cuda
