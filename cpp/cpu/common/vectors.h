// Vectors of the instruction set that this file is compiled for.
// Everything is private to that compilation, or the linker could pick another set's copy.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define UNROLLED _Pragma("GCC unroll 16")

namespace jax_prune::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

template <class Float>
using WordFor = std::conditional_t<sizeof(Float) == 4, uint32_t, uint64_t>;

template <class T, int kBytes = kVectorBytes>
struct Vectors {
  static constexpr int kCount = kBytes / sizeof(T);
  typedef T Vector __attribute__((vector_size(kBytes)));

  static Vector load(const T* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof(vector));
    return vector;
  }

  // GCC makes one instruction of this, and many of __builtin_convertvector.
  template <class Narrow>
  static Vector load_extended(const Narrow* from) {
    return []<int... i>(auto narrow, std::integer_sequence<int, i...>) {
      return Vector{narrow[i]...};
    }(Vectors<Narrow, kCount * sizeof(Narrow)>::load(from),
           std::make_integer_sequence<int, kCount>());
  }

  // After a memcpy, GCC would load every pointer and size again.
  static void store(T* to, Vector vector) {
    typedef T Unaligned __attribute__((vector_size(kBytes), aligned(sizeof(T))));
    *reinterpret_cast<Unaligned*>(to) = vector;
  }

  // Unlike adding zero, subtracting it changes no float, and so takes no instruction.
  static Vector all(T value) { return value - Vector{}; }

  static Vector rising() {
    Vector vector;
    for (int i = 0; i < kCount; ++i) vector[i] = i;
    return vector;
  }

  // Compilers fuse a * b + c in some loops and not in others. This rounds alike everywhere.
  static Vector multiply_add(Vector a, Vector b, Vector c) {
    constexpr bool kNarrow [[maybe_unused]] = sizeof(T) == 4;
#if defined(__AVX2__) && defined(__FMA__)
    if constexpr (kBytes == 64 && kNarrow) return _mm512_fmadd_ps(a, b, c);
    if constexpr (kBytes == 64 && !kNarrow) return _mm512_fmadd_pd(a, b, c);
    if constexpr (kBytes == 32 && kNarrow) return _mm256_fmadd_ps(a, b, c);
    if constexpr (kBytes == 32 && !kNarrow) return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
    if constexpr (kNarrow) return vfmaq_f32(c, a, b);
    if constexpr (!kNarrow) return vfmaq_f64(c, a, b);
#else
    return a * b + c;
#endif
  }

  // Each step swaps the squares of `kSide` lanes that lie off the diagonal.
  template <int kSide = kCount / 2>
  [[gnu::always_inline]] static void transpose(Vector (&rows)[kCount]) {
    UNROLLED for (int row = 0; row < kCount; ++row) {
      if (row & kSide) continue;
      [&]<int... i>(Vector a, Vector b, std::integer_sequence<int, i...>) {
        rows[row] = Vector{(i & kSide ? b[i ^ kSide] : a[i])...};
        rows[row + kSide] = Vector{(i & kSide ? b[i] : a[i ^ kSide])...};
      }(rows[row], rows[row + kSide], std::make_integer_sequence<int, kCount>());
    }
    if constexpr (kSide > 1) transpose<kSide / 2>(rows);
  }
};

}  // namespace
}  // namespace jax_prune::cpu
