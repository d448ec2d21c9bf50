// Column sums. A block sums a band of columns over a share of the rows.
#include <algorithm>

#include "cuda/common/partial_sums.cuh"
#include "cuda/scores/token_scores.h"

namespace jax_prune::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kRowsInFlight = 4;
constexpr int kMinBlockRows = kWarps * kRowsInFlight;
// Enough to fill a large GPU twice. A constant, so that sums are the same on every card.
constexpr int kWantedBlocks = 2048;

// Each lane owns 16 bytes of a row.
constexpr int band_width(int itemsize) { return kWarpSize * kVectorBytes / itemsize; }

int64_t wanted_splits(int64_t examples, int64_t rows, int64_t keys, int itemsize) {
  const int64_t blocks = std::max<int64_t>(examples * ceil_div(keys, band_width(itemsize)), 1);
  return std::max<int64_t>(std::min(kWantedBlocks / blocks, rows / kMinBlockRows), 1);
}

__device__ bool keeps(bool mask) { return mask; }

template <class T>
__device__ bool keeps(T additive_mask) {
  return static_cast<Sum<T>>(additive_mask) >= 0;
}

// A lane's N columns of a band. They are neighbours if rows allow 16-byte loads. Otherwise they lie
// a warp apart, so that single loads coalesce.
template <int N, bool kAligned>
struct Columns {
  int64_t first, keys;

  __device__ Columns(int64_t band, int64_t keys)
      : first(band * kWarpSize * N + lane() * (kAligned ? N : 1)), keys(keys) {}

  __device__ static constexpr int offset(int i) { return kAligned ? i : i * kWarpSize; }

  template <class T>
  __device__ Vector<T, N> load(const T* row, int64_t stride = 1) const {
    Vector<T, N> items = {};
    if (kAligned && stride == 1) {
      if (first < keys) items = Vector<T, N>::load(row + first);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (offset(i) < keys - first) items[i] = row[(first + offset(i)) * stride];
      }
    }
    return items;
  }
};

// `Mask` is the element type of a mask that differs between rows, or void.
template <class T, class Mask, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    sum_columns(const __grid_constant__ TokenScores p, uint32_t bands, uint32_t splits) {
  constexpr int N = kVectorBytes / sizeof(T);
  constexpr bool kMasked = !std::is_void_v<Mask>;
  using MaskItem = std::conditional_t<kMasked, Mask, bool>;
  __shared__ Sum<T> by_warp[kWarps][kWarpSize * N];
  const int64_t queries = p.weights.size[1], keys = p.weights.size[2];
  const int64_t band = blockIdx.x % bands, split = blockIdx.x / bands % splits;
  const int64_t example = blockIdx.x / bands / splits;
  const int warp = threadIdx.x / kWarpSize;
  const int64_t rows = p.weights.size[0] * queries;
  const int64_t share = ceil_div(rows, splits), end = min(rows, (split + 1) * share);
  const Columns<N, kAligned> columns(band, keys);
  const T* weights = p.weights.example<T>(example);
  const MaskItem* mask = kMasked ? p.mask.example<MaskItem>(example) : nullptr;
  const bool* query_mask = p.query_mask ? p.query_mask.example<bool>(example) : nullptr;

  Vector<Sum<T>, N> sums = {};
  for (int64_t first = split * share + warp * kRowsInFlight; first < end; first += kMinBlockRows) {
    int64_t head = 0, query = 0;
    if (kMasked || query_mask) head = first / queries, query = first % queries;
    Vector<T, N> loaded[kRowsInFlight] = {};
    Vector<MaskItem, N> allowed[kRowsInFlight] = {};
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (first + r < end && (!query_mask || query_mask[query * p.query_mask.stride[0]])) {
        loaded[r] = columns.load(weights + (first + r) * keys);
        if constexpr (kMasked) {
          const int64_t offset = head * p.mask.stride[0] + query * p.mask.stride[1];
          allowed[r] = columns.load(mask + offset, p.mask.stride[2]);
        }
      }
      if (++query == queries) query = 0, ++head;
    }
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (!kMasked || keeps(allowed[r][i])) sums[i] += static_cast<Sum<T>>(loaded[r][i]);
      }
    }
  }

  const int64_t band_start = band * kWarpSize * N;
#pragma unroll
  for (int i = 0; i < N; ++i)
    by_warp[warp][columns.first - band_start + columns.offset(i)] = sums[i];
  __syncthreads();
  const int64_t key = band_start + threadIdx.x;
  if (threadIdx.x >= kWarpSize * N || key >= keys) return;
  Sum<T> sum = 0;
  for (int w = 0; w < kWarps; ++w) sum += by_warp[w][threadIdx.x];
  if (!kMasked && p.mask) {  // the same in every row, so it applies to the sum
    const int64_t at = p.mask.batch(example) + key * p.mask.stride[2];
    const bool is_boolean = p.mask.dtype == DType::kBool;
    if (!(is_boolean ? static_cast<bool*>(p.mask.data)[at]
                     : keeps(static_cast<T*>(p.mask.data)[at])))
      sum = 0;
  }
  Sum<T>* parts = reinterpret_cast<Sum<T>*>(p.scratch.data) + (example * splits + split) * keys;
  (splits == 1 ? p.scores.example<Sum<T>>(example) : parts)[key] = sum;
}

template <class T, class Mask>
auto kernel_for(bool is_aligned) {
  return is_aligned ? sum_columns<T, Mask, true> : sum_columns<T, Mask, false>;
}

}  // namespace

int64_t token_scores_scratch_bytes(int64_t examples, int64_t rows, int64_t keys, int itemsize) {
  const int64_t splits = wanted_splits(examples, rows, keys, itemsize);
  return splits == 1 ? 0 : splits * keys * std::max(itemsize, 4);
}

void token_scores(const TokenScores& p, cudaStream_t stream) {
  const int64_t keys = p.weights.size[2];
  if (p.examples == 0 || keys == 0) return;
  visit_float(p.weights.dtype, [&](auto element) {
    using T = decltype(element);
    const uint64_t offsets = keys * sizeof(T) | reinterpret_cast<uintptr_t>(p.weights.data) |
                             reinterpret_cast<uintptr_t>(p.mask.data);
    const bool is_aligned = offsets % kVectorBytes == 0;
    const bool varies_by_row = p.mask.stride[0] || p.mask.stride[1];
    const auto kernel = !varies_by_row                 ? kernel_for<T, void>(is_aligned)
                        : p.mask.dtype == DType::kBool ? kernel_for<T, bool>(is_aligned)
                                                       : kernel_for<T, T>(is_aligned);
    const int64_t bands = ceil_div(keys, band_width(sizeof(T)));
    const int64_t splits =
        std::max<int64_t>(p.scratch.bytes / p.examples / keys / sizeof(Sum<T>), 1);
    launch(kernel, {p.examples * bands * splits, kThreads}, stream, p, static_cast<uint32_t>(bands),
           static_cast<uint32_t>(splits));
    if (splits == 1) return;
    Groups each_alone{p.examples};
    each_alone.first.add_axis(p.examples, 1);
    launch_partial_sums<Sum<T>>({p.scratch.data, splits, keys, each_alone, p.scores}, stream);
  });
}

}  // namespace jax_prune::cuda
