// The widths that have tile kernels. A narrower matrix is padded to the next.
#pragma once

#include <algorithm>
#include <type_traits>

#include "common/tensor.h"

namespace jax_prune::cuda {

constexpr int tile_width(int64_t dim) { return 1 << std::max(ceil_log2(dim), 5); }

constexpr bool has_tile_width(int64_t dim, int itemsize) {
  return itemsize <= 4 && tile_width(dim) * itemsize <= 512;
}

// Calls `visit` with the width for `dim` as a constant.
template <class T, int kWidth = 32, class Visitor>
void visit_tile_width(int64_t dim, Visitor&& visit) {
  if constexpr (has_tile_width(kWidth, sizeof(T))) {
    if (dim <= kWidth) return visit(std::integral_constant<int, kWidth>{});
    visit_tile_width<T, 2 * kWidth>(dim, visit);
  } else {
    throw std::invalid_argument("no tile kernel is wide enough");
  }
}

}  // namespace jax_prune::cuda
