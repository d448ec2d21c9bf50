// Token scores from queries and keys, in two passes over the logits. In the first a block owns
// queries and finds their normalisers. In the second it owns keys and adds up their weights.
// For a few queries, the first pass stores its products, so that the keys are read only once.
#include <algorithm>

#include "cuda/common/partial_sums.cuh"
#include "cuda/common/tile_width.h"
#include "cuda/scores/dense_products.cuh"
#include "cuda/scores/qk_scores.h"
#include "cuda/scores/totals.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kCells = kTileRows / 2, kBlockCells = 8;  // of a thread, in a tile and in 16 columns

// Where a pass has fewer blocks than this, several share a row of tiles. Constants, so that sums
// are the same on every card.
constexpr int kWantedBlocks = 396, kMinSplitTiles = 8;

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

  Pass(int64_t examples, int64_t own_rows, int64_t other_rows)
      : own_blocks(ceil_div(own_rows, kOwnRows)),
        splits(std::min(kWantedBlocks / (examples * own_blocks.value()),
                        other_rows / (kMinSplitTiles * kTileRows))) {}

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

  Plan(int64_t examples, int64_t query_count, int64_t key_count)
      : queries(examples, query_count, key_count),
        keys(examples, key_count, query_count),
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

// Whether this warp has a row in the lower or upper tile.
__device__ bool has_rows(uint32_t first_row, int upper, uint32_t count) {
  return uniform(first_row + upper * kTileRows + row_of_half(0)) < count;
}

template <class Products, class T = typename Products::Element, class S = Sum<T>>
__global__ void __launch_bounds__(kTileThreads, Products::kResidentBlocks)
    find_normalisers(const __grid_constant__ QkScores p, const __grid_constant__ Plan plan,
                     S scale) {
  const Attention& a = p.attention;
  const uint32_t example = plan.queries.example(), first = plan.queries.first_row();
  const uint32_t queries = a.query.size[0], keys = a.key.size[0];
  const Masks masks(a, example);
  const auto row_of = [&](int upper, int half) {
    return first + upper * kTileRows + row_of_half(half);
  };
  const int64_t last_key =
      int64_t{(min(first + kOwnRows, queries) - 1) / p.repeats} + masks.reach();
  const bool is_active[2] = {has_rows(first, 0, queries), has_rows(first, 1, queries)};
  const auto none = Total<S>::empty();
  Total<S> totals[2][2] = {{none, none}, {none, none}};

  struct Columns {
    uint32_t first, present[2];
    bool are_all_seen;
  };
  const auto prepare = [&](uint32_t tile) {
    Columns columns{tile * kTileRows};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      columns.present[i] =
          __ballot_sync(kAllLanes, masks.has_key(columns.first + i * kWarpSize + lane()));
    }
    columns.are_all_seen = (columns.present[0] & columns.present[1]) == kAllLanes &&
                           masks.reaches(first / p.repeats, columns.first + kTileRows - 1);
    return columns;
  };

  // Any logit serves as the reference while the sums stay finite, which spares the maximum.
  const auto add_plain = [&](Total<S>(&rows)[2], const auto& products) {
    S references[2], sums[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      references[half] = rows[half].sum == 0 ? products[2 * half] * scale : rows[half].reference;
    }
#pragma unroll
    for (int i = 0; i < kCells; ++i) {
      sums[half_of(i)] += plain_weight(products[i], scale, references[half_of(i)]);
    }
    const bool is_sound =
        sums[0] + sums[1] < S{0x1p40} && fabs(references[0]) + fabs(references[1]) < kHugeLogit<S>;
    if (!__all_sync(kAllLanes, is_sound)) return false;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      rows[half] = {references[half], rows[half].sum + sums[half]};
    return true;
  };

  const auto use = [&](const Columns& columns, int upper, const auto& products) {
    if (!is_active[upper]) return;
    if (plan.stored_queries) {
#pragma unroll
      for (int i = 0; i < kCells; i += 2) {
        const uint32_t query = row_of(upper, half_of(i));
        if (query >= plan.stored_queries) continue;
        Vector<S, 2>{products[i], products[i + 1]}.store(plan.products_of<S>(p, example, query) +
                                                         columns.first + column_of(i));
      }
    }
    if (__all_sync(kAllLanes, columns.are_all_seen) && add_plain(totals[upper], products)) return;
#pragma unroll
    for (int start = 0; start < kCells; start += kBlockCells) {
      const uint32_t present = columns.present[start / 16] >> 2 * start % 32 & 0xffff;
      if (!present) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t position = row_of(upper, half) / p.repeats;
        Total<S>& total = totals[upper][half];
        bool is_seen[4];
        S greatest = kLowest<S>;
        const auto cell = [&](int c) { return start + c / 2 * 4 + 2 * half + c % 2; };
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          is_seen[c] = (present >> column_of(cell(c) - start) & 1) &
                       masks.reaches(position, columns.first + column_of(cell(c)));
          if (is_seen[c]) greatest = fmax(greatest, rounded_product(products[cell(c)], scale));
        }
        total.raise(greatest);
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const S weight = any_weight(products[cell(c)], scale, total.reference);
          total.sum += is_seen[c] ? weight : 0;
        }
      }
    }
  };
  Products::for_each_tile({{a.query, example}, {a.key, example}, first, queries, keys},
                          plan.queries.tiles(0, last_key + 1, keys), prepare, use);

  // Each of a row's four lanes finishes one of their four rows.
  Total<S> own = none;
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    Total<S> total = totals[r / 2][r % 2];
    total.merge_lanes(4);
    if (lane() % 4 == r) own = total;
  }
  const uint32_t query = row_of(lane() / 2 % 2, lane() % 2);
  if (!masks.has_query(query)) own = none;
  if (plan.queries.splits.value() == 1) return plan.set_normaliser(p, example, query, own);
  plan.totals_of<S>(p, example, query)[plan.queries.split()] = own;
}

