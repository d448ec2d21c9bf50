// Chooses among the selection kernels.
#include "cuda/select/select.h"

#include <algorithm>
#include <array>

#include "cuda/select/plan.h"

namespace jax_prune::cuda {
namespace {

// Where screening pays.
struct Screening {
  int length, few_rows;           // from this length on, or from a shorter one for so few rows
  int segments, segments_if_few;  // for each winner, since those of the winners are read again
};

// Measured on an H100.
struct Tuning {
  // Comparing each element with its whole row pays while the GPU has threads to spare.
  static constexpr int kMaxCountedElements = 1 << 16, kMaxComparisons = 1 << 22;
  // Other kernels list many winners slowly, and find a single rank fast.
  static constexpr int kMaxCountedIfMany = kMaxCountedLength, kMaxComparisonsForRank = 1 << 19;

  // Sorting whole rows, in slots of all rows: for winners of 4 bytes or more, and for one rank of
  // short rows. Up to a length, it pays at any size if a large share of the row wins.
  static constexpr int kMaxSortedSlots = 1 << 18, kMaxSortedSlotsForRank = 1 << 17;
  static constexpr int kSortedLengthForRank = 64, kSortedLengthIfMany = 256;

  // Each warp of a tournament takes k rounds, and so many more to load and sort.
  static constexpr int kMaxTournamentRounds = 1 << 16, kRoundsToLoad = 8;
  static constexpr int kMaxWarpTournamentK = 8, kMaxBlockTournamentK = 2;

  // The first rank alone is a reduction, unless a tournament is small. A block needs so many
  // elements in its one row, or in up to 32 adjacent ones.
  static constexpr int kMaxTournamentElements = 1 << 18, kMinReducedElements = 384;
  // Few long rows would leave the GPU idle. Strided ones may be so long for each row that there is.
  static constexpr int kFewReducedRows = 256, kReducedLength = 1 << 15, kReducedColumnLength = 16;

  // A block holds each row of a small input. Its comparisons grow with the square of k.
  static constexpr int kMinHeldLength = 65, kMaxHeldElements = 5 << 19, kMaxHeldSquares = 5 << 19;

  // A block holds each row of a small input, to find any one rank.
  static constexpr int kMaxHeldRankRows = 2048, kMaxHeldRankElements = 1 << 20;

  // Lanes sort rows up to this length, and longer ones if there are few or k is small.
  static constexpr int kShortLength = 512, kFewShortRows = 512;
  // Ranking the winners of a short row takes k * k steps.
  static constexpr int kMaxShortK = 64;

  static constexpr Screening kRows{24576, 256, 3, 2}, kColumns{12288, 2048, 8, 8};
  static constexpr int kScreenedLengthIfFew = 4096;
  // One block reads a row's segments, so beyond this sifting is faster.
  static constexpr int kMaxSegments = 1 << 15;

  // Histograms of bytes take two launches. They serve long rows, up to so many elements in all.
  static constexpr int kHistogramLength = 1 << 17, kMaxHistogramElements = 1 << 25;
  static constexpr int kHistogramLengthIfFew = 1 << 14, kFewHistogramRows = 64;

  // Sifting reads a row once, not twice, but takes a sample and two more launches.
  static constexpr int kSiftedLength = 1 << 19, kSiftedListLength = 1 << 18;
  static constexpr int kMinSamples = 256, kMaxSamples = 16384;
  // What a sample costs, in candidates. It drags a sector in, but few rows wait for latency
  // instead.
  static constexpr int sample_cost(int64_t rows) { return rows > 8 ? 16 : 4; }
  // Lists have room for a bracket of this many standard deviations, and as many again of their own.
  static constexpr float kPlannedMargin = 4;

