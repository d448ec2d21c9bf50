// The gradients of scores from queries and keys. With weights w and the scores' cotangent g, a
// logit gets w (g - mean), where a query's mean is its sum of w g. One kernel owns queries, and
// finds their means first; the other owns keys. So each result has one owner, and repeats exactly.
#include "cuda/common/tile_math.cuh"
#include "cuda/common/totals.cuh"
#include "cuda/scores/qk_scores.h"

namespace jax_prune::cuda {
namespace {

constexpr int kCells = kTileRows / 2;  // of a thread
using Logits = TileSums<kTileRows>;

template <class T, int kWidth>
constexpr int kResidentBlocks = kWidth * sizeof(T) <= 128 ? 3 : 2;

// The log-sum-exp and the mean of an example's queries, each at its `grouped_place`.
struct QuerySums {
  float *lse, *mean;

  __device__ QuerySums(const Attention& a, int64_t example) {
    const int64_t padded = round_up(a.query.size[0], kTileRows);
    lse = reinterpret_cast<float*>(a.scratch.data) + 2 * example * padded;
    mean = lse + padded;
  }
};

// Takes 64 queries or keys from `first` on past the tiles of the others. Calls
// `use(prepare(the tile's first token), logits, tile)`, where what the masks refuse is -inf.
// Padding is never loaded.
template <bool kOwnsKeys, class Tile, class T, class Prepare, class Use>
__device__ void walk_logits(const QkScores& p, const Masks& masks, int64_t example, uint32_t first,
                            float scale, Prepare prepare, Use use) {
  const Tensor& own = kOwnsKeys ? p.attention.key : p.attention.query;
  const Tensor& other = kOwnsKeys ? p.attention.query : p.attention.key;
  const auto has_own = [&](uint32_t i) {
    return kOwnsKeys ? masks.has_key(i) : masks.has_query(i);
  };
  const auto has_other = [&](uint32_t i) {
    return kOwnsKeys ? masks.has_query(i) : masks.has_key(i);
  };
  const auto reaches = [&](uint32_t row, uint32_t column) {
    return kOwnsKeys ? masks.reaches(column / p.repeats, row)
                     : masks.reaches(row / p.repeats, column);
  };
  const auto clamp = [&](int64_t i) -> uint32_t { return max(min(i, other.size[0]), int64_t{0}); };
  const uint32_t last = first + kTileRows - 1;
  const uint32_t begin = kOwnsKeys ? clamp((int64_t{first} - masks.reach()) * p.repeats.value()) /
                                         kTileRows * kTileRows
                                   : 0;
  const uint32_t end = clamp(kOwnsKeys ? INT32_MAX : int64_t{last / p.repeats} + masks.reach() + 1);

  // Each warp has a bit for each token of a tile.
  const auto read_mask = [&](auto has, uint32_t start) {
    return Vector<bool, 2>{has(start + lane()), has(start + kWarpSize + lane())};
  };
  const auto as_bits = [](Vector<bool, 2> has) {
    return __ballot_sync(kAllLanes, has[0]) | uint64_t{__ballot_sync(kAllLanes, has[1])}
                                                  << kWarpSize;
  };
  const auto fetch = [&](Tile tile, const typename Tile::Source& from, uint32_t start,
                         uint64_t bits) {
    typename Tile::OwnRows rows;
#pragma unroll
    for (int pass = 0; pass < Tile::kPasses; ++pass) {
      rows[pass] = bits >> Tile::own_row(pass) & 1 ? start + Tile::own_row(pass) : ~0u;
    }
    tile.gather(from, rows);
  };
  const uint32_t address = uniform(Tile::number(0).address);
  const auto tile_at = [&](uint32_t i) { return Tile{address + i * Tile::kBytes}; };
  const typename Tile::Source others(Matrix<T>(other, example), other.size[0]);
  const uint64_t rows = as_bits(read_mask(has_own, first));
  uint64_t columns = as_bits(read_mask(has_other, begin));
  auto next_mask = read_mask(has_other, begin + kTileRows);
  fetch(tile_at(0), {Matrix<T>(own, example), static_cast<uint32_t>(own.size[0])}, first, rows);
  fetch(tile_at(1), others, begin, columns);
  wait_for_copies();
  tile_at(0).round_for_tensor_cores();

  for (uint32_t start = uniform(begin), turn = 0; start < uniform(end);
       start += kTileRows, turn ^= 1) {
    const Tile stage = tile_at(1 + turn);
    wait_for_copies();
    stage.round_for_tensor_cores();
    publish_tiles();
    Logits logits;
    start_product(logits, tile_at(0), stage);
    const uint64_t next_columns = as_bits(next_mask);
    if (start + kTileRows < end) fetch(tile_at(2 - turn), others, start + kTileRows, next_columns);
    next_mask = read_mask(has_other, start + 2 * kTileRows);
    const auto prepared = prepare(start, columns);
    wait_for(logits);
#pragma unroll
    for (float& logit : logits.items) logit = rounded_product(logit, scale);
    const bool is_whole =
        ~(rows & columns) == 0 &&
        (kOwnsKeys ? reaches(last, start) : reaches(first, start + kTileRows - 1));
    if (!__all_sync(kAllLanes, is_whole)) {
#pragma unroll
      for (int i = 0; i < kCells; ++i) {
        const int row = row_of_half(half_of(i)), column = column_of(i);
        const bool is_seen =
            (rows >> row & columns >> column & 1) & reaches(first + row, start + column);
        if (!is_seen) logits[i] = -INFINITY;
      }
    }
    use(prepared, logits, stage);
    columns = next_columns;
  }
  __syncthreads();
}

// A pass may find a huge logit above the log-sum-exp that another has left.
__device__ float weight_of(float logit, float lse) { return power_of_two(fminf(logit - lse, 0)); }

// A power of two that moves the logits' gradients into the narrow range of float16.
template <class T>
__device__ float range_factor(const Attention& a, const Tensor& d_scores, const Groups& groups,
                              int64_t group) {
  if constexpr (!std::is_same_v<T, __half>) {
    return 1;
  } else {
    __shared__ uint32_t by_warp[kTileThreads / kWarpSize];
    float greatest = 0;
    for (int64_t member = 0; member < groups.members; ++member) {
      const int64_t example = groups.example(group, member);
      const Masks masks(a, example);
      const float* given = d_scores.example<float>(example);
#pragma unroll 4
      for (uint32_t key = threadIdx.x; key < a.key.size[0]; key += kTileThreads) {
        const float size = fabsf(given[key]);
        if (masks.has_key(key)) greatest = fmaxf(greatest, size);
      }
    }
    const uint32_t bits = __reduce_max_sync(kAllLanes, bit_cast<uint32_t>(greatest));
    if (lane() == 0) by_warp[threadIdx.x / kWarpSize] = bits;
    __syncthreads();
    const int exponent = __reduce_max_sync(kAllLanes, by_warp[lane() % 4]) >> 23;
    return ldexpf(1, 13 - min(max(exponent - 127, -60), 60));
  }
}

template <class T, int kWidth>
__device__ void store(const TileSums<kWidth>& sums, const float (&factors)[2], const Tensor& to,
                      int64_t example, uint32_t first) {
  const auto tile = SharedTile<T, kWidth>::number(0);
  put(tile, sums, factors);
  __syncthreads();
  tile.store({to, example}, first, min(to.size[0] - first, int64_t{kTileRows}));
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kTileThreads, kResidentBlocks<T, kWidth>)
    differentiate_queries(const __grid_constant__ QkScores p, const __grid_constant__ QkGradients g,
                          const __grid_constant__ Groups singles, Divisor blocks, float scale) {
  using Tile = SharedTile<T, kWidth>;
  const Attention& a = p.attention;
  const uint32_t example = blockIdx.x / blocks, first = blockIdx.x % blocks * kTileRows;
  const Masks masks(a, example);
  const float* d_scores = g.d_scores.example<float>(example);
  const auto cotangents = [&](uint32_t start, uint64_t present) {
    Vector<float, kCells / 2> loaded;
#pragma unroll
    for (int i = 0; i < kCells; ++i) {
      if (half_of(i)) continue;
      loaded[i / 4 * 2 + i % 2] = present >> column_of(i) & 1 ? d_scores[start + column_of(i)] : 0;
    }
    return loaded;
  };
  const auto of_cell = [](const auto& loaded, int i) { return loaded[i / 4 * 2 + i % 2]; };

  Total<float> totals[2] = {Total<float>::empty(), Total<float>::empty()};
  float means[2] = {}, lses[2];
  walk_logits<false, Tile, T>(p, masks, example, first, scale, cotangents,
                              [&](const auto& loaded, const Logits& logits, Tile) {
                                float greatest[2] = {kLowest<float>, kLowest<float>};
#pragma unroll
                                for (int i = 0; i < kCells; ++i)
                                  greatest[half_of(i)] = fmaxf(greatest[half_of(i)], logits[i]);
#pragma unroll
                                for (int half = 0; half < 2; ++half)
                                  means[half] *= totals[half].raise(greatest[half]);
#pragma unroll
                                for (int i = 0; i < kCells; ++i) {
                                  const float weight =
                                      power_of_two(logits[i] - totals[half_of(i)].reference);
                                  totals[half_of(i)].sum += weight;
                                  means[half_of(i)] += weight * of_cell(loaded, i);
                                }
                              });
  const QuerySums sums(a, example);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Total<float>& total = totals[half];
    const float weighed = sum_row(means[half] * total.merge_lanes(4));
    lses[half] = total.sum == 0 ? INFINITY : total.reference + log2f(total.sum);
    means[half] = total.sum == 0 ? 0 : weighed / total.sum;
    const uint32_t place = grouped_place(first + row_of_half(half));
    if (lane() % 4 == 0) sums.lse[place] = lses[half], sums.mean[place] = means[half];
  }
  if (!g.d_query) return;

