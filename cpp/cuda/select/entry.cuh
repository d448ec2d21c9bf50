// Selection works on entries: an element as an order-preserving key, with its index to break ties.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/numbers.cuh"

namespace jax_prune::cuda {

// Elements travel as unsigned `Bits`; their keys fill a register.
template <class Bits>
using KeyOf = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;

template <class Key>
struct alignas(2 * sizeof(Key)) Entry {
  uint32_t index;
  Key key;

  // Bounds that no real entry lies before, or at or after.
  __device__ static Entry begin() { return {0, 0}; }
  __device__ static Entry end() { return {~0u, ~Key{0}}; }

  __device__ bool is_end() const { return index == ~0u; }

  __device__ bool operator<(const Entry& other) const {
    if constexpr (sizeof(Key) == 4) {
      return (uint64_t{key} << 32 | index) < (uint64_t{other.key} << 32 | other.index);
    } else {
      return key < other.key || (key == other.key && index < other.index);
    }
  }
};

template <class Key>
__device__ Entry<Key> lesser(Entry<Key> a, Entry<Key> b) {
  return b < a ? b : a;
}

__device__ inline uint32_t least_in_warp(uint32_t key) { return __reduce_min_sync(kAllLanes, key); }

__device__ inline uint64_t least_in_warp(uint64_t key) {
  const uint32_t high = least_in_warp(static_cast<uint32_t>(key >> 32));
  return uint64_t{high} << 32 | least_in_warp(key >> 32 == high ? static_cast<uint32_t>(key) : ~0u);
}

template <class Key>
__device__ Entry<Key> least_in_warp(Entry<Key> own) {
  const Key key = least_in_warp(own.key);
  return {least_in_warp(own.key == key ? own.index : ~0u), key};
}

// The entries from `low` up to, but without, `high`.
template <class Key>
struct Range {
  Entry<Key> low, high;
};

// Turns elements into keys that rise in the order of selection. It takes the dtype at run time,
// so kernels are compiled once for each width. The default leaves bits as they are.
template <class Bits>
class KeyCodec {
 public:
  using Key = KeyOf<Bits>;
  static constexpr Key kMaxKey = static_cast<Bits>(~Bits{0});  // NaN has it, in rising order

  __device__ KeyCodec(DType dtype = DType::kUnsigned, bool largest = false) : dtype_(dtype) {
    constexpr Key kSign = kMaxKey / 2 + 1;
    const bool is_float = dtype >= DType::kF16;
    flip_ = (dtype == DType::kUnsigned ? 0 : kSign) ^ (largest ? kMaxKey : 0);
    // A negative element also loses its sign extension, and a negative float runs backwards.
    const Key negative_flip = flip_ ^ ~kMaxKey ^ (is_float ? kSign - 1 : 0);
    flip_step_ = flip_ - negative_flip;
  }

  template <int N>
  __device__ Vector<Key, N> keys(Packed<Bits, N> elements) const {
    make_canonical(elements.words);
    Vector<Key, N> keys;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const std::make_signed_t<Key> value = static_cast<std::make_signed_t<Bits>>(elements[i]);
      // Choosing by a multiplication keeps the busier integer pipe free.
      const Key minus_one_if_negative = value >> (8 * sizeof(Key) - 1);
      keys[i] = value ^ (minus_one_if_negative * flip_step_ + flip_);
    }
    return keys;
  }

  __device__ Key key(Bits element) const { return keys(Packed<Bits, 1>{{element}})[0]; }

 private:
  // Leaves one zero and one NaN. Adding +0 does both: it turns -0 into +0, keeps subnormals, and
  // gives the positive NaN with all bits set, except in float64.
  template <int N>
  __device__ void make_canonical(Vector<Key, N>& words) const {
    if constexpr (sizeof(Bits) == 2) {
      if (dtype_ == DType::kF16) map<__half2>(words, [](auto x) { return __hadd2_rn(x, {}); });
      if (dtype_ == DType::kBF16) {
        map<__nv_bfloat162>(words, [](auto x) { return __hadd2_rn(x, {}); });
      }
    } else if constexpr (sizeof(Bits) == 4) {
      if (dtype_ == DType::kF32) map<float>(words, [](float x) { return __fadd_rn(x, 0.f); });
    } else if constexpr (sizeof(Bits) == 8) {
      if (dtype_ != DType::kF64) return;
      map<double>(words, [](double x) {
        return x != x ? bit_cast<double>(kMaxKey / 2) : __dadd_rn(x, 0.);
      });
    }
  }

  template <class Number, int N, class Function>
  __device__ static void map(Vector<Key, N>& words, Function function) {
#pragma unroll
    for (Key& word : words.items) word = bit_cast<Key>(function(bit_cast<Number>(word)));
  }

  DType dtype_;
  Key flip_, flip_step_;
};

}  // namespace jax_prune::cuda
