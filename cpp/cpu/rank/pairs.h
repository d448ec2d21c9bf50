// The pairs of the examples that share a kernel, in the orders in which threads take them.
#pragma once

#include <numeric>
#include <span>
#include <vector>

#include "common/ranking.h"

namespace jax_prune::cpu {

// Items are numbered through the examples of a list. `matrix` numbers the two ranks.
struct Pair {
  uint32_t item, neighbour, matrix;
};

struct PairList {
  std::vector<Pair> pairs;
  std::vector<uint32_t> bad_items;  // which have no pairs

  PairList(const RankAttention& p, const Groups& lists, int64_t list) {
    const int64_t items = p.x.size[0], ranks = p.kernel.size[0];
    pairs.reserve(lists.members * items * ranks);
    for (int64_t member = 0; member < lists.members; ++member) {
      const int32_t* entries = p.rank_offset.example<int32_t>(lists.example(list, member));
      const uint32_t first = member * items;
      for (uint32_t item = first; item < first + items; ++item, entries += 2 * ranks + 1) {
        const size_t before = pairs.size();
        for (int64_t slot = 0; entries[0] >= 1 && slot < ranks; ++slot) {
          const int32_t own = entries[0], rank = entries[1 + 2 * slot], row = entries[2 + 2 * slot];
          if (rank < 1) continue;
          if (own > ranks || rank > ranks || row < 0 || row >= items) {
            pairs.resize(before);
            bad_items.push_back(item);
            break;
          }
          pairs.push_back({item, first + row, static_cast<uint32_t>((own - 1) * ranks + rank - 1)});
        }
      }
    }
  }
};

// A stable counting sort.
template <class T>
class Buckets {
 public:
  template <class KeyOf>
  Buckets(std::span<const T> values, int64_t count, KeyOf key_of)
      : starts_(count + 2), sorted_(values.size()) {
    for (const T& value : values) ++starts_[key_of(value) + 2];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (const T& value : values) sorted_[starts_[key_of(value) + 1]++] = value;
  }

  std::span<const T> operator[](int64_t key) const {
    return {sorted_.data() + starts_[key], sorted_.data() + starts_[key + 1]};
  }

 private:
  std::vector<int64_t> starts_;
  std::vector<T> sorted_;
};

}  // namespace jax_prune::cpu