  const float range = range_factor<T>(a, g.d_scores, singles, example);
  TileSums<kWidth> d_query = {};
  walk_logits<false, Tile, T>(p, masks, example, first, scale, cotangents,
                              [&](const auto& loaded, Logits& logits, Tile keys) {
#pragma unroll
                                for (int i = 0; i < kCells; ++i) {
                                  const float gap =
                                      (of_cell(loaded, i) - means[half_of(i)]) * range;
                                  logits[i] = weight_of(logits[i], lses[half_of(i)]) * gap;
                                }
                                auto factor = as_factor<T>(logits);
                                start_adding_product(d_query, factor, keys);
                                wait_for(d_query);
                              });
  const float factor = static_cast<float>(a.scale) / range;
  store<T, kWidth>(d_query, {lses[0] == INFINITY ? 0 : factor, lses[1] == INFINITY ? 0 : factor},
                   g.d_query, example, first);
}

// Here rows are keys, and columns queries.
template <class T, int kWidth>
__global__ void __launch_bounds__(kTileThreads, kResidentBlocks<T, kWidth>)
    differentiate_keys(const __grid_constant__ QkScores p, const __grid_constant__ QkGradients g,
                       Divisor blocks, float scale) {
  using Tile = SharedTile<T, kWidth>;
  using Four = Vector<float, 4>;
  const Attention& a = p.attention;
  const uint32_t group = blockIdx.x / blocks, first = blockIdx.x % blocks * kTileRows;
  const float range = range_factor<T>(a, g.d_scores, g.key_groups, group);
  TileSums<kWidth> d_key = {};
  float factors[2] = {};  // a key that no member has keeps 0
  for (int64_t member = 0; member < g.key_groups.members; ++member) {
    const int64_t example = g.key_groups.example(group, member);
    const Masks masks(a, example);
    const QuerySums sums(a, example);
    float d_scores[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t key = first + row_of_half(half);
      if (!masks.has_key(key)) continue;
      d_scores[half] = g.d_scores.example<float>(example)[key];
      factors[half] = static_cast<float>(a.scale) / range;
    }
    struct Columns {
      Four lse[kCells / 8], mean[kCells / 8];
    };
    const auto read_sums = [&](uint32_t start, uint64_t) {
      Columns columns;
#pragma unroll
      for (int block = 0; block < kCells / 8; ++block) {
        columns.lse[block] = Four::load(sums.lse + start + 16 * block + lane() % 4 * 4);
        columns.mean[block] = Four::load(sums.mean + start + 16 * block + lane() % 4 * 4);
      }
      return columns;
    };
    walk_logits<true, Tile, T>(
        p, masks, example, first, scale, read_sums,
        [&](const Columns& columns, Logits& logits, Tile queries) {
#pragma unroll
          for (int i = 0; i < kCells; ++i) {
            const float gap = (d_scores[half_of(i)] - columns.mean[i / 8][grouped_item(i)]) * range;
            logits[i] = weight_of(logits[i], columns.lse[i / 8][grouped_item(i)]) * gap;
          }
          auto factor = as_factor<T>(logits);
          start_adding_product(d_key, factor, queries);
          wait_for(d_key);
        });
  }
  store<T, kWidth>(d_key, factors, g.d_key, g.key_groups.first(group), first);
}

}  // namespace

