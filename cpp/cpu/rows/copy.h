// The one row copy on a CPU: list each row's source, then copy in runs.
#pragma once

#include <cstring>
#include <memory>
#include <span>

#include "common/rows.h"
#include "cpu/common/workers.h"

namespace jax_prune::cpu {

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
        std::memcpy(to, from_ + source * from_stride_, bytes);
      } else {
        repeat(source < 0 ? marker_ : fill_, to, bytes);
      }
    }
  }

 private:
  static constexpr char kZeros[16] = {};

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
