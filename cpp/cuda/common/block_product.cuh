// A block's product of two matrices whose rows are gathered. They pass through shared memory in
// steps of 128 bytes of terms, several steps ahead of the sums.
#pragma once

#include "cuda/common/tile_math.cuh"

namespace jax_prune::cuda {

constexpr uint32_t kNoRow = ~0u;  // gives zeros

// A line of a factor is a row or a column of the product. Memory has either side by side.
enum class Adjacent { kTerms, kLines };

template <class T>
constexpr int kStepTerms = 128 / sizeof(T);

// One step of a factor, in the order that it has in global memory.
template <class T, int kLines, Adjacent kAdjacent>
struct Factor {
  static constexpr bool kByTerms = kAdjacent == Adjacent::kTerms;
  static constexpr int kChunk = kVectorBytes / sizeof(T);
  using Tile = std::conditional_t<kByTerms, SharedTile<T, kStepTerms<T>, kLines>,
                                  SharedTile<T, kLines, kStepTerms<T>>>;
  using Chunk = Vector<T, kChunk>;

  Tile tile;

  // Starts to load row `row_at(r)` of `from` as row r.
  template <class RowAt>
  __device__ void load(Matrix<T> from, RowAt row_at) const {
    if (!from.is_aligned_to(kVectorBytes)) return tile.gather_unaligned(from, kNoRow, row_at);
    typename Tile::OwnRows rows;
#pragma unroll
    for (int pass = 0; pass < Tile::kPasses; ++pass) rows[pass] = row_at(Tile::own_row(pass));
    tile.gather({from, kNoRow}, rows);
  }

  __device__ uint32_t at(int line, int term) const {
    return kByTerms ? tile.at(line, term * sizeof(T)) : tile.at(term, line * sizeof(T));
  }

  __device__ T operator()(int line, int term) const { return *shared_pointer<T>(at(line, term)); }

  // The adjacent elements from this one on.
  __device__ Chunk chunk(int line, int term) const {
    return Chunk::load(shared_pointer<T>(at(line, term)));
  }

  // 16 lines and 32 bytes of terms, as mma.sync takes its left factor. Floats need adjacent terms.
  __device__ Vector<uint32_t, 4> fragment(int line, int term) const {
    if constexpr (kByTerms) {
      return load_matrices(at(lane() % 16, term + lane() / 16 * kChunk) + line * Tile::kPitch);
    } else {
      const uint32_t first = at(line + lane() / 8 % 2 * 8, lane() / 16 * 8 + lane() % 8);
      return load_matrices<true>(first + term * Tile::kPitch);
    }
  }

  // The same for wgmma, which takes 64 lines.
  __device__ uint64_t description(int line, int term) const {
    return wgmma::advance(wgmma::describe(tile.address, Tile::kPitch),
                          kByTerms ? line * Tile::kPitch + term * sizeof(T)
                                   : line / 64 * Tile::kPanelBytes + term * Tile::kPitch);
  }
};

// How a product is computed: in T, of kSize x kSize sums, on tensor cores or in full precision.
template <class T, int kSize, bool kTensorCores>
struct ProductKind {
  using Element = T;
  static constexpr int size = kSize;
  static constexpr bool takes_tensor_cores = kTensorCores;
};

HOST_DEVICE constexpr int product_stages(int size) { return size == 64 ? 4 : 3; }
constexpr int product_shared_bytes(int size) { return product_stages(size) * 2 * size * 128; }

// TF32 takes mma.sync on Hopper too, as only registers let both factors be rounded and transposed.
template <class Kind, Adjacent kLeftAdjacent, Adjacent kRightAdjacent>
class BlockProduct {
  using T = typename Kind::Element;
  using S = Sum<T>;
  static constexpr int kSize = Kind::size, kBands = kSize / kTileRows, kTerms = kStepTerms<T>;
  static constexpr bool kIsTf32 = Kind::takes_tensor_cores && sizeof(T) == 4;
  static constexpr bool kTakesWgmma = wgmma::kAvailable && sizeof(T) == 2;

 public:
  using Left = Factor<T, kSize, kLeftAdjacent>;
  using Right = Factor<T, kSize, kRightAdjacent>;
  static constexpr int kRun = kVectorBytes / sizeof(S);
  using Run = Vector<S, kRun>;  // the sums of neighbouring columns

