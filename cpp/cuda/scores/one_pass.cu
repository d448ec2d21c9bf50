// Token scores from queries and a few hundred keys. A block keeps all keys, 128 for each four
// warps, so 64 whole rows of weights fit into its registers, and each is computed once.
#include <algorithm>

#include "cuda/common/partial_sums.cuh"
#include "cuda/common/tile_math.cuh"
#include "cuda/common/tile_width.h"
#include "cuda/common/totals.cuh"
#include "cuda/scores/qk_scores.h"

namespace jax_prune::cuda {
namespace {

constexpr int kTeamKeys = 2 * kTileRows, kMaxTeams = 4;
constexpr int kMaxRowBytes = 256;                         // wider products leave too few registers
constexpr int kBlocks = kTeamKeys / 16, kBlockCells = 8;  // of 16 keys, and a thread's sums in one

// With fewer heads than this, several thread blocks share the queries of one.
constexpr int kWantedBlocks = 264, kMinSplitTiles = 2;

struct Shared {
  Total<float> totals[2][kTileRows][kMaxTeams];
  float by_warp[kMaxTeams * kTileThreads / kWarpSize][kTeamKeys];
};

int teams_for(int64_t keys) { return ceil_div(keys, kTeamKeys); }

int shared_bytes(int teams, int row_bytes) {
  return sizeof(Shared) + (2 + 2 * teams) * kTileRows * row_bytes;
}

// A thread's share of 64 queries and its team's keys. Blocks of 16 keys that a whole warp does not
// see are never touched.
struct Weights {
  TileSums<kTileRows> tiles[2];
  uint32_t occupied;

  __device__ float& operator[](int i) { return tiles[i / 32][i % 32]; }

  template <class Visitor>
  __device__ void for_cells(int first_block, int end_block, Visitor visit) {
#pragma unroll
    for (int i = first_block * kBlockCells; i < end_block * kBlockCells; ++i) visit(i, (*this)[i]);
  }

