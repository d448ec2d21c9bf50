// How the attention kernels divide a problem among themselves.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>

#include "common/attention.h"
#include "cuda/common/tile_width.h"

namespace jax_prune::cuda {

inline int64_t head_size(const Attention& a) { return std::max(a.query.size[1], a.value.size[1]); }

// A pass over the rows of a pattern, or over its columns. Each window goes to the tile kernel or
// to the row kernel, and each group of examples adds to one result.
struct Pass {
  Groups groups;
  int64_t interleaved;  // so many groups have their results side by side in memory
  bool has_tiles = false, has_rows = true;
  int tile_cost = 0;                // in single pairs
  uint32_t* leaves_rows = nullptr;  // 0, until the tile kernel leaves a window to the row kernel

  // The tile kernel cuts each group's list of tiles at equal steps. A window that is longer than a
  // step is shared by one block for each cut in it, and the last to finish merges their sums.
  uint32_t cuts = 0, min_step = 1;
  uint32_t* arrivals = nullptr;  // for each cut; zeros before and after
  char* parts = nullptr;         // for each cut

  Divisor together;  // groups whose blocks for one window are neighbours
  Divisor by_cuts, by_windows;

  HOST_DEVICE bool takes_tiles(const Pattern& pattern, int64_t group, uint32_t window) const {
    if (!has_rows || !has_tiles) return has_tiles;
    return pattern.takes_tiles(groups, group, window, tile_cost);
  }
};

// What a block hands in for a window that it shares: `width` sums a row, and a few more.
HOST_DEVICE constexpr int64_t part_bytes(int width) {
  return kTileSide * (width + 16) * sizeof(float);
}

constexpr int kSharedBytesBesideTiles = 3072;

// The shared memory of a gradient kernel that loads one tile at a time.
constexpr int least_shared_bytes(int width, int itemsize) {
  return kTileSide * 4 * width * itemsize + kSharedBytesBesideTiles;
}

// The scratch space of a gradient begins with one sum for each query: the weighted mean of its
// weights' gradients, which the softmax subtracts.
template <class S>
HOST_DEVICE S* means_of(const Attention& a, int64_t example) {
  return reinterpret_cast<S*>(a.scratch.data) + example * a.query.size[0];
}

// Tiles and rows add up products in different orders, so a pass may find a huge logit above the
// log-sum-exp that another has left. NaN stays.
template <class S>
HOST_DEVICE S at_most(S logit, S lse) {
  return logit > lse ? lse : logit;
}

template <class T, class S>
HOST_DEVICE S rounding_error(S exact) {
  return exact - static_cast<S>(static_cast<T>(exact));
}

void attend_by_rows(const Attention& a, const AttentionResults& results, const Pass& pass,
                    cudaStream_t stream);
void attend_by_tiles(const Attention& a, const AttentionResults& results, const Pass& pass,
                     cudaStream_t stream);

// These also find the means, which the gradients of keys and values need.
void query_gradient_by_rows(const Attention& a, const AttentionResults& results,
                            const AttentionGradients& g, const Pass& pass, cudaStream_t stream);
void query_gradient_by_tiles(const Attention& a, const AttentionResults& results,
                             const AttentionGradients& g, const Pass& pass, cudaStream_t stream);

void key_gradients_by_rows(const Attention& a, const AttentionResults& results,
                           const AttentionGradients& g, const Pass& pass, cudaStream_t stream);
void key_gradients_by_tiles(const Attention& a, const AttentionResults& results,
                            const AttentionGradients& g, const Pass& pass, cudaStream_t stream);

}  // namespace jax_prune::cuda