  // Adds `steps` steps. `load(left, right)` starts to load the next, and `after()` follows each.
  template <class Load, class After>
  __device__ void add(uint32_t steps, Load load, After after) {
    constexpr int kStages = product_stages(kSize);
    const auto left = [](uint32_t stage) { return Left{Left::Tile::number(2 * stage)}; };
    const auto right = [](uint32_t stage) { return Right{Right::Tile::number(2 * stage + 1)}; };
    const auto start_loading = [&](uint32_t step, uint32_t stage) {
      if (step < steps) load(left(stage), right(stage));
      end_copy_group();
    };
#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) start_loading(step, step);
#pragma unroll 1
    for (uint32_t step = 0, stage = 0, free_stage = kStages - 1; step < steps; ++step) {
      wait_for_copy_groups<kStages - 2>();
      if constexpr (kTakesWgmma) {
        publish_tiles();
        start_wgmma(left(stage), right(stage));
        start_loading(step + kStages - 1, free_stage);
#pragma unroll
        for (auto& band : sums_) wait_for(band);
      } else {
        __syncthreads();
        start_loading(step + kStages - 1, free_stage);
        if constexpr (Kind::takes_tensor_cores) {
          add_by_mma(left(stage), right(stage));
        } else {
          add_in_full_precision(left(stage), right(stage));
        }
      }
      after();
      free_stage = stage;
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    __syncthreads();
  }

  __device__ void clear() {
#pragma unroll
    for (auto& band : sums_) band = {};
  }

  // Calls `writer(row)` for each of this thread's rows, and its result with each `(column, run)`.
  // All lanes must take part.
  template <class Writer>
  __device__ void write(Writer writer) const {
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      const int half = i % 2, quarter = lane() % 4;
      const auto& sums = sums_[i / 2];
      const auto write_run = writer(i / 2 * kTileRows + own_row(half));
#pragma unroll
      for (int j = 0; j < kSize / (4 * kRun); ++j) {
        Run run;
        int column = (4 * j + quarter) * kRun;
        if constexpr (!Kind::takes_tensor_cores) {
#pragma unroll
          for (int c = 0; c < kRun; ++c) run[c] = sums[(2 * j + half) * kRun + c];
        } else if constexpr (kIsTf32 && !Right::kByTerms) {
#pragma unroll
          for (int c = 0; c < kRun; ++c) run[c] = sums[j / 2 * 16 + 4 * c + 2 * half + j % 2];
        } else {  // neighbouring lanes swap pairs of columns
          const bool is_odd = quarter % 2;
          column = 16 * j + 8 * is_odd + quarter / 2 * 4;
#pragma unroll
          for (int c = 0; c < 2; ++c) {
            const S low = sums[8 * j + 2 * half + c], high = sums[8 * j + 4 + 2 * half + c];
            const S theirs = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
            run[c] = is_odd ? theirs : low;
            run[2 + c] = is_odd ? high : theirs;
          }
        }
        write_run(column, run);
      }
    }
  }

 private:
  // No instruction transposes floats. Lanes take such lines that plain loads meet no bank twice.
  __device__ static int own_row(int half) {
    if (!kIsTf32 || Left::kByTerms) return row_of_half(half);
    const int warp = threadIdx.x / kWarpSize;
    return warp / 2 * 32 + lane() / 16 * 16 + warp % 2 * 8 + half * 4 + lane() / 4 % 4;
  }

  __device__ static Vector<uint32_t, 4> rounded(Vector<uint32_t, 4> words) {
#pragma unroll
    for (uint32_t& word : words.items) word = kIsTf32 ? to_tf32(bit_cast<float>(word)) : word;
    return words;
  }

  __device__ void start_wgmma(Left left, Right right) {
#pragma unroll
    for (auto& band : sums_) wgmma::pin(band);
    wgmma::begin_group();
#pragma unroll
    for (int term = 0; term < kTerms; term += 16) {
#pragma unroll
      for (int i = 0; i < kBands * kBands; ++i) {
        wgmma::multiply<T, !Left::kByTerms, !Right::kByTerms>(
            &sums_[i / kBands][i % kBands * 32], left.description(i / kBands * kTileRows, term),
            right.description(i % kBands * kTileRows, term), true);
      }
    }
    wgmma::end_group();
  }

