// A block's 64 x 64 product of two tiles in shared memory, on tensor cores or in full precision.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/mma.cuh"
#include "cuda/common/numbers.cuh"

namespace jax_prune::cuda {

constexpr int kTileThreads = 128;
constexpr int kTileSize = 64;   // rows and columns of a product
constexpr int kTileDepth = 32;  // terms of each sum that one step adds

// A factor of a product: kTileSize lines, each with kTileDepth terms. It lies in shared memory as
// it does in global memory, with either terms or lines side by side, padded against bank conflicts.
template <class S, bool kTermsAdjacent>
struct alignas(kVectorBytes) Factor {
  static constexpr int kRows = kTermsAdjacent ? kTileSize : kTileDepth;
  static constexpr int kColumns = kTermsAdjacent ? kTileDepth : kTileSize;

  S items[kRows][kColumns + (kTermsAdjacent ? 4 : 8)];

  __device__ S operator()(int line, int term) const {
    return kTermsAdjacent ? items[line][term] : items[term][line];
  }

  // A thread's part of a factor, on its way from global memory.
  template <class T>
  struct Part {
    static constexpr int kPerRow = kColumns / 4, kRowStep = kTileThreads / kPerRow;

    Packed<T, 4> quads[kRows / kRowStep];

    // `row_at(r)` points to row r, or is null for zeros. Rows end `width` after `first_column`.
    template <class RowAt>
    __device__ Part(RowAt row_at, int64_t first_column, int64_t width) {
      const int64_t column = first_column + threadIdx.x % kPerRow * 4;
#pragma unroll
      for (int i = 0; i < kRows / kRowStep; ++i) {
        const T* row = row_at(i * kRowStep + threadIdx.x / kPerRow);
        quads[i] = row ? Packed<T, 4>::load_first(row + column, width - column) : Packed<T, 4>{};
      }
    }

    __device__ void store(Factor& factor) const {
#pragma unroll
      for (int i = 0; i < kRows / kRowStep; ++i) {
        S* row = factor.items[i * kRowStep + threadIdx.x / kPerRow];
        quads[i].template as<S>().store(row + threadIdx.x % kPerRow * 4);
      }
    }
  };
};

// Each warp holds a quarter of the sums, in the layout of the tensor cores. TF32 holds float16 and
// bfloat16 exactly, so `kTensorCores` rounds only float32.
template <class S, bool kTensorCores>
class TileProduct {
 public:
  static_assert(!kTensorCores || std::is_same_v<S, float>);

  template <class Left, class Right>
  __device__ void add(const Left& left, const Right& right) {
    if constexpr (kTensorCores) {
      const int group = lane() / 4;
#pragma unroll
      for (int term = lane() % 4; term < kTileDepth; term += 8) {
        uint32_t a[2][4], b[4][2];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          a[i / 4][i % 4] = to_tf32(left(row(i / 4 * 2 + i % 2), term + i % 4 / 2 * 4));
          b[i / 2][i % 2] = to_tf32(right(first_column() + i / 2 * 8 + group, term + i % 2 * 4));
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          mma<float>(sums_[i / 4][i % 4], a[i / 4], b[i % 4][0], b[i % 4][1]);
        }
      }
    } else {
#pragma unroll 4
      for (int term = 0; term < kTileDepth; ++term) {
#pragma unroll
        for (int r = 0; r < 4; ++r) {
#pragma unroll
          for (int c = 0; c < 8; ++c) sum(r, c) += left(row(r), term) * right(column(c), term);
        }
      }
    }
  }

  // Calls `use(row, column, sums)` for this thread's pairs of neighbouring columns.
  template <class Use>
  __device__ void for_each_pair(Use use) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
#pragma unroll
      for (int c = 0; c < 8; c += 2) use(row(r), column(c), Vector<S, 2>{sum(r, c), sum(r, c + 1)});
    }
  }

 private:
  __device__ static int first_column() { return threadIdx.x / kWarpSize % 2 * 32; }
  __device__ static int row(int r) { return threadIdx.x / kWarpSize / 2 * 32 + r * 8 + lane() / 4; }
  __device__ static int column(int c) {
    return first_column() + c / 2 * 8 + lane() % 4 * 2 + c % 2;
  }
  __device__ S& sum(int r, int c) { return sums_[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  S sums_[2][4][4] = {};
};

}  // namespace jax_prune::cuda
