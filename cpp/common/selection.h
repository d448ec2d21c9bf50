// What a selection kernel is asked, on any platform.
#pragma once

#include "common/tensor.h"

namespace jax_prune {

enum class Goal : uint8_t {
  kRank,         // the element of one rank
  kRankAndNext,  // and the one after it; a NaN in the row spoils both
  kTopByValue,   // the first k, best first
  kTopByIndex,   // the first k, by rising index
};

// The ranks that a row must deliver, counted from 0.
struct Wanted {
  uint32_t first;
  uint32_t pivot;  // the k-th element, which the search looks for
  uint32_t last;
};

// Elements are ordered by value and then by index, so no two are equal.
struct SelectionOptions {
  int64_t rows;
  int32_t length;
  int32_t k;  // 0 if `ranks` holds one for each row
  Goal goal;
  DType dtype;
  bool largest;
  float sample_margin;  // in standard deviations
  uint64_t filler;      // the bits of the value in a place that no element fills
  Scratch scratch;

  HOST_DEVICE bool is_top_k() const { return goal >= Goal::kTopByValue; }

  HOST_DEVICE bool is_spoilt_by_nan() const {
    return goal == Goal::kRankAndNext && dtype >= DType::kF16;
  }

  // Of a row's results.
  HOST_DEVICE uint32_t width() const { return is_top_k() ? k : 1 + (goal == Goal::kRankAndNext); }
};

template <class View>
struct SelectionOn : SelectionOptions {
  View x, values, indices;
  View where, ranks;  // optional

  HOST_DEVICE Wanted wanted(int64_t row) const {
    const int32_t rank = ranks ? *ranks.template example<int32_t>(row) : k;
    const uint32_t pivot = rank < 1 ? length : rank - 1;  // no row reaches rank `length`
    return {is_top_k() ? 0 : pivot, pivot, pivot + (goal == Goal::kRankAndNext)};
  }
};

using Selection = SelectionOn<Tensor>;

// The results of one row.
template <class Bits, class View = Tensor>
class Results {
 public:
  HOST_DEVICE Results(const SelectionOn<View>& selection, int64_t row)
      : selection_(selection),
        x_(selection.x.template example<Bits>(row)),
        values_(selection.values.template example<Bits>(row)),
        indices_(selection.indices.template example<int32_t>(row)) {}

  // Reads the value again, because a key does not keep the sign of zero or a NaN's payload.
  HOST_DEVICE void put(uint32_t place, uint32_t index) const {
    write(place, x_[index * selection_.x.stride[0]], index);
  }

  HOST_DEVICE void fill(uint32_t place) const {
    write(place, static_cast<Bits>(selection_.filler), selection_.length);
  }

  HOST_DEVICE void write(uint32_t place, Bits value, int32_t index) const {
    values_[place * selection_.values.stride[0]] = value;
    indices_[place * selection_.indices.stride[0]] = index;
  }

 private:
  const SelectionOn<View>& selection_;
  const Bits* x_;
  Bits* values_;
  int32_t* indices_;
};

}  // namespace jax_prune