void qk_scores_grad(const QkScores& p, const QkGradients& g, cudaStream_t stream) {
  const Attention& a = p.attention;
  const int64_t queries = a.query.size[0], keys = a.key.size[0];
  if (a.query.elements == 0 || a.key.elements == 0) {
    clear(g.d_query, stream);
    return clear(g.d_key, stream);
  }
  check_heads(p);
  require(p.suits_tiles(), "the gradient needs tensor cores");
  require(a.scratch.bytes >= a.examples * round_up(queries, kTileRows) * 2 * int64_t{sizeof(float)},
          "scratch is too small");
  clear_spare_copies(g.d_key, g.key_groups, stream);
  const float scale = a.scale * kLog2E;
  visit_float(a.query.dtype, [&]<class T>(T) {
    visit_tile_width<T>(a.query.size[1], [&](auto width) {
      constexpr int kBytes = 3 * SharedTile<T, width()>::kBytes;
      const Divisor query_blocks(ceil_div(queries, kTileRows)),
          key_blocks(ceil_div(keys, kTileRows));
      launch(differentiate_queries<T, width()>,
             {a.examples * query_blocks.value(), kTileThreads, kBytes}, stream, p, g,
             Groups::singles(a.examples), query_blocks, scale);
      if (!g.d_key) return;
      launch(differentiate_keys<T, width()>,
             {g.key_groups.count * key_blocks.value(), kTileThreads, kBytes}, stream, p, g,
             key_blocks, scale);
    });
  });
}

}  // namespace jax_prune::cuda
