#include "cuda/common/launch.cuh"
#include "cuda/scores/qk_scores.h"

namespace jax_prune::cuda {

int64_t qk_scores_scratch_bytes(int64_t examples, int64_t queries, int64_t keys, int itemsize) {
  return round_up(std::max(one_pass_scratch_bytes(examples, queries, keys),
                           two_passes_scratch_bytes(examples, queries, keys, itemsize)),
                  32);
}

void qk_scores(const QkScores& p, cudaStream_t stream) {
  const Attention& a = p.attention;
  if (a.examples == 0 || a.query.size[0] == 0 || a.key.size[0] == 0) return clear(p.scores, stream);
  check_heads(p);
  suits_one_pass(p) ? score_in_one_pass(p, stream) : score_in_two_passes(p, stream);
}

}  // namespace jax_prune::cuda