// A warp for each query.
template <class S>
__global__ void merge_normalisers(const __grid_constant__ QkScores p,
                                  const __grid_constant__ Plan plan) {
  const uint32_t warp = global_thread() / kWarpSize, count = plan.padded_queries;
  const uint32_t example = warp / count, query = warp % count;
  auto total = Total<S>::empty();
  for (uint32_t split = lane(); split < plan.queries.splits.value(); split += kWarpSize) {
    total.merge(plan.totals_of<S>(p, example, query)[split]);
  }
  total.merge_lanes(kWarpSize);
  if (lane() == 0) plan.set_normaliser(p, example, query, total);
}

// Here rows are keys, and columns queries.
template <class Products, class T = typename Products::Element, class S = Sum<T>>
__global__ void __launch_bounds__(kTileThreads, Products::kResidentBlocks)
    add_votes(const __grid_constant__ QkScores p, const __grid_constant__ Plan plan, S scale) {
  const Attention& a = p.attention;
  const uint32_t example = plan.keys.example(), first = plan.keys.first_row();
  const uint32_t queries = a.query.size[0], keys = a.key.size[0];
  const Masks masks(a, example);
  const auto row_of = [&](int upper, int half) {
    return first + upper * kTileRows + row_of_half(half);
  };
  const int64_t first_query = (int64_t{first} - masks.reach()) * p.repeats.value();
  const bool is_active[2] = {has_rows(first, 0, keys), has_rows(first, 1, keys)};
  const S* references = plan.references<S>(p, example);
  S scores[2][2] = {};

  using Four = Vector<S, 4>;
  struct Columns {
    uint32_t first, voting;  // a bit for every two, with those of a block of 16 together
    bool are_plain;
    Four references[kCells / kBlockCells];
  };
  const auto prepare = [&](uint32_t tile) {
    Columns columns{tile * kTileRows};
    const S* own = references + columns.first;
#pragma unroll
    for (int block = 0; block < kCells / kBlockCells; ++block) {
      columns.references[block] = Four::load(own + block * 16 + lane() % 4 * 4);
    }
    const auto two = Vector<S, 2>::load(own + 2 * lane());
    columns.voting = __ballot_sync(kAllLanes, two[0] != INFINITY || two[1] != INFINITY);
    columns.are_plain =
        __all_sync(kAllLanes, (fabs(two[0]) <= kPlainLogit) & (fabs(two[1]) <= kPlainLogit) &
                                  masks.reaches(columns.first / p.repeats, first + kOwnRows - 1));
    return columns;
  };

  const auto use = [&](const Columns& columns, int upper, const auto& products) {
    if (!is_active[upper]) return;
    const auto reference = [&](int i) {
      return columns.references[i / kBlockCells][grouped_item(i)];
    };
    S sums[2] = {};
    if (columns.are_plain) {
#pragma unroll
      for (int i = 0; i < kCells; ++i)
        sums[half_of(i)] += plain_weight(products[i], scale, reference(i));
    } else {
#pragma unroll
      for (int start = 0; start < kCells; start += kBlockCells) {
        if (!(columns.voting >> start & 0xff)) continue;
        const Four factors =
            Four::load(references + plan.factors + columns.first + 2 * start + lane() % 4 * 4);
#pragma unroll
        for (int i = start; i < start + kBlockCells; ++i) {
          const uint32_t position = (columns.first + column_of(i)) / p.repeats;
          const bool votes =
              (reference(i) != INFINITY) & masks.reaches(position, row_of(upper, half_of(i)));
          const S weight = any_weight(products[i], scale, reference(i)) * factors[grouped_item(i)];
          sums[half_of(i)] += votes ? weight : 0;
        }
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) scores[upper][half] += sums[half];
  };
  Products::for_each_tile({{a.key, example}, {a.query, example}, first, keys, queries},
                          plan.keys.tiles(first_query, queries, queries), prepare, use);

  S own = 0;
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const S score = sum_row(scores[r / 2][r % 2]);
    if (lane() % 4 == r) own = score;
  }
  const uint32_t key = row_of(lane() / 2 % 2, lane() % 2), splits = plan.keys.splits.value();
  if (key >= keys) return;
  S* parts =
      plan.references<S>(p, a.examples) + (int64_t{example} * splits + plan.keys.split()) * keys;
  (splits == 1 ? p.scores.example<S>(example) : parts)[key] = masks.has_key(key) ? own : 0;
}

