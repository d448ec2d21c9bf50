#pragma once

#include <cuda_runtime_api.h>

#include "common/tensor.h"

namespace jax_prune::cuda {

// Each place of the result holds its `kept` token, and every `moved` one that is `moved_to` it.
// An unused entry is the length of the axis that it would index.
struct Merges {
  int64_t examples;
  Tensor kept, moved, moved_to;
};

// Match i would join token `sources[i]` to `targets[i]`. `chosen` lists matches, best first.
struct Matches {
  Tensor chosen, sources, targets;
  Tensor mask;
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
