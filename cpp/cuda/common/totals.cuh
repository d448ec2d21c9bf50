// Sums of softmax weights. Logits are in base 2.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/mma.cuh"

namespace jax_prune::cuda {

// From here on, a rounded logit may lie too far from the exact one to serve as its reference.
template <class S>
constexpr S kHugeLogit = sizeof(S) == 8 ? 0x1p57 : 0x1p28;

__device__ inline float power_of_two(float x) { return fast_exp2(x); }
__device__ inline double power_of_two(double x) { return exp2(x); }

// Never fused with a later subtraction.
__device__ inline float rounded_product(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// A sum of weights, relative to a logit that need not be the greatest.
template <class S>
struct alignas(2 * sizeof(S)) Total {
  S reference, sum;

  __device__ static Total empty() { return {kLowest<S>, 0}; }

  // Returns the factor by which the weights shrink.
  __device__ S raise(S least) {
    const S raised = fmax(reference, least), shrink = power_of_two(reference - raised);
    sum *= shrink;
    reference = raised;
    return shrink;
  }

  __device__ void merge(Total other) {
    raise(other.reference);
    sum += other.sum * power_of_two(other.reference - reference);
  }

  // That of one of the four lanes that share a row.
  __device__ Total of_lane(int number) const {
    return {__shfl_sync(kAllLanes, reference, number, 4), __shfl_sync(kAllLanes, sum, number, 4)};
  }

  // Over each group of so many lanes. Returns the factor by which this lane's weights shrink.
  __device__ S merge_lanes(int lanes) {
    S greatest = reference;
    for (int distance = 1; distance < lanes; distance *= 2) {
      greatest = fmax(greatest, __shfl_xor_sync(kAllLanes, greatest, distance));
    }
    const S shrink = raise(greatest);
    for (int distance = 1; distance < lanes; distance *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    return shrink;
  }
};

}  // namespace jax_prune::cuda
