// The steps of token merging, as the kernels of every platform get them.
#pragma once

#include "common/tensor.h"

namespace jax_prune {

// The even rows of `metric` are sources, and the odd ones targets. A norm of 0 marks padding.
struct MatchTask {
  int64_t examples;
  bool full_precision;
  Tensor metric, norms;
  Tensor similarity, targets;  // results: each source's best cosine, and the target that has it
};

// Each place of the result holds its `kept` token, and every `moved` one that is `moved_to` it.
// An unused entry is the length of the axis that it would index.
struct Merges {
  int64_t examples;
  Tensor kept, moved, moved_to;
};

struct ChosenMatches {
  Tensor chosen;       // sources, the best first
  Tensor targets;      // of all sources
  Tensor mask, order;  // optional: the valid tokens, and their positions
};

struct Means {
  Tensor x, sizes;
  Tensor means, totals;  // results
};

}  // namespace jax_prune
