// The vectorised steps of selection. They work on signed keys that rise in the order of selection.
#pragma once

#include "common/tensor.h"
#include "cpu/common/instruction_set.h"

namespace jax_prune::cpu {

// Every array of keys or positions needs so many more places: kernels move whole vectors.
constexpr int kKeyPadding = 32;
constexpr int kTableColumns = 32;

template <class Key>
struct RankedKey {
  Key key;
  int64_t less;  // how many keys are less
};

// How many keys lie below, and at or below, each end of a bracket.
struct BracketCounts {
  int64_t below_low = 0, up_to_low = 0, below_high = 0, up_to_high = 0;
};

template <class Key>
struct KeyKernels {
  // Converts adjacent elements. In rising order, every NaN becomes the greatest key.
  void (*to_keys)(const void* elements, int count, DType dtype, int itemsize, bool largest,
                  Key* keys);

  // The key of a rank, counted from 0. Each spare array is as long as `keys`.
  RankedKey<Key> (*find_rank)(const Key* keys, int64_t count, int64_t rank, Key* spare,
                              Key* other_spare);

  // Stores the rank of each of a few keys. Equal keys keep their order.
  void (*ranks)(const Key* keys, int count, Key* ranks);

  // The same for each column of a table.
  void (*ranks_in_columns)(const Key (*keys)[kTableColumns], int rows, Key (*ranks)[kTableColumns]);

  // The least key above `bound`, or the greatest that there can be.
  Key (*least_above)(const Key* keys, int count, Key bound);

  // Adds to `counts`, and stores the keys strictly between `low` and `high`. Returns their end.
  Key* (*sift)(const Key* keys, int64_t count, Key low, Key high, BracketCounts& counts,
               Key* inside);

  // Stores the positions of the keys from `low` to `high`, rising. Returns their number.
  int (*positions)(const Key* keys, int count, Key low, Key high, Key* positions);
};

template <class Key, InstructionSet kSet>
KeyKernels<Key> key_kernels_for();

}  // namespace jax_prune::cpu
