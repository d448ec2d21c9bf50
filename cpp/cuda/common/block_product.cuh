// A block's product of two matrices whose rows are gathered. They pass through shared memory in
// steps, which are loaded ahead of the sums.
#pragma once

#include "cuda/common/cluster.cuh"
#include "cuda/common/factor.cuh"

namespace jax_prune::cuda {

// How a product is computed: in T, of kSize x kSize sums, on tensor cores or in full precision.
template <class T, int kSize, bool kTensorCores>
struct ProductKind {
  using Element = T;
  static constexpr int size = kSize;
  static constexpr bool takes_tensor_cores = kTensorCores;
  // On one multiprocessor, as far as registers allow.
  static constexpr int resident_blocks = kSize == 64 && sizeof(T) < 8 ? 4 : 2;
};

// A product has as many stages as the block's shared memory holds. The deep pipeline is for small
// tiles in few blocks, where no other block fills the waits.
constexpr int kPlainStages = 3, kDeepStages = 6;

HOST_DEVICE constexpr int product_shared_bytes(int size, int stages = kPlainStages) {
  return stages * 2 * size * 128;
}

template <class Kind, Adjacent kLeftAdjacent, Adjacent kRightAdjacent>
class BlockProduct {
  using T = typename Kind::Element;
  using S = Sum<T>;
  static constexpr int kSize = Kind::size, kBands = kSize / kTileRows, kTerms = kStepTerms<T>;
  static constexpr bool kIsTf32 = Kind::takes_tensor_cores && sizeof(T) == 4;
  static constexpr bool kTakesWgmma = Kind::takes_tensor_cores && wgmma::kAvailable;
  using Left = Factor<T, kSize, kLeftAdjacent>;
  using Right = Factor<T, kSize, kRightAdjacent>;

 public:
  using Run = Vector<S, 4>;  // the sums of neighbouring columns

  // Adds `steps` steps. `load(left, right)` starts to load the next, and `after()` follows each.
  template <class Load, class After>
  __device__ void add(uint32_t steps, Load load, After after) {
    const uint32_t stages = is_deep() ? kDeepStages : kPlainStages;
    const auto start_loading = [&](uint32_t step, uint32_t stage) {
      if (step < steps) load(Left(2 * stage), Right(2 * stage + 1));
      end_copy_group();
    };
    const auto prepare = [&](uint32_t step, uint32_t stage) {
      is_deep() ? wait_for_copy_groups<kDeepStages - 2>()
                : wait_for_copy_groups<kPlainStages - 2>();
      if (step >= steps) return;
      Left(2 * stage).template prepare<kIsTf32>();
      Right(2 * stage + 1).template prepare<kIsTf32>();
    };
#pragma unroll 1
    for (uint32_t step = 0; step < stages - 1; ++step) start_loading(step, step);
    prepare(0, 0);
#pragma unroll 1
    for (uint32_t step = 0, stage = 0, spare = stages - 1; step < steps; ++step) {
      const uint32_t next = stage + 1 == stages ? 0 : stage + 1;
      const Left left(2 * stage);
      const Right right(2 * stage + 1);
      publish_tiles();
      if constexpr (kTakesWgmma) start_wgmma(left, right);
      start_loading(step + stages - 1, spare);
      if constexpr (!Kind::takes_tensor_cores) {
        add_in_full_precision(left, right);
      } else if constexpr (!kTakesWgmma) {
        add_by_mma(left, right);
      }
      prepare(step + 1, next);
      if constexpr (kTakesWgmma) {
#pragma unroll
        for (auto& band : sums_) wait_for(band);
      }
      after();
      spare = stage;
      stage = next;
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
      const auto write_run = writer(i / 2 * kTileRows + Left::line_at(row_of_half(half)));
#pragma unroll
      for (int j = 0; j < kSize / 16; ++j) {
        Run run;
        if constexpr (Right::kLiesTransposed) {  // neighbouring lanes swap pairs of columns
          const bool is_odd = quarter % 2;
#pragma unroll
          for (int c = 0; c < 2; ++c) {
            const S low = sums[8 * j + 2 * half + c], high = sums[8 * j + 4 + 2 * half + c];
            const S theirs = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
            run[c] = is_odd ? theirs : low;
            run[2 + c] = is_odd ? high : theirs;
          }
          write_run(16 * j + 8 * is_odd + quarter / 2 * 4, run);
        } else {
#pragma unroll
          for (int c = 0; c < 4; ++c) run[c] = sums[j / 2 * 16 + 4 * c + 2 * half + j % 2];
          write_run(16 * j + 4 * quarter, run);
        }
      }
    }
  }

  // Writes the sums' row r to row `row_at(r)` of `to`, as far as both exist.
  template <class To, class RowAt>
  __device__ void store(Matrix<To> to, RowAt row_at) const {
    const bool is_whole = to.width() >= kSize && to.is_aligned_to(alignof(Vector<To, 4>));
    const auto store_with = [&](auto store_run) {
      write([&](int r) {
        const uint32_t row = row_at(r);
        return [&, exists = row != kNoRow, first = to.at(row, 0)](int column, Run run) {
          if (exists) store_run(convert<To>(run), first + column, to.width() - column);
        };
      });
    };
    if (is_whole) return store_with([](auto run, To* at, int) { run.store(at); });
    store_with([](auto run, To* at, int count) { run.store_first(at, count); });
  }

