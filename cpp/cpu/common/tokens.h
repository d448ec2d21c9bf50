// Floats in buffers, and the type in which they are summed.
#pragma once

#include <cstring>

#include "common/tensor.h"

namespace jax_prune::cpu {

// Rows of floats, as they lie in a buffer.
struct Tokens {
  char* data = nullptr;
  int64_t stride = 0;      // in bytes
  int dim = 0, bytes = 0;  // of one token
  DType dtype = DType::kNone;
  int ahead = 0;  // a gather prefetches the token that lies so many behind each of its own
};

inline Tokens tokens_of(const Tensor& tensor, int64_t example) {
  if (!tensor) return {};
  const int dim = tensor.size[1];
  return {static_cast<char*>(tensor.data) + tensor.batch(example) * tensor.itemsize,
          tensor.stride[0] * tensor.itemsize, dim, dim * tensor.itemsize, tensor.dtype};
}

template <class S>
constexpr DType kSumType = sizeof(S) == 8 ? DType::kF64 : DType::kF32;

template <class Visitor>
void visit_sum_type(DType dtype, Visitor visit) {
  using enum DType;
  if (dtype == kF64) return visit(double{});
  require(dtype == kF16 || dtype == kBF16 || dtype == kF32,
          "expected float16, bfloat16, float32 or float64");
  visit(float{});
}

inline void clear(const Tensor& tensor) {
  if (tensor.elements) std::memset(tensor.data, 0, tensor.elements * tensor.itemsize);
}

}  // namespace jax_prune::cpu
