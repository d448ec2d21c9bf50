// The general forward kernel: one pass along each row, with a running softmax.
#include "cuda/attention/row_group.cuh"

namespace jax_prune::cuda {
namespace {

// The weights so far and the values that they weigh, both relative to the greatest logit so far.
template <class S>
struct RunningSoftmax {
  Features<S> out;
  S peak, total;

  __device__ static RunningSoftmax empty() { return {{}, kLowest<S>, 0}; }

  template <int N, class T>
  __device__ void add(const Vector<S, N>& logits, const KeyAndValue<T> (&pairs)[N]) {
    S new_peak = peak;
#pragma unroll
    for (int i = 0; i < N; ++i) new_peak = fmax(new_peak, logits[i]);
    raise_peak(new_peak);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const S weight = exp2(logits[i] - peak);  // NaN for a NaN logit, and it stays in `total`
      total += weight;
      add_scaled(out, weight, pairs[i].value);
    }
  }

  __device__ void merge(const RunningSoftmax& other) {
    raise_peak(fmax(peak, other.peak));
    const S factor = exp2(other.peak - peak);
    total += factor * other.total;
    add_scaled(out, factor, other.out);
  }

  // A row without keys divides by 1.
  __device__ S divisor() const { return total == 0 ? 1 : total; }

  __device__ void raise_peak(S new_peak) {
    const S shrink = exp2(peak - new_peak);
    peak = new_peak;
    total *= shrink;
    out = scaled(out, shrink);
  }
};

template <class T>
__global__ void __launch_bounds__(kRowThreads, kResidentRowBlocks<T>)
    attend_rows(const __grid_constant__ Attention a,
                const __grid_constant__ AttentionResults results,
                const __grid_constant__ RowGrid grid) {
  const auto walk = [&](const RowGroup& group) {
    auto softmax = RunningSoftmax<Sum<T>>::empty();
    QueryRow<T>(a, group).for_each_batch([&](uint32_t, const auto&, const auto& logits,
                                             const auto& pairs) { softmax.add(logits, pairs); });
    return softmax;
  };
  const auto finish = [&](const RowGroup& group, const RunningSoftmax<Sum<T>>& softmax) {
    const bool is_invalid = a.invalid_rows.example<bool>(group.example)[group.token] &&
                            Masks(a, group.example).has_query(group.token);
    const Sum<T> factor = is_invalid ? NAN : 1 / softmax.divisor();
    auto out = scaled(softmax.out, factor);
    Tokens<T>(results.out, group.example, group).store(group.token, out);
    if (sizeof(T) == 2 && results.remainder) {
#pragma unroll
      for (Sum<T>& x : out.items) x = rounding_error<T>(x);
      Tokens<T>(results.remainder, group.example, group).store(group.token, out);
    }
    if (group.member != 0) return;
    results.lse.example<Sum<T>>(group.example)[group.token] =
        softmax.peak + log2(softmax.divisor());
  };
  walk_rows(grid, a.rows, walk, finish);
}

}  // namespace

void attend_by_rows(const Attention& a, const AttentionResults& results, const Pass& pass,
                    cudaStream_t stream) {
  const RowGrid rows(a, pass, a.query.size[0], a.key.size[0]);
  visit_float(a.query.dtype, [&](auto element) {
    launch(attend_rows<decltype(element)>, rows.grid(), stream, a, results, rows);
  });
}

}  // namespace jax_prune::cuda
