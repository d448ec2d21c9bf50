#pragma once

#include <cuda_runtime_api.h>

#include "common/tensor.h"

namespace jax_prune::cuda {

// The even rows of `metric` are sources, and the odd ones targets. A norm of 0 marks padding.
struct Matching {
  int64_t examples;
  bool full_precision;
  Tensor metric, norms;
  Tensor similarity, targets;  // results: each source's best cosine, and the target that has it
};

void match_tokens(const Matching& matching, cudaStream_t stream);

// Each place of the result holds its `kept` token, and every `moved` one that is `moved_to` it.
// An unused entry is the length of the axis that it would index.
struct Merges {
  int64_t examples;
  Tensor kept, moved, moved_to;
};

struct Matches {
  Tensor chosen;       // sources, the best first
  Tensor targets;      // of all sources
  Tensor mask, order;  // optional: the valid tokens, and their positions
};

// Writes `merges`, and each token's place.
void assign_tokens(const Matches& matches, const Merges& merges, const Tensor& assignment,
                   cudaStream_t stream);

struct Means {
  Tensor x, sizes;
  Tensor means, totals;  // results
};

void mean_tokens(const Merges& merges, const Means& means, cudaStream_t stream);

}  // namespace jax_prune::cuda
