// Tokens to and from the type of sums, for one instruction set. The compiler vectorises the loops.
#pragma once

#include "cpu/common/multiply.h"
#include "cpu/common/tokens.h"

namespace jax_prune::cpu {
namespace {

uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

template <class S>
struct Unchanged {
  using Stored = S;
  static S widen(S x) { return x; }
  static S narrow(S x) { return x; }
};

// Both 16-bit formats round to the nearest, and ties to even.
struct BFloat16 {
  using Stored = uint16_t;
  static float widen(uint32_t bits) { return float_of(bits << 16); }
  static uint32_t narrow(float x) {
    return x != x ? 0x7fc0 : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
  }
};

struct Float16 {
  using Stored = uint16_t;
  static constexpr uint32_t kInfinity = 0x7c00, kLeastNormal = 0x400, kRebias = (127 - 15) << 23;

  // No step yields a subnormal float, which XLA's threads would flush.
  static float widen(uint32_t bits) {
    const uint32_t magnitude = bits & 0x7fff;
    const uint32_t normal = (magnitude << 13) + (magnitude < kInfinity ? kRebias : 2 * kRebias);
    const uint32_t subnormal = bits_of(static_cast<int32_t>(magnitude) * 0x1p-24f);
    return float_of((magnitude < kLeastNormal ? subnormal : normal) | (bits ^ magnitude) << 16);
  }

  static uint32_t narrow(float x) {
    const uint32_t bits = bits_of(x) & 0x7fffffff;
    const float magnitude = float_of(bits);
    const uint32_t normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
    const uint32_t subnormal = bits_of(magnitude + 0.5f) - bits_of(0.5f);  // in steps of 2^-24
    const uint32_t finite = magnitude < 0x1p-14f ? subnormal : normal;
    const uint32_t beyond = x != x ? 0x7e00 : kInfinity;
    return (magnitude < 0x1p16f ? finite : beyond) | (bits_of(x) ^ bits) >> 16;
  }
};

template <class S, class Visitor>
void visit_format(DType dtype, Visitor visit) {
  if constexpr (std::is_same_v<S, float>) {
    if (dtype == DType::kF16) return visit(Float16{});
    if (dtype == DType::kBF16) return visit(BFloat16{});
  }
  visit(Unchanged<S>{});
}

template <class From, class To, class Function>
void convert(const From* __restrict from, int count, To* __restrict to, Function function) {
  for (int i = 0; i < count; ++i) to[i] = function(from[i]);
}

template <class Format, class S>
void widen(const typename Format::Stored* from, int count, S* to) {
  int done = 0;
  // The compiler would call memmove, which is slow for short rows.
  if constexpr (std::is_same_v<Format, Unchanged<S>>) {
    using V = Vectors<S>;
    for (; done + V::kCount <= count; done += V::kCount) V::store(to + done, V::load(from + done));
    if (done == count) return;
  }
#ifdef __F16C__
  if constexpr (std::is_same_v<Format, Float16>) {
#ifdef __AVX512F__
    for (; done + 16 <= count; done += 16) {
      const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + done));
      _mm512_storeu_ps(to + done, _mm512_cvtph_ps(halves));
    }
#endif
    for (; done + 8 <= count; done += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done));
      _mm256_storeu_ps(to + done, _mm256_cvtph_ps(halves));
    }
  }
#endif
  convert(from + done, count - done, to + done, [](auto x) { return Format::widen(x); });
}

template <class Format, class S, int kLanes>
[[gnu::always_inline]] inline auto load_widened(const typename Format::Stored* from) {
  using V = Vectors<S, kLanes * sizeof(S)>;
  if constexpr (std::is_same_v<Format, BFloat16>) {
    return typename V::Vector(Vectors<uint32_t, kLanes * sizeof(S)>::load_extended(from) << 16);
  } else {
    S wide[kLanes];
    widen<Format>(from, kLanes, wide);
    return V::load(wide);
  }
}

template <class S>
void gather(const Tokens& from, const uint32_t* chosen, int count, S* to, int width) {
  using Chain = Vectors<S, kChainBytes>;
  const int64_t ahead = from.ahead * from.stride;
  visit_format<S>(from.dtype, [&]<class Format>(Format) {
    for (int i = 0; i < count; ++i) {
      const char* token = from.data + chosen[i] * from.stride;
      for (int byte = 0; ahead && byte < from.bytes; byte += 64)
        __builtin_prefetch(token + ahead + byte, 0, 2);
      // The padding is shorter than this vector.
      if (from.dim < width) Chain::store(to + (i + 1) * width - Chain::kCount, Chain::all(0));
      widen<Format>(reinterpret_cast<const typename Format::Stored*>(token), from.dim,
                    to + i * width);
    }
  });
}

template <class S>
void store_token(const S* from, S factor, const Tokens& to, uint32_t token) {
  visit_format<S>(to.dtype, [&]<class Format>(Format) {
    auto* stored = reinterpret_cast<typename Format::Stored*>(to.data + token * to.stride);
    convert(from, to.dim, stored, [factor](S x) { return Format::narrow(x * factor); });
  });
}

}  // namespace
}  // namespace jax_prune::cpu