// A thread for each key.
template <class S>
__global__ void add_stored_votes(const __grid_constant__ QkScores p,
                                 const __grid_constant__ Plan plan, Divisor blocks, S scale) {
  const uint32_t example = blockIdx.x / blocks,
                 key = blockIdx.x % blocks * blockDim.x + threadIdx.x;
  const Attention& a = p.attention;
  if (key >= a.key.size[0]) return;
  const Masks masks(a, example);
  const S* references = plan.references<S>(p, example);
  S score = 0;
#pragma unroll 4
  for (uint32_t query = 0; query < plan.stored_queries; ++query) {
    const S reference = references[grouped_place(query)];
    const S weight = any_weight(plan.products_of<S>(p, example, query)[key], scale, reference) *
                     references[plan.factors + grouped_place(query)];
    score += (reference != INFINITY) & masks.reaches(query / p.repeats, key) ? weight : 0;
  }
  p.scores.example<S>(example)[key] = masks.has_key(key) ? score : 0;
}

template <class Products>
void run(const QkScores& p, const Plan& plan, cudaStream_t stream) {
  using S = Sum<typename Products::Element>;
  const Attention& a = p.attention;
  const S scale = a.scale * kLog2E;
  Grid grid{plan.queries.blocks(a.examples), kTileThreads, Products::kSharedBytes};
  launch(find_normalisers<Products>, grid, stream, p, plan, scale);
  if (plan.queries.splits.value() > 1) {
    const int64_t blocks = a.examples * plan.padded_queries * kWarpSize / kTileThreads;
    launch(merge_normalisers<S>, {blocks, kTileThreads}, stream, p, plan);
  }
  if (plan.stored_queries) {
    constexpr int kThreads = 256;
    const Divisor blocks(ceil_div(a.key.size[0], kThreads));
    return launch(add_stored_votes<S>, {a.examples * blocks.value(), kThreads}, stream, p, plan,
                  blocks, scale);
  }
  grid.blocks = plan.keys.blocks(a.examples);
  launch(add_votes<Products>, grid, stream, p, plan, scale);
  if (plan.keys.splits.value() == 1) return;
  const S* parts = reinterpret_cast<S*>(a.scratch.data) + a.examples * plan.size;
  launch_partial_sums<S>(
      {parts, plan.keys.splits.value(), a.key.size[0], Groups::singles(a.examples), p.scores},
      stream);
}

int64_t scratch_bytes(const Plan& plan, int64_t keys, int itemsize) {
  return round_up((plan.size + plan.part_size(keys)) * std::max(itemsize, 4), 32);
}

}  // namespace

int64_t two_passes_scratch_bytes(int64_t examples, int64_t queries, int64_t keys, int itemsize) {
  return scratch_bytes({examples, queries, keys}, keys, itemsize);
}

void score_in_two_passes(const QkScores& p, cudaStream_t stream) {
  const Attention& a = p.attention;
  const int64_t queries = a.query.size[0], keys = a.key.size[0], dim = a.query.size[1];
  // A shard of the batch has the space that was planned for the whole, which splits less.
  const auto fits = [&](const Plan& plan) {
    return a.examples * scratch_bytes(plan, keys, a.query.itemsize) <= a.scratch.bytes;
  };
  Plan plan(a.examples, queries, keys);
  if (!fits(plan)) plan = {kWantedBlocks, queries, keys};
  require(fits(plan), "scratch is too small");

  visit_float(a.query.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) >= 4) {
      if (!p.suits_tiles()) return run<PlainProducts<T>>(p, plan, stream);
    }
    visit_tile_width<T>(dim, [&](auto width) { run<TensorProducts<T, width()>>(p, plan, stream); });
  });
}

}  // namespace jax_prune::cuda
