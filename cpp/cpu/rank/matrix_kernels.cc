// Compiled once for each INSTRUCTION_SET.
#include "cpu/rank/matrix_kernels.h"

#include "cpu/common/conversions.h"

namespace jax_prune::cpu {
namespace {

template <class S>
void transpose(const S* from, int rows, int columns, S* to) {
  using V = Vectors<S, kChainBytes>;
  for (int64_t row = 0; row < rows; row += V::kCount) {
    for (int64_t column = 0; column < columns; column += V::kCount) {
      typename V::Vector square[V::kCount];
      UNROLLED for (int i = 0; i < V::kCount; ++i) square[i] =
          V::load(from + (row + i) * columns + column);
      V::transpose(square);
      UNROLLED for (int i = 0; i < V::kCount; ++i)
          V::store(to + (column + i) * rows + row, square[i]);
    }
  }
}

template <class S>
void add(const Product<S>& product) {
  const Product<S> p = product;
  multiply<1>(
      [p](int64_t row, int64_t term) { return p.left[row * p.row_stride + term * p.term_stride]; },
      p.right, p.width, p.rows, p.terms, p.width,
      [p]<class V>(V, int64_t row, int64_t column, int, auto sums) {
        V::store(p.sums[row] + column, V::load(p.sums[row] + column) + sums);
      });
}

template <class S>
constexpr MatrixKernels<S> kKernels = {kChains<S>, gather<S>, store_token<S>, transpose<S>, add<S>};

}  // namespace

template <>
MatrixKernels<float> matrix_kernels_for<float, InstructionSet::INSTRUCTION_SET>() {
  return kKernels<float>;
}

template <>
MatrixKernels<double> matrix_kernels_for<double, InstructionSet::INSTRUCTION_SET>() {
  return kKernels<double>;
}

}  // namespace jax_prune::cpu
