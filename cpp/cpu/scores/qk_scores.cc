// A head takes a chunk of queries at a time, and stores their weights in bands of keys. Threads
// take heads, or the bands of few heads. Each sum has one order, whatever the number of threads.
#include <cmath>
#include <limits>
#include <vector>

#include "cpu/common/panel.h"
#include "cpu/scores/scores.h"

namespace jax_prune::cpu {
namespace {

// An odd number of panels spreads a band's lines over the sets of the cache.
constexpr int kBandKeys = 7 * kPanelTokens;
// A chunk has fewer queries if it would hold more weights than this.
constexpr int64_t kChunkWeights = 1 << 22;
// Fewer multiplications are not worth another thread.
constexpr int64_t kThreadProducts = 1 << 22;

// Converting a key counts as a few more queries, and the softmax as more features.
int64_t products(int64_t queries, int64_t keys, int64_t dim) {
  return (queries + 16) * (keys + 16) * (dim + 32);
}

// One thread's memory, which serves one head after the other. Padded tokens are not listed, so NaN
// in them reaches nothing, and a query sees the first so many of the listed keys.
template <class S>
class Head {
 public:
  Head(const QkScores& p, const Workers& workers) : p_(p), workers_(workers) {}

  void score(int64_t example) {
    list_tokens(example);
    by_key_.assign(keys_.size(), 0);
    for_each_chunk(nullptr, [&] {
      for_each_band([&](int64_t band, std::span<const uint32_t> keys, Panel<S>&) {
        Adder<S> adder(kSumType<S>, keys.size(), &by_key_[band * kBandKeys]);
        for (int i = 0; i < chunk_.count(); ++i) adder.add(line(band, i), share(band, i));
        adder.finish();
      });
    });
    S* scores = p_.scores.example<S>(example);
    for (size_t j = 0; j < keys_.size(); ++j) scores[keys_[j]] = by_key_[j];
  }

  // Writes the queries' gradient, and adds the keys' to `d_keys`, without the scale.
  void differentiate(int64_t example, const QkGradients& g, const Matrix<S>& d_keys) {
    list_tokens(example);
    by_key_.assign(round_up(keys_.size(), kLineMultiple), 0);
    const S* d_scores = g.d_scores.example<S>(example);
    for (size_t j = 0; j < keys_.size(); ++j) by_key_[j] = d_scores[keys_[j]];
    const Matrix<S> d_queries(g.d_query ? most_bands_ * most_queries_ : 0, width_);
    const Matrix<S> queries(most_queries_, width_);
    for_each_chunk(by_key_.data(), [&] {
      matrices_.gather(query_, chosen_.data(), chosen_.size(), queries[0], width_);
      for_each_band([&](int64_t band, std::span<const uint32_t> keys, Panel<S>&) {
        for (int i = 0; i < chunk_.count(); ++i) {
          lines_.differentiate(line(band, i), round_up(keys.size(), kLineMultiple), share(band, i),
                               means_[i], &by_key_[band * kBandKeys]);
        }
        if (g.d_key) add_queries(band, keys, queries[0], d_keys);
        if (g.d_query) sum_keys(band, keys, d_queries[band * most_queries_]);
      });
      if (g.d_query) store_queries(d_queries, tokens_of(g.d_query, example));
    });
  }

 private:
  static constexpr int kMostQueries = Panel<S>::kMostTokens;

  void list_tokens(int64_t example) {
    const Masks masks(a_, example);
    query_ = tokens_of(a_.query, example), key_ = tokens_of(a_.key, example);
    reach_ = masks.reach();
    keys_.clear(), queries_.clear();
    for (uint32_t j = 0; j < a_.key.size[0]; ++j) {
      if (masks.has_key(j)) keys_.push_back(j);
    }
    for (uint32_t i = 0; i < a_.query.size[0]; ++i) {
      if (masks.has_query(i) && visible(i)) queries_.push_back(i);
    }
  }

  int64_t visible(uint32_t query) const {
    const int64_t last = query / p_.repeats + reach_;
    if (keys_.empty() || keys_.back() <= last) return keys_.size();
    return std::ranges::upper_bound(keys_, last) - keys_.begin();
  }

