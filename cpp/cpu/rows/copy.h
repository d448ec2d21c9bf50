// The one row copy on a CPU: list each row's source, then copy in runs.
#pragma once

#include <cstring>
#include <memory>
#include <span>

#include "common/rows.h"
#include "cpu/common/workers.h"

namespace jax_prune::cpu {

// Beyond 2 KB, glibc's memcpy takes a string instruction. On AMD's Zen 3 that is over ten times
// slower if the target lies a few bytes further into its page than the source.
inline void copy_bytes(char* to, const char* from, int64_t bytes) {
  constexpr int64_t kLine = 64;
  if (bytes < kLine) return void(std::memcpy(to, from, bytes));
  const int64_t last = bytes - kLine;
  std::memcpy(to, from, kLine);
  for (int64_t at = kLine - reinterpret_cast<uintptr_t>(to) % kLine; at < last; at += kLine) {
    std::memcpy(to + at, from + at, kLine);
  }
  std::memcpy(to + last, from + last, kLine);
}

// The rows of one example.
class ExampleCopy {
 public:
  ExampleCopy(const RowCopy& copy, int64_t example)
      : itemsize_(copy.x.itemsize),
        row_bytes_(copy.rows.size[1] * itemsize_),
        from_stride_(copy.x.stride[0] * itemsize_),
        to_stride_(copy.rows.stride[0] * itemsize_),
        length_(copy.x.size[0]),
        from_(start_of(copy.x, example)),
        to_(start_of(copy.rows, example)),
        fill_(copy.fill ? start_of(copy.fill, example) : kZeros),
        marker_(reinterpret_cast<const char*>(copy.marker)) {}

  void run(const int32_t* sources, int64_t begin, int64_t end) const {
    if (row_bytes_ <= kNarrowBytes && has_short_runs(sources, begin, end)) {
      return copy_narrow<kNarrowBytes / 2>(sources, begin, end);
    }
    // Neighbours move together only where they lie end to end.
    const bool joins = from_stride_ == row_bytes_ && to_stride_ == row_bytes_;
    for (int64_t row = begin, next; row < end; row = next) {
      const int64_t source = sources[row];
      const bool exists = source >= 0 && source < length_;
      const int64_t last = !joins ? row + 1 : exists ? std::min(end, row + length_ - source) : end;
      for (next = row + 1; next < last && sources[next] == source + exists * (next - row);) ++next;
      char* to = to_ + row * to_stride_;
      const int64_t bytes = (next - row) * row_bytes_;
      if (exists) {
        copy_bytes(to, from_ + source * from_stride_, bytes);
      } else {
        repeat(source < 0 ? marker_ : fill_, to, bytes);
      }
    }
  }

 private:
  static constexpr char kZeros[16] = {};
  static constexpr int kNarrowBytes = 64, kShortRun = 8;

  // As the first rows suggest.
  static bool has_short_runs(const int32_t* sources, int64_t begin, int64_t end) {
    end = std::min(end, begin + 64 * kShortRun);
    int breaks = 0;
    for (int64_t row = begin + 1; row < end; ++row) {
      breaks += static_cast<uint32_t>(sources[row]) - sources[row - 1] > 1;
    }
    return breaks * kShortRun > end - begin;
  }

  // Takes no branch, as a wrong guess costs more than such a row. A row's two pieces may overlap.
  template <int kPiece>
  void copy_narrow(const int32_t* sources, int64_t begin, int64_t end) const {
    if constexpr (kPiece > 1) {
      if (row_bytes_ <= kPiece) return copy_narrow<kPiece / 2>(sources, begin, end);
    }
    char spare[2][kNarrowBytes];
    repeat(fill_, spare[0], row_bytes_);
    repeat(marker_, spare[1], row_bytes_);
    const ExampleCopy own = *this;  // which no store can change
    for (int64_t row = begin; row < end; ++row) {
      const int64_t source = sources[row], last = own.row_bytes_ - kPiece;
      const uintptr_t exists =
          -uintptr_t{static_cast<uint64_t>(source) < static_cast<uint64_t>(own.length_)};
      const auto in_x = reinterpret_cast<uintptr_t>(own.from_) + source * own.from_stride_;
      const auto in_spare = reinterpret_cast<uintptr_t>(spare[source < 0]);
      const auto* from = reinterpret_cast<const char*>((in_x & exists) | (in_spare & ~exists));
      char* to = own.to_ + row * own.to_stride_;
      std::memcpy(to, from, kPiece);
      std::memcpy(to + last, from + last, kPiece);
    }
  }

  static char* start_of(const Tensor& tensor, int64_t example) {
    return static_cast<char*>(tensor.data) + tensor.batch(example) * tensor.itemsize;
  }

  void repeat(const char* element, char* to, int64_t bytes) const {
    if (element == kZeros) {
      std::memset(to, 0, bytes);
      return;
    }
    std::memcpy(to, element, itemsize_);
    for (int64_t done = itemsize_; done < bytes; done *= 2) {
      std::memcpy(to + done, to, std::min(done, bytes - done));
    }
  }

  int64_t itemsize_, row_bytes_, from_stride_, to_stride_, length_;
  const char* from_;
  char* to_;
  const char *fill_, *marker_;
};

// `find(example, sources)` lists take_rows' index for each of an example's rows.
template <class Find>
void copy_rows(const RowCopy& copy, const Workers& workers, Find find) {
  // Less is not worth another thread. Finding a row takes as long as copying so many bytes.
  constexpr int64_t kTaskBytes = 1 << 19, kSearchBytes = 32;
  const int64_t count = copy.rows.size[0], rows = copy.examples * count;
  const int64_t row_bytes = copy.rows.size[1] * copy.x.itemsize;
  const auto sources = std::make_unique_for_overwrite<int32_t[]>(rows);
  const int64_t examples_in_task = ceil_div(kTaskBytes / kSearchBytes, count + 1);
  workers.for_each_range(copy.examples, examples_in_task, [&](int64_t begin, int64_t end) {
    for (int64_t example = begin; example < end; ++example) {
      find(example, std::span(sources.get() + example * count, count));
    }
  });
  if (row_bytes == 0) return;
  workers.for_each_range(rows, ceil_div(kTaskBytes, row_bytes + kSearchBytes),
                         [&](int64_t begin, int64_t end) {
                           for (int64_t example = begin / count; example * count < end; ++example) {
                             const int64_t first = example * count;
                             ExampleCopy(copy, example)
                                 .run(sources.get() + first, std::max<int64_t>(begin - first, 0),
                                      std::min(end - first, count));
                           }
                         });
}

}  // namespace jax_prune::cpu
