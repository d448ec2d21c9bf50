// Products of tiles on tensor cores: wgmma on Hopper, and mma.sync elsewhere. Both leave their sums
// in the same registers, so kernels are written once.
#pragma once

#include "cuda/common/shared_tile.cuh"
#include "cuda/common/wgmma.cuh"

namespace jax_prune::cuda {

// A thread's share of a matrix of 64 rows: four lanes hold two rows between them.
template <int kWidth>
using TileSums = Vector<float, kWidth / 2>;

// Which of the thread's two rows sum `i` lies in.
__device__ constexpr int half_of(int i) { return i / 2 % 2; }

__device__ inline int row_of_half(int half) {
  return tile_thread() / kWarpSize * 16 + half * 8 + lane() / 4;
}

__device__ inline int column_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

// An order for values of the columns, in which one load gives a thread its four of a block of 16.
__device__ inline uint32_t grouped_place(uint32_t column) {
  return column / 16 * 16 + column / 2 % 4 * 4 + column / 8 % 2 * 2 + column % 2;
}

// Which of these four belongs to sum `i`.
__device__ constexpr int grouped_item(int i) { return i / 4 % 2 * 2 + i % 2; }

// Combines a value over the four lanes that share a row.
template <class S, class Combine>
__device__ S reduce_row(S x, Combine combine) {
  x = combine(x, __shfl_xor_sync(kAllLanes, x, 1));
  return combine(x, __shfl_xor_sync(kAllLanes, x, 2));
}

template <class S>
__device__ S sum_row(S x) {
  return reduce_row(x, [](S a, S b) { return a + b; });
}

template <class T>
__device__ uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

// A 64 x 64 matrix in registers, as the left factor of a product.
template <class T>
using TileFactor = Vector<uint32_t, 8 * sizeof(T)>;

template <class T>
__device__ TileFactor<T> as_factor(const TileSums<kTileRows>& sums) {
  TileFactor<T> factor;
#pragma unroll
  for (int i = 0; i < 8 * sizeof(T); ++i) {
    if constexpr (sizeof(T) == 2) {
      factor[i] = pack<T>(sums[2 * i], sums[2 * i + 1]);
    } else {
      factor[i] = to_tf32(sums[i / 4 * 4 + i % 2 * 2 + i / 2 % 2]);
    }
  }
  return factor;
}

template <class T>
__device__ uint32_t word_of_ones() {
  return sizeof(T) == 2 ? pack<T>(1, 1) : bit_cast<uint32_t>(1.f);
}

// Starts to add each row of `factor` to both of the thread's sums in that row, by a product with
// ones. Shared memory must hold 32 words of them at `ones`.
template <class T>
__device__ void start_adding_rows(TileSums<8>& sums, TileFactor<T>& factor, uint32_t ones) {
  if constexpr (wgmma::kAvailable && sizeof(T) == 2) {
    wgmma::pin(sums);
    wgmma::pin(factor);
    wgmma::begin_group();
#pragma unroll
    for (int i = 0; i < 16; i += 4) wgmma::add_rows<T>(sums.items, &factor[i], ones);
    wgmma::end_group();
  } else {
#pragma unroll
    for (int i = 0; i < 8 * sizeof(T); i += 4) {
      mma<T>(sums.items, &factor[i], word_of_ones<T>(), word_of_ones<T>());
    }
  }
}

// Makes what the block's threads have put into tiles visible to products.
__device__ inline void publish_tiles() {
  wgmma::publish();
  __syncthreads();
}

// Waits for `sums`, which must not come from the last `kPending` products.
template <int kPending = 0, int N>
__device__ void wait_for(Vector<float, N>& sums) {
  wgmma::wait<kPending>();
  wgmma::pin(sums);
}

// Starts sums = a * b^T.
template <class T, int kWidth>
__device__ void start_product(TileSums<kTileRows>& sums, SharedTile<T, kWidth> a,
                              SharedTile<T, kWidth> b) {
  using Tile = SharedTile<T, kWidth>;
  if constexpr (wgmma::kAvailable) {
    const uint64_t left = wgmma::describe(a.address, Tile::kPitch);
    const uint64_t right = wgmma::describe(b.address, Tile::kPitch);
    wgmma::begin_group();
#pragma unroll
    for (int byte = 0; byte < Tile::kRowBytes; byte += 32) {
      const int offset = byte / Tile::kPitch * Tile::kPanelBytes + byte % Tile::kPitch;
      wgmma::multiply<T>(sums.items, wgmma::advance(left, offset), wgmma::advance(right, offset),
                         byte > 0);
    }
    wgmma::end_group();
  } else {
    sums = {};
#pragma unroll
    for (int byte = 0; byte < Tile::kRowBytes; byte += 32) {
      const auto load = [&](Tile tile, int first_row) {
        return load_matrices(tile.at(lane() % 16, byte + lane() / 16 * 16) +
                             first_row * Tile::kPitch);
      };
      const auto left = load(a, tile_thread() / kWarpSize * 16);
#pragma unroll
      for (int row = 0; row < kTileRows; row += 16) {
        const auto right = load(b, row);
        mma<T>(&sums[row / 2], left.items, right[0], right[2]);
        mma<T>(&sums[row / 2 + 4], left.items, right[1], right[3]);
      }
    }
  }
}

// Starts sums += a * b. Floats come out with their columns in an order that `put` undoes. With
// `kRounds`, those of `b` need not have been rounded.
template <bool kRounds = false, class T, int kWidth>
__device__ void start_adding_product(TileSums<kWidth>& sums, TileFactor<T>& a,
                                     SharedTile<T, kWidth> b) {
  using Tile = SharedTile<T, kWidth>;
  if constexpr (sizeof(T) == 4) {
    // No instruction transposes floats. Instead, one load serves four blocks of eight columns.
#pragma unroll
    for (int row = 0; row < kTileRows; row += 8) {
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const auto load = [&](int odd) {
          const uint32_t chunk = b.at(lane() % 4 * 2 + odd, panel * Tile::kPitch + lane() / 4 * 16);
          auto words =
              Vector<uint32_t, 4>::load(shared_pointer<uint32_t>(chunk + row * Tile::kPitch));
#pragma unroll
          for (uint32_t& word : words.items) word = kRounds ? to_tf32(bit_cast<float>(word)) : word;
          return words;
        };
        const auto even = load(0), odd = load(1);
#pragma unroll
        for (int i = 0; i < 4; ++i) mma<T>(&sums[16 * panel + 4 * i], &a[row / 2], even[i], odd[i]);
      }
    }
  } else if constexpr (wgmma::kAvailable) {
    constexpr int kColumns = kWidth / Tile::kPanels;
    const uint64_t right = wgmma::describe(b.address, Tile::kPitch);
    wgmma::pin(sums);
    wgmma::pin(a);
    wgmma::begin_group();
#pragma unroll
    for (int row = 0; row < kTileRows; row += 16) {
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        wgmma::multiply_add<T, kColumns>(
            &sums[panel * kColumns / 2], &a[row / 4],
            wgmma::advance(right, row * Tile::kPitch + panel * Tile::kPanelBytes));
      }
    }
    wgmma::end_group();
  } else {
#pragma unroll
    for (int row = 0; row < kTileRows; row += 16) {
#pragma unroll
      for (int column = 0; column < kWidth; column += 16) {
        const auto right = load_matrices<true>(b.at(lane() % 16, 2 * column + lane() / 16 * 16) +
                                               row * Tile::kPitch);
        mma<T>(&sums[column / 2], &a[row / 4], right[0], right[1]);
        mma<T>(&sums[column / 2 + 4], &a[row / 4], right[2], right[3]);
      }
    }
  }
}