  // The same for the sum over a cluster of `blocks`, of which this is number `block`.
  template <class To, class RowAt>
  __device__ void store_sum_of_cluster(Matrix<To> to, RowAt row_at, uint32_t block,
                                       uint32_t blocks) const {
    constexpr int kRowRuns = kSize / 4, kPitch = kRowRuns + 4;
    static_assert(kSize * kPitch * sizeof(Run) <= product_shared_bytes(kSize));
    Run* runs = reinterpret_cast<Run*>(dynamic_shared_memory());
    write([&](int r) { return [=](int column, Run run) { runs[r * kPitch + column / 4] = run; }; });
    sync_cluster();
    for (uint32_t i = block * kTileThreads + threadIdx.x; i < kSize * kRowRuns;
         i += blocks * kTileThreads) {
      const uint32_t r = i / kRowRuns, row = row_at(r);
      const int column = i % kRowRuns * 4;
      if (row == kNoRow || column >= to.width()) continue;
      Run terms[kMaxClusterBlocks] = {}, sum = {};
#pragma unroll
      for (int b = 0; b < kMaxClusterBlocks; ++b) {
        if (b < blocks) terms[b] = *in_block(&runs[r * kPitch + column / 4], b);
      }
#pragma unroll
      for (const Run& term : terms) sum += term;
      convert<To>(sum).store_first(to.at(row, 0) + column, to.width() - column);
    }
    leave_cluster();
  }

 private:
  __device__ static bool is_deep() {
    uint32_t bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    return kSize == 64 && bytes == product_shared_bytes(kSize, kDeepStages);
  }

  __device__ void start_wgmma(Left left, Right right) {
#pragma unroll
    for (auto& band : sums_) wgmma::pin(band);
    wgmma::begin_group();
#pragma unroll
    for (int term = 0; term < kTerms; term += kTerms / 4) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        wgmma::multiply<T, kSize, Left::kLiesTransposed, Right::kLiesTransposed>(
            sums_[band].items, left.description(band * kTileRows, term), right.description(0, term),
            true);
      }
    }
    wgmma::end_group();
  }

  __device__ void add_by_mma(Left left, Right right) {
#pragma unroll
    for (int term = 0; term < kTerms; term += kTerms / 4) {
      Vector<uint32_t, 4> a[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        a[band] = left.fragment(band * kTileRows + threadIdx.x / kWarpSize * 16, term);
      }
#pragma unroll
      for (int place = 0; place < kSize; place += 16) {
        const auto b = right.fragment(place, term);
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          mma<T>(&sums_[band][place / 2], a[band].items, b[0], b[2]);
          mma<T>(&sums_[band][place / 2 + 4], a[band].items, b[1], b[3]);
        }
      }
    }
  }

  // The sums lie as the tensor cores' do.
  __device__ void add_in_full_precision(Left left, Right right) {
    constexpr int kChunk = kVectorBytes / sizeof(T);
#pragma unroll 1
    for (int term = 0; term < kTerms; term += kChunk) {
      typename Left::Chunk a[2 * kBands];
#pragma unroll
      for (int i = 0; i < 2 * kBands; ++i) {
        a[i] = left.chunk(i / 2 * kTileRows + row_of_half(i % 2), term);
      }
#pragma unroll
      for (int j = 0; j < kSize / 4; ++j) {
        const int first_sum = j / 2 * 4 + j % 2;
        const auto b = right.chunk(column_of(first_sum), term);
#pragma unroll
        for (int n = 0; n < kChunk * 2 * kBands; ++n) {
          const int i = n % (2 * kBands), t = n / (2 * kBands);
          S& sum = sums_[i / 2][first_sum + i % 2 * 2];
          sum = fma(a[i][t], b[t], sum);
        }
      }
    }
  }

  Vector<S, kSize / 2> sums_[kBands] = {};
};

// Calls `visit` with the ProductKind for `dtype`, of size 64 or 128. Doubles have only the first.
template <bool kMayBeLarge = true, class Visitor>
void visit_product(DType dtype, bool full_precision, int size, Visitor visit) {
  visit_float(dtype, [&]<class T>(T) {
    const auto with = [&]<bool kTensorCores>(std::bool_constant<kTensorCores>) {
      if constexpr (kMayBeLarge && sizeof(T) < 8) {
        if (size == 128) return visit(ProductKind<T, 128, kTensorCores>{});
      }
      visit(ProductKind<T, 64, kTensorCores>{});
    };
    if (sizeof(T) == 4 && full_precision) return with(std::bool_constant<sizeof(T) == 2>{});
    with(std::bool_constant<(sizeof(T) < 8)>{});
  });
}

}  // namespace jax_prune::cuda