  __device__ void add_by_mma(Left left, Right right) {
    const int own_term = lane() % 4, group = lane() / 4;
#pragma unroll
    for (int term = 0; term < kTerms; term += kTerms / 4) {
      Vector<uint32_t, 4> a[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        if constexpr (kIsTf32 && !Left::kByTerms) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const uint32_t first = left.at(own_row(i % 2), own_term + i / 2 * 4);
            const int further = band * 2 * Left::Tile::kPanelBytes + term * Left::Tile::kPitch;
            a[band][i] = *shared_pointer<uint32_t>(first + further);
          }
        } else {
          a[band] = left.fragment(band * kTileRows + threadIdx.x / kWarpSize * 16, term);
        }
        a[band] = rounded(a[band]);
      }
      const auto add_block = [&](int block, uint32_t low, uint32_t high) {
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          mma<T>(&sums_[band][4 * block], a[band].items, low, high);
        }
      };
      if constexpr (kIsTf32 && !Right::kByTerms) {  // one load serves four blocks of eight columns
#pragma unroll
        for (int panel = 0; panel < Right::Tile::kPanels; ++panel) {
          const auto load = [&](int more) {
            const uint32_t first = right.at(group / 2 * 4 + group % 2 * 16, own_term + more);
            const int further = panel * Right::Tile::kPanelBytes + term * Right::Tile::kPitch;
            return rounded(Vector<uint32_t, 4>::load(shared_pointer<uint32_t>(first + further)));
          };
          const auto low = load(0), high = load(4);
#pragma unroll
          for (int i = 0; i < 4; ++i) add_block(4 * panel + i, low[i], high[i]);
        }
      } else {
#pragma unroll
        for (int line = 0; line < kSize; line += 16) {
          const auto b = rounded(right.fragment(line, term));
          add_block(line / 8, b[0], b[2]);
          add_block(line / 8 + 1, b[1], b[3]);
        }
      }
    }
  }

  __device__ void add_in_full_precision(Left left, Right right) {
#pragma unroll 1
    for (int term = 0; term < kTerms; term += kRun) {
      Run a[2 * kBands];
#pragma unroll
      for (int i = 0; i < 2 * kBands; ++i) {
        const int row = i / 2 * kTileRows + own_row(i % 2);
        if constexpr (Left::kByTerms) {
          a[i] = left.chunk(row, term);
        } else {
#pragma unroll
          for (int t = 0; t < kRun; ++t) a[i][t] = left(row, term + t);
        }
      }
#pragma unroll
      for (int j = 0; j < kSize / (4 * kRun); ++j) {
        const int column = (4 * j + lane() % 4) * kRun;
        Run b[kRun];
#pragma unroll
        for (int k = 0; k < kRun; ++k) {
          b[k] = Right::kByTerms ? right.chunk(column + k, term) : right.chunk(column, term + k);
        }
#pragma unroll
        for (int n = 0; n < kRun * 2 * kBands * kRun; ++n) {
          const int c = n % kRun, i = n / kRun % (2 * kBands), t = n / (kRun * 2 * kBands);
          S& sum = sums_[i / 2][(2 * j + i % 2) * kRun + c];
          sum = fma(a[i][t], Right::kByTerms ? b[c][t] : b[t][c], sum);
        }
      }
    }
  }

  Vector<S, kSize / 2> sums_[kBands] = {};
};

// Calls `visit` with the ProductKind for `dtype`, of size 64 or 128. Doubles have only the first.
template <class Visitor>
void visit_product(DType dtype, bool full_precision, int size, Visitor visit) {
  visit_float(dtype, [&]<class T>(T) {
    const auto with = [&]<bool kTensorCores>(std::bool_constant<kTensorCores>) {
      if constexpr (sizeof(T) < 8) {
        if (size == 128) return visit(ProductKind<T, 128, kTensorCores>{});
      }
      visit(ProductKind<T, 64, kTensorCores>{});
    };
    if (sizeof(T) == 4 && full_precision) return with(std::bool_constant<sizeof(T) == 2>{});
    with(std::bool_constant<(sizeof(T) < 8)>{});
  });
}

}  // namespace jax_prune::cuda
