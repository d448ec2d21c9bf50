// The products of a block's own 128 rows with all rows of another matrix, a tile at a time.
//
//   for_each_tile(tiles, prepare, use)
//
// calls `prepared = prepare(tile)` while a tile is on its way, and then `use(prepared, upper,
// sums)` for the lower and the upper 64 rows. Rows outside either matrix give anything.
#pragma once

#include "common/attention.h"
#include "cuda/common/tile_math.cuh"

namespace jax_prune::cuda {

constexpr int kOwnRows = 2 * kTileRows;

template <class T>
struct Factors {
  Matrix<T> own, other;
  uint32_t first_row, own_rows, other_rows;
};

template <class T, int kWidth>
struct TensorProducts {
  using Element = T;
  using Tile = SharedTile<T, kWidth>;
  static constexpr int kStages = Tile::kRowBytes <= 256 ? 2 : 1;
  static constexpr int kSharedBytes = (2 + kStages) * Tile::kBytes;
  static constexpr int kResidentBlocks = Tile::kRowBytes <= 128 ? 4 : kStages + 1;

  template <class Prepare, class Use>
  __device__ static void for_each_tile(const Factors<T>& f, Span tiles, Prepare prepare, Use use) {
    if (tiles.size() == 0) return;
    const uint32_t start = uniform(Tile::number(0).address), own_offset = kept(Tile::own_offset());
    const auto tile_at = [&](uint32_t i) { return Tile{start + i * Tile::kBytes}; };
    const typename Tile::Source own(f.own, f.own_rows), other(f.other, f.other_rows);
    const auto fetch = [&](uint32_t tile) {
      if (tile < tiles.end) tile_at(2 + tile % kStages).load(other, tile * kTileRows, own_offset);
    };
    tile_at(0).load(own, f.first_row);
    tile_at(1).load(own, f.first_row + kTileRows);
    fetch(tiles.begin);
    if constexpr (sizeof(T) == 4) {
      wait_for_copies();
      tile_at(0).round_for_tensor_cores();
      tile_at(1).round_for_tensor_cores();
    }
    for (uint32_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const Tile stage = tile_at(2 + tile % kStages);
      wait_for_copies();
      stage.round_for_tensor_cores();
      publish_tiles();
      TileSums<kTileRows> lower, upper;
      start_product(lower, tile_at(0), stage);
      start_product(upper, tile_at(1), stage);
      if constexpr (kStages == 2) fetch(tile + 1);
      const auto prepared = prepare(tile);
      wait_for<1>(lower);
      use(prepared, 0, lower);
      wait_for(upper);
      if constexpr (kStages == 1) {
        __syncthreads();
        fetch(tile + 1);
      }
      use(prepared, 1, upper);
    }
  }
};

// In full precision and for any width. The L1 cache stands in for shared memory.
template <class T>
struct PlainProducts {
  using Element = T;
  static constexpr int kSharedBytes = 0, kResidentBlocks = sizeof(T) == 4 ? 3 : 1;

  template <class Prepare, class Use>
  __device__ static void for_each_tile(const Factors<T>& f, Span tiles, Prepare prepare, Use use) {
    using Chunk = Vector<T, kVectorBytes / sizeof(T)>;
    for (uint32_t tile = tiles.begin; tile < tiles.end; ++tile) {
      Vector<T, kTileRows / 2> sums[2] = {};
#pragma unroll 1
      for (int byte = 0; byte < f.own.row_bytes; byte += kVectorBytes) {
        Chunk own[4];
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          const uint32_t row = f.first_row + r / 2 * kTileRows + row_of_half(r % 2);
          own[r] = Chunk::load(f.own.at(min(row, f.own_rows - 1), byte));
        }
#pragma unroll
        for (int i = 0; i < kTileRows / 2; ++i) {
          if (half_of(i)) continue;
          const uint32_t row = min(tile * kTileRows + column_of(i), f.other_rows - 1);
          const Chunk other = Chunk::load(f.other.at(row, byte));
#pragma unroll
          for (int term = 0; term < 4 * kVectorBytes / sizeof(T); ++term) {
            const int r = term % 4, feature = term / 4;
            T& sum = sums[r / 2][i + r % 2 * 2];
            sum = fma(own[r][feature], other[feature], sum);
          }
        }
      }
      const auto prepared = prepare(tile);
      use(prepared, 0, sums[0]);
      use(prepared, 1, sums[1]);
    }
  }
};

}  // namespace jax_prune::cuda
