#pragma once

#include <array>

#include "common/attention.h"

namespace jax_prune::cpu {

// For each column of a tile, its rows as the bits of one word.
inline std::array<uint64_t, kTileSide> columns_of(const uint32_t* bitmap) {
  // Each quarter of the bitmap is a square of 32 x 32 bits. All four are transposed at once.
  uint32_t words[32][4];
  for (int word = 0; word < kBitmapWords; ++word) words[word % 32][word / 32] = bitmap[word];
  uint32_t low = 0xffff;
  _Pragma("GCC unroll 5") for (int side = 16; side > 0; side /= 2, low ^= low << side) {
    for (int word = 0; word < 32; word = (word + side + 1) & ~side) {
      for (int quarter = 0; quarter < 4; ++quarter) {
        const uint32_t swap = (words[word][quarter] >> side ^ words[word + side][quarter]) & low;
        words[word][quarter] ^= swap << side;
        words[word + side][quarter] ^= swap;
      }
    }
  }
  const auto to_even_bytes = [](uint64_t bits) {
    bits = (bits | bits << 16) & 0x0000ffff0000ffff;
    return (bits | bits << 8) & 0x00ff00ff00ff00ff;
  };
  std::array<uint64_t, kTileSide> columns;
  for (int column = 0; column < kTileSide; ++column) {
    const int bit = column / 8 * 4 + column % 2, quarter = column / 2 % 4;
    columns[column] = to_even_bytes(words[bit][quarter]) | to_even_bytes(words[bit + 2][quarter])
                                                               << 8;
  }
  return columns;
}

}  // namespace jax_prune::cpu
