// One thread owns each match and each mean, so the results do not depend on the number of threads.
#include "cpu/merge/merge_tokens.h"

#include <limits>
#include <utility>
#include <vector>

#include "cpu/common/panel.h"

namespace jax_prune::cpu {
namespace {

// Less is not worth another thread. Finding a row takes as long as copying so many bytes.
constexpr int64_t kTaskProducts = 1 << 23, kTaskBytes = 1 << 19, kSearchBytes = 128;

// One thread's memory, for a panel of sources at a time.
template <class S>
class Matcher {
 public:
  explicit Matcher(const MatchTask& p) : p_(p) {}

  void match(int64_t example, int64_t first_source) {
    const int count = std::min<int64_t>(p_.targets.size[0] - first_source, kPanelTokens);
    const Tokens metric = tokens_of(p_.metric, example);
    const S* norms = p_.norms.example<S>(example);
    uint32_t rows[kPanelTokens], labels[kPanelTokens] = {};
    S best[kPanelTokens];
    std::fill_n(best, kPanelTokens, -std::numeric_limits<S>::infinity());
    for (int i = 0; i < count; ++i) rows[i] = 2 * (first_source + i);
    sources_.load(metric, {rows, rows + count});
    sources_.transpose();

    for (int64_t row = 1; row < p_.metric.size[0];) {
      int listed = 0;
      for (; row < p_.metric.size[0] && listed < kPanelTokens; row += 2) {
        if (norms[row] != 0) rows[listed++] = row;
      }
      targets_.load(metric, {rows, rows + listed});
      targets_.dots(sources_, products_[0], kPanelTokens);
      for (int i = 0; i < listed; ++i) {
        kernels_.keep_best(products_[i], sources_.lanes(), 1 / norms[rows[i]], rows[i] / 2, best,
                           labels);
      }
    }
    S* similarity = p_.similarity.example<S>(example) + first_source;
    for (int i = 0; i < count; ++i) similarity[i] = best[i] / norms[2 * (first_source + i)];
    std::copy_n(labels, count, p_.targets.example<uint32_t>(example) + first_source);
  }

