// Compiled once for each INSTRUCTION_SET.
#include "cpu/common/line_kernels.h"

#include <limits>

#include "cpu/common/conversions.h"
#include "cpu/common/exponential.h"

namespace jax_prune::cpu {
namespace {

// Stores `sums` plus the terms, for `kVectors` vectors from the lane `first` on, in `to`.
template <class Format, bool kMasked, int kLanes, int kVectors, class S>
[[gnu::always_inline]] inline void add_strip(const Term<S>* terms, int count, int64_t width,
                                             int64_t first, const S* sums, S* to) {
  using V = Vectors<S, kLanes * sizeof(S)>;
  using Words = Vectors<WordFor<S>, kLanes * sizeof(S)>;
  constexpr int kLineLanes = 64 / sizeof(typename Format::Stored);
  typename V::Vector totals[kVectors] = {};
  for (const Term<S>* term = terms; term != terms + count; ++term) {
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const int64_t lane = first + v * kLanes;
      const auto* stored = static_cast<const typename Format::Stored*>(term->row) + lane;
      // The next call's rows, if they lie end to end.
      if (v * kLanes % kLineLanes == 0) __builtin_prefetch(stored + count * width);
      auto row = load_widened<Format, S, kLanes>(stored);
      if constexpr (kMasked) {
        const auto* mask = reinterpret_cast<const uint8_t*>(term->mask) + lane;
        if (v == 0) __builtin_prefetch(mask + count * width);
        row = Words::load_extended(mask) != 0 ? row : V::all(0);
      }
      totals[v] += row * term->factor;
    }
  }
  UNROLLED for (int v = 0; v < kVectors; ++v) {
    V::store(to + v * kLanes, V::load(sums + first + v * kLanes) + totals[v]);
  }
}

template <class Format, bool kMasked, class S, int kLanes = Vectors<S>::kCount>
void add_rows(const Term<S>* terms, int count, int64_t width, S* sums) {
  if constexpr (kLanes > 1) {
    if (width < kLanes) return add_rows<Format, kMasked, S, kLanes / 2>(terms, count, width, sums);
  }
  constexpr int kWide = 4;
  // A last, partial vector overlaps the one before it, so it reads the sums first.
  const bool has_rest = width % kLanes != 0;
  S last[kLanes];
  if (has_rest)
    add_strip<Format, kMasked, kLanes, 1>(terms, count, width, width - kLanes, sums, last);
  int64_t first = 0;
  for (; first + kWide * kLanes <= width; first += kWide * kLanes)
    add_strip<Format, kMasked, kLanes, kWide>(terms, count, width, first, sums, sums + first);
  for (; first + kLanes <= width; first += kLanes)
    add_strip<Format, kMasked, kLanes, 1>(terms, count, width, first, sums, sums + first);
  if (has_rest) std::memcpy(sums + width - kLanes, last, sizeof(last));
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
