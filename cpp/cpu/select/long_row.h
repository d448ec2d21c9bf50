// A row too long for the cache. A sample brackets the rank, and one pass over the row's pieces
// counts what lies outside and keeps what lies inside. The counts also tell which piece holds a
// tie.
#pragma once

#include <cmath>

#include "common/sampling.h"
#include "cpu/common/workers.h"
#include "cpu/select/winners.h"

namespace jax_prune::cpu {

template <class Bits>
class LongRow {
 public:
  LongRow(const Selection& selection, int64_t number, const Workers& workers)
      : selection_(selection),
        number_(number),
        workers_(workers),
        row_(selection, number),
        pieces_(ceil_div(int64_t{selection.length}, kPieceLength)) {}

  void select() {
    const Wanted wanted = selection_.wanted(number_);
    const bool few_lie_before_high = choose_bracket(wanted.pivot);
    if (selection_.is_top_k() && few_lie_before_high && write_top_k_before_high()) return;
    sift();
    if (census_.has(0)) {
      // If the sample misled, the side that it missed becomes the bracket.
      const int64_t pivot = std::min<int64_t>(wanted.pivot, census_.valid - 1);
      const int64_t last = std::min<int64_t>(wanted.last, census_.valid - 1);
      const bool misses_low = pivot < counts_.below_low, misses_high = last >= counts_.up_to_high;
      if (misses_low) low_ = Row<Bits>::kLeast;
      if (misses_high) high_ = Row<Bits>::kGreatest;
      if (misses_low || misses_high) sift();
    }
    if (selection_.is_top_k()) return write_top_k();
    const Results<Bits> results(selection_, number_);
    for (uint32_t place = 0; place < selection_.width(); ++place) {
      const int64_t rank = int64_t{wanted.pivot} + place;
      census_.has(rank) ? results.put(place, index_of(rank)) : results.fill(place);
    }
  }

 private:
  using Key = typename Row<Bits>::Key;
  using Winner = typename Row<Bits>::Winner;
  static constexpr int64_t kPieceLength = 16 * kChunk;

  struct Piece {
    Census census;
    BracketCounts counts;
    std::vector<Key> inside;  // with padding

    int64_t inside_count() const { return inside.size() - kKeyPadding; }
  };

  // How many of a piece's keys are less than a given one, and equal to it.
  struct Share {
    int64_t less, ties;
  };

  // Calls `visit(first, count, keys)` for each chunk of a piece, until it returns false.
  template <class Visitor>
  void for_each_chunk(int64_t piece, Census& census, Visitor visit) const {
    Key keys[kChunk + kKeyPadding];
    const int64_t end = std::min<int64_t>((piece + 1) * kPieceLength, selection_.length);
    for (int64_t first = piece * kPieceLength; first < end; first += kChunk) {
      const int count = std::min<int64_t>(kChunk, end - first);
      row_.read(first, count, keys, census);
      if (!visit(first, count, keys)) return;
    }
  }

  // Returns whether a small share of the row lies before `high_`, and likely the rank with it.
  bool choose_bracket(int64_t rank) {
    const int64_t length = selection_.length;
    const int samples = std::pow(length, 2. / 3) / 4;
    const auto keys = make_keys<Key>(samples), spare = make_keys<Key>(samples),
               other = make_keys<Key>(samples);
    for (int first = 0; first < samples; first += kChunk) {
      const int count = std::min(kChunk, samples - first);
      const auto position_of = [&](int i) { return sample_position(first + i, length) / samples; };
      row_.gather(count, position_of, &keys[first]);
      for (int i = 0; selection_.where && i < count; ++i) {
        if (!row_.allows(position_of(i))) keys[first + i] = Row<Bits>::kGreatest;
      }
    }
    const SampleWindow window(samples, std::min(1.f, 1.f * rank / length),
                              selection_.sample_margin);
    const auto sample_at = [&](float place) -> RankedKey<Key> {
      if (place < 0) return {Row<Bits>::kLeast, 0};
      if (place >= samples) return {Row<Bits>::kGreatest, samples};
      return kernels_.find_rank(keys.get(), samples, place, spare.get(), other.get());
    };
    const RankedKey<Key> high = sample_at(std::ceil(window.high));
    low_ = sample_at(std::floor(window.low)).key;
    high_ = high.key;
    constexpr int kSmallShare = 16;
    return high.less * kSmallShare <= samples && 2 * (high.less - 1) * length >= 3 * rank * samples;
  }

  void sift() {
    workers_.for_each(pieces_.size(), [&](int64_t number) {
      Piece piece;
      Key inside[kChunk + kKeyPadding];
      for_each_chunk(number, piece.census, [&](int64_t, int count, const Key* keys) {
        Key* end = kernels_.sift(keys, count, low_, high_, piece.counts, inside);
        piece.inside.insert(piece.inside.end(), inside, end);
        return true;
      });
      piece.inside.resize(piece.inside.size() + kKeyPadding);
      pieces_[number] = std::move(piece);
    });
    census_ = {};
    counts_ = {};
    for (const Piece& piece : pieces_) {
      census_ = {census_.valid + piece.census.valid, census_.holds_nan || piece.census.holds_nan};
      counts_.below_low += piece.counts.below_low;
      counts_.up_to_low += piece.counts.up_to_low;
      counts_.below_high += piece.counts.below_high;
      counts_.up_to_high += piece.counts.up_to_high;
    }
  }

