// Pairs with the same two ranks are multiplied together. One thread owns each sum, so the results
// do not depend on the number of threads.
#include "cpu/rank/rank_attention.h"

#include <cmath>

#include "cpu/common/matrix_kernels.h"
#include "cpu/rank/pairs.h"

namespace jax_prune::cpu {
namespace {

// A thread converts each matrix once for a tile of items, and multiplies a chunk of pairs at a
// time.
constexpr int kTileItems = 256, kChunkPairs = 64;
// Fewer multiplications are not worth another thread.
constexpr int64_t kThreadProducts = 1 << 21;

template <class S>
class Multiplier {
 public:
  Multiplier(const RankAttention& p, const Groups& lists, int64_t list, const Workers& workers)
      : p_(p),
        lists_(lists),
        list_(list),
        ranks_(p.kernel.size[0]),
        length_(lists.members * p.x.size[0]),
        by_items_(p.x.size[0]),
        found_(p, lists, list),
        workers_(found_.pairs.size() * p.kernel.size[2] < kThreadProducts ? Workers{} : workers) {}

  // The result, whose bad items get NaN.
  void mix(const Tensor& out) const {
    gather_products<false>(p_.x, out);
    const std::vector<S> nan(out.size[1], NAN);
    for (const uint32_t item : found_.bad_items) store(nan.data(), out, item);
  }

  void differentiate_x(const RankGradients& g) const { gather_products<true>(g.d_out, g.d_x); }

  void differentiate_kernel(const RankGradients& g) const {
    const int features = p_.x.size[1], left_width = round_up(features, kRowMultiple);
    const int width = padded(p_.outputs);
    const Buckets<Pair> by_matrix(found_.pairs, ranks_ * ranks_,
                                  [](Pair pair) { return pair.matrix; });
    workers_.for_each(ranks_ * ranks_, [&](int64_t matrix) {
      std::vector<S> sums(int64_t{left_width} * width);
      std::vector<S*> rows(left_width);
      for (int64_t row = 0; row < left_width; ++row) rows[row] = sums.data() + row * width;
      const int64_t most = std::min<int64_t>(by_matrix[matrix].size(), kChunkPairs);
      std::vector<S> left(most * padded(features) + kRowMultiple), right(most * width);
      for_each_chunk(by_matrix[matrix], [&](std::span<const Pair> pairs) {
        gather(p_.x, pairs, &Pair::neighbour, left.data());
        gather(g.d_out, pairs, &Pair::item, right.data());
        kernels_.add({left.data(), right.data(), rows.data(), 1, padded(features), features,
                      static_cast<int>(pairs.size()), width});
      });
      const Tokens to = weights_in(g.d_kernel, matrix);
      for (int row = 0; row < features; ++row) kernels_.store(rows[row], 1, to, row);
    });
  }

 private:
  int padded(int64_t width) const { return round_up(width, kernels_.width_multiple); }

  static Tokens rows_at(const Tensor& tensor, int64_t offset, int64_t width) {
    const int bytes = width * tensor.itemsize;
    return {static_cast<char*>(tensor.data) + offset * tensor.itemsize, bytes,
            static_cast<int>(width), bytes, tensor.dtype};
  }

  Tokens weights_in(const Tensor& kernel, int64_t matrix) const {
    return rows_at(kernel, kernel.batch(lists_.first(list_)) + matrix * kernel.size[2], p_.outputs);
  }

  Tokens example_of(const Tensor& tensor, uint32_t item) const {
    return rows_at(tensor, tensor.batch(lists_.example(list_, item / by_items_)), tensor.size[1]);
  }

  void store(const S* sums, const Tensor& to, uint32_t item) const {
    kernels_.store(sums, 1, example_of(to, item), item % by_items_);
  }

  // The rows that one end of each pair names. The pairs of an example follow each other.
  void gather(const Tensor& from, std::span<const Pair> pairs, uint32_t Pair::* end, S* to) const {
    const int width = padded(from.size[1]);
    uint32_t rows[kChunkPairs];
    for (size_t first = 0, next = 0; first < pairs.size(); first = next) {
      const uint32_t start = pairs[first].item - pairs[first].item % by_items_;
      for (; next < pairs.size() && pairs[next].item - start < by_items_.value(); ++next) {
        rows[next] = pairs[next].*end - start;
      }
      kernels_.gather(example_of(from, start), rows + first, next - first, to + first * width,
                      width);
    }
  }

  template <class Use>
  static void for_each_chunk(std::span<const Pair> pairs, Use use) {
    for (size_t first = 0; first < pairs.size(); first += kChunkPairs) {
      use(pairs.subspan(first, std::min<size_t>(pairs.size() - first, kChunkPairs)));
    }
  }

