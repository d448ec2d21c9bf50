// Element types, and wide loads and stores of them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/tensor.h"

namespace jax_prune::cuda {

// The type that sums of T are kept in.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `visit` with a value of the floating-point type `dtype`.
template <class Visitor>
void visit_float(DType dtype, Visitor&& visit) {
  switch (dtype) {
    case DType::kF16:
      return visit(__half{});
    case DType::kBF16:
      return visit(__nv_bfloat16{});
    case DType::kF32:
      return visit(float{});
    case DType::kF64:
      return visit(double{});
    default:
      throw std::invalid_argument("expected float16, bfloat16, float32 or float64");
  }
}

constexpr int kVectorBytes = 16;

// N elements that move in as few instructions as their size allows.
template <class T, int N>
struct alignas(sizeof(T) * N < kVectorBytes ? sizeof(T) * N : kVectorBytes) Vector {
  T items[N];

  __device__ T& operator[](int i) { return items[i]; }
  __device__ const T& operator[](int i) const { return items[i]; }

  __device__ static Vector load(const T* from) { return *reinterpret_cast<const Vector*>(from); }
  __device__ void store(T* to) const { *reinterpret_cast<Vector*>(to) = *this; }

  __device__ static bool fits(const T* at) {
    return reinterpret_cast<uintptr_t>(at) % alignof(Vector) == 0;
  }

  // The first `count` elements at any address, and zeros after them.
  __device__ static Vector load_first(const T* from, int64_t count) {
    if (count >= N && fits(from)) return load(from);
    Vector vector;
#pragma unroll
    for (int i = 0; i < N; ++i) vector[i] = i < count ? from[i] : T{};
    return vector;
  }

  __device__ void store_first(T* to, int64_t count) const {
    if (count >= N && fits(to)) return store(to);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count) to[i] = items[i];
    }
  }

  template <class U>
  __device__ Vector<U, N> as() const {
    Vector<U, N> converted;
#pragma unroll
    for (int i = 0; i < N; ++i) converted[i] = static_cast<U>(items[i]);
    return converted;
  }
};

template <class To, class From>
__device__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace jax_prune::cuda
