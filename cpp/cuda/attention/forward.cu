// The general forward kernels: one pass along each row, with a running softmax.
#include <cfloat>

#include "cuda/attention/row_group.cuh"

namespace jax_prune::cuda {
namespace {

template <class S>
struct RunningSoftmax {
  S peak = std::is_same_v<S, double> ? -DBL_MAX : -FLT_MAX;
  S total = 0;

  // Returns the logit's weight, and the factor by which the earlier weights shrink.
  __device__ Vector<S, 2> add(S logit) {
    const S ratio = exp(-fabs(logit - peak));  // NaN for a NaN logit, and it stays in `total`
    const bool is_peak = logit > peak;
    const S weight = is_peak ? logit - logit + 1 : ratio, shrink = is_peak ? ratio : 1;
    if (is_peak) peak = logit;
    total = total * shrink + weight;
    return {weight, shrink};
  }

  // A row without keys divides by 1.
  __device__ S divisor() const { return total == 0 ? 1 : total; }
};

template <class T>
__global__ void __launch_bounds__(kRowThreads)
    attend_rows(const __grid_constant__ Attention a,
                const __grid_constant__ AttentionResults results, RowGrid grid) {
  const RowGroup group(grid);
  if (!group.has_work) return;
  const QueryRow<T> row(a, group);
  RunningSoftmax<Sum<T>> softmax;
  Features<Sum<T>> out = {};
  row.for_each_key([&](uint32_t, Sum<T> logit, const KeyAndValue<T>& pair) {
    const auto factors = softmax.add(logit);
    out = scaled(out, factors[1]);
    add_scaled(out, factors[0], pair.value);
  });

  const bool is_invalid =
      a.invalid_rows.example<bool>(group.example)[group.token] && !row.is_padding();
  const Sum<T> factor = is_invalid ? NAN : 1 / softmax.divisor();
  Tokens<T>(results.out, group.example, group).store(group.token, scaled(out, factor));
  if (group.member == 0) {
    results.lse.example<Sum<T>>(group.example)[group.token] = softmax.peak + log(softmax.divisor());
  }
}

// Computes each logit twice, because the weights' dtype is too coarse to hold it in between.
template <class T>
__global__ void __launch_bounds__(kRowThreads)
    weigh_rows(const __grid_constant__ Attention a, const __grid_constant__ Tensor weights,
               RowGrid grid) {
  const RowGroup group(grid);
  if (!group.has_work) return;
  const QueryRow<T> row(a, group);
  RunningSoftmax<Sum<T>> softmax;
  row.for_each_key([&](uint32_t, Sum<T> logit, const auto&) { softmax.add(logit); });
  T* own = weights.example<T>(group.example);
  row.for_each_key([&](uint32_t entry, Sum<T> logit, const auto&) {
    if (group.member == 0)
      own[entry] = static_cast<T>(exp(logit - softmax.peak) / softmax.divisor());
  });
}

}  // namespace

void sparse_attention(const Attention& a, const AttentionResults& results, cudaStream_t stream) {
  const RowGrid rows(a, a.examples, a.query.size[0], a.interleaved);
  visit_float(a.query.dtype, [&](auto element) {
    launch(attend_rows<decltype(element)>, rows.grid(), stream, a, results, rows);
  });
}

void sparse_attention_weights(const Attention& a, const Tensor& weights, cudaStream_t stream) {
  clear(weights, stream);
  const RowGrid rows(a, a.examples, a.query.size[0], a.interleaved);
  visit_float(a.query.dtype, [&](auto element) {
    launch(weigh_rows<decltype(element)>, rows.grid(), stream, a, weights, rows);
  });
}

}  // namespace jax_prune::cuda
