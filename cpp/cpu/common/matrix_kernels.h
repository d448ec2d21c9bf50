// Vector code for matrices, in the type of sums S. Rows are padded with zeros to `width`.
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
  bool overwrites = false;  // takes the sums so far for zeros
};

template <class S>
struct MatrixKernels {
  int width_multiple;
  void (*gather)(const Tokens& from, const uint32_t* chosen, int count, S* to, int width);
  void (*store)(const S* from, S factor, const Tokens& to, uint32_t token);
  // Both sizes are multiples of `width_multiple`.
  void (*transpose)(const S* from, int rows, int columns, S* to);
  void (*add)(const Product<S>& product);
  // The same, where each factor holds the bits of two bfloat16 terms. Null unless that is faster.
  void (*add_pairs)(const Product<S>& product) = nullptr;
};

template <class S, InstructionSet kSet>
MatrixKernels<S> matrix_kernels_for();

template <class S>
const MatrixKernels<S>& matrix_kernels() {
  static const auto chosen =
      for_instruction_set([](auto set) { return matrix_kernels_for<S, set()>(); });
  return chosen;
}

}  // namespace jax_prune::cpu