  RankedKey<Key> find_rank(int64_t rank) const {
    if (rank < counts_.up_to_low) return {low_, counts_.below_low};
    if (rank >= counts_.below_high) return {high_, counts_.below_high};
    const int64_t count = counts_.below_high - counts_.up_to_low;
    const auto keys = make_keys<Key>(count), spare = make_keys<Key>(count);
    Key* end = keys.get();
    for (const Piece& piece : pieces_)
      end = std::copy_n(piece.inside.data(), piece.inside_count(), end);
    const auto found =
        kernels_.find_rank(keys.get(), count, rank - counts_.up_to_low, keys.get(), spare.get());
    return {found.key, counts_.up_to_low + found.less};
  }

  Share share_of(const Piece& piece, Key key) const {
    const BracketCounts& counts = piece.counts;
    if (key == low_) return {counts.below_low, counts.up_to_low - counts.below_low};
    if (key == high_) return {counts.below_high, counts.up_to_high - counts.below_high};
    BracketCounts around;
    Key nothing[kKeyPadding];
    kernels_.sift(piece.inside.data(), piece.inside_count(), key, key, around, nothing);
    return {counts.up_to_low + around.below_low, around.up_to_low - around.below_low};
  }

  // The ties of a piece, less those that only stand for what `where` excludes.
  Share valid_share_of(const Piece& piece, Key key) const {
    const Share share = share_of(piece, key);
    return {share.less, std::min(share.ties, piece.census.valid - share.less)};
  }

  int64_t index_of(int64_t rank) const {
    const RankedKey<Key> found = find_rank(rank);
    int64_t ties = rank - found.less, piece = 0, index = -1;
    for (int64_t here; (here = valid_share_of(pieces_[piece], found.key).ties) <= ties; ++piece) {
      ties -= here;
    }
    Census ignored;
    for_each_chunk(piece, ignored, [&](int64_t first, int count, const Key* keys) {
      return (index = row_.find_tie(first, count, keys, found.key, ties)) < 0;
    });
    return index;
  }

  // Takes one pass in place of two. Returns false if there are too few such elements.
  bool write_top_k_before_high() const {
    std::vector<std::vector<Winner>> by_piece(pieces_.size());
    workers_.for_each(pieces_.size(), [&](int64_t piece) {
      Winner found[kChunk];
      Census ignored;
      for_each_chunk(piece, ignored, [&](int64_t first, int count, const Key* keys) {
        int64_t ties = 0;
        Winner* end = row_.collect(first, count, keys, high_, ties, found);
        by_piece[piece].insert(by_piece[piece].end(), found, end);
        return true;
      });
    });
    std::vector<Winner> all;
    for (const auto& some : by_piece) all.insert(all.end(), some.begin(), some.end());
    if (std::ssize(all) < selection_.k) return false;

    const auto keys = make_keys<Key>(all.size()), spare = make_keys<Key>(all.size());
    std::ranges::transform(all, keys.get(), &Winner::key);
    const RankedKey<Key> last =
        kernels_.find_rank(keys.get(), all.size(), selection_.k - 1, keys.get(), spare.get());
    int64_t ties = selection_.k - last.less;
    Winner* end = all.data();
    for (const Winner winner : all) {
      if (winner.key < last.key || (winner.key == last.key && ties-- > 0)) *end++ = winner;
    }
    write_winners<Bits>(selection_, number_, all.data(), selection_.k);
    return true;
  }

  void write_top_k() const {
    std::vector<Winner> winners(std::min<int64_t>(selection_.k, census_.valid));
    if (!winners.empty()) {
      const RankedKey<Key> last = find_rank(winners.size() - 1);
      std::vector<int64_t> starts = {0}, ties;
      int64_t ties_left = winners.size() - last.less;
      for (const Piece& piece : pieces_) {
        const Share share = valid_share_of(piece, last.key);
        ties.push_back(std::min(share.ties, ties_left));
        ties_left -= ties.back();
        starts.push_back(starts.back() + share.less + ties.back());
      }
      workers_.for_each(pieces_.size(), [&](int64_t piece) {
        Winner *to = winners.data() + starts[piece], *end = winners.data() + starts[piece + 1];
        if (to == end) return;
        Census ignored;
        for_each_chunk(piece, ignored, [&](int64_t first, int count, const Key* keys) {
          return (to = row_.collect(first, count, keys, last.key, ties[piece], to)) < end;
        });
      });
    }
    write_winners<Bits>(selection_, number_, winners.data(), winners.size());
  }

  const Selection& selection_;
  const int64_t number_;
  const Workers& workers_;
  const KeyKernels<Key>& kernels_ = key_kernels<Key>();
  const Row<Bits> row_;
  std::vector<Piece> pieces_;
  Key low_, high_;
  Census census_;
  BracketCounts counts_;
};

}  // namespace jax_prune::cpu
