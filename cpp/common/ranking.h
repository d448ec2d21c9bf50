// What the rank kernels are asked, on any platform.
#pragma once

#include "common/tensor.h"

namespace jax_prune {

struct RankAttention {
  int64_t examples;
  int64_t outputs;  // columns of the result
  bool full_precision;
  Tensor x;              // [items, features]
  Tensor rank_offset;    // [items, 2 * ranks + 1]
  Tensor kernel;         // [ranks, ranks, features * outputs]
  Groups kernel_groups;  // the examples that share a kernel
  // For a 16-bit d_x in floats; then for sorted items and partial sums, as they fit.
  Scratch scratch;
};

inline void check_sizes(const RankAttention& p) {
  const int64_t features = p.x.size[1], ranks = p.kernel.size[0];
  require(p.examples * p.x.size[0] <= INT32_MAX, "all examples together may hold 2^31 - 1 items");
  require(std::max(features, p.outputs) * 8 <= INT32_MAX && ranks * ranks * features <= INT32_MAX,
          "the kernel's axes are too long");
}

struct RankGradients {
  Tensor d_out;
  Tensor d_x;              // optional
  Tensor d_kernel;         // optional
  Groups d_kernel_groups;  // the examples that add to one gradient of the kernel

  // Examples that add to one gradient of the kernel also share the kernel.
  const Groups& lists(const RankAttention& p) const {
    return d_kernel ? d_kernel_groups : p.kernel_groups;
  }
};

struct RankOffsets {
  int64_t examples;
  Tensor page_ids, ranks;  // [items]
  Tensor table;            // the result
  Scratch scratch;         // 3 + max_rank words for each item

  HOST_DEVICE int64_t max_rank() const { return table.size[1] / 2; }
};

// Every bit of `x` moves the high half.
HOST_DEVICE uint32_t hash_page(uint64_t x) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  x = (x ^ x >> 32) * kOdd;
  return (x ^ x >> 29) * kOdd >> 32;
}

}  // namespace jax_prune
