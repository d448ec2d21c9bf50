#pragma once

#include <cuda_runtime_api.h>

#include "common/rows.h"

namespace jax_prune::cuda {

// rows[i] = x[indices[i]]; the fill for an index past the end, and the marker for a negative one.
void take_rows(const RowCopy& copy, const Tensor& indices, cudaStream_t stream);

// The inverse: rows[indices[i]] = x[i].
void place_rows(const RowCopy& copy, const Placing& placing, cudaStream_t stream);

constexpr int kMaxPrunedLength = 4096;

struct Pruning {
  bool keep_first, keep_order;
  Tensor scores;                // float32
  Tensor mask, keep, num_keep;  // optional
  Tensor indices, in_use;       // results
};

void prune_tokens(const RowCopy& copy, const Pruning& pruning, cudaStream_t stream);

void pack(const RowCopy& copy, const Packing& packing, cudaStream_t stream);
void unpack(const RowCopy& copy, const Packing& packing, cudaStream_t stream);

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
