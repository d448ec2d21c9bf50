// Tokens in the type of sums S, and their dot products.
#pragma once

#include <memory>
#include <new>
#include <span>

#include "cpu/common/line_kernels.h"
#include "cpu/common/matrix_kernels.h"

namespace jax_prune::cpu {

constexpr int kPanelTokens = 64;

// Uninitialised rows, in which no vector straddles two cache lines if the width allows.
template <class S>
class Matrix {
 public:
  Matrix(int64_t rows, int64_t width)
      : width_(width), data_(static_cast<S*>(operator new(rows * width * sizeof(S), kAlignment))) {}

  S* operator[](int64_t row) const { return data_.get() + row * width_; }
  int64_t width() const { return width_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(S* data) const { operator delete(data, kAlignment); }
  };

  int64_t width_;
  std::unique_ptr<S, Free> data_;
};

// The piece of `tokens` that begins at `first`.
inline std::span<const uint32_t> piece(std::span<const uint32_t> tokens, size_t first,
                                       size_t most = kPanelTokens) {
  return tokens.subspan(first, std::min(most, tokens.size() - first));
}

// The width of the rows that `gather` makes.
template <class S>
int padded(int64_t dim) {
  return round_up(dim, matrix_kernels<S>().width_multiple);
}

// Some tokens of a tensor, as factors of dot products. What lies beyond them reaches only products
// that lie beyond them too.
template <class S>
class Panel {
 public:
  static constexpr int kMostTokens = 2 * kPanelTokens;

  explicit Panel(const Tensor& like, int capacity = kPanelTokens)
      : in_pairs_(kernels_.add_pairs && like.dtype == DType::kBF16 && like.size[1] % 2 == 0),
        terms_(like.size[1] >> in_pairs_),
        rows_(2 * capacity, padded<S>(terms_)),
        transposed_(rows_[capacity]) {}

  int count() const { return count_; }
  int lanes() const { return round_up(count_, kLineMultiple); }

  void load(Tokens from, std::span<const uint32_t> chosen) {
    if (in_pairs_) from.dtype = DType::kF32, from.dim = terms_;
    from.ahead = kPanelTokens;
    count_ = chosen.size();
    kernels_.gather(from, chosen.data(), count_, rows_[0], rows_.width());
  }

  void transpose() { kernels_.transpose(rows_[0], lanes(), rows_.width(), transposed_); }

  // Writes a line for each token, with a lane for each of `others`, which must be transposed.
  void dots(const Panel& others, S* lines, int64_t pitch) const {
    S* to[kMostTokens];
    for (int i = 0; i < round_up(count_, kRowMultiple); ++i) to[i] = lines + i * pitch;
    (in_pairs_ ? kernels_.add_pairs : kernels_.add)(
        {rows_[0], others.transposed_, to, rows_.width(), 1, count_, terms_, others.lanes(), true});
  }

 private:
  const MatrixKernels<S>& kernels_ = matrix_kernels<S>();
  bool in_pairs_;
  int terms_, count_ = 0;
  Matrix<S> rows_;
  S* transposed_;
};

}  // namespace jax_prune::cpu
