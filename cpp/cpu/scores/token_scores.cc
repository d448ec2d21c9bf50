// The shape alone cuts an example's rows into parts, so the sums do not depend on the threads.
#include <cmath>
#include <vector>

#include "cpu/common/line_kernels.h"
#include "cpu/scores/scores.h"

namespace jax_prune::cpu {
namespace {

// Fewer weights are not worth another thread. Finding a row takes as long as adding so many.
constexpr int64_t kTaskWeights = 1 << 19, kRowWeights = 64;
// This keeps the sums of parts small beside the weights.
constexpr int64_t kLeastPartRows = 64;

// Adds short rows several at a time, as one long row. Returns how many it took.
template <class S>
int64_t add_joined(const Tensor& weights, const char* from, int64_t rows, S* sums) {
  constexpr int64_t kMostJoined = 1024, kLeastRows = 4;
  const int64_t keys = weights.size[2],
                joined = std::min<int64_t>(std::sqrt(rows), kMostJoined / keys);
  if (joined < kLeastRows) return 0;
  alignas(64) S long_sums[kMostJoined];
  std::fill_n(long_sums, joined * keys, 0);
  Adder<S> long_rows(weights.dtype, joined * keys, long_sums), pieces(kSumType<S>, keys, sums);
  for (int64_t row = 0; row + joined <= rows; row += joined)
    long_rows.add(from + row * keys * weights.itemsize, 1);
  long_rows.finish();
  for (int64_t piece = 0; piece < joined; ++piece) pieces.add(long_sums + piece * keys, 1);
  pieces.finish();
  return rows - rows % joined;
}

// Rows are numbered through the heads.
template <class S>
void add_rows(const TokenScores& p, int64_t example, int64_t begin, int64_t end, S* sums) {
  const auto [_, queries, keys] = p.weights.size;
  const int64_t itemsize = p.weights.itemsize;
  const char* weights = static_cast<char*>(p.weights.data) + p.weights.batch(example) * itemsize;
  const bool* masks = p.mask ? p.mask.example<bool>(example) : nullptr;
  const bool* votes = p.query_mask ? p.query_mask.example<bool>(example) : nullptr;
  const bool varies_by_key = p.mask.stride[2] != 0;
  if (!masks && !votes)
    begin += add_joined(p.weights, weights + begin * keys * itemsize, end - begin, sums);
  Adder<S> adder(p.weights.dtype, keys, sums);
  for (int64_t row = begin, head = begin / queries, query = begin % queries; row < end; ++row) {
    const bool* mask = masks + head * p.mask.stride[0] + query * p.mask.stride[1];
    if ((!votes || votes[query * p.query_mask.stride[0]]) && (!mask || varies_by_key || *mask)) {
      adder.add(weights + row * keys * itemsize, 1, varies_by_key ? mask : nullptr);
    }
    if (++query == queries) query = 0, ++head;
  }
  adder.finish();
}

template <class S>
void sum_columns(const TokenScores& p, const Workers& workers) {
  const int64_t rows = p.weights.size[0] * p.weights.size[1], keys = p.weights.size[2];
  const int64_t task_rows = ceil_div(kTaskWeights, keys + kRowWeights);
  const int64_t parts = ceil_div(rows, std::max(task_rows, kLeastPartRows));
  const int64_t part_rows = ceil_div(rows, parts);
  // An example's first part adds to its scores.
  std::vector<S> others(p.examples * (parts - 1) * keys);
  const auto sums_of = [&](int64_t example, int64_t part) {
    return part ? &others[(example * (parts - 1) + part - 1) * keys] : p.scores.example<S>(example);
  };
  workers.for_each_range(
      p.examples * parts, std::max<int64_t>(task_rows / part_rows, 1),
      [&](int64_t begin, int64_t end) {
        for (int64_t task = begin; task < end; ++task) {
          const int64_t example = task / parts, part = task % parts, first = part * part_rows;
          add_rows(p, example, first, std::min(first + part_rows, rows), sums_of(example, part));
        }
      });
  for (int64_t example = 0; parts > 1 && example < p.examples; ++example) {
    Adder<S> adder(kSumType<S>, keys, sums_of(example, 0));
    for (int64_t part = 1; part < parts; ++part) adder.add(sums_of(example, part), 1);
    adder.finish();
  }
}

}  // namespace

void token_scores(const TokenScores& p, const Workers& workers) {
  require(!p.mask || p.mask.dtype == DType::kBool, "mask must be boolean");
  clear(p.scores);
  if (p.weights.elements == 0) return;
  visit_sum_type(p.weights.dtype, [&]<class S>(S) { sum_columns<S>(p, workers); });
}

}  // namespace jax_prune::cpu
