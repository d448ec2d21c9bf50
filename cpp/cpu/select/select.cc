// Selection on a CPU: find the key of the rank, then the positions that have it.
#include "cpu/select/select.h"

#include "cpu/select/long_row.h"

namespace jax_prune::cpu {
namespace {

// Up to this length a row's keys stay in the cache, and are all converted at once.
constexpr int kMaxShortLength = 16384;
// Up to this one, ranking every key is faster still.
constexpr int kMaxTinyLength = 24, kMaxTinyLengthIfMasked = 12;
// Less work than this is not worth handing to another thread.
constexpr int64_t kTaskElements = 1 << 16;

// Selects from short rows, one after the other, in the same buffers.
template <class Bits>
class ShortRows {
 public:
  explicit ShortRows(const Selection& selection)
      : selection_(selection),
        length_(selection.length),
        memory_(make_keys<Key>(3 * (length_ + kKeyPadding))),
        keys_(memory_.get()),
        winners_(selection.is_top_k() ? selection.k : 0) {}

  void select(int64_t first_row, int64_t end_row) {
    const int64_t stride = selection_.x.stride[0];
    if (stride <= 1) {
      for (int64_t number = first_row; number < end_row; ++number) select_row(number, nullptr);
      return;
    }
    // The columns of a matrix share cache lines, so several are copied out at once.
    constexpr int kColumns = 16;
    const int64_t pitch = length_ + kColumns;  // no power of two, whose rows would evict each other
    const std::unique_ptr<Bits[]> copies(new Bits[kColumns * pitch]);
    for (int64_t first = first_row; first < end_row; first += kColumns) {
      const int columns = std::min<int64_t>(kColumns, end_row - first);
      const Bits* starts[kColumns];
      for (int c = 0; c < columns; ++c) starts[c] = selection_.x.example<Bits>(first + c);
      for (int64_t i = 0; i < length_; ++i) {
        for (int c = 0; c < columns; ++c) copies[c * pitch + i] = starts[c][i * stride];
      }
      for (int c = 0; c < columns; ++c) select_row(first + c, &copies[c * pitch]);
    }
  }

 private:
  using Key = typename Row<Bits>::Key;

  int chunk_at(int first) const { return std::min(kChunk, length_ - first); }

  RankedKey<Key> find_rank(int64_t rank) const {
    Key* spare = keys_ + length_ + kKeyPadding;
    return kernels_.find_rank(keys_, length_, rank, spare, spare + length_ + kKeyPadding);
  }

  // The index of the element with `key` that has `ties` others before it, or -1.
  int64_t find_tie(const Row<Bits>& row, Key key, int64_t ties) const {
    int64_t index = -1;
    for (int first = 0; first < length_ && index < 0; first += kChunk) {
      index = row.find_tie(first, chunk_at(first), keys_ + first, key, ties);
    }
    return index;
  }

  void select_row(int64_t number, const Bits* copy) {
    const Row<Bits> row(selection_, number, copy);
    Census census;
    for (int first = 0; first < length_; first += kChunk) {
      row.read(first, chunk_at(first), keys_ + first, census);
    }
    selection_.is_top_k() ? write_top_k(row, number, census) : write_ranks(row, number, census);
  }

  void write_top_k(const Row<Bits>& row, int64_t number, const Census& census) {
    const int64_t count = std::min<int64_t>(selection_.k, census.valid);
    if (count > 0) {
      const RankedKey<Key> last = find_rank(count - 1);
      int64_t ties = count - last.less;
      auto* to = winners_.data();
      for (int first = 0; first < length_; first += kChunk) {
        to = row.collect(first, chunk_at(first), keys_ + first, last.key, ties, to);
      }
    }
    write_winners<Bits>(selection_, number, winners_.data(), count);
  }