  // Calls `use()` once a chunk has its weights and shares, and its means of `values`, if given.
  template <class Use>
  void for_each_chunk(const S* values, Use use) {
    for (size_t first = 0; first < queries_.size(); first += most_queries_) {
      chosen_ = piece(queries_, first, most_queries_);
      chunk_.load(query_, chosen_);
      for (int i = 0; i < chunk_.count(); ++i) visible_[i] = visible(chosen_[i]);
      for_each_band([&](int64_t band, std::span<const uint32_t> keys, Panel<S>& panel) {
        weigh(band, keys, panel, values ? values + band * kBandKeys : nullptr);
      });
      for (int i = 0; i < chunk_.count(); ++i) normalise(i);
      use();
    }
  }

  // The chunk's last query sees the most keys.
  int64_t seen_keys() const { return visible_[chunk_.count() - 1]; }
  int64_t bands() const { return ceil_div(seen_keys(), kBandKeys); }

  // Calls `work(band, its keys, a spare panel)`.
  template <class Work>
  void for_each_band(Work work) {
    const auto keys = piece(keys_, 0, seen_keys());
    const auto take = [&](int64_t begin, int64_t end, Panel<S>& panel) {
      for (int64_t band = begin; band < end; ++band)
        work(band, piece(keys, band * kBandKeys, kBandKeys), panel);
    };
    const int64_t at_once =
        ceil_div(kThreadProducts, products(chunk_.count(), kBandKeys, key_.dim));
    if (workers_.count == 1 || bands() <= at_once) return take(0, bands(), panel_);
    workers_.for_each_range(bands(), at_once, [&](int64_t begin, int64_t end) {
      Panel<S> panel(a_.key);
      take(begin, end, panel);
    });
  }

  // The weights are relative to the peak in their band.
  void weigh(int64_t band, std::span<const uint32_t> keys, Panel<S>& panel, const S* values) {
    for (size_t first = 0; first < keys.size(); first += kPanelTokens) {
      panel.load(key_, piece(keys, first));
      panel.transpose();
      chunk_.dots(panel, line(band, 0) + first, weights_.width());
    }
    for (int i = 0; i < chunk_.count(); ++i) {
      const int seen = std::clamp<int64_t>(visible_[i] - band * kBandKeys, 0, keys.size());
      summaries_[band][i] =
          lines_.weigh(line(band, i), seen, round_up(keys.size(), kLineMultiple), scale_, values);
    }
  }

  void normalise(int i) {
    const int64_t count = bands();
    S peak = summaries_[0][i].peak;
    for (int64_t band = 1; band < count; ++band) peak = std::max(peak, summaries_[band][i].peak);
    double total = 0, weighted = 0;
    for (int64_t band = 0; band < count; ++band) {
      const Summary<S>& own = summaries_[band][i];
      const S fall = own.peak - peak;
      share(band, i) = own.total == 0 ? 0 : fall == 0 ? 1 : std::exp2(fall * std::abs(scale_));
      total += share(band, i) * own.total;
      weighted += share(band, i) * own.weighted;
    }
    const double inverse = 1 / total;
    for (int64_t band = 0; band < count; ++band) share(band, i) *= inverse;
    means_[i] = weighted * inverse;
  }

  // The last row of `sums` takes what is added beyond the keys.
  void add_queries(int64_t band, std::span<const uint32_t> keys, const S* queries,
                   const Matrix<S>& sums) const {
    S* to[kBandKeys];
    for (size_t j = 0; j < round_up(keys.size(), kRowMultiple); ++j) {
      to[j] = sums[j < keys.size() ? keys[j] : a_.key.size[0]];
    }
    matrices_.add({line(band, 0), queries, to, 1, weights_.width(), static_cast<int>(keys.size()),
                   chunk_.count(), width_});
  }

  void sum_keys(int64_t band, std::span<const uint32_t> keys, S* sums) const {
    const Matrix<S> rows(kPanelTokens, width_);
    S* to[kMostQueries];
    for (int i = 0; i < most_queries_; ++i) to[i] = sums + i * width_;
    for (size_t first = 0; first < keys.size(); first += kPanelTokens) {
      const int count = piece(keys, first).size();
      matrices_.gather(key_, &keys[first], count, rows[0], width_);
      matrices_.add({line(band, 0) + first, rows[0], to, weights_.width(), 1, chunk_.count(), count,
                     width_, first == 0});
    }
  }

