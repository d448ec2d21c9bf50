#pragma once

#include "cuda/common/launch.cuh"

namespace jax_prune::cuda {

// The first of `count` rising `ends` that lies beyond `place`, or else the last. A warp tries 32 at
// a time.
__device__ inline uint32_t find_span(const uint32_t* ends, uint32_t count, uint32_t place) {
  uint32_t low = 0;
  for (uint32_t step = count; step > 1;) {
    step = ceil_div(step, kWarpSize);
    const uint32_t last = low + (lane() + 1) * step - 1;
    low += step * __popc(__ballot_sync(kAllLanes, last < count - 1 && ends[last] <= place));
  }
  return min(low, count - 1);
}

}  // namespace jax_prune::cuda
