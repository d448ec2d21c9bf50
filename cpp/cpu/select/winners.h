// The last step of a top k: putting its winners in order.
#pragma once

#include <array>
#include <bit>
#include <span>
#include <utility>

#include "cpu/select/row.h"

namespace jax_prune::cpu {

// So many keys are ordered faster by comparing all pairs than by a sort.
constexpr int kFewKeys = 128;

// A radix sort, so equal keys keep their order. It takes only the digits in which keys can differ.
template <class Winner>
void sort_by_key(std::span<Winner> winners) {
  using Unsigned = std::make_unsigned_t<decltype(Winner::key)>;
  constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
  const auto [least, most] = std::ranges::minmax(winners, {}, &Winner::key);
  const Unsigned origin = least.key, range = most.key - origin;
  const auto memory = std::make_unique_for_overwrite<Winner[]>(winners.size());
  std::span<Winner> from = winners, to(memory.get(), winners.size());
  for (int shift = 0; shift < static_cast<int>(std::bit_width(range)); shift += kDigitBits) {
    const auto digit_of = [=](Winner winner) {
      return (winner.key - origin) >> shift & (kDigits - 1);
    };
    std::array<uint32_t, kDigits> starts = {};
    for (const Winner winner : from) ++starts[digit_of(winner)];
    for (uint32_t total = 0; uint32_t& start : starts) total += std::exchange(start, total);
    for (const Winner winner : from) to[starts[digit_of(winner)]++] = winner;
    std::swap(from, to);
  }
  if (from.data() != winners.data()) std::ranges::copy(from, winners.begin());
}

// Writes the results of a top k, from its winners in the order of their indices.
template <class Bits, class Winner>
void write_winners(const Selection& selection, int64_t number, Winner* winners, uint32_t count) {
  using Key = typename Row<Bits>::Key;
  const Results<Bits> results(selection, number);
  if (selection.goal == Goal::kTopByValue && count <= kFewKeys) {
    Key keys[kFewKeys + kKeyPadding], ranks[kFewKeys + kKeyPadding];
    for (uint32_t i = 0; i < count; ++i) keys[i] = winners[i].key;
    key_kernels<Key>().ranks(keys, count, ranks);
    for (uint32_t i = 0; i < count; ++i) results.put(ranks[i], winners[i].index);
  } else {
    if (selection.goal == Goal::kTopByValue) sort_by_key(std::span(winners, count));
    for (uint32_t place = 0; place < count; ++place) results.put(place, winners[place].index);
  }
  for (uint32_t place = count; place < selection.width(); ++place) results.fill(place);
}

}  // namespace jax_prune::cpu