// Writes the sums of `start_adding_product` to a tile, times a factor for each of the thread's
// rows. A factor of zero also clears NaN.
template <class T, int kWidth>
__device__ void put(SharedTile<T, kWidth> tile, TileSums<kWidth> sums, const float (&factors)[2]) {
  using Tile = SharedTile<T, kWidth>;
#pragma unroll
  for (int i = 0; i < kWidth / 2; ++i) sums[i] *= factors[half_of(i)];
  if (__any_sync(kAllLanes, factors[0] == 0 || factors[1] == 0)) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums[i] = factors[half_of(i)] == 0 ? 0 : sums[i];
  }
  const uint32_t own = tile.at(row_of_half(0), lane() % 4 * (sizeof(T) == 2 ? 4 : 32));
  const auto at = [&](int i, int byte) {
    return (own ^ byte % Tile::kPitch) + byte / Tile::kPitch * Tile::kPanelBytes +
           half_of(i) * 8 * Tile::kPitch;
  };
#pragma unroll
  for (int i = 0; i < kWidth / 2; ++i) {
    if constexpr (sizeof(T) == 2) {
      if (i % 2 == 0) *shared_pointer<uint32_t>(at(i, i / 4 * 16)) = pack<T>(sums[i], sums[i + 1]);
    } else if (i % 16 < 4) {
      *shared_pointer<float4>(at(i, i / 16 * Tile::kPitch + i % 2 * 16)) = {
          sums[i], sums[i + 4], sums[i + 8], sums[i + 12]};
    }
  }
}

}  // namespace jax_prune::cuda
