// A vector of signed keys, as wide as the instruction set that this file is compiled for.
// Everything is private to that compilation, or the linker could pick another set's copy.
#pragma once

#include "cpu/common/vectors.h"

namespace jax_prune::cpu {
namespace {

// For each mask of lanes, the 32-bit words of those lanes, in order.
template <int kLanes>
struct Permutations {
  alignas(32) int32_t words[1 << kLanes][8] = {};

  constexpr Permutations() {
    for (int mask = 0; mask < 1 << kLanes; ++mask) {
      for (int word = 0, count = 0; word < 8; ++word) {
        if (mask >> word * kLanes / 8 & 1) words[mask][count++] = word;
      }
    }
  }
};

template <class Key>
struct Lanes : Vectors<Key> {
  using Vectors<Key>::kCount, Vectors<Key>::all, Vectors<Key>::rising;
  using Vector = typename Vectors<Key>::Vector;

  // The bit mask of the lanes below `count`.
  static unsigned first(int64_t count) { return (1u << (count < kCount ? count : kCount)) - 1; }

  // The bit mask of the lanes where a < b.
  static unsigned less(Vector a, Vector b) {
    constexpr bool kNarrow [[maybe_unused]] = sizeof(Key) == 4;
#if defined(__AVX512F__)
    std::conditional_t<kNarrow, __mmask16, __mmask8> mask =
        kNarrow ? _mm512_cmplt_epi32_mask(__m512i(a), __m512i(b))
                : _mm512_cmplt_epi64_mask(__m512i(a), __m512i(b));
    // GCC 12 can spill a widened mask at its narrow width and read it back with garbage above.
    asm("" : "+r"(mask));
    return mask;
#elif defined(__AVX2__)
    return kNarrow ? _mm256_movemask_ps(__m256(a < b)) : _mm256_movemask_pd(__m256d(a < b));
#elif defined(__x86_64__)
    return kNarrow ? _mm_movemask_ps(__m128(a < b)) : _mm_movemask_pd(__m128d(a < b));
#else
    const Vector bits = (a < b) & all(1) << rising();
    unsigned mask = 0;
    for (int i = 0; i < kCount; ++i) mask |= bits[i];
    return mask;
#endif
  }

  // The bit mask of the lanes where a < b < c.
  static unsigned between(Vector a, Vector b, Vector c) {
    return less((a < b) & (b < c), Vector{});
  }

  static int64_t sum(Vector vector) {
    Key total = 0;
    for (int i = 0; i < kCount; ++i) total += vector[i];
    return total;
  }

  static int count(unsigned mask) {
    // SSE2 has no instruction for it, and four lanes fit into a table of nibbles.
    return kCount <= 4 ? 0x4332322132212110 >> 4 * mask & 15 : __builtin_popcount(mask);
  }

  // Stores the lanes of `mask` one after the other, and may overwrite a whole vector.
  static Key* append(Key* to, Vector vector, unsigned mask) {
#if defined(__AVX512F__)
    _mm512_storeu_si512(to, sizeof(Key) == 4 ? _mm512_maskz_compress_epi32(mask, __m512i(vector))
                                             : _mm512_maskz_compress_epi64(mask, __m512i(vector)));
#elif defined(__AVX2__)
    static constexpr Permutations<kCount> kPermutations;
    const __m256i order = *reinterpret_cast<const __m256i*>(kPermutations.words[mask]);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm256_permutevar8x32_epi32(__m256i(vector), order));
#else
    for (int i = 0, stored = 0; i < kCount; stored += mask >> i++ & 1) to[stored] = vector[i];
#endif
    return to + count(mask);
  }
};

}  // namespace
}  // namespace jax_prune::cpu
