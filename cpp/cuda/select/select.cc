// Chooses among the selection kernels.
#include "cuda/select/select.h"

#include <algorithm>

#include "cuda/select/plan.h"

namespace jax_prune::cuda {
namespace {

struct Tuning {
  // One block is faster than sifting up to this length.
  static int max_block_length() { return tune("MAX_BLOCK_LENGTH", 32768); }
  static constexpr int kMinSamples = 1024, kMaxSamples = 16384;
  // A sample costs as much as this many candidates: it drags a sector in.
  static int sample_cost() { return tune("SAMPLE_COST", 4); }
  // Lists have room for a bracket of this many standard deviations, and as many again of their own.
  static constexpr float kPlannedMargin = 4;
  // Scratch may take a quarter of the input, or this much in all for a small one.
  static constexpr int64_t kSmallScratchBytes = 4 << 20;
};

// What the plan depends on. `k` is 0 if it is not known.
struct Problem {
  int32_t length;
  int itemsize;
  int32_t k;
  bool is_top_k;
};

// How many of `length` entries a bracket from `samples` may hold, where `fraction` come before it.
int64_t list_capacity(int64_t length, int samples, float fraction, bool is_top_k) {
  const SampleWindow window(samples, fraction, Tuning::kPlannedMargin);
  const float low = is_top_k ? 0 : std::max(window.low, 0.f);
  const float width = std::min<float>(window.high, samples) - low;
  // The ends of a bracket are rounded outwards, by a few samples each.
  const double most = width * 1.0625 + 4 + Tuning::kPlannedMargin * std::sqrt(width);
  return round_up(static_cast<int64_t>(most / samples * length) + 1, 16);
}

// The cheapest plan that fits into `budget` bytes for each row. It may have no levels.
SiftPlan plan_sifting(const Problem& problem, int64_t budget) {
  SiftPlan plan;
  int64_t length = problem.length;
  while (length > Tuning::max_block_length() * (plan.levels ? tune("LEVEL_FACTOR", 2) : 1) &&
         plan.levels < SiftPlan::kMaxLevels) {
    // In a list, rank k of the row lies about in the middle.
    const bool is_known = problem.k > 0 && (plan.levels == 0 || problem.is_top_k);
    const float fraction = is_known ? std::min(1.f, 1.f * problem.k / length) : 0.5f;
    ListPlan best;
    int64_t least_cost = length / 2;
    for (int samples = tune("MIN_SAMPLES", Tuning::kMinSamples); samples <= Tuning::kMaxSamples;
         samples *= 2) {
      const int64_t capacity = list_capacity(length, samples, fraction, problem.is_top_k);
      const int64_t cost = capacity + Tuning::sample_cost() * samples;
      if (capacity >= length / 2) continue;
      const ListPlan list{plan.row_bytes, static_cast<int32_t>(capacity), samples};
      if (list.end(problem.itemsize) > budget || (best.samples && cost >= least_cost)) continue;
      best = list;
      least_cost = cost;
    }
    if (!best.samples) break;
    plan.lists[plan.levels++] = best;
    plan.row_bytes = best.end(problem.itemsize);
    length = best.capacity;
  }
  return plan;
}

bool has_many_winners(const Problem& problem) {
  return problem.is_top_k && problem.k > max_block_k(problem.itemsize);
}

// With many winners, a row's scratch begins with the value and index of rank k. The space after
// them serves to find these, and then holds the list of winners.
constexpr int kLastWinnerBytes = 16;

ListPlan list_of_winners(const Problem& problem) {
  require(problem.k <= INT32_MAX - 16, "k is too close to 2^31");
  return {0, round_up(problem.k, 16)};
}

bool suits_short_rows(const Selection& selection) {
  // Ranking the winners of a short row takes k * k steps.
  if (selection.goal == Goal::kTopByValue && selection.k > tune("SHORT_K", 64)) return false;
  const bool is_cheap = selection.k > 0 && selection.k <= 8;
  return row_slots(selection) <= (is_cheap ? kMaxShortLength : tune("SHORT_MAX", 256));
}

// `selection.scratch` is the first row's share; the next row's begins `row_bytes` later.
void select_by_length(const Selection& selection, int64_t row_bytes, cudaStream_t stream) {
  if (suits_short_rows(selection)) return select_short_rows(selection, stream);
  const Problem problem{selection.length, selection.x.itemsize, selection.k, selection.is_top_k()};
  SiftPlan plan = plan_sifting(problem, selection.scratch.bytes);
  plan.scratch = selection.scratch.data;
  plan.row_bytes = row_bytes;
  sift(selection, plan, stream);
  select_in_blocks(selection, plan, stream);
}

}  // namespace

int log_teams(const Selection& selection) {
  constexpr int kMaxLog = 3;
  const Tensor& x = selection.x;
  return x.stride[0] > 1 ? std::min(ceil_log2(std::min(x.stride[0], selection.rows)),
                                    tune("LOG_TEAMS", kMaxLog))
                         : 0;
}

int64_t select_scratch_bytes(int64_t rows, int32_t length, int itemsize, int32_t k, bool is_top_k) {
  const int64_t budget = std::max(int64_t{length} * itemsize / 4 - 2 * kLastWinnerBytes,
                                  Tuning::kSmallScratchBytes / std::max<int64_t>(rows, 1));
  const Problem problem{length, itemsize, k, is_top_k};
  if (!has_many_winners(problem)) return plan_sifting(problem, budget).row_bytes;
  return kLastWinnerBytes + std::max(plan_sifting({length, itemsize, k, false}, budget).row_bytes,
                                     list_of_winners(problem).end(itemsize));
}

void select(const Selection& whole, cudaStream_t stream) {
  if (whole.rows == 0 || whole.width() == 0) return;
  Selection selection = whole;
  const int64_t row_bytes = whole.scratch.bytes / whole.rows;
  selection.scratch.bytes = row_bytes;
  const Problem problem{whole.length, whole.x.itemsize, whole.k, whole.is_top_k()};
  if (!has_many_winners(problem)) return select_by_length(selection, row_bytes, stream);

  const auto in_scratch = [&](const Tensor& like, int offset) {
    Tensor tensor{whole.scratch.data + offset, like.dtype, like.itemsize};
    tensor.batch.add_axis(whole.rows, row_bytes / like.itemsize);
    return tensor;
  };
  selection.goal = Goal::kRank;
  selection.values = in_scratch(whole.values, 0);
  selection.indices = in_scratch(whole.indices, kLastWinnerBytes / 2);
  selection.scratch = {whole.scratch.data + kLastWinnerBytes, row_bytes - kLastWinnerBytes};
  const SiftPlan winners{selection.scratch.data, row_bytes, 1, {list_of_winners(problem)}};
  require(winners.lists[0].end(problem.itemsize) <= selection.scratch.bytes,
          "scratch is too small");
  select_by_length(selection, row_bytes, stream);
  select_many(whole, winners, selection.indices, stream);
}

}  // namespace jax_prune::cuda
