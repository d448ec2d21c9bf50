// The threads that work on one row.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/numbers.cuh"

namespace jax_prune::cuda {

template <class T>
__device__ T shuffle_xor(T value, int distance) {
  auto words = bit_cast<Vector<uint32_t, sizeof(T) / 4>>(value);
#pragma unroll
  for (uint32_t& word : words.items) word = __shfl_xor_sync(kAllLanes, word, distance);
  return bit_cast<T>(words);
}

struct Team {
  int count;   // teams in the block
  int number;  // of this team
  int size;    // a multiple of the warp size
  int member;
  int blocks, block;  // so many blocks share the row, each with a team like this one

  __device__ explicit Team(int log_count = 0, int blocks = 1, int block = 0)
      : count(1 << log_count),
        number(threadIdx.x & (count - 1)),
        size(blockDim.x >> log_count),
        member(threadIdx.x >> log_count),
        blocks(blocks),
        block(block) {}

  // The team's row, if the blocks take the rows in groups. Teams past the last row repeat it,
  // because barriers need them; `exists` tells them not to write.
  __device__ int64_t row(int64_t group, int64_t rows, bool& exists) const {
    exists = group * count + number < rows;
    return exists ? group * count + number : rows - 1;
  }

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

  // The same for a bitwise or, which a whole warp does with one instruction for each word.
  template <class T>
  __device__ T or_in_warp(T value) const {
    using Words = Vector<uint32_t, sizeof(T) / 4>;
    Words words = bit_cast<Words>(value);
    if (count > 1) {
      return bit_cast<T>(reduce_in_warp(words, [](Words a, Words b) {
#pragma unroll
        for (int i = 0; i < sizeof(T) / 4; ++i) a[i] |= b[i];
        return a;
      }));
    }
#pragma unroll
    for (uint32_t& word : words.items) word = __reduce_or_sync(kAllLanes, word);
    return bit_cast<T>(words);
  }

  // Adds the members' values to the team's `sum`. All lanes of the warp must call it.
  __device__ void add_up(uint32_t value, uint32_t& sum) const {
    value = reduce_in_warp(value, [](uint32_t a, uint32_t b) { return a + b; });
    if (speaks_for_warp()) atomicAdd(&sum, value);
  }
};

}  // namespace jax_prune::cuda
