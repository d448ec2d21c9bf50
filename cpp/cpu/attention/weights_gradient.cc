// The gradient of the probabilities. One thread owns the heads that share their keys.
#include <vector>

#include "cpu/attention/sparse_attention.h"
#include "cpu/common/panel.h"

namespace jax_prune::cpu {
namespace {

// Fewer pairs are not worth another thread.
constexpr int64_t kTaskPairs = 1 << 13;
// A single pair takes as long as so many cells of a matrix product.
constexpr int64_t kPairCells = 8;

// A pair with the weight 0 is left out, so the masks need not be read again, and NaN in padding
// reaches nothing.
template <class S>
class Head {
 public:
  Head(const Attention& a, const Tensor& weights, const AttentionGradients& g)
      : a_(a),
        weights_(weights),
        g_(g),
        width_(padded<S>(a.key.size[1])),
        queries_(kTileSide, width_),
        d_queries_(kTileSide, width_),
        d_keys_(g.d_key ? a.key.size[0] + 1 : 0, width_),
        place_of_key_(a.key.size[0]) {}

  void differentiate(const Groups& groups, int64_t group) {
    const int64_t keys = g_.d_key ? a_.key.size[0] : 0;
    if (g_.d_key) std::fill(d_keys_[0], d_keys_[keys + 1], 0);
    for (int64_t member = 0; member < groups.members; ++member) {
      for (uint32_t row = 0; row < a_.query.size[0]; row += kTileSide) {
        add_window(groups.example(group, member),
                   Span::within(row, row + kTileSide, a_.query.size[0]));
      }
    }
    const Tokens to = tokens_of(g_.d_key, groups.first(group));
    for (int64_t key = 0; key < keys; ++key) kernels_.store(d_keys_[key], a_.scale, to, key);
  }

 private:
  // Its place among the keys of a window, and the gradient of its logit.
  struct Pair {
    uint32_t place;
    S d_logit;
  };

  void add_window(int64_t example, Span rows) {
    find_pairs(example, rows);
    const int count = live_rows_.size();
    kernels_.gather(tokens_of(a_.query, example), live_rows_.data(), count, queries_[0], width_);
    const bool is_dense = kPairCells * pair_ends_[count] >= count * std::ssize(live_keys_);
    if (count) is_dense ? add_products(example) : add_pairs(example);
    if (!g_.d_query) return;
    const Tokens to = tokens_of(g_.d_query, example);
    for (uint32_t row = rows.begin; row < rows.end; ++row) {
      std::memset(to.data + row * to.stride, 0, to.bytes);
    }
    for (int i = 0; i < count; ++i) kernels_.store(d_queries_[i], a_.scale, to, live_rows_[i]);
  }

  void widen(const Tensor& tensor, int64_t example, Span entries, std::vector<S>& to) const {
    to.assign(entries.size(), 0);
    Adder<S> adder(tensor.dtype, to.size(), to.data());
    const int64_t first = tensor.batch(example) + entries.begin;
    adder.add(static_cast<char*>(tensor.data) + first * tensor.itemsize, 1);
    adder.finish();
  }

  void find_pairs(int64_t example, Span rows) {
    const Span all = a_.rows.entries_of(example, rows);
    const uint32_t* keys = a_.rows.indices.example<uint32_t>(example) + all.begin;
    widen(weights_, example, all, own_weights_);
    widen(g_.d_out, example, all, cotangents_);
    live_rows_.clear();
    live_keys_.clear();
    pairs_.resize(all.size());
    uint32_t begin = 0, pairs = 0;
    for (uint32_t row = rows.begin; row < rows.end; ++row) {
      const uint32_t size = a_.rows.entries_of(example, {row, row + 1}).size();
      const uint32_t end = begin + std::min(size, all.size() - begin);
      double total = 0, weighted = 0;  // rounded weights do not quite add up to 1
      for (uint32_t i = begin; i < end; ++i) {
        const double weight = own_weights_[i];
        if (weight != 0) total += weight, weighted += weight * cotangents_[i];
      }
      const S mean = weighted / total;
      for (uint32_t i = begin; i < end; ++i) {
        if (own_weights_[i] == 0 || keys[i] >= place_of_key_.size()) continue;
        pairs_[pairs++] = {place_of(keys[i]), own_weights_[i] * (cotangents_[i] - mean)};
      }
      begin = end;
      if (pairs == pair_ends_[live_rows_.size()]) continue;
      live_rows_.push_back(row);
      pair_ends_[live_rows_.size()] = pairs;
    }
  }

