// The first pass: a block owns queries and finds their normalisers. For a few queries it also
// stores its products, so that the keys are read only once.
#pragma once

#include "cuda/scores/passes.cuh"

namespace jax_prune::cuda::two_passes {

template <class Products, class T = typename Products::Element, class S = Sum<T>>
__global__ void __launch_bounds__(kTileThreads, Products::kResidentBlocks)
    find_normalisers(const __grid_constant__ QkScores p, const __grid_constant__ Plan plan,
                     S scale) {
  const Attention& a = p.attention;
  const uint32_t queries = a.query.size[0], keys = a.key.size[0];
  const OwnRows own(plan.queries, queries);
  const Masks masks(a, own.example);
  const int64_t last_key =
      int64_t{(min(own.first + kOwnRows, queries) - 1) / p.repeats} + masks.reach();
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
                           masks.reaches(own.first / p.repeats, columns.first + kTileRows - 1);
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
    if (!own.in_warp[upper]) return;
    if (plan.stored_queries) {
#pragma unroll
      for (int i = 0; i < kCells; i += 2) {
        const uint32_t query = own.at(upper, half_of(i));
        if (query >= plan.stored_queries) continue;
        Vector<S, 2>{products[i], products[i + 1]}.store(
            plan.products_of<S>(p, own.example, query) + columns.first + column_of(i));
      }
    }
    if (__all_sync(kAllLanes, columns.are_all_seen) && add_plain(totals[upper], products)) return;
#pragma unroll
    for (int start = 0; start < kCells; start += kBlockCells) {
      const uint32_t present = columns.present[start / 16] >> 2 * start % 32 & 0xffff;
      if (!present) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t position = own.at(upper, half) / p.repeats;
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
  Products::for_each_tile({{a.query, own.example}, {a.key, own.example}, own.first, queries, keys},
                          plan.queries.tiles(0, last_key + 1, keys), prepare, use);

  Total<S> total = OwnRows::finish(totals, [](Total<S> part) {
    part.merge_lanes(4);
    return part;
  });
  const uint32_t query = own.to_finish();
  if (!masks.has_query(query)) total = none;
  if (plan.queries.splits.value() == 1) return plan.set_normaliser(p, own.example, query, total);
  plan.totals_of<S>(p, own.example, query)[plan.queries.split()] = total;
}

constexpr int kTotalsInFlight = 4;

// A few lanes for each query.
template <class S>
__global__ void merge_normalisers(const __grid_constant__ QkScores p,
                                  const __grid_constant__ Plan plan, int log_lanes) {
  const uint32_t number = global_thread() >> log_lanes, count = plan.padded_queries;
  const uint32_t example = number / count, query = number % count;
  const uint32_t lanes = 1 << log_lanes, member = lane() & (lanes - 1),
                 splits = plan.queries.splits.value();
  const Total<S>* totals = plan.totals_of<S>(p, example, query);
  auto total = Total<S>::empty();
  for (uint32_t first = member; first < splits; first += kTotalsInFlight * lanes) {
    Total<S> parts[kTotalsInFlight];
#pragma unroll
    for (int i = 0; i < kTotalsInFlight; ++i) {
      parts[i] = first + i * lanes < splits ? totals[first + i * lanes] : Total<S>::empty();
    }
#pragma unroll
    for (const Total<S> part : parts) total.merge(part);
  }
  total.merge_lanes(lanes);
  if (member == 0) plan.set_normaliser(p, example, query, total);
}

}  // namespace jax_prune::cuda::two_passes
