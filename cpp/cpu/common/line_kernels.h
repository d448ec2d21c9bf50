// Vector code for single lines of numbers, in the type of sums S.
#pragma once

#include "cpu/common/instruction_set.h"
#include "cpu/common/tokens.h"

namespace jax_prune::cpu {

// Lines of products are padded to a multiple of so many lanes.
constexpr int kLineMultiple = 16;

// A row in some float format. It counts where its mask, if it has one, is true.
template <class S>
struct Term {
  const void* row;
  S factor;
  const bool* mask;
};

// The greatest of a line's products times the scale's sign, and sums of weights relative to that.
template <class S>
struct Summary {
  S peak, total;
  S weighted;  // with each weight times its value
};

template <class S>
struct LineKernels {
  // Adds each term's row times its factor to `sums`. All terms have a mask, or none.
  void (*add)(const Term<S>* terms, int count, DType dtype, int64_t width, S* sums);

  // Turns the first `visible` products into weights in base 2, and the others into 0.
  // `values` may be null.
  Summary<S> (*weigh)(S* line, int visible, int width, S scale, const S* values);

  // Turns each weight into share * weight * (value - mean).
  void (*differentiate)(S* line, int width, S share, S mean, const S* values);

  // Notes `label` in the lanes where line * factor beats `best`. NaN beats all but NaN.
  void (*keep_best)(const S* line, int width, S factor, uint32_t label, S* best, uint32_t* labels);
};

template <class S, InstructionSet kSet>
LineKernels<S> line_kernels_for();

template <class S>
const LineKernels<S>& line_kernels() {
  static const auto chosen =
      for_instruction_set([](auto set) { return line_kernels_for<S, set()>(); });
  return chosen;
}

// Adds terms to `sums`, a few at a time, which rounds less and leaves the rows to the prefetcher.
template <class S>
class Adder {
 public:
  Adder(DType dtype, int64_t width, S* sums) : dtype_(dtype), width_(width), sums_(sums) {}

  void add(const void* row, S factor, const bool* mask = nullptr) {
    terms_[count_++] = {row, factor, mask};
    if (count_ == kAtOnce) finish();
  }

  void finish() {
    if (count_ && width_) line_kernels<S>().add(terms_, count_, dtype_, width_, sums_);
    count_ = 0;
  }

 private:
  static constexpr int kAtOnce = 16;

  DType dtype_;
  int64_t width_;
  S* sums_;
  Term<S> terms_[kAtOnce];
  int count_ = 0;
};

}  // namespace jax_prune::cpu
