// The passes of sparse attention on a CPU. One thread computes all of a window's results, so they
// do not depend on the number of threads.
#include "cpu/attention/sparse_attention.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "cpu/attention/window.h"

namespace jax_prune::cpu {
namespace {

// Fewer pairs and rows than this are not worth another thread.
constexpr int64_t kThreadPairs = 1 << 12;

// Calls `work(window, group)` for each window of each group. Threads take the windows of one head
// at a time, whose partners may then stay in the cache.
template <class S, class Work>
void for_each_window(const Pass& pass, const Workers& workers, Work work) {
  const int64_t windows = pass.windows(), items = pass.groups.count * windows;
  const int64_t pairs = pass.attention.examples * (pass.pattern.indices.size[0] + pass.owners());
  std::atomic<int64_t> taken = 0;
  workers.for_each(std::min({workers.count, items, pairs / kThreadPairs + 1}), [&](int64_t) {
    std::unique_ptr<Window<S>> window;
    for (int64_t item; (item = taken++) < items;) {
      if (!window) window = std::make_unique<Window<S>>(pass);
      window->open(item % windows);
      work(*window, item / windows);
    }
  });
}

Pass row_pass(const Attention& a, const Pass::Operands& scoring, const Pass::Operands& mixing) {
  return {a, a.rows, false, Groups::singles(a.examples), scoring, mixing};
}

// Calls `use()` after each block, and leaves each query's peak and total in it. A row without
// weight gets a total of 1.
template <class S, class Use>
void take_softmax(Window<S>& window, int64_t example, Use use) {
  Block<S>& block = window.block;
  std::fill_n(block.peaks, kTileSide, std::numeric_limits<S>::lowest());
  std::fill_n(block.totals, kTileSide, 0);
  window.walk(example, [&] {
    window.kernels.attend(block);
    use();
  });
  for (S& total : block.totals) total = total == 0 ? 1 : total;
}

template <class S>
void attend(const Attention& a, const AttentionResults& results, const Workers& workers) {
  const Pass pass = row_pass(a, {a.query, a.key, {}}, {{}, a.value, results.out});
  for_each_window<S>(pass, workers, [&](Window<S>& window, int64_t example) {
    take_softmax(window, example, [] {});
    const Block<S>& block = window.block;
    const Masks masks(a, example);
    const bool* invalid_rows = a.invalid_rows.example<bool>(example);
    S* lse = results.lse.example<S>(example);
    S factors[kTileSide];
    for (uint32_t owner = 0, row = window.rows.begin; row < window.rows.end; ++owner, ++row) {
      const bool is_invalid = invalid_rows[row] && masks.has_query(row);
      factors[owner] = is_invalid ? NAN : 1 / block.totals[owner];
      lse[row] = block.peaks[owner] + std::log2(block.totals[owner]);
    }
    const Tokens out = tokens_of(results.out, example);
    window.store(block.mixing, factors, out);
    if (results.remainder) {
      window.store_remainders(block.mixing, factors, out, tokens_of(results.remainder, example));
    }
  });
}

template <class S>
void weigh(const Attention& a, const Tensor& results, const Workers& workers) {
  const Pass pass = row_pass(a, {a.query, a.key, {}}, {});
  for_each_window<S>(pass, workers, [&](Window<S>& window, int64_t example) {
    const Block<S>& block = window.block;
    const Span all = a.rows.entries_of(example, window.rows);
    // A run's weights are relative to its row's peak at the time.
    struct Run {
      Span places;
      int owner;
      S peak;
    };
    std::vector<Run> runs;
    constexpr S kMasked = -1;
    std::vector<S> weights(all.size(), kMasked);
    const auto note_pair = [&](uint32_t entry, int cell) {
      if (entry - all.begin < all.size()) weights[entry - all.begin] = block.weights[cell];
    };
    const auto note_run = [&](int owner, Span entries) {
      const Span places =
          Span::within(entries.begin - all.begin, entries.end - all.begin, all.size());
      if (places.size()) runs.push_back({places, owner, block.peaks[owner]});
    };
    take_softmax(window, example, [&] { window.for_each_pair(note_pair, note_run); });
    for (const auto [places, owner, peak] : runs) {
      const S rise = block.peaks[owner] - peak;
      const S factor = (rise == 0 ? 1 : std::exp2(-rise)) / block.totals[owner];
      for (S& weight : std::span(weights).subspan(places.begin, places.size())) {
        weight *= weight == kMasked ? 1 : factor;
      }
    }
    for (S& weight : weights) weight = weight == kMasked ? 0 : weight;
    Tokens to = tokens_of(results, example);
    to.dim = weights.size();  // as one long token
    const S factor = 1;
    window.kernels.store(weights.data(), 0, &factor, to, {all.begin, all.begin + 1});
  });
}

// One pass of the gradient. The pass over rows also finds each query's mean, for both.
template <class S>
void differentiate(const Pass& pass, const AttentionResults& results, S* all_means,
                   const Workers& workers) {
  const Attention& a = pass.attention;
  for_each_window<S>(pass, workers, [&](Window<S>& window, int64_t group) {
    Block<S>& block = window.block;
    const Span rows = window.rows;
    for (int64_t member = 0; member < pass.groups.members; ++member) {
      const int64_t example = pass.groups.example(group, member);
      const S* lse = results.lse.example<S>(example);
      S* means = all_means + example * a.query.size[0];
      for (const Tensor* part : {&results.out, &results.remainder}) {
        if (*part && !pass.is_transposed) window.add_own_dots(*part, example, means + rows.begin);
      }
      if (!pass.scoring.sums && !pass.mixing.sums) continue;
      window.walk(example, [&] {
        block.has_queries_in_lines = block.is_tile && pass.is_transposed;
        const int count = block.has_queries_in_lines ? block.lines : window.used_lanes();
        for (int i = 0; i < count; ++i) {
          const uint32_t query =
              pass.is_transposed ? window.partners[i] : rows.begin + window.owner_of(i);
          block.lse[i] = lse[query];
          block.means[i] = means[query];
        }
        window.kernels.differentiate(block);
      });
    }
    const auto store = [&](const Features<S>& features, S factor, const Tensor& gradient) {
      if (!gradient) return;
      S factors[kTileSide];
      std::fill_n(factors, kTileSide, factor);
      window.store(features, factors, tokens_of(gradient, pass.groups.first(group)));
    };
    store(block.scoring, a.scale, pass.scoring.sums);
    store(block.mixing, 1, pass.mixing.sums);
  });
}

}  // namespace

void sparse_attention(const Attention& a, const AttentionResults& results, const Workers& workers) {
  visit_sum_type(a.query.dtype, [&]<class S>(S) { attend<S>(a, results, workers); });
}

void sparse_attention_weights(const Attention& a, const Tensor& weights, const Workers& workers) {
  clear(weights);
  visit_sum_type(a.query.dtype, [&]<class S>(S) { weigh<S>(a, weights, workers); });
}

void sparse_attention_grad(const Attention& a, const AttentionResults& results,
                           const AttentionGradients& g, const Workers& workers) {
  for (const Tensor& sums : {g.d_key, g.d_value}) {
    if (g.key_groups.has_spare_copies(sums)) clear(sums);
  }
  const Pass rows = row_pass(a, {a.query, a.key, g.d_query}, {g.d_out, a.value, {}});
  const Pass columns{
      a, g.columns, true, g.key_groups, {a.key, a.query, g.d_key}, {a.value, g.d_out, g.d_value}};
  visit_sum_type(a.query.dtype, [&]<class S>(S) {
    std::vector<S> means(a.examples * a.query.size[0]);
    differentiate(rows, results, means.data(), workers);
    if (g.d_key || g.d_value) differentiate(columns, results, means.data(), workers);
  });
}

}  // namespace jax_prune::cpu