  void write_ranks(const Row<Bits>& row, int64_t number, const Census& census) const {
    const Results<Bits> results(selection_, number);
    const int64_t rank = selection_.wanted(number).pivot;
    uint32_t place = 0;
    if (census.has(rank)) {
      const RankedKey<Key> found = find_rank(rank);
      results.put(place++, find_tie(row, found.key, rank - found.less));
      if (selection_.goal == Goal::kRankAndNext && census.has(rank + 1)) {
        int64_t next = find_tie(row, found.key, rank + 1 - found.less);
        if (next < 0) next = find_tie(row, kernels_.least_above(keys_, length_, found.key), 0);
        results.put(place++, next);
      }
    }
    for (; place < selection_.width(); ++place) results.fill(place);
  }

  const Selection& selection_;
  const KeyKernels<Key>& kernels_ = key_kernels<Key>();
  const int length_;
  const std::unique_ptr<Key[]> memory_;  // the keys, and two spare arrays
  Key* const keys_;
  std::vector<typename Row<Bits>::Winner> winners_;
};

// Puts each row in order, with a lane for each row.
template <class Bits>
void select_tiny_rows(const Selection& selection, int64_t first_row, int64_t end_row) {
  using Key = typename Row<Bits>::Key;
  const KeyKernels<Key>& kernels = key_kernels<Key>();
  const int64_t length = selection.length, stride = selection.x.stride[0];
  Bits elements[kMaxTinyLength][kTableColumns] = {};
  Key keys[kMaxTinyLength][kTableColumns], ranks[kMaxTinyLength][kTableColumns];
  for (int64_t first = first_row; first < end_row; first += kTableColumns) {
    const int rows = std::min<int64_t>(kTableColumns, end_row - first);
    for (int row = 0; row < rows; ++row) {
      const Bits* x = selection.x.example<Bits>(first + row);
      for (int i = 0; i < length; ++i) elements[i][row] = x[i * stride];
    }
    kernels.to_keys(elements, length * kTableColumns, selection.x.dtype, sizeof(Bits),
                    selection.largest, reinterpret_cast<Key*>(keys));
    kernels.ranks_in_columns(keys, length, ranks);
    for (int row = 0; row < rows; ++row) {
      uint32_t order[kMaxTinyLength];
      for (int i = 0; i < length; ++i) order[ranks[i][row]] = i;
      int valid = selection.where ? Row<Bits>(selection, first + row).filter(order) : length;
      if (selection.is_spoilt_by_nan() && valid &&
          keys[order[valid - 1]][row] == Row<Bits>::kGreatest) {
        valid = 0;
      }
      const Results<Bits> results(selection, first + row);
      int64_t rank = selection.wanted(first + row).first;
      for (uint32_t place = 0; place < selection.width(); ++place, ++rank) {
        rank < valid ? results.put(place, order[rank]) : results.fill(place);
      }
    }
  }
}

bool has_tiny_rows(const Selection& selection) {
  const int most = selection.where ? kMaxTinyLengthIfMasked : kMaxTinyLength;
  return selection.length > 0 && selection.length <= most && selection.goal != Goal::kTopByIndex;
}

}  // namespace

void select(const Selection& selection, const Workers& workers) {
  if (selection.width() == 0) return;
  visit_width(selection.x.itemsize, [&](auto bits) {
    using Bits = decltype(bits);
    if (selection.length <= kMaxShortLength) {
      const int64_t task_rows = round_up(ceil_div(kTaskElements, selection.length + 32),
                                         selection.x.stride[0] > 1 ? 16 : 1);
      workers.for_each_range(selection.rows, task_rows, [&](int64_t first, int64_t end) {
        has_tiny_rows(selection) ? select_tiny_rows<Bits>(selection, first, end)
                                 : ShortRows<Bits>(selection).select(first, end);
      });
      return;
    }
    // Threads share a row only if there are too few rows to go round.
    const Workers alone;
    const Workers& for_each_row = selection.rows < 2 * workers.count ? workers : alone;
    workers.for_each(selection.rows, [&](int64_t number) {
      LongRow<Bits>(selection, number, for_each_row).select();
    });
  });
}

}  // namespace jax_prune::cpu