 private:
  const LineKernels<S>& kernels_ = line_kernels<S>();
  const MatchTask& p_;
  Panel<S> sources_{p_.metric}, targets_{p_.metric};
  Matrix<S> products_{kPanelTokens, kPanelTokens};
};

// Fills the places from `begin` to `end` of one example.
template <class S>
void take_means(const Merges& merges, const Means& p, int64_t example, uint32_t begin,
                uint32_t end) {
  const auto own = [&](const Tensor& tensor) { return tensor.example<uint32_t>(example); };
  const uint32_t *kept = own(merges.kept), *moved = own(merges.moved),
                 *moved_to = own(merges.moved_to);
  const uint32_t length = p.x.size[0], none = merges.moved.size[0];
  // The merges into each place, as linked lists.
  std::vector<uint32_t> first(end - begin, none), next(none);
  for (uint32_t m = none; m-- > 0;) {
    if (moved_to[m] < begin || moved_to[m] >= end || moved[m] >= length) continue;
    next[m] = std::exchange(first[moved_to[m] - begin], m);
  }

  const Tokens x = tokens_of(p.x, example), means = tokens_of(p.means, example);
  const S* sizes = p.sizes.example<S>(example);
  S* totals = p.totals.example<S>(example);
  const Matrix<S> sums(1, x.dim);
  for (uint32_t place = begin; place < end; ++place) {
    const uint32_t token = kept[place];
    char* mean = means.data + place * means.stride;
    S total = token < length ? sizes[token] : 0;
    if (token >= length) {
      std::fill_n(mean, x.bytes, 0);
    } else if (first[place - begin] == none) {  // a token that stays alone keeps its bits
      std::copy_n(x.data + token * x.stride, x.bytes, mean);
    } else {
      std::fill_n(sums[0], x.dim, 0);
      Adder<S> adder(x.dtype, x.dim, sums[0]);
      adder.add(x.data + token * x.stride, total);
      for (uint32_t m = first[place - begin]; m != none; m = next[m]) {
        adder.add(x.data + moved[m] * x.stride, sizes[moved[m]]);
        total += sizes[moved[m]];
      }
      adder.finish();
      matrix_kernels<S>().store(sums[0], 1 / total, means, place);
    }
    totals[place] = total;
  }
}

// Until the places are known, `assignment` says which tokens stay.
void assign(const ChosenMatches& matches, const Merges& merges, const Tensor& assignment,
            int64_t example) {
  const auto own = [&](const Tensor& tensor) { return tensor.example<uint32_t>(example); };
  uint32_t *places = own(assignment), *kept = own(merges.kept);
  uint32_t *moved = own(merges.moved), *moved_to = own(merges.moved_to);
  const uint32_t *chosen = own(matches.chosen), *targets = own(matches.targets),
                 *order = own(matches.order);
  const uint32_t length = assignment.size[0], k = merges.kept.size[0];
  const bool* mask = matches.mask ? matches.mask.example<bool>(example) : nullptr;
  uint32_t valid = 0, used = 0;
  for (uint32_t i = 0; i < length; ++i) valid += places[i] = !mask || mask[i];

  const auto position = [&](uint32_t turn) {
    return turn >= length ? length : matches.order ? order[turn] : turn;
  };
  for (uint32_t m = 0; m < length - k; ++m) {
    const bool is_needed = k + m < valid && chosen[m] < matches.targets.size[0];
    moved[m] = is_needed ? position(2 * chosen[m]) : length;
    moved_to[m] = is_needed ? position(2 * targets[chosen[m]] + 1) : length;
    if (moved[m] < length) places[moved[m]] = false;
  }
  for (uint32_t i = 0; i < length; ++i) {
    const bool stays = places[i] && used < k;
    places[i] = stays ? used : k;
    if (stays) kept[used++] = i;
  }
  std::fill(kept + used, kept + k, length);
  // No token is both a source and a target.
  for (uint32_t m = 0; m < length - k; ++m) {
    moved_to[m] = moved_to[m] < length ? places[moved_to[m]] : k;
    if (moved[m] < length) places[moved[m]] = moved_to[m];
  }
}

void check_rows(const Tensor& rows) {
  require(rows.size[1] * rows.itemsize <= INT32_MAX, "the rows are too long");
}

}  // namespace

void match_tokens(const MatchTask& p, const Workers& workers) {
  check_rows(p.metric);
  const int64_t sources = p.targets.size[0], panels = ceil_div(sources, kPanelTokens);
  // A comparison counts as a few more features.
  const int64_t each = kPanelTokens * (sources + 1) * (p.metric.size[1] + 16);
  visit_sum_type(p.metric.dtype, [&]<class S>(S) {
    workers.for_each_range(p.examples * panels, ceil_div(kTaskProducts, each),
                           [&](int64_t begin, int64_t end) {
                             Matcher<S> matcher(p);
                             for (int64_t task = begin; task < end; ++task)
                               matcher.match(task / panels, task % panels * kPanelTokens);
                           });
  });
}

void assign_tokens(const ChosenMatches& matches, const Merges& merges, const Tensor& assignment) {
  for (int64_t example = 0; example < merges.examples; ++example)
    assign(matches, merges, assignment, example);
}

void mean_tokens(const Merges& merges, const Means& p, const Workers& workers) {
  check_rows(p.x);
  const int64_t k = merges.kept.size[0];
  const int64_t places = ceil_div(kTaskBytes, p.x.size[1] * p.x.itemsize + kSearchBytes);
  visit_sum_type(p.x.dtype, [&]<class S>(S) {
    workers.for_each_range(merges.examples * k, places, [&](int64_t begin, int64_t end) {
      for (int64_t example = begin / k; example * k < end; ++example) {
        const int64_t first = example * k;
        take_means<S>(merges, p, example, std::max<int64_t>(begin - first, 0),
                      std::min(end - first, k));
      }
    });
  });
}

}  // namespace jax_prune::cpu
