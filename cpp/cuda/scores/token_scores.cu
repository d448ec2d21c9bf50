// Column sums. A block sums a band of columns over a share of the rows.
//
// All loads are aligned vectors, whatever the length of a row. A warp takes rows that lie a
// multiple of eight apart. These begin equally far into a vector, so each lane always meets the
// same columns.
#include <algorithm>

#include "cuda/common/partial_sums.cuh"
#include "cuda/scores/token_scores.h"

namespace jax_prune::cuda {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / kWarpSize, kPhases = 8;

// Measured on an H100. They are constants, so that sums are the same on every card.
struct Tuning {
  static constexpr int kWantedBlocks = 264;
  // A split costs a second launch, which a lane's first rows do not repay.
  static constexpr int kMinLaneRows = 8;
  // Below this, narrow bands spread the work instead.
  static constexpr int kSmallBytes = 4 << 20;
};

struct Layout {
  int log_lanes;  // of a row
  int64_t band_width;
  uint32_t bands, splits;
  Divisor queries;

  HOST_DEVICE int rows_at_once() const { return kThreads >> log_lanes; }
};

Layout plan_layout(int64_t examples, int64_t rows, int64_t keys, int itemsize) {
  const int per_vector = kVectorBytes / itemsize, spare_lanes = keys % per_vector != 0;
  const int64_t vectors = std::max<int64_t>(ceil_div(keys, per_vector), 1);
  Layout layout{std::min(ceil_log2(vectors + spare_lanes), ceil_log2(kWarpSize))};
  const auto lane_rows = [&] { return ceil_div(rows, layout.rows_at_once()); };
  if (examples * rows * keys * itemsize <= Tuning::kSmallBytes) {
    while (layout.log_lanes > spare_lanes && lane_rows() > Tuning::kMinLaneRows / 2)
      --layout.log_lanes;
  }
  layout.bands = ceil_div(vectors, (1 << layout.log_lanes) - spare_lanes);
  layout.band_width = ceil_div(vectors, layout.bands) * per_vector;
  const int64_t wanted = Tuning::kWantedBlocks / std::max<int64_t>(examples * layout.bands, 1);
  layout.splits = std::max<int64_t>(std::min(wanted, lane_rows() / Tuning::kMinLaneRows), 1);
  return layout;
}

__device__ bool keeps(bool mask) { return mask; }

template <class T>
__device__ bool keeps(T additive_mask) {
  return static_cast<Sum<T>>(additive_mask) >= 0;
}

// Of a mask that is the same in every row.
template <class T>
__device__ bool keeps_column(const Tensor& mask, int64_t example, int64_t key) {
  const int64_t at = mask.batch(example) + key * mask.stride[2];
  return mask.dtype == DType::kBool ? static_cast<bool*>(mask.data)[at]
                                    : keeps(static_cast<T*>(mask.data)[at]);
}

// One lane's columns, from `first` on. Those that lie outside the row hold anything.
// `Mask` is the element type of a mask that differs between rows, or void.
template <class T, class Mask, bool kMaskInVectors>
class Columns {
 public:
  static constexpr int N = kVectorBytes / sizeof(T);
  static constexpr bool kMasked = !std::is_void_v<Mask>;

  Vector<Sum<T>, N> sums = {};

  __device__ Columns(const TokenScores& p, const Layout& layout, int64_t example, int64_t first)
      : p_(p),
        layout_(layout),
        first_(first),
        weights_(p.weights.example<T>(example) + first),
        mask_(kMasked ? p.mask.example<MaskItem>(example) : nullptr),
        query_mask_(p.query_mask ? p.query_mask.example<bool>(example) : nullptr) {}

  // How many elements the buffer has from this lane's first in `row` on.
  __device__ int64_t room(uint32_t row) const {
    return static_cast<T*>(p_.weights.data) + p_.weights.elements - at(row);
  }

