// The lists of candidates that sifting leaves in a row's scratch space.
#pragma once

#include "cuda/select/plan.h"
#include "cuda/select/tiles.cuh"

namespace jax_prune::cuda {

template <class Bits>
struct List {
  struct Header {
    Range<KeyOf<Bits>> bracket;
    unsigned long long counts;  // those before the bracket in the high half, those in it in the low
    uint32_t holds_nan;
  };
  static_assert(sizeof(Header) <= ListPlan::kHeaderBytes);

  Header* header;
  uint32_t* indices;
  Bits* keys;
  uint32_t capacity;

  __device__ List(const SiftPlan& plan, int level, int64_t row)
      : capacity(plan.lists[level].capacity) {
    char* start = plan.scratch + row * plan.row_bytes;
    header = reinterpret_cast<Header*>(start + plan.lists[level].offset);
    indices = reinterpret_cast<uint32_t*>(start + plan.lists[level].indices_offset());
    keys = reinterpret_cast<Bits*>(start + plan.lists[level].keys_offset());
  }
};

// One row's part of `EntryArrays`.
template <class Bits>
struct Entries {
  Bits* keys;
  uint32_t* indices;

  __device__ static Entries of_row(const EntryArrays& arrays, int64_t row) {
    return {arrays.keys.example<Bits>(row), arrays.indices.example<uint32_t>(row)};
  }

  __device__ Entries operator+(uint32_t places) const { return {keys + places, indices + places}; }

  __device__ Entry<KeyOf<Bits>> operator[](uint32_t place) const {
    return {indices[place], keys[place]};
  }

  __device__ void set(uint32_t place, Entry<KeyOf<Bits>> entry) const {
    keys[place] = entry.key;
    indices[place] = entry.index;
  }
};

// The shortest list of a row that is sure to hold the wanted ranks. If a sample misled, that is
// an earlier list or the row itself, so luck decides only the speed.
template <class Bits>
struct Candidates {
  using Key = KeyOf<Bits>;

  Row<Bits> row;
  Range<Key> bounds = {Entry<Key>::begin(), Entry<Key>::end()};
  uint32_t below = 0;
  int levels = 0;  // that proved sound
  bool holds_nan = false;

  __device__ Candidates(const Selection& selection, const SiftPlan& plan, int max_levels,
                        int64_t number, const Wanted& wanted, Reads reads)
      : row(selection, number, reads) {
    for (; reads == Reads::kLists && levels < max_levels; ++levels) {
      const List<Bits> list(plan, levels, number);
      const auto header = *list.header;
      const uint32_t first = below + (header.counts >> 32), count = header.counts;
      holds_nan |= header.holds_nan;
      const bool reaches_last = wanted.last < first + count || header.bracket.high.is_end();
      if (count > list.capacity || wanted.first < first || !reaches_last) return;
      row = Row<Bits>(list.keys, list.indices, count);
      if (bounds.low < header.bracket.low) bounds.low = header.bracket.low;
      if (header.bracket.high < bounds.high) bounds.high = header.bracket.high;
      below = first;
    }
  }
};

}  // namespace jax_prune::cuda
