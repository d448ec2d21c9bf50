// What the rank kernels share. The items of all examples with one kernel form a list, and a block
// takes those of one own rank from it, so that they share their weights.
#pragma once

#include "cuda/rank/rank_attention.h"

namespace jax_prune::cuda {

// A BatchMap in multiples of `unit`, for numbers and results below 2^31. It takes a tenth of the
// code.
class BatchMap32 {
 public:
  BatchMap32() = default;
  explicit BatchMap32(const BatchMap& map, int64_t unit = 1) : last_(map.last) {
    for (int a = 0; a <= last_; ++a) {
      axes_[a] = {Divisor(map.axes[a].size),
                  static_cast<uint32_t>(map.axes[a].stride / std::max<int64_t>(unit, 1))};
    }
    slowest_stride_ = axes_[last_].stride;
  }

  HOST_DEVICE uint32_t operator()(uint32_t number) const {
    uint32_t offset = 0;
    NO_UNROLL for (int a = 0; a < last_; ++a) {
      offset += number % axes_[a].size * axes_[a].stride;
      number = number / axes_[a].size;
    }
    return offset + number * slowest_stride_;
  }

 private:
  int last_ = 0;
  uint32_t slowest_stride_ = 0;
  struct {
    Divisor size;
    uint32_t stride;
  } axes_[BatchMap::kMaxAxes] = {};
};

// The rows of all examples as one matrix.
struct StackedRows {
  char* data = nullptr;
  uint32_t width = 0;
  BatchMap32 first;  // an example's first row

  StackedRows() = default;
  explicit StackedRows(const Tensor& tensor)
      : data(static_cast<char*>(tensor.data)), width(tensor.size[1]), first(tensor.batch, width) {}
};

// The kernels of all examples, or their gradients.
struct Kernels {
  void* data = nullptr;
  int64_t pair_size = 0, size = 0;
  BatchMap32 number;

  Kernels() = default;
  explicit Kernels(const Tensor& tensor)
      : data(tensor.data),
        pair_size(tensor.size[2]),
        size(tensor.size[0] * tensor.size[1] * pair_size),
        number(tensor.batch, size) {}

  template <class T>
  HOST_DEVICE T* of(uint32_t example) const {
    return static_cast<T*>(data) + number(example) * size;
  }
};

struct Lists {
  int64_t count;
  BatchMap32 first_example, member_offset;
};

// Places in a list. Rank 0 stands for the items that have none, or a bad pair.
struct alignas(16) Span {
  uint32_t rank, begin, end;
};

// Lists in the order of own ranks. Without them, each block groups a window of its list itself.
struct SortedLists {
  uint32_t* items = nullptr;  // [lists, length]
  uint32_t* ends = nullptr;   // [lists, ranks + 1]
  Span* tiles = nullptr;      // [lists, tile_count], roughly in the order of their first items
  uint32_t tile_count = 0;
  // [lists], for gradients: whether every pair is mutual, as in the tables of `rank_offsets`. Rank
  // u then stands in slot u - 1, and an item is seen by exactly those that it sees.
  uint32_t* are_mutual = nullptr;
};

// For so many places and classes of own ranks, a block can group a window.
constexpr int kMaxWindow = 1024, kMaxGroupedClasses = 32;

// The most tiles that so many places can make.
HOST_DEVICE int64_t most_tiles(int64_t places, int64_t classes, int tile_size) {
  return (places + classes * (tile_size - 1)) / tile_size;
}

// An item's number is example * items + row.
struct RankTask {
  DType dtype;
  bool full_precision;
  uint32_t ranks;
  Divisor items;
  StackedRows table, x, out;  // `out` may be its cotangent
  Kernels kernels;
  Lists lists;
  uint32_t length;  // of a list
  int tile_size;
  int splits;       // so many blocks share the steps of a tile, which must then be small
  uint32_t window;  // the places that a block groups; just one tile needs no grouping
  SortedLists sorted;
};

// Sets `task.sorted`, unless there are very many ranks or `scratch` has too little to give.
void sort_items(RankTask& task, bool checks_pairs, Scratch& scratch, cudaStream_t stream);

// These two take each example alone, with offsets of 32 bits. The first needs few ranks, and the
// second few pairs in an example and a gradient of the kernel for each.
constexpr int kMaxFewRanks = 32, kMaxFewPairs = 4096;
void mix_few_items(const RankTask& task, int64_t examples, cudaStream_t stream);
void differentiate_few_items(const RankTask& task, int64_t examples, const Tensor& d_x,
                             const Tensor& d_kernel, cudaStream_t stream);

void mix_neighbours(const RankTask& task, cudaStream_t stream);

// `d_x_sums` is `d_x` in the type of sums. Either gradient may be absent.
void sum_gradients(const RankTask& task, const Tensor& d_x, void* d_x_sums, const Tensor& d_kernel,
                   Scratch scratch, cudaStream_t stream);

}  // namespace jax_prune::cuda
