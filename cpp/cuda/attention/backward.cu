// The general backward kernels. One walks the rows for the queries' gradient, the other the columns
// for the keys' and values'. Each result has one owner, so they need no atomics and repeat exactly.
#include "cuda/attention/row_group.cuh"

namespace jax_prune::cuda {
namespace {

// For each query, the weighted mean of its weights' gradients, which the softmax subtracts.
template <class T>
__device__ Sum<T>* means_of(const Attention& a, const AttentionGradients& g, int64_t example) {
  return reinterpret_cast<Sum<T>*>(g.scratch.data) + example * a.query.size[0];
}

template <class T>
__global__ void __launch_bounds__(kRowThreads)
    differentiate_rows(const __grid_constant__ Attention a,
                       const __grid_constant__ AttentionResults results,
                       const __grid_constant__ AttentionGradients g, RowGrid grid) {
  const RowGroup group(grid);
  if (!group.has_work) return;
  const auto d_out = Tokens<T>(g.d_out, group.example, group).widened(group.token);
  const Sum<T> mean = group.dot(d_out, Tokens<T>(results.out, group.example, group)[group.token]);
  if (group.member == 0) means_of<T>(a, g, group.example)[group.token] = mean;
  if (!g.d_query) return;

  const Sum<T> lse = results.lse.example<Sum<T>>(group.example)[group.token];
  Features<Sum<T>> d_query = {};
  QueryRow<T>(a, group).for_each_key([&](uint32_t, Sum<T> logit, const KeyAndValue<T>& pair) {
    add_scaled(d_query, exp(logit - lse) * (group.dot(d_out, pair.value) - mean), pair.key);
  });
  Tokens<T>(g.d_query, group.example, group)
      .store(group.token, scaled(d_query, static_cast<Sum<T>>(a.scale)));
}

template <class T>
struct SeenQuery {
  Features<T> query, d_out;
  Sum<T> lse, mean;
};

// Here a group's `example` numbers a group of heads that share their keys.
template <class T>
__global__ void __launch_bounds__(kRowThreads)
    differentiate_columns(const __grid_constant__ Attention a,
                          const __grid_constant__ AttentionResults results,
                          const __grid_constant__ AttentionGradients g, RowGrid grid) {
  const RowGroup group(grid);
  if (!group.has_work) return;
  const Sum<T> scale = a.scale;
  Features<Sum<T>> d_key = {}, d_value = {};
  for (int64_t member = 0; member < g.key_groups.members; ++member) {
    const int64_t example = g.key_groups.example(group.example, member);
    const Masks masks(a, example);
    if (!masks.has_key(group.token)) continue;
    const auto key = Tokens<T>(a.key, example, group)[group.token];
    const auto value = Tokens<T>(a.value, example, group).widened(group.token);
    const Tokens<T> queries(a.query, example, group), d_outs(g.d_out, example, group);
    const Sum<T>* lses = results.lse.example<Sum<T>>(example);
    const Sum<T>* means = means_of<T>(a, g, example);

    const PatternRow column(g.column_indptr, g.column_indices, example, group.token);
    column.for_each<kPairsInFlight<T>>(
        [&](int32_t query) { return masks.has_query(query) && masks.has_pair(query, group.token); },
        [&](int32_t query) {
          return SeenQuery<T>{queries[query], d_outs[query], lses[query], means[query]};
        },
        [&](uint32_t, const SeenQuery<T>& seen) {
          // Rounded exactly as in the forward pass, or a huge logit would miss its log-sum-exp.
          const Sum<T> logit = group.dot(scaled(seen.query.template as<Sum<T>>(), scale), key);
          const Sum<T> weight = exp(logit - seen.lse);
          add_scaled(d_value, weight, seen.d_out);
          add_scaled(d_key, weight * (group.dot(value, seen.d_out) - seen.mean), seen.query);
        });
  }
  const int64_t first = g.key_groups.first(group.example);
  if (g.d_key) Tokens<T>(g.d_key, first, group).store(group.token, scaled(d_key, scale));
  if (g.d_value) Tokens<T>(g.d_value, first, group).store(group.token, d_value);
}

}  // namespace

void sparse_attention_grad(const Attention& a, const AttentionResults& results,
                           const AttentionGradients& g, cudaStream_t stream) {
  clear_spare_copies(g.d_key, g.key_groups, stream);
  clear_spare_copies(g.d_value, g.key_groups, stream);
  const RowGrid rows(a, a.examples, a.query.size[0], a.interleaved);
  const int64_t key_heads = a.key.stride[0] / std::max<int64_t>(a.key.size[1], 1);
  const RowGrid columns(a, g.key_groups.count, a.key.size[0], key_heads);
  visit_float(a.query.dtype, [&](auto element) {
    using T = decltype(element);
    require(g.scratch.bytes >= a.examples * a.query.size[0] * int64_t{sizeof(Sum<T>)},
            "scratch is too small");
    launch(differentiate_rows<T>, rows.grid(), stream, a, results, g, rows);
    if (!g.d_key && !g.d_value) return;
    launch(differentiate_columns<T>, columns.grid(), stream, a, results, g, columns);
  });
}

}  // namespace jax_prune::cuda
