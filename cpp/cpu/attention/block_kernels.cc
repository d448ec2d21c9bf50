// The softmax of a block and its derivative. Compiled once for each INSTRUCTION_SET, so it calls no
// inline function of a shared header, whose code the compilations would share.
#include "cpu/attention/products.h"
#include "cpu/common/conversions.h"
#include "cpu/common/exponential.h"

namespace jax_prune::cpu {
namespace {

template <class S>
struct Softmax : Exponential<S> {
  using Base = Exponential<S>;
  using Base::all, Base::load, Base::store, Base::exp2, Base::kCount, Base::kHidden;
  using typename Base::Vector, typename Base::Words;
  static_assert(kLaneMultiple % kCount == 0);

  // `x` in the lanes that hold a pair, from `lane` on, and `other` in the rest.
  static Vector if_visible(uint64_t visible, int lane, Vector x, S other) {
    const auto bits = Words::all(visible >> lane) & Words::all(1) << Words::rising();
    return bits != 0 ? x : all(other);
  }

  static void attend(Block<S>& block) {
    const int lines = block.lines, lanes = block.lanes, runs = block.runs;
    const S scale = block.scale;
    S peaks[kTileSide], totals[kTileSide];  // for each lane
    S shrinks[kTileSide] = {};              // for each run
    dots(block, block.scoring, block.weights);

    for (int lane = 0; lane < lanes; lane += kCount) {
      Vector peak = all(kHidden);
      for (int line = 0; line < lines; ++line) {
        S* cells = block.weights + line * kTileSide + lane;
        const Vector logits = if_visible(block.visible[line], lane, load(cells) * scale, kHidden);
        store(cells, logits);
        peak = logits > peak ? logits : peak;
      }
      store(peaks + lane, peak);
    }
    for (int run = 0; run < runs; ++run) {
      const int begin = block.run_starts[run], end = block.run_starts[run + 1];
      S& own = block.peaks[block.owner_of_run[run]];
      S peak = own;
      for (int lane = begin; lane < end; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
      shrinks[run] = own - peak;
      own = peak;
    }
    for (int lane = 0; lane < lanes; ++lane) {
      peaks[lane] = block.peaks[block.owner_of_run[block.run_of_lane[lane]]];
    }
    for (int run = 0; run < runs; run += kCount) store(shrinks + run, exp2(load(shrinks + run)));

    for (int lane = 0; lane < lanes; lane += kCount) {
      const Vector peak = load(peaks + lane);
      Vector total = {};
      for (int line = 0; line < lines; ++line) {
        S* cells = block.weights + line * kTileSide + lane;
        const Vector weights = exp2(load(cells) - peak);  // a NaN logit stays in the total
        store(cells, weights);
        total += weights;
      }
      store(totals + lane, total);
    }
    for (int run = 0; run < runs; ++run) {
      const int begin = block.run_starts[run], end = block.run_starts[run + 1];
      S total = 0;
      for (int lane = begin; lane < end; ++lane) total += totals[lane];
      S& own = block.totals[block.owner_of_run[run]];
      own = own * shrinks[run] + total;
    }
    add_partners(block, block.mixing, block.weights, [&](int run) { return shrinks[run]; });
  }

  static void differentiate(Block<S>& block) {
    const int lines = block.lines, lanes = block.lanes;
    const S scale = block.scale;
    const bool by_line = block.has_queries_in_lines;
    dots(block, block.scoring, block.weights);
    if (block.scoring.sums) dots(block, block.mixing, block.d_logits);

    for (int line = 0; line < lines; ++line) {
      const uint64_t visible = block.visible[line];
      for (int lane = 0; lane < lanes; lane += kCount) {
        const int cell = line * kTileSide + lane;
        const Vector lse = by_line ? all(block.lse[line]) : load(block.lse + lane);
        const Vector mean = by_line ? all(block.means[line]) : load(block.means + lane);
        const Vector exponents = load(block.weights + cell) * scale - lse;
        const Vector weights = exp2(if_visible(visible, lane, exponents, kHidden));
        const Vector d_logits = weights * (load(block.d_logits + cell) - mean);
        store(block.weights + cell, weights);
        store(block.d_logits + cell, if_visible(visible, lane, d_logits, 0));
      }
    }
    const auto keep = [](int) { return S{1}; };
    if (block.scoring.sums) add_partners(block, block.scoring, block.d_logits, keep);
    if (block.mixing.sums) add_partners(block, block.mixing, block.weights, keep);
  }
};

template <class S>
void store(const S* from, int width, const S* factors, const Tokens& to, Span chosen) {
  for (uint32_t token = chosen.begin; token < chosen.end; ++token, from += width) {
    store_token(from, *factors++, to, token);
  }
}

// Wider vectors speed up tiles, and hardly lists.
constexpr int kTileCost = 256 + 16384 / kVectorBytes;

template <class S>
constexpr BlockKernels<S> kKernels = {
    kChains<S>,          kTileCost, gather<S>,          store<S>,
    transpose_owners<S>, dots<S>,   Softmax<S>::attend, Softmax<S>::differentiate};

}  // namespace

template <>
BlockKernels<float> block_kernels_for<float, InstructionSet::INSTRUCTION_SET>() {
  return kKernels<float>;
}

template <>
BlockKernels<double> block_kernels_for<double, InstructionSet::INSTRUCTION_SET>() {
  return kKernels<double>;
}

}  // namespace jax_prune::cpu
