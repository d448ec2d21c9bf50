// What the two passes share: how they cut their work, and what the first leaves for the second.
#pragma once

#include <algorithm>

#include "cuda/common/totals.cuh"
#include "cuda/scores/dense_products.cuh"
#include "cuda/scores/qk_scores.h"

namespace jax_prune::cuda::two_passes {

constexpr int kCells = kTileRows / 2, kBlockCells = 8;  // of a thread, in a tile and in 16 columns

// Where a pass has fewer blocks than run at once on an H100, several share a row of tiles, if that
// is long enough to repay a launch. Constants, so that sums are the same on every card.
constexpr int kWantedBlocks = 396, kWantedWideBlocks = 264, kMinSplitTiles = 6;

// The rows of one warp.
constexpr int kMaxStoredQueries = 16;

// Up to here, the logarithm of a row's total joins its reference with no loss worth a second
// number.
constexpr float kPlainLogit = 64;

template <class S>
__device__ S plain_weight(S product, S scale, S reference) {
  return power_of_two(fma(product, scale, -reference));
}

template <class S>
__device__ S any_weight(S product, S scale, S reference) {
  const bool is_huge = fabs(reference) >= kHugeLogit<S>;
  return power_of_two(is_huge ? rounded_product(product, scale) - reference
                              : fma(product, scale, -reference));
}

// One pass, and the part of it that a block does.
struct Pass {
  Divisor own_blocks, splits;

  Pass(int64_t blocks_for_each, int64_t own_rows, int64_t other_rows)
      : own_blocks(ceil_div(own_rows, kOwnRows)),
        splits(other_rows < kMinSplitTiles * kTileRows
                   ? 1
                   : std::min(blocks_for_each / own_blocks.value(),
                              ceil_div(other_rows, kTileRows))) {}

  int64_t blocks(int64_t examples) const { return examples * own_blocks.value() * splits.value(); }

  __device__ uint32_t first_row() const { return blockIdx.x % own_blocks * kOwnRows; }
  __device__ uint32_t split() const { return blockIdx.x / own_blocks % splits; }
  __device__ uint32_t example() const { return blockIdx.x / own_blocks / splits; }

  // Its share of the tiles that hold the rows from `begin` to `end`, of `count`.
  __device__ Span tiles(int64_t begin, int64_t end, int64_t count) const {
    const auto clamp = [&](int64_t row) -> uint32_t { return max(min(row, count), int64_t{0}); };
    const uint32_t first = clamp(begin) / kTileRows, last = ceil_div(clamp(end), kTileRows);
    const uint32_t each = (last - first + splits.value() - 1) / splits;
    const Span own = Span::within(first + split() * each, first + (split() + 1) * each, last);
    return {uniform(own.begin), uniform(own.end)};
  }
};

// The passes, and where their results lie in an example's scratch space, in sums.
struct Plan {
  Pass queries, keys;
  int64_t padded_queries, padded_keys;
  uint32_t stored_queries;
  // A query's weight is exp2(logit - reference) * factor. The reference is infinite if it has none.
  int64_t factors, totals, size;

  // An example is split into no more than `blocks_for_each`.
  Plan(int64_t blocks_for_each, int64_t query_count, int64_t key_count)
      : queries(blocks_for_each, query_count, key_count),
        keys(blocks_for_each, key_count, query_count),
        padded_queries(round_up(query_count, kOwnRows)),
        padded_keys(round_up(key_count, kTileRows)),
        stored_queries(query_count <= kMaxStoredQueries ? query_count : 0),
        factors(padded_queries),
        totals(2 * padded_queries),
        size(totals + (queries.splits.value() > 1) * 2 * queries.splits.value() * padded_queries) {}

  // The stored products, or else the parts of the scores, follow the space of all examples.
  int64_t part_size(int64_t key_count) const {
    return stored_queries ? stored_queries * padded_keys
                          : (keys.splits.value() > 1) * keys.splits.value() * key_count;
  }

  template <class S>
  __device__ S* products_of(const QkScores& p, int64_t example, uint32_t query) const {
    return references<S>(p, p.attention.examples) +
           (example * stored_queries + query) * padded_keys;
  }

  template <class S>
  __device__ S* references(const QkScores& p, int64_t example) const {
    return reinterpret_cast<S*>(p.attention.scratch.data) + example * size;
  }

  template <class S>
  __device__ Total<S>* totals_of(const QkScores& p, int64_t example, uint32_t query) const {
    return reinterpret_cast<Total<S>*>(references<S>(p, example) + totals) +
           int64_t{query} * queries.splits.value();
  }

  template <class S>
  __device__ void set_normaliser(const QkScores& p, int64_t example, uint32_t query,
                                 Total<S> total) const {
    S* place = references<S>(p, example) + grouped_place(query);
    const S joined = total.reference + log2(total.sum);
    // So a reference within the limit always has the factor 1.
    const bool is_plain = fmin(fabs(joined), fabs(total.reference)) <= kPlainLogit;
    place[0] = total.sum == 0 ? INFINITY : is_plain ? joined : total.reference;
    place[factors] = is_plain ? 1 : 1 / total.sum;
  }
};

// The rows that a block owns in a pass. A thread has two in the lower tile and two in the upper.
struct OwnRows {
  uint32_t example, first;
  bool in_warp[2];  // whether this warp has any in each tile

  __device__ OwnRows(const Pass& pass, uint32_t count)
      : example(pass.example()),
        first(pass.first_row()),
        in_warp{uniform(at(0, 0)) < count, uniform(at(1, 0)) < count} {}

  __device__ uint32_t at(int upper, int half) const {
    return first + upper * kTileRows + row_of_half(half);
  }

  // Four lanes share four rows, and each of them finishes one.
  __device__ uint32_t to_finish() const { return at(lane() / 2 % 2, lane() % 2); }

  // The result for that row, where `combine(part)` joins the parts of the four lanes.
  template <class Part, class Combine>
  __device__ static Part finish(const Part (&parts)[2][2], Combine combine) {
    Part own = {};
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const Part whole = combine(parts[r / 2][r % 2]);
      if (lane() % 4 == r) own = whole;
    }
    return own;
  }
};

}  // namespace jax_prune::cuda::two_passes
