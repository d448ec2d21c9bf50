// The general kernels for the probabilities, and for their gradient.
#include "cuda/attention/row_group.cuh"
#include "cuda/common/totals.cuh"

namespace jax_prune::cuda {
namespace {

// Computes each logit twice, because the weights' dtype is too coarse to hold it in between.
template <class T>
__global__ void __launch_bounds__(kRowThreads, kResidentRowBlocks<T>)
    weigh_rows(const __grid_constant__ Attention a, const __grid_constant__ Tensor weights,
               const __grid_constant__ RowGrid grid) {
  constexpr int N = 2 * kPairsInFlight<T>;  // no values are loaded
  for_each_row(grid, a.rows, [&](const RowGroup& group) {
    const QueryRow<T, N> row(a, group);
    auto total = Total<Sum<T>>::empty();
    row.for_each_batch([&](uint32_t, const auto&, const auto& logits, const auto&) {
      Sum<T> greatest = logits[0];
#pragma unroll
      for (const Sum<T> logit : logits.items) greatest = fmax(greatest, logit);
      total.raise(greatest);
#pragma unroll
      for (const Sum<T> logit : logits.items) total.sum += power_of_two(logit - total.reference);
    });
    merge_parts(group, total);
    const Sum<T> factor = total.inverse();
    T* own = weights.example<T>(group.example);
    row.for_each_batch([&](uint32_t first, const auto& keys, const auto& logits, const auto&) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (keys[i] < 0 || group.member != 0) continue;
        own[first + i] = static_cast<T>(power_of_two(logits[i] - total.reference) * factor);
      }
    });
  });
}

// One head's weights and their cotangents. A pair with the weight 0 adds to no gradient, so the
// masks need not be read again, and NaN in padding reaches nothing.
template <class T>
struct Entries {
  struct Pair {
    Sum<T> weight, cotangent;
  };

  const T *weights, *cotangents;

  __device__ Entries(const Tensor& all_weights, const AttentionGradients& g, int64_t example)
      : weights(all_weights.example<T>(example)), cotangents(g.d_out.example<T>(example)) {}

  __device__ Pair at(uint32_t entry, bool exists) const {
    if (!exists) return {};
    return {static_cast<Sum<T>>(weights[entry]), static_cast<Sum<T>>(cotangents[entry])};
  }
};

// Rounded weights do not quite add up to 1, so the mean divides by their sum.
template <class S>
struct WeightedMean {
  S sum, weight;

  __device__ void merge(WeightedMean other) { sum += other.sum, weight += other.weight; }
  __device__ S value() const { return weight == 0 ? 0 : sum / weight; }
};

template <class S>
struct FeatureSums {
  Features<S> features;

  __device__ void merge(const FeatureSums& other) { add_scaled(features, S{1}, other.features); }
};

template <class T>
__global__ void __launch_bounds__(kRowThreads, kResidentRowBlocks<T>)
    differentiate_queries(const __grid_constant__ Attention a,
                          const __grid_constant__ Tensor weights,
                          const __grid_constant__ AttentionGradients g,
                          const __grid_constant__ RowGrid grid) {
  using S = Sum<T>;
  constexpr int N = kPairsInFlight<T>;
  const auto walk = [&](const RowGroup& group) {
    const Entries<T> entries(weights, g, group.example);
    const PatternRow row(a.rows, group.example, group);
    WeightedMean<S> whole = {};
#pragma unroll 8
    for (uint32_t entry = row.begin + group.part; entry < row.end; entry += group.parts) {
      const auto [weight, cotangent] = entries.at(entry, true);
      whole.merge({weight == 0 ? 0 : weight * cotangent, weight});
    }
    merge_parts(group, whole);
    const S mean = whole.value();
    if (group.exists && group.part + group.member == 0)
      means_of<S>(a, group.example)[group.token] = mean;

    FeatureSums<S> sums = {};
    if (!g.d_query) return sums;
    const Tokens<T> keys(a.key, group.example, group);
    row.for_each_batch<N>(
        group, [&](uint32_t key) { return key < a.key.size[0]; },
        [&](int32_t key) { return keys[key]; },
        [&](uint32_t first, const auto& tokens, const auto& loaded) {
          typename Entries<T>::Pair pairs[N];
#pragma unroll
          for (int i = 0; i < N; ++i) pairs[i] = entries.at(first + i, tokens[i] >= 0);
#pragma unroll
          for (int i = 0; i < N; ++i) {
            const auto [weight, cotangent] = pairs[i];
            if (weight != 0) add_scaled(sums.features, weight * (cotangent - mean), loaded[i]);
          }
        });
    return sums;
  };
  walk_rows(grid, a.rows, walk, [&](const RowGroup& group, const FeatureSums<S>& sums) {
    if (!g.d_query) return;
    Tokens<T>(g.d_query, group.example, group)
        .store(group.token, scaled(sums.features, static_cast<S>(a.scale)));
  });
}

