// One row as keys, and the steps from the key of a rank to the indices that a selection returns.
#pragma once

#include <algorithm>
#include <limits>
#include <memory>
#include <vector>

#include "common/selection.h"
#include "cpu/select/key_kernels.h"

namespace jax_prune::cpu {

// Rows are converted in chunks that stay in the first-level cache.
constexpr int kChunk = 2048;

template <class Key>
const KeyKernels<Key>& key_kernels() {
  static const KeyKernels<Key> kernels =
      for_instruction_set([](auto set) { return key_kernels_for<Key, set()>(); });
  return kernels;
}

// Room for `count` keys, left uninitialised.
template <class Key>
std::unique_ptr<Key[]> make_keys(int64_t count) {
  return std::unique_ptr<Key[]>(new Key[count + kKeyPadding]);
}

// What quantiles need to know about the elements that `where` leaves.
struct Census {
  int64_t valid = 0;
  bool holds_nan = false;

  // Whether the row has an element of `rank` that it may return.
  bool has(int64_t rank) const { return rank < valid && !holds_nan; }
};

template <class Bits>
class Row {
 public:
  using Key = std::conditional_t<sizeof(Bits) == 8, int64_t, int32_t>;
  static constexpr Key kLeast = std::numeric_limits<Key>::min();
  // What `where` excludes gets this key too, so a tie at it has to ask `where` again.
  static constexpr Key kGreatest = std::numeric_limits<Key>::max();

  struct Winner {
    Key key;
    int32_t index;
  };

  // `copy`, if given, holds the row's elements side by side.
  Row(const Selection& selection, int64_t number, const Bits* copy = nullptr)
      : selection_(selection),
        elements_(copy ? copy : selection.x.example<Bits>(number)),
        stride_(copy ? 1 : selection.x.stride[0]),
        where_(selection.where ? selection.where.example<uint8_t>(number) : nullptr) {}

  bool allows(int64_t index) const { return !where_ || where_[index * selection_.where.stride[0]]; }

  // Drops what `where` excludes from a list of all the row's indices. Returns how many are left.
  int filter(uint32_t* indices) const {
    int left = 0;
    for (int i = 0; i < selection_.length; ++i) left += allows(indices[left] = indices[i]);
    return left;
  }

  // The keys at `position_of(0..count)`, for at most a chunk.
  template <class PositionOf>
  void gather(int count, PositionOf position_of, Key* keys) const {
    Bits gathered[kChunk];
    for (int i = 0; i < count; ++i) gathered[i] = elements_[position_of(i) * stride_];
    convert(gathered, count, keys);
  }

  // The keys of at most a chunk.
  void read(int64_t first, int count, Key* keys, Census& census) const {
    if (stride_ == 1) {
      convert(elements_ + first, count, keys);
      if (count == kChunk) prefetch_after(elements_ + first + count);
    } else {
      gather(count, [&](int i) { return first + i; }, keys);
    }
    if (selection_.is_spoilt_by_nan()) {
      Key positions[kChunk + kKeyPadding];
      const int nans = kernels_.positions(keys, count, kGreatest, kGreatest, positions);
      census.holds_nan |=
          std::any_of(positions, positions + nans, [&](Key at) { return allows(first + at); });
    }
    census.valid += where_ ? exclude(first, count, keys) : count;
  }

  // Looks among `keys` for the element with `key` that has `ties` others before it. Returns its
  // index, or -1 after taking the ties that were there off `ties`.
  int64_t find_tie(int64_t first, int count, const Key* keys, Key key, int64_t& ties) const {
    Key positions[kChunk + kKeyPadding];
    Key* end = positions + kernels_.positions(keys, count, key, key, positions);
    if (key == kGreatest)
      end = std::remove_if(positions, end, [&](Key at) { return !allows(first + at); });
    if (ties < end - positions) return first + positions[ties];
    ties -= end - positions;
    return -1;
  }

  // Stores the elements of `keys` below `key`, and the first `ties` at it. Returns their end.
  Winner* collect(int64_t first, int count, const Key* keys, Key key, int64_t& ties,
                  Winner* to) const {
    if (ties == 0 && key == kLeast) return to;
    Key positions[kChunk + kKeyPadding];
    const int found = kernels_.positions(keys, count, kLeast, key - (ties == 0), positions);
    for (int i = 0; i < found; ++i) {
      const Winner winner{keys[positions[i]], static_cast<int32_t>(first + positions[i])};
      if (winner.key == key) {
        if (ties == 0 || !allows(winner.index)) continue;
        --ties;
      }
      *to++ = winner;
    }
    return to;
  }

 private:
  // Memory would lie idle while a chunk's keys are compared.
  static void prefetch_after(const Bits* end) {
    constexpr int kLines = 16, kLineBytes = 64;
    for (int line = 0; line < kLines; ++line) {
      __builtin_prefetch(reinterpret_cast<const char*>(end) + line * kLineBytes);
    }
  }

  void convert(const Bits* elements, int count, Key* keys) const {
    kernels_.to_keys(elements, count, selection_.x.dtype, sizeof(Bits), selection_.largest, keys);
  }

  // Returns how many elements are left.
  int exclude(int64_t first, int count, Key* __restrict keys) const {
    const int64_t stride = selection_.where.stride[0];
    const uint8_t* __restrict where = where_ + first * stride;
    int valid = 0;
    const auto apply = [&](auto step) {
      for (int i = 0; i < count; ++i) {
        const Key allowed = where[i * step];
        keys[i] = (keys[i] & -allowed) | (kGreatest & (allowed - 1));
        valid += allowed;
      }
    };
    stride == 1 ? apply(std::integral_constant<int, 1>{}) : apply(stride);
    return valid;
  }

  const Selection& selection_;
  const KeyKernels<Key>& kernels_ = key_kernels<Key>();
  const Bits* elements_;
  int64_t stride_;
  const uint8_t* where_;
};

}  // namespace jax_prune::cpu
