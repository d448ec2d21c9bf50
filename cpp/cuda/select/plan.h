// Which kernels a selection takes, and how they divide a row's scratch space.
#pragma once

#include <cuda_runtime_api.h>

#include <cmath>
#include <cstdlib>

#include "common/selection.h"

namespace jax_prune::cuda {

inline int tune(const char* name, int value) {
  const char* s = getenv(name);
  return s ? atoi(s) : value;
}  // TUNE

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
};

// A list in a row's scratch space: a header with the bracket, the indices, and then the keys.
struct ListPlan {
  static constexpr int kHeaderBytes = 64;

  int64_t offset = 0;
  int32_t capacity = 0;  // a multiple of 16
  int32_t samples = 0;   // that choose its bracket

  HOST_DEVICE int64_t end(int itemsize) const {
    return offset + kHeaderBytes + int64_t{capacity} * (sizeof(uint32_t) + itemsize);
  }
};

// A long row is sifted into ever shorter lists of candidates before one block finishes it.
struct SiftPlan {
  static constexpr int kMaxLevels = 4;

  char* scratch = nullptr;
  int64_t row_bytes = 0;
  int levels = 0;
  ListPlan lists[kMaxLevels];
};

// The most slots that a warp's lanes sort, and the greatest k that one block does.
constexpr int kMaxShortLength = 512;
constexpr int max_block_k(int itemsize) { return itemsize == 8 ? 4096 : 8192; }

// How many rows a block takes side by side, as a power of two.
int log_teams(const Selection& selection);

// The slots that a row takes in tiles: its length, and what alignment may put in front.
int64_t row_slots(const Selection& selection);

void select_short_rows(const Selection& selection, cudaStream_t stream);
void select_in_blocks(const Selection& selection, const SiftPlan& plan, cudaStream_t stream);
void sift(const Selection& selection, const SiftPlan& plan, cudaStream_t stream);

// Fills the one list of `plan` with the entries inside the bracket that its header holds.
void fill_list(const Selection& selection, const SiftPlan& plan, int level, cudaStream_t stream);

// Top k beyond `max_block_k`. `last_winners` holds each row's index of rank k.
void select_many(const Selection& selection, const SiftPlan& plan, const Tensor& last_winners,
                 cudaStream_t stream);

}  // namespace jax_prune::cuda
