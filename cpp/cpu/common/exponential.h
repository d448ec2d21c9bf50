// Powers of two, for one instruction set.
#pragma once

#include <numbers>

#include "cpu/common/vectors.h"

namespace jax_prune::cpu {
namespace {

template <class S>
struct Exponential : Vectors<S> {
  using Vectors<S>::all;
  using Vector = typename Vectors<S>::Vector;
  static constexpr bool kNarrow = sizeof(S) == 4;
  using Words = Vectors<WordFor<S>>;
  static constexpr S kHidden = -__builtin_inf();

  // The Taylor series of 2^x for |x| <= 1/2, by Horner's rule.
  template <int kDegree = 0>
  static Vector series(Vector x) {
    constexpr double kCoefficient = [] {
      double coefficient = 1;
      for (int n = 1; n <= kDegree; ++n) coefficient /= std::numbers::log2e * n;
      return coefficient;
    }();
    if constexpr (kDegree == (kNarrow ? 7 : 13)) {
      return all(kCoefficient);
    } else {
      return Vectors<S>::multiply_add(series<kDegree + 1>(x), x, all(kCoefficient));
    }
  }

  // For x <= 0, or NaN. What would be subnormal is 0.
  static Vector exp2(Vector x) {
    constexpr int kFraction = kNarrow ? 23 : 52, kBias = kNarrow ? 127 : 1023;
    // Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
    constexpr S kRounder = (int64_t{3} << (kFraction - 1)) + kBias;
    x = x < all(-kBias) ? all(-kBias) : x;
    const Vector rounded = x + kRounder;
    return series(x - (rounded - kRounder)) * Vector(typename Words::Vector(rounded) << kFraction);
  }
};

}  // namespace
}  // namespace jax_prune::cpu
