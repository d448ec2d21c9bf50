// Compiled once for each INSTRUCTION_SET.
#include "cpu/common/matrix_kernels.h"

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

template <class Factors, class S>
void add(const Product<S>& product) {
  const Product<S> p = product;
  multiply<1, Factors>(
      [p](int64_t row, int64_t term) { return p.left[row * p.row_stride + term * p.term_stride]; },
      p.right, p.width, p.rows, p.terms, p.width,
      [p]<class V>(V, int64_t row, int64_t column, int, auto sums) {
        S* to = p.sums[row] + column;
        V::store(to, p.overwrites ? sums : V::load(to) + sums);
      });
}

#ifdef __AVX512F__
// In assembly, because the compiler must not use the extension anywhere else.
struct BFloat16Pairs {
  template <class V>
  static auto multiply_add(auto a, auto b, auto c) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
  }
};
#endif

template <class S>
constexpr MatrixKernels<S> kKernels = {kChains<S>, gather<S>, store_token<S>, transpose<S>,
                                       add<Numbers, S>};

}  // namespace

template <>
MatrixKernels<float> matrix_kernels_for<float, InstructionSet::INSTRUCTION_SET>() {
  MatrixKernels<float> kernels = kKernels<float>;
#ifdef __AVX512F__
  // Its gain over multiply-adds was measured on AMD's processors alone.
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")) {
    kernels.add_pairs = add<BFloat16Pairs, float>;
  }
#endif
  return kernels;
}

template <>
MatrixKernels<double> matrix_kernels_for<double, InstructionSet::INSTRUCTION_SET>() {
  return kKernels<double>;
}

}  // namespace jax_prune::cpu
