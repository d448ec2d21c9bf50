// The vector code of rank attention, in the type of sums S. Rows are padded with zeros to `width`.
#pragma once

#include "cpu/common/instruction_set.h"
#include "cpu/common/tokens.h"

namespace jax_prune::cpu {

// A product may read and add so many rows too many, less one.
constexpr int kRowMultiple = 8;

// sums[i] += the sum over t of left[i * row_stride + t * term_stride] * right[t]
template <class S>
struct Product {
  const S *left, *right;
  S* const* sums;
  int64_t row_stride, term_stride;
  int rows, terms, width;
};

template <class S>
struct MatrixKernels {
  int width_multiple;
  void (*gather)(const Tokens& from, const uint32_t* chosen, int count, S* to, int width);
  void (*store)(const S* from, S factor, const Tokens& to, uint32_t token);
  // Both sizes are multiples of `width_multiple`.
  void (*transpose)(const S* from, int rows, int columns, S* to);
  void (*add)(const Product<S>& product);
};

template <class S, InstructionSet kSet>
MatrixKernels<S> matrix_kernels_for();

}  // namespace jax_prune::cpu