  // Adds `kCount` rows, or those before `end`. `kIsLast` allows a vector that leaves the buffer.
  template <int kCount, bool kIsLast = false>
  __device__ void add(uint32_t first_row, uint32_t step, uint32_t end) {
    bool counts[kCount];
#pragma unroll
    for (int r = 0; r < kCount; ++r) counts[r] = first_row + r * step < end;
    if (query_mask_) {
#pragma unroll
      for (int r = 0; r < kCount; ++r) {
        const uint32_t query = min(first_row + r * step, end - 1) % layout_.queries;
        counts[r] &= query_mask_[query * p_.query_mask.stride[0]];
      }
    }
    Packed<T, N> loaded[kCount];
    Allowed allowed[kCount] = {};
#pragma unroll
    for (int r = 0; r < kCount; ++r) {
      const uint32_t row = first_row + r * step;
      // Under a condition, each mask would be tested, and so waited for, before the next is loaded.
      if constexpr (kMasked) load_mask<kIsLast>(row < end ? row : first_row, allowed[r]);
      if (!counts[r]) continue;
      if constexpr (kIsLast) {
        loaded[r] = Packed<T, N>::load_first(at(row), room(row));
      } else {
        loaded[r].load(0, at(row));
      }
    }
#pragma unroll
    for (int r = 0; r < kCount; ++r) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (!kMasked || keeps(allowed[r][i])) sums[i] += static_cast<Sum<T>>(loaded[r][i]);
      }
    }
  }

 private:
  using MaskItem = std::conditional_t<kMasked, Mask, bool>;
  static constexpr bool kPacksMask = kMaskInVectors && N * sizeof(MaskItem) >= sizeof(uint32_t);
  using Allowed = std::conditional_t<kPacksMask, Packed<MaskItem, N>, Vector<MaskItem, N>>;

  __device__ const T* at(uint32_t row) const {
    return weights_ + uint64_t{row} * static_cast<uint32_t>(p_.weights.size[2]);
  }

  template <bool kIsLast>
  __device__ void load_mask(uint32_t row, Allowed& allowed) const {
    const MaskItem* own = mask_ + row / layout_.queries * p_.mask.stride[0] +
                          row % layout_.queries * p_.mask.stride[1];
    if constexpr (kPacksMask && kIsLast) {
      allowed = Allowed::load_first(own + first_, room(row));
    } else if constexpr (kPacksMask) {
      allowed.load(0, own + first_);
    } else {
      const int32_t last = p_.mask.size[2] - 1;
#pragma unroll
      for (int i = 0; i < N; ++i) allowed[i] = own[max(min(first_ + i, int64_t{last}), int64_t{0})];
    }
  }

  const TokenScores& p_;
  const Layout& layout_;
  int64_t first_;
  const T* weights_;
  const MaskItem* mask_;
  const bool* query_mask_;
};

template <class T, class Mask, bool kMaskInVectors>
__global__ void __launch_bounds__(kThreads, 2)
    sum_columns(const __grid_constant__ TokenScores p, const __grid_constant__ Layout layout) {
  using Own = Columns<T, Mask, kMaskInVectors>;
  constexpr int N = Own::N, kInFlight = !Own::kMasked ? 8 : kMaskInVectors ? 4 : 2;
  __shared__ Sum<T> by_warp[kWarps][kWarpSize * N];
  const int64_t keys = p.weights.size[2],
                band_start = blockIdx.x % layout.bands * layout.band_width;
  const int width = min(layout.band_width, keys - band_start);
  const uint32_t split = blockIdx.x / layout.bands % layout.splits;
  const int64_t example = blockIdx.x / layout.bands / layout.splits;
  const uint32_t rows = p.weights.size[0] * p.weights.size[1],
                 share = ceil_div(rows, layout.splits);
  const int warp = threadIdx.x / kWarpSize, lanes = 1 << layout.log_lanes;

  uint32_t end = min(rows, (split + 1) * share);
  uint32_t row = split * share + warp % kPhases +
                 kPhases * ((warp / kPhases * kWarpSize + lane()) >> layout.log_lanes);
  const int shift = (p.weights.batch(example) + row * keys) % N;
  const int place = lane() % lanes * N - shift;  // in the band
  Own columns(p, layout, example, band_start + place);

  bool is_wanted = place < width;
  if (!Own::kMasked && p.mask && is_wanted) {
    is_wanted = false;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      is_wanted |= keeps_column<T>(p.mask, example, band_start + max(min(place + i, width - 1), 0));
    }
  }
  if (is_wanted && row < end) {
    const uint32_t step = layout.rows_at_once(), last = row + (end - 1 - row) / step * step;
    if (columns.room(last) < N) {
      columns.template add<1, true>(last, step, end);
      end = last;
    }
#pragma unroll 1
    for (; row < end; row += kInFlight * step) columns.template add<kInFlight>(row, step, end);
  }

