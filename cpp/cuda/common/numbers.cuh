// Element types, and wide loads and stores of them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cfloat>
#include <type_traits>

#include "common/tensor.h"

namespace jax_prune::cuda {

// The type that sums of T are kept in.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

// The peak of a softmax without logits. Unlike infinity, it can be subtracted from itself.
template <class S>
constexpr S kLowest = sizeof(S) == 8 ? -DBL_MAX : -FLT_MAX;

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

  __device__ void operator+=(const Vector& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) items[i] += other[i];
  }

  __device__ static Vector load(const T* from) { return *reinterpret_cast<const Vector*>(from); }
  __device__ void store(T* to) const { *reinterpret_cast<Vector*>(to) = *this; }

  __device__ static bool fits(const T* at) {
    return reinterpret_cast<uintptr_t>(at) % alignof(Vector) == 0;
  }

  __device__ void store_first(T* to, int64_t count) const {
    if (count >= N && fits(to)) return store(to);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count) to[i] = items[i];
    }
  }
};

// By value, because a copy straight from memory may be compiled to a load for each byte.
template <class To, class From>
__device__ To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// N elements as they lie in memory. In whole words, because the compiler would take narrow elements
// apart as soon as they are loaded, and so wait for each load before it issues the next.
template <class T, int N>
struct Packed {
  using Word = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  using Bits = std::conditional_t<sizeof(T) == 1, uint8_t,
                                  std::conditional_t<sizeof(T) == 2, uint16_t, Word>>;
  static constexpr int kPerWord = sizeof(Word) / sizeof(T);

  Vector<Word, ceil_div(N, kPerWord)> words = {};

  __device__ T operator[](int i) const {
    return bit_cast<T>(static_cast<Bits>(words[i / kPerWord] >> shift_of(i)));
  }

  // Each element may be set once.
  __device__ void set(int i, T element) {
    words[i / kPerWord] |= Word{bit_cast<Bits>(element)} << shift_of(i);
  }

  // Sets kCount elements from `i` on, from an address that a Vector of them fits.
  template <int kCount = N>
  __device__ void load(int i, const T* from) {
    const auto loaded = Vector<Word, kCount / kPerWord>::load(reinterpret_cast<const Word*>(from));
#pragma unroll
    for (int w = 0; w < kCount / kPerWord; ++w) words[i / kPerWord + w] = loaded[w];
  }

  // The first `count` elements at any address, and zeros after them.
  __device__ static Packed load_first(const T* from, int64_t count) {
    Packed packed;
    if (count >= N && Vector<T, N>::fits(from)) {
      packed.load(0, from);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < count) packed.set(i, from[i]);
      }
    }
    return packed;
  }

 private:
  __device__ static int shift_of(int i) { return i % kPerWord * 8 * sizeof(T); }
};

// Converts each element of a Vector or a Packed.
template <class To, template <class, int> class Elements, class From, int N>
__device__ Vector<To, N> convert(const Elements<From, N>& elements) {
  Vector<To, N> converted;
#pragma unroll
  for (int i = 0; i < N; ++i) converted[i] = static_cast<To>(elements[i]);
  return converted;
}

}  // namespace jax_prune::cuda