template <class T>
struct SeenQuery {
  Loaded<T> query;
  Span row;
  Sum<T> mean;
};

// Narrows each row to the entry that holds `key`. The searches wait for memory together.
template <int N>
__device__ void find_key(Span (&rows)[N], const int32_t* indices, int32_t key) {
  for (bool is_wide = true; is_wide;) {
    is_wide = false;
#pragma unroll
    for (Span& row : rows) {
      const uint32_t middle = row.begin + row.size() / 2;
      const bool is_before = row.size() > 1 && key < indices[middle];
      row = is_before ? Span{row.begin, middle} : Span{middle, row.end};
      is_wide |= row.size() > 1;
    }
  }
}

// Here a group's `example` numbers a group of heads that share their keys.
template <class T>
__global__ void __launch_bounds__(kRowThreads, kResidentRowBlocks<T>)
    differentiate_keys(const __grid_constant__ Attention a, const __grid_constant__ Tensor weights,
                       const __grid_constant__ AttentionGradients g,
                       const __grid_constant__ RowGrid grid) {
  using S = Sum<T>;
  constexpr int N = kPairsInFlight<T>;
  const auto walk = [&](const RowGroup& group) {
    FeatureSums<S> sums = {};
    for (int64_t member = 0; member < g.key_groups.members; ++member) {
      const int64_t example = g.key_groups.example(group.example, member);
      const Entries<T> entries(weights, g, example);
      const Tokens<T> queries(a.query, example, group);
      const auto load = [&](int32_t query) {
        if (query < 0) return SeenQuery<T>{};
        const uint32_t row = query;
        return SeenQuery<T>{queries[query], a.rows.entries_of(example, {row, row + 1}),
                            means_of<S>(a, example)[query]};
      };
      const auto add = [&](uint32_t, const auto&, const auto& seen) {
        Span rows[N];
#pragma unroll
        for (int i = 0; i < N; ++i) rows[i] = seen[i].row;
        find_key(rows, a.rows.indices.example<int32_t>(example), group.token);
        typename Entries<T>::Pair pairs[N];
#pragma unroll
        for (int i = 0; i < N; ++i) pairs[i] = entries.at(rows[i].begin, rows[i].size() > 0);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const auto [weight, cotangent] = pairs[i];
          if (weight != 0)
            add_scaled(sums.features, weight * (cotangent - seen[i].mean), seen[i].query);
        }
      };
      PatternRow(g.columns, example, group)
          .for_each_batch<N>(
              group, [&](uint32_t query) { return query < a.query.size[0]; }, load, add);
    }
    return sums;
  };
  walk_rows(grid, g.columns, walk, [&](const RowGroup& group, const FeatureSums<S>& sums) {
    Tokens<T>(g.d_key, g.key_groups.first(group.example), group)
        .store(group.token, scaled(sums.features, static_cast<S>(a.scale)));
  });
}

}  // namespace

void weigh_by_rows(const Attention& a, const Tensor& weights, const Pass& pass,
                   cudaStream_t stream) {
  const RowGrid rows(a, pass, a.query.size[0], a.key.size[0]);
  visit_float(a.query.dtype,
              [&]<class T>(T) { launch(weigh_rows<T>, rows.grid(), stream, a, weights, rows); });
}

void weight_gradients_by_rows(const Attention& a, const Tensor& weights,
                              const AttentionGradients& g, const Pass& queries, const Pass& keys,
                              cudaStream_t stream) {
  const RowGrid rows(a, queries, a.query.size[0], a.key.size[0]);
  const RowGrid columns(a, keys, a.key.size[0], a.query.size[0]);
  visit_float(a.query.dtype, [&]<class T>(T) {
    launch(differentiate_queries<T>, rows.grid(), stream, a, weights, g, rows);
    if (g.d_key) launch(differentiate_keys<T>, columns.grid(), stream, a, weights, g, columns);
  });
}

}  // namespace jax_prune::cuda