  template <class Visitor>
  __device__ void for_each_cell(Visitor visit) {
#pragma unroll
    for (int first = 0; first < kBlocks; first += 4) {
      if ((occupied >> first & 15) == 15) {  // long runs without a branch keep the pipes full
        for_cells(first, first + 4, visit);
        continue;
      }
#pragma unroll
      for (int block = first; block < first + 4; ++block) {
        if (occupied >> block & 1) for_cells(block, block + 1, visit);
      }
    }
  }
};

// Merges the totals of two rows over the four lanes that share them. Even lanes get the first row's
// and odd ones the second's, so that only two rounds of shuffles follow each other.
__device__ Total<float> merge_rows(Total<float> first, Total<float> second) {
  const bool is_odd = lane() % 2;
  Total<float> total = is_odd ? second : first;
  const Total<float> for_neighbour = is_odd ? first : second;
  total.merge(for_neighbour.of_lane(lane() ^ 1));
  total.merge(total.of_lane(lane() ^ 2));
  return total;
}

// Adds the values of two lanes. The lower lane gets the first half of the sums, the upper the rest.
template <int N>
__device__ Vector<float, N / 2> fold(const Vector<float, N>& values, int distance) {
  const bool is_upper = lane() & distance;
  Vector<float, N / 2> sums;
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    const float first = values[i], second = values[N / 2 + i];
    sums[i] = (is_upper ? second : first) +
              __shfl_xor_sync(kAllLanes, is_upper ? first : second, distance);
  }
  return sums;
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kMaxTeams* kTileThreads)
    score_few_keys(const __grid_constant__ QkScores p, Divisor splits, float scale) {
  using Tile = SharedTile<T, kWidth>;
  const Attention& a = p.attention;
  const uint32_t example = blockIdx.x / splits, queries = a.query.size[0], keys = a.key.size[0];
  const uint32_t teams = blockDim.x / kTileThreads, team = uniform(threadIdx.x / kTileThreads);
  const uint32_t each = (ceil_div(queries, kTileRows) + splits.value() - 1) / splits * kTileRows;
  const Span own =
      Span::within(blockIdx.x % splits * each, (blockIdx.x % splits + 1) * each, queries);
  const uint32_t first_key = team * kTeamKeys, start = uniform(Tile::number(0).address);
  const auto query_tile = [&](uint32_t turn) { return Tile{start + turn * Tile::kBytes}; };
  const auto key_tile = [&](uint32_t i) { return Tile{start + (2 + 2 * team + i) * Tile::kBytes}; };
  auto& shared = *shared_pointer<Shared>(start + (2 + 2 * teams) * Tile::kBytes);

  // The last team has the fewest keys, so it also loads the queries.
  const typename Tile::Source all_queries({a.query, example}, queries);
  const auto fetch_queries = [&](uint32_t first, uint32_t turn) {
    if (team != teams - 1 || first >= own.end) return;
    query_tile(turn).load(all_queries, first);
  };
  const auto publish_queries = [&](uint32_t turn) {
    wait_for_copies();
    if (team == teams - 1) query_tile(turn).round_for_tensor_cores();
    publish_tiles();
  };
  fetch_queries(own.begin, 0);
  for (int i = 0; i < 2; ++i) key_tile(i).load({{a.key, example}, keys}, first_key + i * kTileRows);

  // Lane `b` keeps the bits of the keys that block `b` has.
  const Masks masks(a, example);
  uint32_t present = 0;
#pragma unroll
  for (int word = 0; word < kBlocks / 2; ++word) {
    const uint32_t bits =
        __ballot_sync(kAllLanes, masks.has_key(first_key + word * kWarpSize + lane()));
    if (lane() / 2 == word) present = bits >> lane() % 2 * 16 & 0xffff;
  }
  wait_for_copies();
  for (int i = 0; i < 2; ++i) key_tile(i).round_for_tensor_cores();
  publish_queries(0);

  Vector<float, kTeamKeys / 4> scores = {};
  for (uint32_t first = own.begin, turn = 0; first < own.end; first += kTileRows, turn ^= 1) {
    Weights weights;
    for (int i = 0; i < 2; ++i) start_product(weights.tiles[i], query_tile(turn), key_tile(i));
    fetch_queries(first + kTileRows, turn ^ 1);
    const uint32_t warp_row = first + uniform(row_of_half(0)), lane_key = first_key + 16 * lane();
    const bool votes[2] = {masks.has_query(first + row_of_half(0)),
                           masks.has_query(first + row_of_half(1))};
    weights.occupied =
        __ballot_sync(kAllLanes, present && warp_row < own.end &&
                                     masks.reaches((warp_row + 15) / p.repeats, lane_key));
    const uint32_t whole = __ballot_sync(
        kAllLanes, present == 0xffff && masks.reaches(warp_row / p.repeats, lane_key + 15));
    for (auto& tile : weights.tiles) wait_for(tile);

    // Usually the scale waits, to be fused with the subtraction of the greatest logit.
    float pending_scale = scale;
    const auto apply_scale = [&] {
      weights.for_cells(0, kBlocks, [&](int, float& x) { x = rounded_product(x, pending_scale); });
      pending_scale = 1;
    };
    if (scale <= 0) apply_scale();
    if (const uint32_t partial = weights.occupied & ~whole) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (!(partial >> block & 1)) continue;
        const uint32_t bits = __shfl_sync(kAllLanes, present, block);
        weights.for_cells(block, block + 1, [&](int i, float& x) {
          const uint32_t position = (first + row_of_half(half_of(i))) / p.repeats;
          const bool is_seen = (bits >> column_of(i % kBlockCells) & 1) &
                               masks.reaches(position, first_key + column_of(i));
          x = is_seen ? x : -INFINITY;
        });
      }
    }
    float greatest[2][2] = {{-INFINITY, -INFINITY}, {-INFINITY, -INFINITY}};
    weights.for_each_cell([&](int i, float x) {
      greatest[half_of(i)][i % 2] = fmaxf(greatest[half_of(i)][i % 2], x);
    });
    Total<float> totals[2];
    bool is_huge = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float logit =
          rounded_product(fmaxf(greatest[half][0], greatest[half][1]), pending_scale);
      is_huge |= fabsf(logit) >= kHugeLogit<float> && logit != -INFINITY;
      totals[half] = {fmaxf(logit, kLowest<float>), 0};
    }
    if (__any_sync(kAllLanes, is_huge)) apply_scale();
    weights.for_each_cell([&](int i, float& x) {
      x = power_of_two(fmaf(x, pending_scale, -totals[half_of(i)].reference));
      totals[half_of(i)].sum += x;
    });
    const Total<float> of_team = merge_rows(totals[0], totals[1]);
    if (lane() % 4 < 2) shared.totals[turn][row_of_half(lane() % 2)][team] = of_team;
    publish_queries(turn ^ 1);

    static_assert(kMaxTeams == 4, "each lane of a row reads the totals of one team");
    const auto read_total = [&](int half) {
      return lane() % 4 < teams ? shared.totals[turn][row_of_half(half)][lane() % 4]
                                : Total<float>::empty();
    };
    const Total<float> of_all_teams = merge_rows(read_total(0), read_total(1));
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Total<float> row = of_all_teams.of_lane(half);
      const float share = __fdividef(power_of_two(totals[half].reference - row.reference), row.sum);
      factors[half] = votes[half] && row.sum != 0 ? share : 0;
    }
    if (a.query_mask && !__all_sync(kAllLanes, votes[0] && votes[1])) {  // padding may hold NaN
      weights.for_cells(0, kBlocks, [&](int i, float& x) { x = votes[half_of(i)] ? x : 0; });
    }
    weights.for_each_cell(
        [&](int i, float x) { scores[i / 4 * 2 + i % 2] += x * factors[half_of(i)]; });
  }

  // Eight lanes hold parts of each score, and each of them ends up with the sums of one block.
  const auto sums = fold(fold(fold(scores, 4), 8), 16);
  const int block = (lane() & 4) + (lane() & 8) / 4 + lane() / 16;
  float* of_block = shared.by_warp[threadIdx.x / kWarpSize] + 16 * block;
