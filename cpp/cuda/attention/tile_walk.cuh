// Walks along the tiles of one window, and loads the next ones while a kernel multiplies.
#pragma once

#include <cfloat>
#include <cstddef>

#include "cuda/attention/tile_task.cuh"
#include "cuda/common/tile_math.cuh"

namespace jax_prune::cuda {

// The log-sum-exp of a query that is padded or sees no key.
constexpr float kNoKeys = kLowest<float>;

// Bit i tells whether a thread's sum i of a tile is a pair.
using Cells = uint32_t;
constexpr Cells kAllCells = ~0u;

// The cells of one of a thread's two rows.
__device__ constexpr Cells cells_of_half(int half) { return 0x33333333u << 2 * half; }

__device__ inline uint32_t own_bitmap_word() { return threadIdx.x % 4 * 32 + threadIdx.x / 4; }

// Beyond this, a logit must be rounded before its peak or log-sum-exp is subtracted, and alike in
// every pass, or it would miss them. Below it, one fused instruction does both.
constexpr float kMaxFusedLogit = 1024;

// The products of a tile, which become logits in base 2 when multiplied by `scale`. That is not 0.
struct Logits {
  TileSums<kTileSide> products;
  float scale;

  // Makes the logits -inf where there is no pair. Adding runs at twice the rate of choosing.
  __device__ void keep(Cells cells) {
    if (__all_sync(kAllLanes, cells == kAllCells)) return;
    const float lowest = copysignf(INFINITY, -scale);
#pragma unroll
    for (int i = 0; i < kTileSide / 2; ++i) {
      if (!(cells >> i & 1)) products[i] += lowest;
    }
  }

