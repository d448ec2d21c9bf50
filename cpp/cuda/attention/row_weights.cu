// The steps of the probabilities and their gradient that walk along rows.
#include "cuda/attention/row_group.cuh"
#include "cuda/attention/weights.h"
#include "cuda/common/totals.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kEntriesInFlight = 4;

// The softmax reads no features, so the lanes of a group take entries instead.
RowGrid softmax_grid(const Attention& a) {
  constexpr int kUsualRounds = 4, kMaxLoneRounds = 16, kBusyThreads = 1 << 17;
  const int64_t queries = a.query.size[0],
                rounds = ceil_div(a.rows.indices.size[0], kEntriesInFlight);
  RowGrid rows(a, {Groups::singles(a.examples), 1}, queries, a.key.size[0]);
  // Several rounds repay the start of a row, unless the GPU has threads to spare.
  const int64_t threads = std::max(rounds / kUsualRounds, kBusyThreads / a.examples);
  rows.log_lanes = std::clamp(ceil_log2(ceil_div(threads, std::max<int64_t>(queries, 1))), 2, 5);
  rows.max_lone_row =
      std::min<uint32_t>(kMaxLoneRounds * kEntriesInFlight << rows.log_lanes, rows.hub_step);
  return rows;
}

// Calls `use(entry, load(entry))` for this lane's share of the group's row.
template <class Load, class Use>
__device__ void for_own_entries(const RowGroup& group, Span row, Load load, Use use) {
  const uint32_t step = group.parts * group.lanes;
#pragma unroll 1
  for (uint32_t first = row.begin + group.part * group.lanes + group.member; first < row.end;
       first += kEntriesInFlight * step) {
    decltype(load(0)) loaded[kEntriesInFlight];
#pragma unroll
    for (int i = 0; i < kEntriesInFlight; ++i) loaded[i] = load(min(first + i * step, row.end - 1));
#pragma unroll
    for (int i = 0; i < kEntriesInFlight; ++i) {
      if (first + i * step < row.end) use(first + i * step, loaded[i]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kRowThreads, 4)
    normalise_rows(const __grid_constant__ Attention a, EntryValues logits,
                   const __grid_constant__ Tensor weights, const __grid_constant__ RowGrid grid) {
  using S = Sum<T>;
  for_each_row(grid, a.rows, [&](const RowGroup& group) {
    const Masks masks(a, group.example);
    const PatternRow row(a.rows, group.example, group);
    const S* own_logits = logits.of<S>(group.example);
    struct Entry {
      S logit;
      bool is_seen;
    };
    const auto load = [&](uint32_t entry) {
      if (!a.has_masks) return Entry{own_logits[entry], true};
      const uint32_t key = row.indices[entry];
      return Entry{own_logits[entry], masks.has_query(group.token) && masks.has_key(key) &&
                                          masks.has_pair(group.token, key)};
    };
    auto total = Total<S>::empty();
    for_own_entries(group, row, load, [&](uint32_t, Entry entry) {
      if (entry.is_seen) total.merge({entry.logit, 1});
    });
    total.merge_lanes(group.lanes);
    merge_parts(group, total);
    const S factor = total.sum == 0 ? 1 : 1 / total.sum;
    T* own = weights.example<T>(group.example);
    for_own_entries(group, row, load, [&](uint32_t place, Entry entry) {
      if (entry.is_seen)
        own[place] = static_cast<T>(power_of_two(entry.logit - total.reference) * factor);
    });
  });
}

template <class S>
struct Weighted {
  S weight, value;

  __device__ void merge(Weighted other) { weight += other.weight, value += other.value; }
};

// A pair with the weight 0 gets no gradient, so the masks need not be read again.
template <class T>
__global__ void __launch_bounds__(kRowThreads, 4)
    differentiate_softmax(const __grid_constant__ Attention a,
                          const __grid_constant__ Tensor weights,
                          const __grid_constant__ Tensor d_weights, EntryValues d_logits,
                          const __grid_constant__ RowGrid grid) {
  using S = Sum<T>;
  for_each_row(grid, a.rows, [&](const RowGroup& group) {
    const Span row = group.entries(a.rows, group.example);
    const T *own = weights.example<T>(group.example), *given = d_weights.example<T>(group.example);
    const auto load = [&](uint32_t entry) {
      return Weighted<S>{static_cast<S>(own[entry]), static_cast<S>(given[entry])};
    };
    Weighted<S> sums = {};
    for_own_entries(group, row, load, [&](uint32_t, Weighted<S> pair) {
      if (pair.weight != 0) sums.merge({pair.weight, pair.weight * pair.value});
    });
    sums = {group.sum(sums.weight), group.sum(sums.value)};
    merge_parts(group, sums);
    const S mean = sums.value / sums.weight;  // rounded weights do not quite add up to 1
    for_own_entries(group, row, load, [&](uint32_t entry, Weighted<S> pair) {
      d_logits.of<S>(group.example)[entry] =
          pair.weight == 0 ? 0 : pair.weight * (pair.value - mean);
    });
  });
}

template <class S>
struct FeatureSums {
  Features<S> features;

  __device__ void merge(const FeatureSums& other) { add_scaled(features, S{1}, other.features); }
};

// Here a group's `example` numbers a group of examples that add to one result.
template <class T>
__global__ void __launch_bounds__(kRowThreads, kResidentRowBlocks<T>)
    sum_keys(const __grid_constant__ Attention a, EntryValues factors,
             const __grid_constant__ Tensor results, const __grid_constant__ RowGrid grid) {
  using S = Sum<T>;
  constexpr int N = kPairsInFlight<T>;
  const Groups& groups = grid.pass.groups;
  const auto walk = [&](const RowGroup& group) {
    FeatureSums<S> sums = {};
    for (int64_t member = 0; member < groups.members; ++member) {
      const int64_t example = groups.example(group.example, member);
      const Tokens<T> keys(a.key, example, group);
      const auto add = [&](uint32_t first, const auto& tokens, const auto& loaded) {
        S own[N];
#pragma unroll
        for (int i = 0; i < N; ++i) own[i] = tokens[i] < 0 ? 0 : factors.of<S>(example)[first + i];
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (own[i] != 0) add_scaled(sums.features, own[i], loaded[i]);  // padding may hold NaN
        }
      };
      const auto exists = [&](uint32_t key) { return key < a.key.size[0]; };
      PatternRow(a.rows, example, group)
          .for_each_batch<N>(group, exists, [&](int32_t key) { return keys[key]; }, add);
    }
    return sums;
  };
  walk_rows(grid, a.rows, walk, [&](const RowGroup& group, const FeatureSums<S>& sums) {
    Tokens<T>(results, groups.first(group.example), group)
        .store(group.token, scaled(sums.features, static_cast<S>(a.scale)));
  });
}

}  // namespace

void softmax(const Attention& a, EntryValues logits, const Tensor& weights, cudaStream_t stream) {
  const RowGrid rows = softmax_grid(a);
  visit_float(a.query.dtype, [&]<class T>(T) {
    launch(normalise_rows<T>, rows.grid(), stream, a, logits, weights, rows);
  });
}

void softmax_gradient(const Attention& a, const Tensor& weights, const Tensor& d_weights,
                      EntryValues d_logits, cudaStream_t stream) {
  const RowGrid rows = softmax_grid(a);
  visit_float(a.query.dtype, [&]<class T>(T) {
    launch(differentiate_softmax<T>, rows.grid(), stream, a, weights, d_weights, d_logits, rows);
  });
}

void sum_keys_by_rows(const Attention& a, EntryValues factors, const Tensor& sums, const Pass& pass,
                      cudaStream_t stream) {
  const RowGrid rows(a, pass, a.query.size[0], a.key.size[0]);
  visit_float(a.query.dtype, [&]<class T>(T) {
    launch(sum_keys<T>, rows.grid(), stream, a, factors, sums, rows);
  });
}

}  // namespace jax_prune::cuda
