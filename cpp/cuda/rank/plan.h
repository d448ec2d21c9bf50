// What the rank kernels share. The items of all examples with one kernel form a list, and a block
// takes those of one own rank from it, so that they share their weights.
#pragma once

#include "cuda/rank/rank_attention.h"

namespace jax_prune::cuda {

// The rows of all examples as one matrix.
struct Rows {
  char* data = nullptr;
  uint32_t width = 0;
  BatchMap first;  // an example's first row

  Rows() = default;
  explicit Rows(const Tensor& tensor)
      : data(static_cast<char*>(tensor.data)), width(tensor.size[1]), first(tensor.batch) {
    for (BatchMap::Axis& axis : first.axes) axis.stride /= std::max<int64_t>(width, 1);
  }
};

// Places in a list. Rank 0 stands for the items that have none, or a bad pair.
struct alignas(16) Span {
  uint32_t rank, begin, end;
};

// Lists in the order of own ranks. Without them, a block passes over the items of other ranks.
struct SortedLists {
  uint32_t* items = nullptr;  // [lists, length]
  uint32_t* ends = nullptr;   // [lists, ranks + 1]
  Span* tiles = nullptr;      // [lists, tile_count], roughly in the order of their first items
  uint32_t tile_count = 0;
  // [lists], for gradients: whether every pair is mutual, as in the tables of `rank_offsets`. Rank
  // u then stands in slot u - 1, and an item is seen by exactly those that it sees.
  uint32_t* are_mutual = nullptr;
};

// An item's number is example * items + row.
struct RankTask {
  DType dtype;
  bool full_precision;
  uint32_t ranks;
  Divisor items;
  Rows table, x, out;  // `out` may be its cotangent
  Tensor kernel;
  Groups lists;
  uint32_t length;  // of a list
  int tile_size;
  SortedLists sorted;
};

// Sets `task.sorted`, unless there are very many ranks or `scratch` has too little to give.
void sort_items(RankTask& task, bool checks_pairs, Scratch& scratch, cudaStream_t stream);

void mix_neighbours(const RankTask& task, cudaStream_t stream);

// `d_x_sums` is `d_x` in the type of sums. Either gradient may be absent.
void sum_gradients(const RankTask& task, const Tensor& d_x, void* d_x_sums, const Tensor& d_kernel,
                   Scratch scratch, cudaStream_t stream);

}  // namespace jax_prune::cuda
