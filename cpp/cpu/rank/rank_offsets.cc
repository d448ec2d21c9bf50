// Finds each item's page in a hash table, where its first item stands for it.
#include <vector>

#include "cpu/rank/rank_attention.h"

namespace jax_prune::cpu {
namespace {

constexpr int32_t kAbsent = -1;

// Fills the row of each page's first item, and then copies that to the others.
template <class Id>
void build_table(const Id* page_ids, const int32_t* ranks, int64_t items, int64_t max_rank,
                 int32_t* table) {
  const int64_t width = 2 * max_rank + 1;
  std::vector<int32_t> leaders(2 * items, kAbsent);
  std::fill_n(table, items * width, kAbsent);
  for (int32_t item = 0; item < items; ++item) {
    const int32_t rank = ranks[item];
    if (rank < 1 || rank > max_rank) continue;
    uint64_t place = hash_page(page_ids[item]) * leaders.size() >> 32;
    while (leaders[place] != kAbsent && page_ids[leaders[place]] != page_ids[item]) {
      if (++place == leaders.size()) place = 0;
    }
    if (leaders[place] == kAbsent) leaders[place] = item;
    int32_t* pair = table + leaders[place] * width + 2 * int64_t{rank} - 1;
    pair[0] = rank, pair[1] = item;
    table[item * width] = leaders[place];
  }
  for (int32_t item = 0; item < items; ++item) {
    int32_t* row = table + item * width;
    if (row[0] == kAbsent) continue;
    if (row[0] != item) std::copy_n(table + row[0] * width, width, row);
    row[0] = ranks[item];
  }
}

}  // namespace

void rank_offsets(const RankOffsets& p) {
  require(p.ranks.size[0] <= INT32_MAX, "too many items");
  visit_width(p.page_ids.itemsize, [&]<class Id>(Id) {
    for (int64_t example = 0; example < p.examples; ++example) {
      build_table(p.page_ids.example<Id>(example), p.ranks.example<int32_t>(example),
                  p.ranks.size[0], p.max_rank(), p.table.example<int32_t>(example));
    }
  });
}

}  // namespace jax_prune::cpu
