// The general backward kernels. One walks the rows for the queries' gradient, the other the columns
// for the keys' and values'. Each result has one owner, so they need no atomics and repeat exactly.
#include "cuda/attention/row_group.cuh"

namespace jax_prune::cuda {
namespace {

template <class S>
struct QueryGradient {
  Features<S> d_query;
  S mean;  // which every part of a row finds alike

  __device__ void merge(const QueryGradient& other) { add_scaled(d_query, S{1}, other.d_query); }
};

template <class T>
__global__ void __launch_bounds__(kRowThreads, kResidentRowBlocks<T>)
    differentiate_rows(const __grid_constant__ Attention a,
                       const __grid_constant__ AttentionResults results,
                       const __grid_constant__ AttentionGradients g,
                       const __grid_constant__ RowGrid grid) {
  const auto walk = [&](const RowGroup& group) {
    const auto d_out = Tokens<T>(g.d_out, group.example, group).widened(group.token);
    const Sum<T> lse = results.lse.example<Sum<T>>(group.example)[group.token];
    QueryGradient<Sum<T>> sums = {};
    sums.mean = group.dot(d_out, Tokens<T>(results.out, group.example, group)[group.token]);
    if (sizeof(T) == 2 && results.remainder) {
      sums.mean +=
          group.dot(d_out, Tokens<T>(results.remainder, group.example, group)[group.token]);
    }
    if (!g.d_query) return sums;
    QueryRow<T>(a, group).for_each_batch([&](uint32_t, const auto& keys, const auto& logits,
                                             const auto& pairs) {
#pragma unroll
      for (int i = 0; i < kPairsInFlight<T>; ++i) {
        const Sum<T> d_logit =
            exp2(at_most(logits[i], lse) - lse) * (group.dot(d_out, pairs[i].value) - sums.mean);
        add_scaled(sums.d_query, keys[i] < 0 ? 0 : d_logit, pairs[i].key);
      }
    });
    return sums;
  };
  const auto finish = [&](const RowGroup& group, const QueryGradient<Sum<T>>& sums) {
    if (group.member == 0) means_of<Sum<T>>(a, group.example)[group.token] = sums.mean;
    if (!g.d_query) return;
    Tokens<T>(g.d_query, group.example, group)
        .store(group.token, scaled(sums.d_query, static_cast<Sum<T>>(a.scale)));
  };
  walk_rows(grid, a.rows, walk, finish);
}

template <class S>
struct KeyGradients {
  Features<S> d_key, d_value;

  __device__ void merge(const KeyGradients& other) {
    add_scaled(d_key, S{1}, other.d_key);
    add_scaled(d_value, S{1}, other.d_value);
  }
};

template <class T>
struct SeenQuery {
  Loaded<T> query, d_out;
  Sum<T> lse, mean;
};

// Adds what one query head gives to the gradients of the group's key and value.
template <class T>
__device__ void walk_column(const Attention& a, const AttentionResults& results,
                            const AttentionGradients& g, const RowGroup& group, int64_t example,
                            KeyGradients<Sum<T>>& sums) {
  constexpr int N = sizeof(T) < 8 ? 2 : 1;  // two gradients leave fewer registers
  const Masks masks(a, example);
  const auto key = group.factor(Tokens<T>(a.key, example, group)[group.token]);
  const auto value = Tokens<T>(a.value, example, group).widened(group.token);
  const Tokens<T> queries(a.query, example, group), d_outs(g.d_out, example, group);
  const Sum<T>* lses = results.lse.example<Sum<T>>(example);
  const Sum<T>* means = means_of<Sum<T>>(a, example);
  PatternRow column(g.columns, example, group);
  if (!masks.has_key(group.token)) column.end = column.begin;

  column.for_each_batch<N>(
      group,
      [&](int32_t query) { return masks.has_query(query) && masks.has_pair(query, group.token); },
      [&](int32_t query) {
        return SeenQuery<T>{queries[query], d_outs[query], query < 0 ? 0 : lses[query],
                            query < 0 ? 0 : means[query]};
      },
      [&](uint32_t, const auto& tokens, const auto& seen) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          // Rounded exactly as in the forward pass, or a huge logit would miss its log-sum-exp.
          const auto query =
              scaled(group.factor(seen[i].query), static_cast<Sum<T>>(a.scale * kLog2E));
          const Sum<T> weight = exp2(at_most(group.dot(query, key), seen[i].lse) - seen[i].lse);
          const Sum<T> d_logit = weight * (group.dot(value, seen[i].d_out) - seen[i].mean);
          add_scaled(sums.d_key, tokens[i] < 0 ? 0 : d_logit, query);
          add_scaled(sums.d_value, tokens[i] < 0 ? 0 : weight, seen[i].d_out);
        }
      });
}

// Here a group's `example` numbers a group of heads that share their keys.
template <class T>
__global__ void __launch_bounds__(kRowThreads, kResidentRowBlocks<T>)
    differentiate_columns(const __grid_constant__ Attention a,
                          const __grid_constant__ AttentionResults results,
                          const __grid_constant__ AttentionGradients g,
                          const __grid_constant__ RowGrid grid) {
  const auto walk = [&](const RowGroup& group) {
    KeyGradients<Sum<T>> sums = {};
    for (int64_t member = 0; member < g.key_groups.members; ++member) {
      walk_column<T>(a, results, g, group, g.key_groups.example(group.example, member), sums);
    }
    return sums;
  };
  const auto finish = [&](const RowGroup& group, const KeyGradients<Sum<T>>& sums) {
    const int64_t first = g.key_groups.first(group.example);
    if (g.d_key)
      Tokens<T>(g.d_key, first, group)
          .store(group.token, scaled(sums.d_key, static_cast<Sum<T>>(1 / kLog2E)));
    if (g.d_value) Tokens<T>(g.d_value, first, group).store(group.token, sums.d_value);
  };
  walk_rows(grid, g.columns, walk, finish);
}

}  // namespace

void query_gradient_by_rows(const Attention& a, const AttentionResults& results,
                            const AttentionGradients& g, const Pass& pass, cudaStream_t stream) {
  const RowGrid rows(a, pass, a.query.size[0], a.key.size[0]);
  visit_float(a.query.dtype, [&](auto element) {
    launch(differentiate_rows<decltype(element)>, rows.grid(), stream, a, results, g, rows);
  });
}

void key_gradients_by_rows(const Attention& a, const AttentionResults& results,
                           const AttentionGradients& g, const Pass& pass, cudaStream_t stream) {
  const RowGrid columns(a, pass, a.key.size[0], a.query.size[0]);
  visit_float(a.query.dtype, [&](auto element) {
    launch(differentiate_columns<decltype(element)>, columns.grid(), stream, a, results, g,
           columns);
  });
}

}  // namespace jax_prune::cuda
