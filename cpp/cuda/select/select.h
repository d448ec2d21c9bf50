#pragma once

#include <cuda_runtime_api.h>

#include "common/selection.h"

namespace jax_prune::cuda {

// The scratch bytes that each row needs. `k` is 0 if it differs between rows.
int64_t select_scratch_bytes(int64_t rows, int32_t length, int itemsize, int32_t k, bool is_top_k,
                             bool is_strided);

void select(const Selection& selection, cudaStream_t stream);

}  // namespace jax_prune::cuda