#pragma unroll
  for (int i = 0; i < 4; ++i) of_block[column_of(i / 2 * 4 + i % 2)] = sums[i];
  __syncthreads();
  const uint32_t key = threadIdx.x;
  if (key >= keys) return;
  float score = 0;
#pragma unroll
  for (int warp = 0; warp < 4; ++warp) score += shared.by_warp[4 * team + warp][key % kTeamKeys];
  float* parts = reinterpret_cast<float*>(a.scratch.data) + int64_t{blockIdx.x} * keys;
  (splits.value() == 1 ? p.scores.example<float>(example) : parts)[key] =
      masks.has_key(key) ? score : 0;
}

int64_t splits_for(int64_t examples, int64_t queries) {
  return std::max<int64_t>(
      std::min(kWantedBlocks / examples, queries / (kMinSplitTiles * kTileRows)), 1);
}

}  // namespace

int64_t one_pass_scratch_bytes(int64_t examples, int64_t queries, int64_t keys) {
  return teams_for(keys) <= kMaxTeams ? splits_for(examples, queries) * keys * sizeof(float) : 0;
}

bool suits_one_pass(const QkScores& p) {
  const Tensor& key = p.attention.key;
  const int row_bytes = tile_width(key.size[1]) * key.itemsize;
  return p.suits_tiles() && row_bytes <= kMaxRowBytes && key.size[0] <= kMaxTeams * kTeamKeys &&
         shared_bytes(teams_for(key.size[0]), row_bytes) <= max_shared_bytes();
}

void score_in_one_pass(const QkScores& p, cudaStream_t stream) {
  const Attention& a = p.attention;
  const int64_t keys = a.key.size[0], room = a.scratch.bytes / a.examples / keys / sizeof(float);
  const Divisor splits(std::min(splits_for(a.examples, a.query.size[0]), room));
  visit_float(a.key.dtype, [&]<class T>(T) {
    visit_tile_width<T>(a.key.size[1], [&](auto width) {
      const int teams = teams_for(keys);
      const Grid grid{a.examples * splits.value(), teams * kTileThreads,
                      shared_bytes(teams, width() * sizeof(T))};
      if constexpr (width() * sizeof(T) <= kMaxRowBytes) {
        launch(score_few_keys<T, width()>, grid, stream, p, splits,
               static_cast<float>(a.scale * kLog2E));
      }
    });
  });
  if (splits.value() == 1) return;
  launch_partial_sums<float>(
      {a.scratch.data, splits.value(), keys, Groups::singles(a.examples), p.scores}, stream);
}

}  // namespace jax_prune::cuda