  void store_queries(const Matrix<S>& by_band, const Tokens& to) const {
    Adder<S> adder(kSumType<S>, chunk_.count() * width_, by_band[0]);
    for (int64_t band = 1; band < bands(); ++band) adder.add(by_band[band * most_queries_], 1);
    adder.finish();
    for (int i = 0; i < chunk_.count(); ++i) matrices_.store(by_band[i], a_.scale, to, chosen_[i]);
  }

  S* line(int64_t band, int i) const { return weights_[band * most_queries_ + i]; }
  // The factor that makes a line's weights probabilities.
  S& share(int64_t band, int i) const { return shares_[band][i]; }

  const MatrixKernels<S>& matrices_ = matrix_kernels<S>();
  const LineKernels<S>& lines_ = line_kernels<S>();
  const QkScores& p_;
  const Workers& workers_;
  const Attention& a_ = p_.attention;
  const S scale_ = a_.scale * kLog2E;
  const int width_ = padded<S>(a_.key.size[1]);
  const int64_t most_bands_ = ceil_div(a_.key.size[0], kBandKeys);
  const int most_queries_ = round_up(
      std::min<int64_t>({a_.query.size[0], kMostQueries, ceil_div(kChunkWeights, a_.key.size[0])}),
      kRowMultiple);

  // Of the head.
  Tokens query_, key_;
  int64_t reach_;
  std::vector<uint32_t> queries_, keys_;
  std::vector<S> by_key_;  // the scores of the listed keys, or their cotangents

  // Of the chunk.
  std::span<const uint32_t> chosen_;
  Panel<S> chunk_{a_.query, most_queries_}, panel_{a_.key};
  int64_t visible_[kMostQueries];
  S means_[kMostQueries];
  Matrix<S> weights_{most_bands_ * most_queries_,
                     std::min<int64_t>(round_up(a_.key.size[0], kLineMultiple), kBandKeys)};
  Matrix<Summary<S>> summaries_{most_bands_, most_queries_};
  Matrix<S> shares_{most_bands_, most_queries_};
};

// Calls `work(head, group)` for each group of examples.
template <class S, class Work>
void for_each_group(const QkScores& p, const Groups& groups, const Workers& workers, Work work) {
  const Attention& a = p.attention;
  const int64_t each = groups.members * products(a.query.size[0], a.key.size[0], a.key.size[1]);
  const Workers inner = groups.count < 2 * workers.count ? workers : Workers{};
  workers.for_each_range(groups.count, ceil_div(kThreadProducts, each),
                         [&](int64_t begin, int64_t end) {
                           Head<S> head(p, inner);
                           for (int64_t group = begin; group < end; ++group) work(head, group);
                         });
}

}  // namespace

void qk_scores(const QkScores& p, const Workers& workers) {
  const Attention& a = p.attention;
  clear(p.scores);
  if (p.scores.elements == 0) return;
  visit_sum_type(a.key.dtype, [&]<class S>(S) {
    for_each_group<S>(p, Groups::singles(a.examples), workers,
                      [](Head<S>& head, int64_t example) { head.score(example); });
  });
}

void qk_scores_grad(const QkScores& p, const QkGradients& g, const Workers& workers) {
  const Attention& a = p.attention;
  const Groups groups = g.d_key ? g.key_groups : Groups::singles(a.examples);
  clear(g.d_query);
  if (a.key.elements == 0) return;
  if (groups.has_spare_copies(g.d_key)) clear(g.d_key);
  visit_sum_type(a.key.dtype, [&]<class S>(S) {
    for_each_group<S>(p, groups, workers, [&](Head<S>& head, int64_t group) {
      const int64_t keys = g.d_key ? a.key.size[0] : 0;
      const Matrix<S> d_keys(keys + 1, padded<S>(a.key.size[1]));
      std::fill(d_keys[0], d_keys[keys + 1], 0);
      for (int64_t member = 0; member < groups.members; ++member) {
        head.differentiate(groups.example(group, member), g, d_keys);
      }
      const Tokens to = tokens_of(g.d_key, groups.first(group));
      for (int64_t j = 0; j < keys; ++j) matrix_kernels<S>().store(d_keys[j], a.scale, to, j);
    });
  });
}

}  // namespace jax_prune::cpu
