// What the kernels for small inputs share. Only their latency counts.
#pragma once

#include "cuda/select/entry.cuh"
#include "cuda/select/plan.h"

namespace jax_prune::cuda {

using SmallSelection = SelectionOn<SmallTensor>;

inline SmallSelection as_small(const Selection& s) {
  return {s, s.x, s.values, s.indices, s.where, s.ranks};
}

// Among floats in rising order, whether it is a NaN.
template <class Bits>
__device__ bool is_last_key(Entry<KeyOf<Bits>> entry) {
  return !entry.is_end() && entry.key == KeyCodec<Bits>::kMaxKey;
}

// N entries of a row, at `index_of(i)`. Those that the row lacks or `where` excludes are the end.
template <class Bits, int N, class IndexOf>
__device__ Vector<Entry<KeyOf<Bits>>, N> load_entries(const SmallSelection& s, uint32_t row,
                                                      IndexOf index_of) {
  using Key = KeyOf<Bits>;
  const Bits* x = s.x.example<Bits>(row);
  const uint8_t* where = s.where.example<uint8_t>(row);
  Vector<Bits, N> elements = {};
  Vector<uint8_t, N> is_allowed;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const uint32_t index = index_of(i);
    is_allowed[i] = index < s.length;
    if (index < s.length) elements[i] = x[index * s.x.stride[0]];
    if (index < s.length && s.where) is_allowed[i] = where[index * s.where.stride[0]];
  }
  const KeyCodec<Bits> codec(s.dtype, s.largest);
  Vector<Entry<Key>, N> entries;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Entry<Key> entry{static_cast<uint32_t>(index_of(i)), codec.key(elements[i])};
    entries[i] = is_allowed[i] ? entry : Entry<Key>::end();
  }
  return entries;
}

}  // namespace jax_prune::cuda
