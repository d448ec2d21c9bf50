// What the walk over a pattern hands to the vector code.
//
// A window's rows are its owners: queries, or keys in the transposed pattern. The tokens that they
// pair with are partners. A block has up to 64 partners, and its cells lie in lines of 64 lanes.
// A tile has a line for each partner and a lane for each owner. A list has one line, and a lane
// for each pair.
#pragma once

#include "common/attention.h"
#include "cpu/common/instruction_set.h"
#include "cpu/common/tokens.h"

namespace jax_prune::cpu {

// Vector code works on whole multiples of so many lanes.
constexpr int kLaneMultiple = 16;

// One of the two kinds of features in a block. Rows are padded with zeros to `width`.
template <class S>
struct Features {
  int width = 0;
  const S* owners[kTileSide];    // of each run
  const S* partners[kTileSide];  // in a tile, they lie end to end
  S* transposed;                 // [width, 64]: the owners of a tile
  S* sums;                       // [64, width]: each owner's weighted partners; null if not wanted
};

template <class S>
struct alignas(64) Block {
  S weights[kTileSide * kTileSide], d_logits[kTileSide * kTileSide];
  // Forward, for each owner: the greatest logit so far, and the sum of weights relative to it.
  S peaks[kTileSide], totals[kTileSide];
  // Backward, for the query of each lane, or of each line: its log-sum-exp, and the weighted mean
  // of its weights' gradients.
  S lse[kTileSide], means[kTileSide];
  bool has_queries_in_lines;

  bool is_tile;
  int lines, runs;
  int lanes;                    // rounded up; unused ones hold anything, and are not visible
  uint64_t visible[kTileSide];  // for each line, the lanes that hold a pair
  // A run is the adjacent lanes of one owner.
  int run_of_lane[kTileSide], owner_of_run[kTileSide], run_starts[kTileSide + 1];

  S scale;                      // gives logits in base 2
  Features<S> scoring, mixing;  // queries and keys; values and the output's gradients
};

// S is the type of sums.
template <class S>
struct BlockKernels {
  int width_multiple;
  int tile_cost;  // so many pairs in lists take as long as a full tile

  // Converts the `chosen` tokens to rows of `width`.
  void (*gather)(const Tokens& from, const uint32_t* chosen, int count, S* to, int width);

  // Multiplies each row of `width` by its factor, and converts it to one of the `chosen` tokens.
  void (*store)(const S* from, int width, const S* factors, const Tokens& to, Span chosen);

  // Fills `features.transposed`.
  void (*transpose)(const Features<S>& features, int runs);

  // Each cell's dot product.
  void (*dots)(const Block<S>& block, const Features<S>& features, S* cells);

  // A step of the running softmax: updates the peaks, the totals and the sums of `mixing`.
  void (*attend)(Block<S>& block);

  // Adds to the sums of `scoring`, which lack the scale, and of `mixing`.
  void (*differentiate)(Block<S>& block);
};

template <class S, InstructionSet kSet>
BlockKernels<S> block_kernels_for();

}  // namespace jax_prune::cpu
