// Bracketing a rank in a long row by a sample of it.
#pragma once

#include <cmath>

#include "common/tensor.h"

namespace jax_prune {

// The position of the sample from `stratum`, times the number of strata. One element comes from
// each of as many equal parts of the row, jittered against periodic rows. All rows take the same
// positions, so that the columns of a matrix share their cache lines.
HOST_DEVICE uint64_t sample_position(uint32_t stratum, uint32_t length) {
  uint32_t hash = (stratum + 1) * 0x9e3779b1u;
  hash = (hash ^ hash >> 15) * 0x85ebca77u;
  hash = (hash ^ hash >> 13) * 0xc2b2ae3du;
  return uint64_t{stratum} * length + (uint64_t{hash} * length >> 32);
}

// The ranks in a sample between which the wanted rank lies, unless the sample is very unlucky.
struct SampleWindow {
  float low, high;

  // `fraction` of the row comes before the wanted rank.
  HOST_DEVICE SampleWindow(int samples, float fraction, float margin) {
    const float expected = samples * fraction;
    // The second term covers the skew of the binomial near the ends of a row.
    const float reach = margin * (sqrtf(expected * (1 - fraction)) + margin / 3);
    low = expected - reach;
    high = expected + reach;
  }

  // The search for each end stops within so many samples of it.
  HOST_DEVICE uint32_t slack() const { return 4 + static_cast<uint32_t>(high - low) / 16; }
};

}  // namespace jax_prune