  __device__ void round() {
#pragma unroll
    for (float& product : products.items) product = __fmul_rn(product, scale);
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

template <int kWidth, int kCount>
struct Gradients {
  TileSums<kWidth> sums[kCount] = {};

  __device__ void merge(const Gradients& other) {
    static_assert(sizeof(Gradients) * kTileThreads <= part_bytes(kCount * kWidth));
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += other.sums[i];
  }
};

struct WalkShape {
  int own_tiles;    // that hold the window's own rows
  int stages;       // one or two, that each hold the tiles of gathered rows
  bool of_columns;  // a window of keys, whose tiles gather queries
  bool gathers_both = true;
};

// The arrays that a kernel reads or writes by rows. Some may be null.
struct WalkArrays {
  const Tensor *own[2], *gathered[2], *results[3];
};

template <class T, int kWidth, WalkShape kShape>
class TileWalk {
 public:
  using Tile = SharedTile<T, kWidth>;

  // What follows the tiles in shared memory. Registers are for the sums.
  struct Shared {
    uint32_t ones[kWarpSize];
    Cells cells[2][kTileThreads];
    // The log-sum-exp and the mean of gathered queries; see `grouped_place`.
    float query_sums[kShape.of_columns ? kShape.stages : 1][2][kTileSide];
    // Where the example's arrays are.
    Matrix<T> own[2], gathered[2], results[3];
    float* all_query_sums[2];
    const bool* invalid_rows;
    Span rows;
    Masks masks;
  };

  static constexpr int kStageTiles = 1 + kShape.gathers_both;
  static constexpr int kTileBytes = (kShape.own_tiles + kStageTiles * kShape.stages) * Tile::kBytes;
  static constexpr int kSharedBytes = kTileBytes + sizeof(Shared);
  static_assert(kShape.stages == 1 || kSharedBytes <= 99 * 1024, "some cards have no more");
  static_assert(sizeof(Shared) <= kSharedBytesBesideTiles);

  // With one own tile, a stage's second is only read into registers. Rounding floats there spares
  // them a trip through shared memory, and takes Hopper one instruction each.
  static constexpr bool kLeavesSecondUnrounded = kShape.own_tiles == 1 && wgmma::kAvailable;

  // Keys and values, or queries and the output's gradient.
  struct Stage {
    Tile first, second;
    const float (&query_sums)[2][kTileSide];

    // For the query of a thread's sum `i`.
    __device__ float query_sum(int which, int i) const {
      return Vector<float, 4>::load(
          &query_sums[which][i / 8 * 16 + lane() % 4 * 4])[grouped_item(i)];
    }
  };

  // Starts to load.
  __device__ TileWalk(const Attention& a, const Pattern& pattern, const WalkArrays& arrays,
                      const Tensor& lse, int64_t example, Span rows, Span tiles)
      : a_(a), left_(tiles.size()) {
    const uint64_t first = tiles.begin;
    indices_ = kept(pattern.tile_indices.example<uint32_t>(example) + first * kTileSide +
                    Tile::own_row(0));
    bitmap_ = kept(pattern.tile_bitmaps.example<uint32_t>(example) + first * kBitmapWords +
                   own_bitmap_word());
    if (left_ > 0) read_columns();
    find_arrays(arrays, lse, example, rows);
    __syncthreads();

    OwnRows own;
#pragma unroll
    for (int pass = 0; pass < Tile::kPasses; ++pass) own[pass] = rows.begin + Tile::own_row(pass);
    if (a.has_masks) {
#pragma unroll
      for (uint32_t& row : own.items) row = is_present(row) ? row : kNone;
    }
#pragma unroll
    for (int i = 0; i < kShape.own_tiles; ++i) {
      own_tile(i).gather({shared().own[i], rows.end}, own, own_offset_);
    }
#pragma unroll
    for (int i = 0; i <= kShape.gathers_both; ++i) gathered_[i] = {shared().gathered[i], columns()};
    skip_masked(0);
    fetch(0);
  }

  __device__ Tile own_tile(uint32_t i) const { return {start_ + i * Tile::kBytes}; }
  __device__ Shared& shared() const { return *shared_pointer<Shared>(start_ + kTileBytes); }
  __device__ uint32_t ones() const { return address_of(offsetof(Shared, ones)); }

  // With the one in use, and until the next is prefetched.
  __device__ uint32_t tiles_left() const { return left_when_fetched_; }

  // Whether a row lies in the window and is no padding.
  __device__ bool is_present(uint32_t row) const {
    const Masks& masks = shared().masks;
    return row < shared().rows.end &&
           (!a_.has_masks || (kShape.of_columns ? masks.has_key(row) : masks.has_query(row)));
  }

  // Calls `use(stage, cells, prefetch)` for each tile. `use` calls `prefetch` once, when it has
  // started its first products.
  template <class Use>
  __device__ void for_each_tile(Use use) {
    if constexpr (sizeof(T) == 4) {
      wait_for_copies();
#pragma unroll
      for (int i = 0; i < kShape.own_tiles; ++i) own_tile(i).round_for_tensor_cores();
    }
    for (uint32_t turn = 0; is_fetched_; turn ^= 1) {
      const Stage stage = stage_of(turn);
      skip_masked(turn ^ 1);
      wait_for_copies();
      stage.first.round_for_tensor_cores();
      if constexpr (kShape.gathers_both && !kLeavesSecondUnrounded)
        stage.second.round_for_tensor_cores();
      publish_tiles();
      use(stage, Cells{shared().cells[turn][threadIdx.x]}, [&] {
        if constexpr (kShape.stages > 1) fetch(turn ^ 1);
      });
      if constexpr (kShape.stages == 1) {
        __syncthreads();
        fetch(turn ^ 1);
      }
    }
    wait_for_copies();
    __syncthreads();
  }

  // Writes a result of the last walk, from `column` on, through a tile so that whole sectors leave.
  template <int N>
  __device__ static void store(int which, const Vector<float, N>& sums, const float (&factors)[2],
                               int column = 0) {
    const auto tile = SharedTile<T, 2 * N>::number(which);
    const auto& found = *reinterpret_cast<Shared*>(dynamic_shared_memory() + kTileBytes);
    put(tile, sums, factors);
    __syncthreads();
    tile.store(found.results[which].from(column), found.rows.begin, found.rows.size());
  }

 private:
  using OwnRows = typename Tile::OwnRows;
  static constexpr uint32_t kNone = ~0u;

  __device__ uint32_t columns() const { return (kShape.of_columns ? a_.query : a_.key).size[0]; }
  __device__ uint32_t address_of(uint32_t offset) const { return start_ + kTileBytes + offset; }

  __device__ Stage stage_of(uint32_t turn) const {
    const uint32_t number = turn % kShape.stages, first = kShape.own_tiles + kStageTiles * number;
    return {own_tile(first), own_tile(first + 1), shared().query_sums[kShape.of_columns * number]};
  }

  // Each warp finds a few.
  __device__ void find_arrays(const WalkArrays& arrays, const Tensor& lse, int64_t example,
                              Span rows) {
    Shared& found = shared();
    const auto find = [&](Matrix<T>& matrix, const Tensor* tensor) {
      if (tensor) matrix = {*tensor, example};
    };
    const uint32_t warp = uniform(threadIdx.x / kWarpSize);
    if (warp == 0) found.ones[lane()] = word_of_ones<T>();
    if (lane() != 0) return;
    if (warp == 0) {
      find(found.own[0], arrays.own[0]);
      find(found.own[1], arrays.own[1]);
    } else if (warp == 1) {
      find(found.gathered[0], arrays.gathered[0]);
      find(found.results[0], arrays.results[0]);
    } else if (warp == 2) {
      find(found.gathered[1], arrays.gathered[1]);
      find(found.results[1], arrays.results[1]);
    } else {
      find(found.results[2], arrays.results[2]);
      found.rows = rows;
      found.all_query_sums[0] = lse.example<float>(example);
      if (kShape.own_tiles == 2) found.all_query_sums[1] = means_of<float>(a_, example);
      if (kShape.own_tiles == 1) found.invalid_rows = a_.invalid_rows.example<bool>(example);
      if (a_.has_masks) found.masks = {a_, example};
    }
  }

  // One step before the rows can be asked for.
  __device__ void read_columns() {
#pragma unroll
    for (int pass = 0; pass < Tile::kPasses; ++pass) {
      next_columns_[pass] = in_global_memory(indices_)[pass * Tile::kPassRows];
    }
  }

  // After the last tile it reads that again: a condition would make the warp wait for the loads.
  __device__ void move_on() {
    const uint32_t step = --left_ > 0;
    indices_ += step * kTileSide;
    bitmap_ += step * kBitmapWords;
    read_columns();
  }

  // Moves on to a tile of which the masks leave something. Call it while few registers are in use.
  __device__ void skip_masked(uint32_t turn) {
    if (!a_.has_masks) return;
    while (left_ > 0 && !apply_masks(turn)) move_on();
  }

  // Starts to load the next tile, if there is one.
  __device__ void fetch(uint32_t turn) {
    is_fetched_ = left_ > 0;
    if (!is_fetched_) return;
    left_when_fetched_ = left_;
    const Stage stage = stage_of(turn);
    stage.first.gather(gathered_[0], next_columns_, own_offset_);
    if constexpr (kShape.gathers_both)
      stage.second.gather(gathered_[1], next_columns_, own_offset_);
    if (!is_thinned_) {
      const uint32_t word = turn * kTileThreads + threadIdx.x;
      start_copy<sizeof(Cells)>(address_of(offsetof(Shared, cells) + word * sizeof(Cells)), bitmap_,
                                true);
    }
    if constexpr (kShape.of_columns) fetch_query_sums(turn % kShape.stages);
    move_on();
  }

  // The threads that share some rows each take one of their sums.
  __device__ void fetch_query_sums(uint32_t stage) const {
    static_assert(Tile::kRowThreads == 2 * Tile::kPasses);
    const uint32_t pass = threadIdx.x % Tile::kRowThreads / 2, which = threadIdx.x % 2;
    uint32_t query = next_columns_[0];
#pragma unroll
    for (int i = 1; i < Tile::kPasses; ++i) query = pass == i ? next_columns_[i] : query;
    const uint32_t place = stage * 2 * kTileSide + own_place_;
    start_copy<sizeof(float)>(address_of(offsetof(Shared, query_sums) + place * sizeof(float)),
                              shared().all_query_sums[which] + query, query < columns());
  }

  // Drops the next tile's columns and cells that the masks refuse. Tells whether a column is left.
  __device__ bool apply_masks(uint32_t turn) {
    const Masks masks = shared().masks;
    const Span rows = shared().rows;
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
          kShape.of_columns ? shared().all_query_sums[0][column] != kNoKeys : masks.has_key(column);
      const bool first = reaches(rows.begin, column), last = reaches(rows.end - 1, column);
      is_thinned |= !(exists && first && last);
      if (exists && (first || last)) listed[half] = column;
    }
    if (!__any_sync(kAllLanes, (listed[0] & listed[1]) != kNone)) return false;
    is_thinned_ = __any_sync(kAllLanes, is_thinned);
    if (!is_thinned_) return true;
    Cells cells = *in_global_memory(bitmap_);
#pragma unroll
    for (int pass = 0; pass < Tile::kPasses; ++pass) {
      next_columns_[pass] =
          __shfl_sync(kAllLanes, listed[pass * Tile::kPassRows / kWarpSize], Tile::own_row(pass));
    }
    keep_cells(cells, listed, [&](uint32_t row, uint32_t column) {
      return (column != kNone) & reaches(row, column);
    });
    if (a_.mask) {
      keep_cells(cells, listed, [&](uint32_t row, uint32_t column) {
        // Loads that need no branch are all in flight at once.
        row = min(row, rows.end - 1);
        column = min(column, columns() - 1);
        return kShape.of_columns ? masks.mask_at(column, row) : masks.mask_at(row, column);
      });
    }
    shared().cells[turn][threadIdx.x] = cells;
    return true;
  }

  template <class Allows>
  __device__ void keep_cells(Cells& cells, const uint32_t (&listed)[2], Allows allows) {
    const uint32_t row = shared().rows.begin + row_of_half(0);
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
      cells &= ~(refused << first);
    }
  }

  const Attention& a_;
  const uint32_t start_ = uniform(Tile::number(0).address);
  const uint32_t own_offset_ = kept(Tile::own_offset());
  const uint32_t own_place_ =
      kShape.of_columns ? kept(threadIdx.x % 2 * kTileSide +
                               grouped_place(Tile::own_row(threadIdx.x % Tile::kRowThreads / 2)))
                        : 0;
  typename Tile::Source gathered_[2];

  // The next tile to fetch, and how many are left with it.
  const uint32_t *indices_, *bitmap_;
  uint32_t left_;
  OwnRows next_columns_;
  bool is_thinned_ = false;  // by masks, which have then put its cells in place

  bool is_fetched_;  // a tile is on its way
  uint32_t left_when_fetched_;
};

}  // namespace jax_prune::cuda