#pragma unroll
  for (int i = 0; i < N; ++i) {
    Sum<T> sum = columns.sums[i];
    for (int distance = lanes; distance < kWarpSize; distance *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    if (lane() < lanes && place + i >= 0) by_warp[warp][place + i] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= width) return;
  const int64_t key = band_start + threadIdx.x;
  Sum<T> sum = 0;
  for (int w = 0; w < kWarps; ++w) sum += by_warp[w][threadIdx.x];
  if (!Own::kMasked && p.mask && !keeps_column<T>(p.mask, example, key)) sum = 0;
  Sum<T>* parts =
      reinterpret_cast<Sum<T>*>(p.scratch.data) + (example * layout.splits + split) * keys;
  (layout.splits == 1 ? p.scores.example<Sum<T>>(example) : parts)[key] = sum;
}

template <class T, class Mask>
auto kernel_for(bool mask_in_vectors) {
  return mask_in_vectors ? sum_columns<T, Mask, true> : sum_columns<T, Mask, false>;
}

}  // namespace

int64_t token_scores_scratch_bytes(int64_t examples, int64_t rows, int64_t keys, int itemsize) {
  const int64_t splits = plan_layout(examples, rows, keys, itemsize).splits;
  return splits == 1 ? 0 : splits * keys * std::max(itemsize, 4);
}

void token_scores(const TokenScores& p, cudaStream_t stream) {
  const int64_t keys = p.weights.size[2], rows = p.weights.size[0] * p.weights.size[1];
  if (p.examples == 0 || keys == 0) return;
  require(rows <= INT32_MAX && keys <= INT32_MAX, "weights have too many rows or columns");
  visit_float(p.weights.dtype, [&](auto element) {
    using T = decltype(element);
    require(
        (reinterpret_cast<uintptr_t>(p.weights.data) | reinterpret_cast<uintptr_t>(p.mask.data)) %
                kVectorBytes ==
            0,
        "buffers must be aligned to 16 bytes");
    const bool has_whole_vectors = keys * sizeof(T) % kVectorBytes == 0;
    Layout layout = plan_layout(p.examples, rows, keys, sizeof(T));
    // A shard of the batch may want more splits than were planned for.
    layout.splits =
        std::clamp<int64_t>(p.scratch.bytes / p.examples / keys / sizeof(Sum<T>), 1, layout.splits);
    layout.queries = Divisor(p.weights.size[1]);

    const bool varies_by_row = p.mask.stride[0] || p.mask.stride[1];
    const bool is_full =
        p.mask.elements == p.examples * rows * keys && p.mask.elements == p.weights.elements;
    const bool mask_in_vectors = p.mask.size[2] == keys && (has_whole_vectors || is_full);
    const auto kernel = !varies_by_row                 ? sum_columns<T, void, false>
                        : p.mask.dtype == DType::kBool ? kernel_for<T, bool>(mask_in_vectors)
                                                       : kernel_for<T, T>(mask_in_vectors);
    launch(kernel, {p.examples * layout.bands * layout.splits, kThreads}, stream, p, layout);
    if (layout.splits == 1) return;
    launch_partial_sums<Sum<T>>(
        {p.scratch.data, layout.splits, keys, Groups::singles(p.examples), p.scores}, stream);
  });
}

}  // namespace jax_prune::cuda
