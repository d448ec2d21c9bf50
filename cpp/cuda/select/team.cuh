// The threads of a block that work on one row.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/numbers.cuh"

namespace jax_prune::cuda {

// Where rows are the columns of a matrix, a block takes several, and neighbouring lanes belong to
// different teams. Loads then coalesce across the rows, and nothing has to be transposed.
constexpr int kMaxLogTeams = 3;
constexpr int kMaxTeams = 1 << kMaxLogTeams;

struct Team {
  int count;   // teams in the block
  int number;  // of this team
  int size;    // a multiple of the warp size
  int member;

  __device__ explicit Team(int log_count = 0)
      : count(1 << log_count),
        number(threadIdx.x & (count - 1)),
        size(blockDim.x >> log_count),
        member(threadIdx.x >> log_count) {}

  // One member in each warp speaks for the team's lanes there.
  __device__ bool speaks_for_warp() const { return lane() < count; }

  // Combines `value` over the team's lanes in this warp. All lanes of the warp must call it.
  template <class T, class Combine>
  __device__ T reduce_in_warp(T value, Combine combine) const {
#pragma unroll
    for (int distance = kWarpSize / 2; distance >= 1; distance /= 2) {
      if (distance >= count) value = combine(value, shuffle_xor(value, distance));
    }
    return value;
  }

 private:
  template <class T>
  __device__ static T shuffle_xor(T value, int distance) {
    auto words = bit_cast<Vector<uint32_t, sizeof(T) / 4>>(value);
#pragma unroll
    for (uint32_t& word : words.items) word = __shfl_xor_sync(kAllLanes, word, distance);
    return bit_cast<T>(words);
  }
};

// The inclusive running sum over each group of `width` neighbouring lanes.
__device__ inline uint32_t scan_lanes(uint32_t value, int width = kWarpSize) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= width) break;
    const uint32_t earlier = __shfl_up_sync(kAllLanes, value, distance, width);
    if ((lane() & (width - 1)) >= distance) value += earlier;
  }
  return value;
}

}  // namespace jax_prune::cuda
