// What the row copies are asked, on any platform.
#pragma once

#include "common/tensor.h"

namespace jax_prune {

// Sources that name no row.
constexpr int32_t kFilled = INT32_MAX, kInvalid = -1;

// Rows of any dtype: `x` is [length, width] and `rows` is [count, width].
struct RowCopy {
  int64_t examples;
  uint64_t marker[2];  // the invalid marker, repeated over 16 bytes
  Tensor x, rows;
  Tensor fill;  // one element for the rows that have no source; zeros if absent
};

struct Placing {
  bool checks;  // whether a negative or repeated index gives the marker in all rows
  Tensor indices;
  Tensor places;   // a result: the indices for which take_rows gives the same rows
  Tensor targets;  // with `checks`, a result: the indices, or -1 throughout if any is bad
  Scratch scratch;
};

// The padded side of the copy has `batch * seq` rows.
struct Packing {
  int64_t batch, seq;
  Tensor lengths, mask;                    // one of them
  Tensor segment_ids, positions, offsets;  // optional results of `pack`
  Scratch scratch;
};

struct ServingStep {
  Tensor lengths, encoder_lengths, decoder_lengths;
};

struct Rebuilding {
  bool speculative;
  bool transposed;  // the rows go back to their places among the tokens
  ServingStep step;
  Tensor count;
  Scratch scratch;
};

}  // namespace jax_prune