  // Scratch may take a quarter of the input, or this much in all for a small one.
  static constexpr int64_t kSmallScratchBytes = 4 << 20;
};

// With many winners, a row's scratch begins with a selected value and the indices of the last two
// selections. The space after them serves to find these, and then to put the winners in order.
constexpr int kLastWinnerBytes = 16, kLastIndicesOffset = 8;

// What the plan depends on. `k` is 0 if it is not known.
struct Problem {
  int64_t rows;
  int32_t length;
  int itemsize;
  int32_t k;
  bool is_top_k, is_strided;
};

Problem problem_of(const Selection& s) {
  return {s.rows, s.length, s.x.itemsize, s.k, s.is_top_k(), s.x.stride[0] > 1};
}

// A list for a bracket from `samples` of `length` entries, of which `fraction` come before the
// rank.
ListPlan plan_list(int64_t offset, int64_t length, int samples, float fraction, bool is_top_k) {
  const SampleWindow window(samples, fraction, Tuning::kPlannedMargin);
  const float low = is_top_k ? 0 : std::max(window.low, 0.f);
  const double width = std::min<float>(window.high, samples) - low + 1;
  const double most = width + window.slack() + Tuning::kPlannedMargin * std::sqrt(width);
  const auto entries = [&](double count) -> int32_t {
    return round_up(static_cast<int64_t>(std::min(count / samples, 0.5) * length) + 1, 16);
  };
  return {offset, entries(most), samples, entries(width)};
}

// The cheapest plan that fits into `budget` bytes for each row. It may have no levels.
SiftPlan plan_sifting(const Problem& problem, int64_t budget) {
  SiftPlan plan;
  int64_t length = problem.length;
  while (length > (plan.levels ? Tuning::kSiftedListLength : Tuning::kSiftedLength) &&
         plan.levels < SiftPlan::kMaxLevels) {
    // In a list, rank k of the row lies about in the middle.
    const bool is_known = problem.k > 0 && (plan.levels == 0 || problem.is_top_k);
    const float fraction = is_known ? std::min(1.f, 1.f * problem.k / length) : 0.5f;
    ListPlan best;
    int64_t least_cost = length / 2;
    for (int samples = Tuning::kMinSamples; samples <= Tuning::kMaxSamples; samples *= 2) {
      const ListPlan list = plan_list(plan.row_bytes, length, samples, fraction, problem.is_top_k);
      const int64_t cost = list.capacity + Tuning::sample_cost(problem.rows) * samples;
      if (list.capacity >= length / 2) continue;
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

// The list for the least keys of a row's segments. It has no capacity if screening does not pay.
ListPlan list_of_segments(const Problem& problem) {
  const int segment =
      problem.is_strided ? column_segment(problem.length) : kSegmentBytes / problem.itemsize;
  const int64_t segments = problem.length / segment + 2;
  const Screening& limits = problem.is_strided ? Tuning::kColumns : Tuning::kRows;
  const bool are_few = problem.rows <= limits.few_rows;
  const int least_length = are_few ? Tuning::kScreenedLengthIfFew : limits.length;
  const int for_each_winner = are_few ? limits.segments_if_few : limits.segments;
  const bool pays = problem.length > least_length && segments <= Tuning::kMaxSegments &&
                    problem.k > 0 && problem.k <= kMaxShortlistK &&
                    problem.k * for_each_winner <= segments;
  if (!pays) return {};
  return {0, static_cast<int32_t>(round_up(segments, 16)), 0, static_cast<int32_t>(segments)};
}

// The scratch for a row's histograms, or 0 if they do not pay.
int64_t histogram_bytes(const Problem& problem) {
  const int least_length = problem.rows <= Tuning::kFewHistogramRows ? Tuning::kHistogramLengthIfFew
                                                                     : Tuning::kHistogramLength;
  const bool pays = problem.itemsize == 1 && !problem.is_top_k && !problem.is_strided &&
                    problem.length > least_length &&
                    problem.rows * problem.length <= Tuning::kMaxHistogramElements;
  return pays ? scratch_for_histograms(problem.length) : 0;
}

// The most scratch that a row may take, after that for its last winners.
int64_t scratch_budget(const Problem& problem) {
  const int64_t bytes = std::max(int64_t{problem.length} * problem.itemsize / 4,
                                 Tuning::kSmallScratchBytes / std::max<int64_t>(problem.rows, 1));
  return bytes - 2 * kLastWinnerBytes;
}

int64_t scratch_to_find(const Problem& problem) {
  const ListPlan segments = list_of_segments(problem);
  // Whether the goal suits screening shows only in the handler.
  return std::max({segments.capacity ? segments.end(problem.itemsize) : 0, histogram_bytes(problem),
                   plan_sifting(problem, scratch_budget(problem)).row_bytes});
}

bool has_many_winners(const Problem& problem) {
  return problem.is_top_k && problem.k > max_block_k(problem.itemsize);
}

// A list for all winners, or for as many as fit into `bytes`.
ListPlan list_of_winners(const Problem& problem, int64_t bytes) {
  const int64_t fitting = (bytes - ListPlan::kHeaderBytes) / (4 + problem.itemsize) / 16 * 16;
  return {0, static_cast<int32_t>(std::min(round_up(int64_t{problem.k}, 16), fitting))};
}

bool is_small(const Selection& s) {
  return std::ranges::all_of(std::array{&s.x, &s.values, &s.indices, &s.where, &s.ranks},
                             [&](const Tensor* t) { return SmallTensor::suits(*t, s.rows); });
}

bool wants_first_ranks(const Selection& selection, int most) {
  return (selection.goal == Goal::kRank || selection.goal == Goal::kTopByValue) &&
         selection.k > 0 && selection.k <= most;
}

bool suits_tournament(const Selection& selection) {
  const int log_warps = ceil_log2(ceil_div(int64_t{selection.length}, kTournamentWarpLength));
  const int64_t rounds = (selection.rows << log_warps) * (Tuning::kRoundsToLoad + selection.k);
  const int most = log_warps ? Tuning::kMaxBlockTournamentK : Tuning::kMaxWarpTournamentK;
  return wants_first_ranks(selection, most) && log_warps <= 5 &&
         rounds <= Tuning::kMaxTournamentRounds;
}

bool suits_reduction(const Selection& selection) {
  const int64_t rows = selection.rows, length = selection.length, stride = selection.x.stride[0];
  if (selection.k != 1 || selection.goal == Goal::kRankAndNext) return false;
  if (rows * length <= Tuning::kMaxTournamentElements && is_small(selection) &&
      suits_tournament(selection))
    return false;
  const bool fills_gpu =
      stride > 1 ? rows > Tuning::kFewReducedRows && rows * Tuning::kReducedColumnLength >= length
                 : rows > Tuning::kFewReducedRows || length <= Tuning::kReducedLength;
  return fills_gpu && length * std::clamp<int64_t>(stride, 1, 32) >= Tuning::kMinReducedElements;
}

bool suits_holding(const Selection& selection) {
  return wants_first_ranks(selection, std::min(kMaxShortlistK, selection.length / 6)) &&
         selection.length >= Tuning::kMinHeldLength && selection.length <= kMaxHeldLength &&
         selection.rows * selection.length <= Tuning::kMaxHeldElements &&
         selection.rows << 2 * ceil_log2(std::max(selection.k, 16)) <= Tuning::kMaxHeldSquares;
}

bool suits_held_rank(const Selection& selection) {
  return !selection.is_top_k() && selection.length <= kMaxHeldRankLength &&
         selection.length > Tuning::kSortedLengthForRank &&
         selection.rows <= Tuning::kMaxHeldRankRows &&
         selection.rows * selection.length <= Tuning::kMaxHeldRankElements;
}

bool suits_counting(const Selection& selection) {
  if (selection.goal == Goal::kTopByIndex && selection.length > kMaxCountedByIndex) return false;
  const int64_t elements = selection.rows * selection.length;
  if (selection.goal == Goal::kTopByValue && selection.k > kFewRanks) {
    return elements <= Tuning::kMaxCountedIfMany;
  }
  const int most = selection.is_top_k() ? Tuning::kMaxComparisons : Tuning::kMaxComparisonsForRank;
  return elements <= Tuning::kMaxCountedElements && elements * selection.length <= most;
}

bool suits_sorting(const Selection& selection) {
  const int64_t slots = selection.rows << ceil_log2(selection.length);
  if (!selection.is_top_k()) {
    return selection.length <= Tuning::kSortedLengthForRank &&
           slots <= Tuning::kMaxSortedSlotsForRank;
  }
  const bool are_many =
      selection.length <= Tuning::kSortedLengthIfMany && 3 * selection.k >= selection.length;
  return selection.goal == Goal::kTopByValue && selection.k > kFewRanks &&
         selection.length <= kMaxSortedLength &&
         (are_many || slots <= Tuning::kMaxSortedSlots << (selection.x.itemsize <= 2));
}

bool suits_short_rows(const Selection& selection) {
  if (selection.goal == Goal::kTopByValue && selection.k > Tuning::kMaxShortK) return false;
  const bool is_cheap =
      (selection.k > 0 && selection.k <= kFewRanks) || selection.rows <= Tuning::kFewShortRows;
  return row_slots(selection) <= (is_cheap ? kMaxShortLength : Tuning::kShortLength);
}

// `selection.scratch` is the first row's share; the next row's begins `row_bytes` later.
void select_by_length(const Selection& selection, int64_t row_bytes, cudaStream_t stream) {
  if (suits_reduction(selection)) return select_first_rank(selection, stream);
  if (is_small(selection)) {
    if (suits_tournament(selection)) return select_by_tournament(selection, stream);
    if (suits_holding(selection)) return select_held_rows(selection, stream);
    const bool sorts = suits_sorting(selection);
    if (suits_counting(selection) && (selection.is_top_k() || !sorts)) {
      return select_by_counting(selection, stream);
    }
    if (sorts) return select_by_sorting(selection, stream);
    if (suits_held_rank(selection)) return select_held_rank(selection, stream);
  }
  if (suits_short_rows(selection)) return select_short_rows(selection, stream);
  const Problem problem = problem_of(selection);
  const ListPlan segments = list_of_segments(problem);
  if (segments.capacity && selection.goal != Goal::kRankAndNext &&
      segments.end(problem.itemsize) <= selection.scratch.bytes) {
    const SiftPlan plan{selection.scratch.data, row_bytes, 0, {segments}};
    return select_by_screening(selection, plan, stream);
  }
  const int64_t histograms = histogram_bytes(problem);
  if (histograms && histograms <= selection.scratch.bytes) {
    return select_by_histograms(selection, {selection.scratch.data, row_bytes}, stream);
  }
  SiftPlan plan = plan_sifting(problem, selection.scratch.bytes);
  plan.scratch = selection.scratch.data;
  plan.row_bytes = row_bytes;
  sift(selection, plan, stream);
  select_in_blocks(selection, plan, stream);
}

// Top k beyond `max_block_k`, from selections of single ranks.
void select_many(const Selection& selection, const Problem& problem, cudaStream_t stream) {
  const int64_t row_bytes = selection.scratch.bytes;
  const SiftPlan whole{selection.scratch.data, row_bytes};
  const Scratch rest{selection.scratch.data + kLastWinnerBytes, row_bytes - kLastWinnerBytes};
  const SiftPlan plan{rest.data, row_bytes, 1, {list_of_winners(problem, rest.bytes)}};
  require(rest.bytes >= scratch_to_compact(problem.length) && plan.lists[0].capacity > 0,
          "scratch is too small");

  Selection one_rank = selection;
  one_rank.goal = Goal::kRank;
  one_rank.scratch = rest;
  one_rank.values = whole.tensor_at(0, selection.x.dtype, problem.itemsize);
  const auto index_of_rank = [&](int32_t rank, int slot) {
    one_rank.k = rank;
    one_rank.indices = whole.tensor_at(kLastIndicesOffset + 4 * slot, DType::kSigned, 4);
    select_by_length(one_rank, row_bytes, stream);
    return one_rank.indices;
  };
  if (selection.goal == Goal::kTopByIndex) {
    return compact_winners(selection, plan, index_of_rank(problem.k, 0), stream);
  }

  // Until the list can hold what is left, half of that is sorted in the room of the other half.
  Band band{};
  for (int slot = 0; band.first < problem.k; slot ^= 1) {
    const int32_t left = problem.k - band.first;
    band.count = left <= plan.lists[0].capacity ? left : left / 2;
    band.last_before = band.last;
    band.last = index_of_rank(band.first + band.count, slot);
    sort_band(selection, plan, band, stream);
    band.first += band.count;
  }
}

}  // namespace

int64_t select_scratch_bytes(int64_t rows, int32_t length, int itemsize, int32_t k, bool is_top_k,
                             bool is_strided) {
  const Problem problem{rows, length, itemsize, k, is_top_k, is_strided};
  if (!has_many_winners(problem)) return scratch_to_find(problem);
  const int64_t bytes = std::max({scratch_to_find({rows, length, itemsize, k, false, is_strided}),
                                  list_of_winners(problem, scratch_budget(problem)).end(itemsize),
                                  scratch_to_compact(length)});
  return kLastWinnerBytes + bytes;
}

void select(const Selection& whole, cudaStream_t stream) {
  if (whole.rows == 0 || whole.width() == 0) return;
  Selection selection = whole;
  selection.scratch.bytes = whole.scratch.bytes / whole.rows;
  const Problem problem = problem_of(whole);
  if (has_many_winners(problem)) return select_many(selection, problem, stream);
  select_by_length(selection, selection.scratch.bytes, stream);
}

}  // namespace jax_prune::cuda
