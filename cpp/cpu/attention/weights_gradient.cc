// The gradient of the probabilities, pair by pair. One thread owns the heads that share their keys.
#include <vector>

#include "cpu/attention/sparse_attention.h"
#include "cpu/common/panel.h"

namespace jax_prune::cpu {
namespace {

// Fewer pairs are not worth another thread.
constexpr int64_t kTaskPairs = 1 << 13;

template <class S>
void widen(const Tensor& tensor, int64_t example, Span entries, std::vector<S>& to) {
  to.assign(entries.size(), 0);
  Adder<S> adder(tensor.dtype, to.size(), to.data());
  const int64_t first = tensor.batch(example) + entries.begin;
  adder.add(static_cast<char*>(tensor.data) + first * tensor.itemsize, 1);
  adder.finish();
}

// A pair with the weight 0 gets no gradient, so the masks need not be read again, and NaN in
// padding reaches nothing.
template <class S>
void differentiate_head(const Attention& a, const Tensor& all_weights, const AttentionGradients& g,
                        int64_t example, const Matrix<S>& d_keys) {
  const Tokens queries = tokens_of(a.query, example), keys = tokens_of(a.key, example);
  const Tokens d_queries = tokens_of(g.d_query, example);
  std::vector<S> weights, cotangents, d_query;
  for (uint32_t row = 0; row < a.query.size[0]; ++row) {
    const Span entries = a.rows.entries_of(example, {row, row + 1});
    const uint32_t* columns = a.rows.indices.example<uint32_t>(example) + entries.begin;
    widen(all_weights, example, entries, weights);
    widen(g.d_out, example, entries, cotangents);
    double total = 0, weighted = 0;  // rounded weights do not quite add up to 1
    for (uint32_t i = 0; i < entries.size(); ++i) {
      if (weights[i] != 0) total += weights[i], weighted += double{weights[i]} * cotangents[i];
    }
    const S mean = weighted / total;

    d_query.assign(queries.dim, 0);
    Adder<S> of_keys(keys.dtype, keys.dim, d_query.data());
    for (uint32_t i = 0; i < entries.size(); ++i) {
      if (weights[i] == 0 || columns[i] >= a.key.size[0]) continue;
      const S d_logit = weights[i] * (cotangents[i] - mean);
      if (g.d_query) of_keys.add(keys.data + columns[i] * keys.stride, d_logit);
      if (!g.d_key) continue;
      const Term<S> query{queries.data + row * queries.stride, d_logit};
      line_kernels<S>().add(&query, 1, queries.dtype, queries.dim, d_keys[columns[i]]);
    }
    of_keys.finish();
    if (g.d_query) matrix_kernels<S>().store(d_query.data(), a.scale, d_queries, row);
  }
}

}  // namespace

void sparse_attention_weights_grad(const Attention& a, const Tensor& weights,
                                   const AttentionGradients& g, const Workers& workers) {
  if (a.query.size[1] == 0) return;
  const Groups groups = g.d_key ? g.key_groups : Groups::singles(a.examples);
  if (groups.has_spare_copies(g.d_key)) clear(g.d_key);
  const int64_t keys = g.d_key ? a.key.size[0] : 0;
  const int64_t at_once = ceil_div(kTaskPairs, groups.members * weights.size[0] + 1);
  visit_sum_type(a.query.dtype, [&]<class S>(S) {
    workers.for_each_range(groups.count, at_once, [&](int64_t begin, int64_t end) {
      const Matrix<S> d_keys(keys, a.key.size[1]);
      for (int64_t group = begin; group < end; ++group) {
        std::fill(d_keys[0], d_keys[keys], 0);
        for (int64_t member = 0; member < groups.members; ++member) {
          differentiate_head(a, weights, g, groups.example(group, member), d_keys);
        }
        const Tokens to = tokens_of(g.d_key, groups.first(group));
        for (int64_t j = 0; j < keys; ++j) matrix_kernels<S>().store(d_keys[j], a.scale, to, j);
      }
    });
  });
}

}  // namespace jax_prune::cpu
