// Compiled once for each INSTRUCTION_SET.
#include "cpu/common/line_kernels.h"

#include <limits>

#include "cpu/common/conversions.h"
#include "cpu/common/exponential.h"

namespace jax_prune::cpu {
namespace {

template <class Format, bool kMasked, class S, int kLanes = Vectors<S>::kCount>
void add_rows(const Term<S>* terms, int count, int64_t width, S* sums) {
  if constexpr (kLanes > 1) {
    if (width < kLanes) return add_rows<Format, kMasked, S, kLanes / 2>(terms, count, width, sums);
  }
  using V = Vectors<S, kLanes * sizeof(S)>;
  using Words = Vectors<WordFor<S>, kLanes * sizeof(S)>;
  const auto new_sums = [=](int64_t first) {
    typename V::Vector total = {};
    for (const Term<S>* term = terms; term != terms + count; ++term) {
      const auto* stored = static_cast<const typename Format::Stored*>(term->row) + first;
      __builtin_prefetch(stored + count * width);  // the next call's rows, if they lie end to end
      auto row = load_widened<Format, S, kLanes>(stored);
      if constexpr (kMasked) {
        const auto* mask = reinterpret_cast<const uint8_t*>(term->mask) + first;
        row = Words::load_extended(mask) != 0 ? row : V::all(0);
      }
      total += row * term->factor;
    }
    return V::load(sums + first) + total;
  };
  // The last vector overlaps the one before it.
  const auto last = new_sums(width - kLanes);
  for (int64_t first = 0; first + kLanes < width; first += kLanes)
    V::store(sums + first, new_sums(first));
  V::store(sums + width - kLanes, last);
}

template <class S>
void add(const Term<S>* terms, int count, DType dtype, int64_t width, S* sums) {
  visit_format<S>(dtype, [&]<class Format>(Format) {
    (terms->mask ? add_rows<Format, true, S> : add_rows<Format, false, S>)(terms, count, width,
                                                                           sums);
  });
}

// Combines the lanes of a vector, half with half.
template <class Vector, class Combine>
auto fold(Vector vector, Combine combine) {
  using S = std::remove_reference_t<decltype(vector[0])>;
  if constexpr (sizeof(Vector) == 2 * sizeof(S)) {
    return combine(vector[0], vector[1]);
  } else {
    typename Vectors<S, sizeof(Vector) / 2>::Vector halves[2];
    std::memcpy(halves, &vector, sizeof(vector));
    return fold(combine(halves[0], halves[1]), combine);
  }
}

template <class S>
[[gnu::flatten]] Summary<S> weigh(S* line, int visible, int width, S scale, const S* values) {
  using V = Exponential<S>;
  static_assert(kLineMultiple % V::kCount == 0);
  constexpr S kLowest = std::numeric_limits<S>::lowest();
  const auto greater = [](auto a, auto b) { return a > b ? a : b; };
  const auto plus = [](auto a, auto b) { return a + b; };
  // Calls `step(lane, hide)` for each vector. Most have nothing to hide.
  const auto for_each_vector = [=](auto step) {
    int lane = 0;
    for (; lane + V::kCount <= visible; lane += V::kCount) step(lane, [](auto x) { return x; });
    for (; lane < width; lane += V::kCount) {
      step(lane,
           [=](auto x) { return V::rising() < V::all(visible - lane) ? x : V::all(V::kHidden); });
    }
  };
  const S sign = scale < 0 ? -1 : 1;
  auto peaks = V::all(kLowest), totals = V::all(0), weighted = V::all(0);
  for_each_vector(
      [&](int lane, auto hide) { peaks = greater(hide(V::load(line + lane) * sign), peaks); });
  const S peak = fold(peaks, greater);
  for_each_vector([&](int lane, auto hide) {
    // Scaling comes last, so that a huge peak still gives 0. A NaN product stays in the total.
    const auto weights = V::exp2(hide((V::load(line + lane) - peak * sign) * scale));
    V::store(line + lane, weights);
    totals += weights;
    if (values) weighted += weights * V::load(values + lane);
  });
  return {peak, fold(totals, plus), values ? fold(weighted, plus) : 0};
}

template <class S>
void differentiate(S* __restrict line, int width, S share, S mean, const S* __restrict values) {
  for (int lane = 0; lane < width; ++lane) line[lane] *= share * (values[lane] - mean);
}

template <class S>
void keep_best(const S* __restrict line, int width, S factor, uint32_t label, S* __restrict best,
               uint32_t* __restrict labels) {
  for (int lane = 0; lane < width; ++lane) {
    const S score = line[lane] * factor, old = best[lane];
    const bool wins = !(score <= old) & (old == old);
    best[lane] = wins ? score : old;
    labels[lane] = wins ? label : labels[lane];
  }
}

template <class S>
constexpr LineKernels<S> kKernels = {add<S>, weigh<S>, differentiate<S>, keep_best<S>};

}  // namespace

template <>
LineKernels<float> line_kernels_for<float, InstructionSet::INSTRUCTION_SET>() {
  return kKernels<float>;
}

template <>
LineKernels<double> line_kernels_for<double, InstructionSet::INSTRUCTION_SET>() {
  return kKernels<double>;
}

}  // namespace jax_prune::cpu