  // Places that earlier windows gave are told apart by looking back.
  uint32_t place_of(uint32_t key) {
    uint32_t& place = place_of_key_[key];
    if (place >= live_keys_.size() || live_keys_[place] != key) {
      place = live_keys_.size();
      live_keys_.push_back(key);
    }
    return place;
  }

  std::span<const Pair> pairs_of(int live_row) const {
    return {pairs_.data() + pair_ends_[live_row], pairs_.data() + pair_ends_[live_row + 1]};
  }

  void add_pairs(int64_t example) {
    const Tokens keys = tokens_of(a_.key, example);
    std::fill(d_queries_[0], d_queries_[live_rows_.size()], 0);
    for (int i = 0; i < std::ssize(live_rows_); ++i) {
      Adder<S> of_keys(keys.dtype, keys.dim, d_queries_[i]);
      for (const auto [place, d_logit] : pairs_of(i)) {
        const uint32_t key = live_keys_[place];
        if (g_.d_query) of_keys.add(keys.data + key * keys.stride, d_logit);
        const Term<S> query{queries_[i], d_logit};
        if (g_.d_key) line_kernels<S>().add(&query, 1, kSumType<S>, width_, d_keys_[key]);
      }
      of_keys.finish();
    }
  }

  void add_products(int64_t example) {
    const int rows = live_rows_.size(), keys = live_keys_.size();
    const int64_t pitch = round_up(keys, kRowMultiple);
    d_logits_.assign(round_up(rows, kRowMultiple) * pitch, 0);
    for (int i = 0; i < rows; ++i) {
      for (const auto [place, d_logit] : pairs_of(i)) d_logits_[i * pitch + place] = d_logit;
    }
    const Matrix<S> gathered(kPanelTokens, width_);
    S *of_queries[kTileSide], *of_keys[kPanelTokens];
    for (int i = 0; i < kTileSide; ++i) of_queries[i] = d_queries_[i];
    for (int first = 0; first < keys; first += kPanelTokens) {
      const auto chosen = piece(live_keys_, first);
      const int count = chosen.size();
      const S* left = d_logits_.data() + first;
      if (g_.d_query) {
        kernels_.gather(tokens_of(a_.key, example), chosen.data(), count, gathered[0], width_);
        kernels_.add({left, gathered[0], of_queries, pitch, 1, rows, count, width_, first == 0});
      }
      if (g_.d_key) {
        for (int j = 0; j < round_up(count, kRowMultiple); ++j) {
          of_keys[j] = d_keys_[j < count ? chosen[j] : a_.key.size[0]];
        }
        kernels_.add({left, queries_[0], of_keys, 1, pitch, count, rows, width_});
      }
    }
  }

  const Attention& a_;
  const Tensor& weights_;
  const AttentionGradients& g_;
  const MatrixKernels<S>& kernels_ = matrix_kernels<S>();
  const int width_;
  const Matrix<S> queries_, d_queries_;  // of the live rows
  const Matrix<S> d_keys_;               // with a row for what a product adds too many
  std::vector<uint32_t> place_of_key_;
  std::vector<uint32_t> live_rows_, live_keys_;  // those with a pair in the window
  std::vector<Pair> pairs_;
  uint32_t pair_ends_[kTileSide + 1] = {};
  std::vector<S> own_weights_, cotangents_, d_logits_;
};

}  // namespace

void sparse_attention_weights_grad(const Attention& a, const Tensor& weights,
                                   const AttentionGradients& g, const Workers& workers) {
  if (a.query.size[1] == 0) return;
  const Groups groups = g.d_key ? g.key_groups : Groups::singles(a.examples);
  if (groups.has_spare_copies(g.d_key)) clear(g.d_key);
  const int64_t at_once = ceil_div(kTaskPairs, groups.members * weights.size[0] + 1);
  visit_sum_type(a.query.dtype, [&]<class S>(S) {
    workers.for_each_range(groups.count, at_once, [&](int64_t begin, int64_t end) {
      Head<S> head(a, weights, g);
      for (int64_t group = begin; group < end; ++group) head.differentiate(groups, group);
    });
  });
}

}  // namespace jax_prune::cpu