  // Each pair adds its neighbour's row times its matrix to its item; or, `kTransposed`, its item's
  // row times the transpose to its neighbour.
  template <bool kTransposed>
  void gather_products(const Tensor& from, const Tensor& to) const {
    constexpr auto kTarget = kTransposed ? &Pair::neighbour : &Pair::item;
    constexpr auto kSource = kTransposed ? &Pair::item : &Pair::neighbour;
    // A tile holds targets of one rank, which meet few matrices.
    std::vector<uint32_t> rank_of(length_), numbers(length_), tile_of(length_), place_of(length_);
    for (const Pair pair : found_.pairs) {
      rank_of[pair.*kTarget] = kTransposed ? pair.matrix % ranks_ : pair.matrix / ranks_;
    }
    std::iota(numbers.begin(), numbers.end(), 0);
    const Buckets<uint32_t> by_rank(numbers, ranks_, [&](uint32_t item) { return rank_of[item]; });
    std::vector<std::span<const uint32_t>> tiles;
    for (int64_t rank = 0; rank < ranks_; ++rank) {
      const std::span items = by_rank[rank];
      for (size_t i = 0; i < items.size(); ++i) {
        if (i % kTileItems == 0)
          tiles.push_back(items.subspan(i, std::min<size_t>(items.size() - i, kTileItems)));
        tile_of[items[i]] = tiles.size() - 1;
        place_of[items[i]] = i % kTileItems;
      }
    }
    const Buckets<Pair> by_tile(found_.pairs, tiles.size(),
                                [&](Pair pair) { return tile_of[pair.*kTarget]; });

    const int terms = from.size[1], width = padded(to.size[1]);
    const int features = padded(p_.x.size[1]), outputs = padded(p_.outputs);
    std::vector<uint32_t> all_features(p_.x.size[1]);
    std::iota(all_features.begin(), all_features.end(), 0);
    workers_.for_each(tiles.size(), [&](int64_t tile) {
      const int64_t size = tiles[tile].size();
      std::vector<S> sums((size + 1) * width);  // the last row takes what is added beyond a chunk
      std::vector<S> left(int64_t{kChunkPairs} * padded(terms));
      std::vector<S> weights(int64_t{features} * outputs), transposed(kTransposed * weights.size());
      const Buckets<Pair> by_matrix(by_tile[tile], ranks_ * ranks_,
                                    [](Pair pair) { return pair.matrix; });
      for (int64_t matrix = 0; matrix < ranks_ * ranks_; ++matrix) {
        if (by_matrix[matrix].empty()) continue;
        kernels_.gather(weights_in(p_.kernel, matrix), all_features.data(), all_features.size(),
                        weights.data(), outputs);
        if (kTransposed) kernels_.transpose(weights.data(), features, outputs, transposed.data());
        for_each_chunk(by_matrix[matrix], [&](std::span<const Pair> pairs) {
          S* rows[kChunkPairs];
          for (size_t i = 0; i < round_up(pairs.size(), kRowMultiple); ++i) {
            rows[i] = sums.data() + (i < pairs.size() ? place_of[pairs[i].*kTarget] : size) * width;
          }
          gather(from, pairs, kSource, left.data());
          kernels_.add({left.data(), (kTransposed ? transposed : weights).data(), rows,
                        padded(terms), 1, static_cast<int>(pairs.size()), terms, width});
        });
      }
      for (int64_t i = 0; i < size; ++i) store(sums.data() + i * width, to, tiles[tile][i]);
    });
  }

  const MatrixKernels<S> kernels_ = matrix_kernels<S>();
  const RankAttention& p_;
  const Groups& lists_;
  int64_t list_, ranks_, length_;
  Divisor by_items_;
  PairList found_;
  Workers workers_;
};

// Calls `use` with the Multiplier of each list.
template <class Use>
void for_each_list(const RankAttention& p, const Groups& lists, const Workers& workers, Use use) {
  check_sizes(p);
  require(p.kernel.size[2] <= INT32_MAX / 2, "the kernel's axes are too long");
  visit_sum_type(p.x.dtype, [&]<class S>(S) {
    workers.for_each(lists.count, [&](int64_t list) {
      use(Multiplier<S>(p, lists, list, lists.count < workers.count ? workers : Workers{}));
    });
  });
}

}  // namespace

void rank_attention(const RankAttention& p, const Tensor& out, const Workers& workers) {
  if (out.elements == 0 || p.kernel.size[0] == 0) return clear(out);
  for_each_list(p, p.kernel_groups, workers, [&](const auto& multiplier) { multiplier.mix(out); });
}

void rank_attention_grad(const RankAttention& p, const RankGradients& g, const Workers& workers) {
  if (p.x.elements == 0 || p.kernel.elements == 0) {
    clear(g.d_x);
    return clear(g.d_kernel);
  }
  if (g.d_kernel_groups.has_spare_copies(g.d_kernel)) clear(g.d_kernel);
  for_each_list(p, g.lists(p), workers, [&](const auto& multiplier) {
    if (g.d_x) multiplier.differentiate_x(g);
    if (g.d_kernel) multiplier.differentiate_kernel(g);
  });
}

}  // namespace jax_prune::cpu
