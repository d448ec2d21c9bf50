// Kernels with a thread for each entry of a pattern, so that no long row holds them up.
#include "cuda/attention/row_group.cuh"
#include "cuda/attention/weights.h"

namespace jax_prune::cuda {
namespace {

constexpr int kThreads = 256;

// A thread takes its entry in a run of examples, which mostly share their pattern.
struct EntryGrid {
  int64_t examples, run;
  Divisor chunks;

  explicit EntryGrid(const Attention& a)
      : examples(a.examples), chunks(ceil_div(a.rows.indices.size[0], kThreads)) {
    constexpr int64_t kBusyBlocks = 2048, kLongestRun = 8;
    const int64_t most =
        std::clamp<int64_t>(examples * chunks.value() / kBusyBlocks, 1, kLongestRun);
    run = ceil_div(examples, ceil_div(examples, most));
  }

  Grid grid() const { return {ceil_div(examples, run) * chunks.value(), kThreads}; }

  __device__ uint32_t entry() const { return blockIdx.x % chunks * kThreads + threadIdx.x; }

  // Calls `use(example, locate(example))`, and locates anew only in another pattern.
  template <class Locate, class Use>
  __device__ void for_each_example(const Pattern& pattern, Locate locate, Use use) const {
    const int64_t first = blockIdx.x / chunks * run;
    decltype(locate(0)) found;
    int64_t pointers = -1, indices = -1;
    for (int64_t example = first; example < min(first + run, examples); ++example) {
      const int64_t own[2] = {pattern.indptr.batch(example), pattern.indices.batch(example)};
      if (own[0] != pointers || own[1] != indices) found = locate(example);
      pointers = own[0], indices = own[1];
      use(example, found);
    }
  }
};

// The last place in `span` whose item is at most `value`, or else the first.
__device__ uint32_t find_place(const uint32_t* items, Span span, uint32_t value) {
  while (span.size() > 1) {
    const uint32_t middle = span.begin + span.size() / 2;
    span = value < items[middle] ? Span{span.begin, middle} : Span{middle, span.end};
  }
  return span.begin;
}

struct Pair {
  int32_t row = -1, column = -1;
};

// None for padding.
__device__ Pair pair_at(const Pattern& pattern, int64_t example, uint32_t entry, uint32_t columns) {
  if (entry >= pattern.indices.size[0]) return {};
  const uint32_t rows = pattern.indptr.size[0] - 1;
  const uint32_t column = pattern.indices.example<uint32_t>(example)[entry];
  const uint32_t row = find_place(pattern.indptr.example<uint32_t>(example), {0, rows + 1}, entry);
  if (row >= rows || column >= columns) return {};
  return {static_cast<int32_t>(row), static_cast<int32_t>(column)};
}

// Each group of lanes multiplies the pairs of its members, one after the other.
template <class T>
__global__ void __launch_bounds__(kThreads)
    find_logits(const __grid_constant__ Attention a, const __grid_constant__ Pass pass,
                EntryValues logits, EntryGrid grid, int log_lanes, Sum<T> scale) {
  if (pass.has_tiles && !*pass.leaves_rows) return;
  const FeatureLanes group(log_lanes);
  const auto locate = [&](int64_t example) {
    const Pair pair = pair_at(a.rows, example, grid.entry(), a.key.size[0]);
    const bool is_tiled =
        pair.row >= 0 && pass.takes_tiles(a.rows, example, a.rows.window_of(pair.row));
    return is_tiled ? Pair{} : pair;
  };
  grid.for_each_example(a.rows, locate, [&](int64_t example, Pair own) {
    if (!__any_sync(kAllLanes, own.row >= 0)) return;
    constexpr int N = kPairsInFlight<T>;
    const Tokens<T> queries(a.query, example, group), keys(a.key, example, group);
    Sum<T> own_product = 0;
#pragma unroll 1
    for (int first = 0; first < group.lanes; first += N) {
      Loaded<T> query[N], key[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        query[i] = queries[__shfl_sync(kAllLanes, own.row, first + i, group.lanes)];
        key[i] = keys[__shfl_sync(kAllLanes, own.column, first + i, group.lanes)];
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (first + i >= group.lanes) break;
        const Sum<T> product = group.dot(convert<Sum<T>>(query[i]), key[i]);
        if (group.member == first + i) own_product = product;
      }
    }
    if (own.row >= 0) logits.of<Sum<T>>(example)[grid.entry()] = own_product * scale;
  });
}

template <class S>
__global__ void __launch_bounds__(kThreads)
    order_by_column(const __grid_constant__ Attention a, const __grid_constant__ Pattern columns,
                    EntryValues from, EntryValues to, EntryGrid grid) {
  constexpr uint32_t kNone = ~0u;
  const auto locate = [&](int64_t example) {
    const auto [key, query] = pair_at(columns, example, grid.entry(), a.query.size[0]);
    if (key < 0) return kNone;
    const uint32_t row = query;
    const Span entries = a.rows.entries_of(example, {row, row + 1});
    if (entries.size() == 0) return kNone;
    return find_place(a.rows.indices.example<uint32_t>(example), entries, key);
  };
  grid.for_each_example(columns, locate, [&](int64_t example, uint32_t source) {
    if (source != kNone) to.of<S>(example)[grid.entry()] = from.of<S>(example)[source];
  });
}

}  // namespace

void logits_by_entries(const Attention& a, EntryValues logits, const Pass& pass,
                       cudaStream_t stream) {
  const EntryGrid entries(a);
  visit_float(a.query.dtype, [&]<class T>(T) {
    launch(find_logits<T>, entries.grid(), stream, a, pass, logits, entries, log_feature_lanes(a),
           static_cast<Sum<T>>(a.scale * kLog2E));
  });
}

void transpose_entries(const Attention& a, const Pattern& columns, EntryValues from, EntryValues to,
                       cudaStream_t stream) {
  const EntryGrid entries(a);
  visit_float(a.query.dtype, [&]<class T>(T) {
    launch(order_by_column<Sum<T>>, entries.grid(), stream, a, columns, from, to, entries);
  });
}

}  // namespace jax_prune::cuda
