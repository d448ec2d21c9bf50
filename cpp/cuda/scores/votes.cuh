// The second pass: a block owns keys and adds up their weights.
#pragma once

#include "cuda/scores/passes.cuh"

namespace jax_prune::cuda::two_passes {

// Here rows are keys, and columns queries.
template <class Products, class T = typename Products::Element, class S = Sum<T>>
__global__ void __launch_bounds__(kTileThreads, Products::kResidentBlocks)
    add_votes(const __grid_constant__ QkScores p, const __grid_constant__ Plan plan, S scale) {
  const Attention& a = p.attention;
  const uint32_t queries = a.query.size[0], keys = a.key.size[0];
  const OwnRows own(plan.keys, keys);
  const Masks masks(a, own.example);
  const int64_t first_query = (int64_t{own.first} - masks.reach()) * p.repeats.value();
  const S* references = plan.references<S>(p, own.example);
  S scores[2][2] = {};

  using Four = Vector<S, 4>;
  struct Columns {
    uint32_t first, voting;  // a bit for every two, with those of a block of 16 together
    bool are_plain;
    Four references[kCells / kBlockCells];
  };
  const auto prepare = [&](uint32_t tile) {
    Columns columns{tile * kTileRows};
    const S* of_tile = references + columns.first;
#pragma unroll
    for (int block = 0; block < kCells / kBlockCells; ++block) {
      columns.references[block] = Four::load(of_tile + block * 16 + lane() % 4 * 4);
    }
    const auto two = Vector<S, 2>::load(of_tile + 2 * lane());
    columns.voting = __ballot_sync(kAllLanes, two[0] != INFINITY || two[1] != INFINITY);
    columns.are_plain = __all_sync(
        kAllLanes, (fabs(two[0]) <= kPlainLogit) & (fabs(two[1]) <= kPlainLogit) &
                       masks.reaches(columns.first / p.repeats, own.first + kOwnRows - 1));
    return columns;
  };

  const auto use = [&](const Columns& columns, int upper, const auto& products) {
    if (!own.in_warp[upper]) return;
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
              (reference(i) != INFINITY) & masks.reaches(position, own.at(upper, half_of(i)));
          const S weight = any_weight(products[i], scale, reference(i)) * factors[grouped_item(i)];
          sums[half_of(i)] += votes ? weight : 0;
        }
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) scores[upper][half] += sums[half];
  };
  Products::for_each_tile({{a.key, own.example}, {a.query, own.example}, own.first, keys, queries},
                          plan.keys.tiles(first_query, queries, queries), prepare, use);

  const S score = OwnRows::finish(scores, [](S part) { return sum_row(part); });
  const uint32_t key = own.to_finish(), splits = plan.keys.splits.value();
  if (key >= keys) return;
  S* parts = plan.references<S>(p, a.examples) +
             (int64_t{own.example} * splits + plan.keys.split()) * keys;
  (splits == 1 ? p.scores.example<S>(own.example) : parts)[key] = masks.has_key(key) ? score : 0;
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

}  // namespace jax_prune::cuda::two_passes
