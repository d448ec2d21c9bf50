// A matrix product that is blocked in registers, for one instruction set.
#pragma once

#include "cpu/common/vectors.h"

namespace jax_prune::cpu {
namespace {

// Rows are padded to so many bytes. Longer vectors would speed up attention's lists, but each chain
// costs its tiles one more addition.
constexpr int kChainBytes = kVectorBytes < 32 ? kVectorBytes : 32;

template <class S>
constexpr int kChains = kChainBytes / sizeof(S);

// A piece of a row that is held in registers.
template <class S, int kBytes>
struct Strip : Vectors<S, (kBytes < kVectorBytes ? kBytes : kVectorBytes)> {
  static constexpr int kVectors = kBytes < kVectorBytes ? 1 : kBytes / kVectorBytes;
};

// Calls `visit(strip, its first place)` for the widest strips that cover a row.
template <class S, int kBytes, class Visitor>
void for_each_strip(int width, Visitor visit, int first = 0) {
  constexpr int kPlaces = kBytes / sizeof(S);
  for (; first + kPlaces <= width; first += kPlaces) visit(Strip<S, kBytes>{}, first);
  if constexpr (kBytes > kChainBytes) for_each_strip<S, kBytes / 2>(width, visit, first);
}

struct Numbers {
  template <class V>
  static auto multiply_add(auto a, auto b, auto c) {
    return V::multiply_add(a, b, c);
  }
};

// Calls `finish(strip, i, j, chain, sums)` with each vector of the sums of a(i, k) * b[k][j] over
// one chain of k. It may round `rows` up to a multiple of 8.
template <int kChainCount, class Factors = Numbers, class S, class Left, class Finish>
void multiply(Left a, const S* b, int64_t b_pitch, int rows, int depth, int width, Finish finish) {
  constexpr int kMostVectors = kVectorRegisters / 8;
  for_each_strip<S, kMostVectors * kVectorBytes>(width, [=]<class V>(V, int64_t first) {
    constexpr int kRows = V::kVectors > 1 ? 4 : 8;
    for (int64_t row = 0; row < rows; row += kRows) {
      _Pragma("GCC unroll 1") for (int chain = 0; chain < kChainCount; ++chain) {
        typename V::Vector sums[kRows][V::kVectors];
        UNROLLED for (int i = 0; i < kRows; ++i) {
          UNROLLED for (int v = 0; v < V::kVectors; ++v) sums[i][v] = V::all(0);
        }
        for (int64_t k = chain; k < depth; k += kChainCount) {
          UNROLLED for (int i = 0; i < kRows; ++i) {
            UNROLLED for (int v = 0; v < V::kVectors; ++v) {
              const auto right = V::load(b + k * b_pitch + first + v * V::kCount);
              sums[i][v] =
                  Factors::template multiply_add<V>(V::all(a(row + i, k)), right, sums[i][v]);
            }
          }
        }
        UNROLLED for (int i = 0; i < kRows; ++i) {
          UNROLLED for (int v = 0; v < V::kVectors; ++v) {
            finish(V{}, row + i, first + v * V::kCount, chain, sums[i][v]);
          }
        }
      }
    }
  });
}

}  // namespace
}  // namespace jax_prune::cpu
