// A slot is a sequence, or a slot of a serving step. It says which of its rows a copy takes.
#pragma once

#include "common/rows.h"

namespace jax_prune {

// Counts of rows are held at kLost, which as an int32 is the invalid marker. A negative length
// counts as kLost too: after it, nobody knows where a slot begins.
constexpr uint32_t kLost = 1u << 31;

HOST_DEVICE uint32_t as_count(int32_t length) { return length < 0 ? kLost : length; }

HOST_DEVICE uint32_t add_counts(uint32_t a, uint32_t b) {
  return (a < kLost - b ? a : kLost - b) + b;
}

HOST_DEVICE int32_t within(uint32_t row, uint32_t length) {
  return row < length ? static_cast<int32_t>(row) : kInvalid;
}

// Rows of x, and rows of the result.
struct alignas(8) Rows {
  uint32_t from, to;

  HOST_DEVICE Rows operator+(Rows other) const {
    return {add_counts(from, other.from), add_counts(to, other.to)};
  }
  HOST_DEVICE Rows transposed() const { return {to, from}; }
};

// A slot that copies one run of `count` rows, which begins `skip` rows into it.
struct Run {
  Rows extent, skip;
  uint32_t count;
  bool is_bad;

  HOST_DEVICE Run transposed() const {
    return {extent.transposed(), skip.transposed(), count, is_bad};
  }

  // The source of its row `place`, if it begins at row `start` of `length`.
  HOST_DEVICE int32_t source(uint32_t place, uint32_t start, uint32_t length) const {
    const uint32_t step = place - skip.to, row = add_counts(start, skip.from + step);
    return is_bad ? kInvalid : step >= count ? kFilled : within(row, length);
  }
};

// Stands for the segment and the position of a packed row that holds no token.
HOST_DEVICE int32_t label_without_token(int32_t source) { return source < 0 ? INT32_MIN : -1; }

struct Sequence {
  int32_t length;
  uint32_t seq;

  HOST_DEVICE Run run() const {
    const uint32_t tokens = as_count(length);
    return {{seq, tokens}, {}, tokens, tokens > seq};
  }
};

struct SlotLengths {
  int32_t n, e, d;  // this step's, the encoder's and the decoder's
  bool speculative;

  HOST_DEVICE Run run() const {
    const uint32_t tokens = as_count(n), rows = !speculative || (e > 0 && n > 0) ? 1 : tokens;
    const bool is_idle = n == 0 || (e | d) == 0, is_bad = (n | e | d) < 0 || (e > n && n > 0);
    return {{tokens, rows}, {(e > 1 ? e : 1) - 1u, 0}, is_idle ? 0 : rows, is_bad};
  }
};

// One example's slots.
struct StepSlots {
  HOST_DEVICE StepSlots(const ServingStep& step, int64_t example, bool speculative)
      : lengths(step.lengths.example<int32_t>(example)),
        encoder_lengths(step.encoder_lengths.example<int32_t>(example)),
        decoder_lengths(step.decoder_lengths.example<int32_t>(example)),
        speculative(speculative) {}

  HOST_DEVICE SlotLengths operator()(uint32_t slot) const {
    return {lengths[slot], encoder_lengths[slot], decoder_lengths[slot], speculative};
  }

  const int32_t *lengths, *encoder_lengths, *decoder_lengths;
  bool speculative;
};

}  // namespace jax_prune
