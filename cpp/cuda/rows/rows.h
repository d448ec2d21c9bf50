#pragma once

#include <cuda_runtime_api.h>

#include "common/tensor.h"

namespace jax_prune::cuda {

// Rows of any dtype: `x` is [length, width] and `rows` is [count, width].
struct RowCopy {
  int64_t examples;
  uint64_t marker[2];  // the invalid marker, repeated over 16 bytes
  Tensor x, rows;
  Tensor fill;  // one element for the rows that have no source; zeros if absent
};

// rows[i] = x[indices[i]]; the fill for an index past the end, and the marker for a negative one.
void take_rows(const RowCopy& copy, const Tensor& indices, cudaStream_t stream);

constexpr int kMaxPlaces = 65536;

// The inverse: rows[indices[i]] = x[i]. `places` gets the indices for which take_rows does the
// same. A negative or repeated index gives the marker in all rows.
void place_rows(const RowCopy& copy, const Tensor& indices, const Tensor& places,
                cudaStream_t stream);

constexpr int kMaxPrunedLength = 4096, kMaxRankedTokens = 512;

struct Pruning {
  bool keep_first, keep_order;
  Tensor scores;                // float32
  Tensor mask, keep, num_keep;  // optional
  Tensor indices, in_use;       // results
};

void prune_tokens(const RowCopy& copy, const Pruning& pruning, cudaStream_t stream);

// The padded side of the copy has `batch * seq` rows.
struct Packing {
  int64_t batch, seq;
  Tensor lengths, mask;                    // one of them
  Tensor segment_ids, positions, offsets;  // optional results of `pack`
  Scratch scratch;
};

void pack(const RowCopy& copy, const Packing& packing, cudaStream_t stream);
void unpack(const RowCopy& copy, const Packing& packing, cudaStream_t stream);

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

void rebuild_padding(const RowCopy& copy, const Rebuilding& rebuilding, cudaStream_t stream);

// Paddle's form, where tables say how far slots and rows have moved from their padded places.
struct PaddingOffsets {
  int64_t max_length;
  ServingStep step;
  Tensor slot_offsets;
  Tensor row_offsets;  // present in a speculative step
  Tensor sources;      // the result that take_rows would need to give the same rows
};

void rebuild_by_offsets(const RowCopy& copy, const PaddingOffsets& offsets, cudaStream_t stream);

}  // namespace jax_prune::cuda
