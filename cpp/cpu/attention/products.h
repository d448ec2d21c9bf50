// The two products of a block, for one instruction set: dot products, and weighted sums.
//
// A pair may lie in a tile in one pass and in a list in the next. Its logit must come out the same
// to the bit, or a huge one would miss its log-sum-exp. So both add up in one order: feature d
// goes to chain d % kChains, and then the chains are added from first to last.
#pragma once

#include "cpu/attention/block.h"
#include "cpu/common/multiply.h"

namespace jax_prune::cpu {
namespace {

template <class S>
void transpose_owners(const Features<S>& features, int runs) {
  using V = Vectors<S, kChainBytes>;
  const int width = features.width;
  for (int owner = 0; owner < runs; owner += V::kCount) {
    for (int d = 0; d < width; d += V::kCount) {
      S* to = features.transposed + d * kTileSide + owner;
      typename V::Vector square[V::kCount];
      UNROLLED for (int i = 0; i < V::kCount; ++i) square[i] =
          V::load(features.owners[owner + i] + d);
      V::transpose(square);
      UNROLLED for (int i = 0; i < V::kCount; ++i) V::store(to + i * kTileSide, square[i]);
    }
  }
}

template <class S>
void tile_dots(const Block<S>& block, const Features<S>& features, S* cells) {
  const S* partners = features.partners[0];
  const int64_t width = features.width;
  multiply<kChains<S>>([=](int64_t line, int64_t d) { return partners[line * width + d]; },
                       features.transposed, kTileSide, block.lines, width, block.lanes,
                       [=]<class V>(V, int64_t line, int64_t lane, int chain, auto sums) {
                         S* to = cells + line * kTileSide + lane;
                         V::store(to, chain ? V::load(to) + sums : sums);
                       });
}

template <class S>
void list_dots(const Block<S>& block, const Features<S>& features, S* cells) {
  using V = Vectors<S, kChainBytes>;
  constexpr int kPairs = V::kCount, kAtOnce = kPairs < 4 ? kPairs : 4;  // pointers need registers
  const int64_t width = features.width, pairs = block.run_starts[block.runs];
  for (int first = 0; first < pairs; first += kPairs) {
    typename V::Vector chains[kPairs];
    UNROLLED for (int i = 0; i < kPairs; ++i) chains[i] = V::all(0);
    UNROLLED for (int part = 0; part < kPairs; part += kAtOnce) {
      for (int64_t d = 0; d < width; d += V::kCount) {
        UNROLLED for (int i = part; i < part + kAtOnce; ++i) {
          const S* owner = features.owners[block.run_of_lane[first + i]];
          const S* partner = features.partners[first + i];
          chains[i] = V::multiply_add(V::load(owner + d), V::load(partner + d), chains[i]);
        }
      }
    }
    V::transpose(chains);
    UNROLLED for (int chain = 1; chain < V::kCount; ++chain) chains[0] += chains[chain];
    V::store(cells + first, chains[0]);
  }
}

template <class S>
void dots(const Block<S>& block, const Features<S>& features, S* cells) {
  block.is_tile ? tile_dots(block, features, cells) : list_dots(block, features, cells);
}

// Multiplies the sums of each run's owner by `factor(run)`, and adds the partners by their weights.
template <class S, class Factor>
void add_partners(const Block<S>& block, const Features<S>& features, const S* weights,
                  Factor factor) {
  const int64_t width = features.width;
  S* const all_sums = features.sums;
  const auto add = [=]<class V>(V, int run, int64_t owner, int64_t d, auto sums) {
    S* to = all_sums + owner * width + d;
    V::store(to, V::load(to) * factor(run) + sums);
  };
  if (block.is_tile) {
    multiply<1>([=](int64_t owner, int64_t line) { return weights[line * kTileSide + owner]; },
                features.partners[0], width, block.runs, block.lines, width,
                [=](auto strip, int64_t owner, int64_t d, int, auto sums) {
                  add(strip, owner, owner, d, sums);
                });
    return;
  }
  for_each_strip<S, 8 * kVectorBytes>(width, [&]<class V>(V strip, int64_t first) {
    for (int run = 0; run < block.runs; ++run) {
      const int begin = block.run_starts[run], end = block.run_starts[run + 1];
      typename V::Vector sums[V::kVectors];
      UNROLLED for (int v = 0; v < V::kVectors; ++v) sums[v] = V::all(0);
      for (int pair = begin; pair < end; ++pair) {
        UNROLLED for (int v = 0; v < V::kVectors; ++v) {
          const auto partner = V::load(features.partners[pair] + first + v * V::kCount);
          sums[v] = V::multiply_add(V::all(weights[pair]), partner, sums[v]);
        }
      }
      const int owner = block.owner_of_run[run];
      UNROLLED for (int v = 0; v < V::kVectors; ++v) {
        add(strip, run, owner, first + v * V::kCount, sums[v]);
      }
    }
  });
}

}  // namespace
}  // namespace jax_prune::cpu
