// Rank attention as gathered products. A block picks the items of one own rank, so that they share
// their weights, and gathers their neighbours' rows straight into the tiles.
#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "cuda/common/partial_sums.cuh"
#include "cuda/common/tile_product.cuh"
#include "cuda/rank/rank_attention.h"

namespace jax_prune::cuda {
namespace {

// One item's row of the table.
class Item {
 public:
  __device__ Item(const RankAttention& p, int64_t example, int64_t item)
      : p_(p),
        ranks_(p.kernel.size[0]),
        row_(p.rank_offset.example<int32_t>(example) + item * (2 * ranks_ + 1)) {}

  __device__ int own_rank() const { return row_[0]; }

  // Whether a pair that counts names a rank or a row that does not exist.
  __device__ bool is_bad() const {
    bool bad = false;
    for (int slot = 0; slot < ranks_; ++slot) {
      const int rank = row_[1 + 2 * slot];
      const uint32_t row = row_[2 + 2 * slot];
      bad |= rank >= 1 && (own_rank() > ranks_ || rank > ranks_ || row >= p_.x.size[0]);
    }
    return own_rank() >= 1 && bad;
  }

  // The row of the next neighbour of `rank` from `slot` on, or -1. Moves `slot` past it.
  __device__ int32_t next_neighbour(int rank, int& slot) const {
    while (slot < ranks_) {
      if (row_[1 + 2 * slot++] == rank) return row_[2 * slot];
    }
    return -1;
  }

 private:
  const RankAttention& p_;
  int ranks_;
  const int32_t* row_;
};

// This thread's place among the threads that pass true, in the order of threads; and their number.
__device__ int place_among(bool passes, int& count) {
  using Scan = cub::BlockScan<int, kTileThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  int place;
  __syncthreads();
  Scan(storage).ExclusiveSum(int{passes}, place, count);
  return place;
}

template <class T>
__device__ const T* weights_of(const RankAttention& p, int64_t example, int own_rank, int rank) {
  const int64_t block = (own_rank - 1) * p.kernel.size[0] + rank - 1;
  return p.kernel.example<T>(example) + block * p.kernel.size[2];
}

// product += left * right over `terms`. The loads of each step overlap the step before it.
template <class Product, class Left, class Right, class LoadLeft, class LoadRight>
__device__ void multiply(Product& product, Left& left, Right& right, int64_t terms,
                         LoadLeft load_left, LoadRight load_right) {
  auto left_part = load_left(0);
  auto right_part = load_right(0);
  for (int64_t done = 0; done < terms; done += kTileDepth) {
    left_part.store(left);
    right_part.store(right);
    __syncthreads();
    if (done + kTileDepth < terms) {
      left_part = load_left(done + kTileDepth);
      right_part = load_right(done + kTileDepth);
    }
    product.add(left, right);
    __syncthreads();
  }
}

constexpr int kMaxChunk = 1024;

// Blocks of the forward pass and of x's gradient: a band of columns, an own rank, a chunk of items.
struct Chunks {
  uint32_t bands, ranks, count;
  int size;

  Chunks(const RankAttention& p, int64_t columns)
      : bands(ceil_div(columns, kTileSize)), ranks(std::max<int64_t>(p.kernel.size[0], 1)) {
    // A small input takes about one tile for each block; a large one fills its tiles better.
    const int64_t blocks_per_item = p.examples * bands * ranks;
    const int64_t filling = p.x.size[0] * blocks_per_item / (8 * multiprocessors());
    size = std::clamp<int64_t>(filling / kTileThreads * kTileThreads, kTileThreads, kMaxChunk);
    count = ceil_div(p.x.size[0], size);
  }

  Grid grid(const RankAttention& p) const {
    return {p.examples * count * ranks * bands, kTileThreads};
  }
};

// The sound items of one block.
struct Bucket {
  int64_t example, first_column;
  int own_rank, count = 0;
  int32_t* items;

  // One block for each chunk and band also calls `skipped(item, is_bad)` for the items of no
  // bucket.
  template <class Skipped>
  __device__ Bucket(const RankAttention& p, const Chunks& chunks, Skipped skipped) {
    __shared__ int32_t shared_items[kMaxChunk];
    items = shared_items;
    const uint32_t rest = blockIdx.x / chunks.bands / chunks.ranks;
    first_column = int64_t{blockIdx.x % chunks.bands} * kTileSize;
    own_rank = blockIdx.x / chunks.bands % chunks.ranks + 1;
    example = rest / chunks.count;
    const int64_t first = int64_t{rest % chunks.count} * chunks.size;
    const int64_t end = min(first + chunks.size, p.x.size[0]);
    for (int64_t number = first + threadIdx.x; number - threadIdx.x < end; number += kTileThreads) {
      bool belongs = false;
      if (number < end) {
        const Item item(p, example, number);
        const bool is_ranked = item.own_rank() >= 1 && item.own_rank() <= p.kernel.size[0];
        if (own_rank == (is_ranked ? item.own_rank() : 1)) {
          const bool is_bad = item.is_bad();
          belongs = is_ranked && !is_bad;
          if (!belongs) skipped(number, is_bad, *this);
        }
      }
      int added;
      const int place = place_among(belongs, added);
      if (belongs) items[count + place] = number;
      count += added;
    }
    __syncthreads();
  }

  // Calls `use(rank, neighbours)` until each item of the tile from `first` on has shown all its
  // neighbours. A rank that the whole tile lacks costs nothing, and a repeated one comes again.
  template <class Use>
  __device__ void for_each_layer(const RankAttention& p, int first, Use use) const {
    __shared__ int32_t neighbours[kTileSize];
    const bool has_item = threadIdx.x < kTileSize && first + threadIdx.x < count;
    const Item item(p, example, has_item ? items[first + threadIdx.x] : 0);
    for (int rank = 1; rank <= p.kernel.size[0]; ++rank) {
      for (int slot = 0;;) {
        const int32_t neighbour = has_item ? item.next_neighbour(rank, slot) : -1;
        if (!__syncthreads_or(neighbour >= 0)) break;
        if (threadIdx.x < kTileSize) neighbours[threadIdx.x] = neighbour;
        __syncthreads();
        use(rank, neighbours);
      }
    }
  }
};

template <class T>
__device__ const T* row_or_null(const T* matrix, int64_t row, int64_t width, bool exists) {
  return exists ? matrix + row * width : nullptr;
}

template <class T, bool kTensorCores>
__global__ void __launch_bounds__(kTileThreads)
    mix_neighbours(const __grid_constant__ RankAttention p, const __grid_constant__ Tensor results,
                   Chunks chunks) {
  using Rows = Factor<Sum<T>, true>;
  using Weights = Factor<Sum<T>, false>;
  __shared__ Rows rows;
  __shared__ Weights weights;
  const int64_t features = p.x.size[1];
  const Bucket bucket(p, chunks, [&](int64_t item, bool is_bad, const Bucket& own) {
    T* row = results.example<T>(own.example) + item * p.outputs;
    for (int64_t c = own.first_column; c < min(own.first_column + kTileSize, p.outputs); ++c) {
      row[c] = static_cast<T>(is_bad ? NAN : 0.f);
    }
  });
  const T* x = p.x.example<T>(bucket.example);
  T* out = results.example<T>(bucket.example);

  for (int first = 0; first < bucket.count; first += kTileSize) {
    TileProduct<Sum<T>, kTensorCores> product;
    bucket.for_each_layer(p, first, [&](int rank, const int32_t* neighbours) {
      const T* block = weights_of<T>(p, bucket.example, bucket.own_rank, rank);
      multiply(
          product, rows, weights, features,
          [&](int64_t done) {
            const auto row_at = [&](int r) {
              return row_or_null(x, neighbours[r], features, neighbours[r] >= 0);
            };
            return typename Rows::template Part<T>(row_at, done, features);
          },
          [&](int64_t done) {
            const auto row_at = [&](int r) {
              return row_or_null(block, done + r, p.outputs, done + r < features);
            };
            return typename Weights::template Part<T>(row_at, bucket.first_column, p.outputs);
          });
    });
    product.for_each_pair([&](int r, int c, auto sums) {
      if (first + r >= bucket.count) return;
      const int64_t column = bucket.first_column + c;
      sums.template as<T>().store_first(out + bucket.items[first + r] * p.outputs + column,
                                        p.outputs - column);
    });
  }
}

// An item may be the neighbour of any others, so its gradient takes atomics.
template <class T, bool kTensorCores>
__global__ void __launch_bounds__(kTileThreads)
    scatter_to_neighbours(const __grid_constant__ RankAttention p,
                          const __grid_constant__ RankGradients g, Chunks chunks) {
  using Rows = Factor<Sum<T>, true>;
  __shared__ Rows rows, weights;
  const int64_t features = p.x.size[1];
  const Bucket bucket(p, chunks, [](auto&&...) {});
  const T* d_out = g.d_out.example<T>(bucket.example);
  Sum<T>* d_x = g.d_x.example<Sum<T>>(bucket.example);

  for (int first = 0; first < bucket.count; first += kTileSize) {
    bucket.for_each_layer(p, first, [&](int rank, const int32_t* neighbours) {
      const T* block = weights_of<T>(p, bucket.example, bucket.own_rank, rank);
      TileProduct<Sum<T>, kTensorCores> product;
      multiply(
          product, rows, weights, p.outputs,
          [&](int64_t done) {
            const auto row_at = [&](int r) {
              return neighbours[r] >= 0 ? d_out + bucket.items[first + r] * p.outputs : nullptr;
            };
            return typename Rows::template Part<T>(row_at, done, p.outputs);
          },
          [&](int64_t done) {
            const auto row_at = [&](int r) {
              const int64_t feature = bucket.first_column + r;
              return row_or_null(block, feature, p.outputs, feature < features);
            };
            return typename Rows::template Part<T>(row_at, done, p.outputs);
          });
      product.for_each_pair([&](int r, int c, auto sums) {
        const int64_t column = bucket.first_column + c;
        if (neighbours[r] < 0) return;
        Sum<T>* to = d_x + neighbours[r] * features + column;
        if (column < features) atomicAdd(to, sums[0]);
        if (column + 1 < features) atomicAdd(to + 1, sums[1]);
      });
    });
  }
}

// A block owns one tile of one pair of ranks, and sums over the pairs in its share of the items.
template <class T, bool kTensorCores>
__global__ void __launch_bounds__(kTileThreads)
    sum_outer_products(const __grid_constant__ RankAttention p,
                       const __grid_constant__ RankGradients g, uint32_t splits) {
  using Rows = Factor<Sum<T>, false>;
  constexpr int kFullQueue = 256;
  __shared__ Rows x_rows, d_out_rows;
  __shared__ const T *queued_x[kFullQueue + kTileThreads], *queued_d_out[kFullQueue + kTileThreads];
  const int64_t items = p.x.size[0], features = p.x.size[1];
  uint32_t rest = blockIdx.x;
  const auto next_digit = [&](uint32_t base) {
    const uint32_t digit = rest % base;
    rest /= base;
    return int64_t{digit};
  };
  const int64_t first_output = next_digit(ceil_div(p.outputs, kTileSize)) * kTileSize;
  const int64_t first_feature = next_digit(ceil_div(features, kTileSize)) * kTileSize;
  const int rank = next_digit(p.kernel.size[0]) + 1, own_rank = next_digit(p.kernel.size[0]) + 1;
  const int64_t split = next_digit(splits), group = rest;

  TileProduct<Sum<T>, kTensorCores> product;
  int queued = 0;
  const auto empty_queue = [&] {
    const auto loader = [&](const T** rows, int64_t first_column, int64_t width) {
      return [=](int64_t done) {
        const auto row_at = [&](int r) { return done + r < queued ? rows[done + r] : nullptr; };
        return typename Rows::template Part<T>(row_at, first_column, width);
      };
    };
    __syncthreads();
    multiply(product, x_rows, d_out_rows, queued, loader(queued_x, first_feature, features),
             loader(queued_d_out, first_output, p.outputs));
    queued = 0;
  };

  const int64_t total = g.d_kernel_groups.members * items, share = ceil_div(total, splits);
  const int64_t end = min(total, (split + 1) * share);
  for (int64_t first = split * share; first < end; first += kTileThreads) {
    const int64_t at = min(first + threadIdx.x, end - 1), number = at % items;
    const int64_t example = g.d_kernel_groups.example(group, at / items);
    const Item item(p, example, number);
    const bool belongs = first + threadIdx.x < end && item.own_rank() == own_rank && !item.is_bad();
    for (int slot = 0, added = 1; added;) {
      const int32_t neighbour = belongs ? item.next_neighbour(rank, slot) : -1;
      const int place = queued + place_among(neighbour >= 0, added);
      if (neighbour >= 0) {
        queued_x[place] = p.x.example<T>(example) + neighbour * features;
        queued_d_out[place] = g.d_out.example<T>(example) + number * p.outputs;
      }
      queued += added;
      const bool is_last = !added && first + kTileThreads >= end;
      if (queued >= kFullQueue || is_last) empty_queue();
    }
  }

  const int64_t size = p.kernel.size[0] * p.kernel.size[0] * p.kernel.size[2];
  const int64_t block = ((own_rank - 1) * p.kernel.size[0] + rank - 1) * p.kernel.size[2];
  T* whole = g.d_kernel.example<T>(g.d_kernel_groups.first(group));
  Sum<T>* part = reinterpret_cast<Sum<T>*>(p.scratch.data) + (group * splits + split) * size;
  product.for_each_pair([&](int r, int c, auto sums) {
    const int64_t feature = first_feature + r, column = first_output + c;
    if (feature >= features) return;
    const int64_t at = block + feature * p.outputs + column;
    if (splits == 1) return sums.template as<T>().store_first(whole + at, p.outputs - column);
    sums.store_first(part + at, p.outputs - column);
  });
}

// Calls `visit` with a value of the element type, and whether tensor cores may multiply it.
template <class Visitor>
void visit_product(const RankAttention& p, Visitor visit) {
  visit_float(p.x.dtype, [&](auto element) {
    constexpr int kBytes = sizeof(element);
    if constexpr (kBytes <= 4) {
      if (kBytes == 2 || !p.full_precision) return visit(element, std::true_type{});
    }
    if constexpr (kBytes >= 4) visit(element, std::false_type{});
  });
}

template <class T, bool kTensorCores>
void launch_kernel_gradient(const RankAttention& p, const RankGradients& g, cudaStream_t stream) {
  // A constant, so that sums are the same on every card.
  constexpr int kWantedBlocks = 2048;
  const int64_t pairs_of_ranks = p.kernel.size[0] * p.kernel.size[0];
  const int64_t size = pairs_of_ranks * p.kernel.size[2];
  const int64_t blocks = g.d_kernel_groups.count * pairs_of_ranks *
                         ceil_div(p.x.size[1], kTileSize) * ceil_div(p.outputs, kTileSize);
  if (blocks == 0) return;
  clear_spare_copies(g.d_kernel, g.d_kernel_groups, stream);
  const int64_t affordable = p.scratch.bytes / sizeof(Sum<T>) / size / g.d_kernel_groups.count;
  const int64_t useful = g.d_kernel_groups.members * p.x.size[0] / kTileThreads;
  const int64_t splits =
      std::max<int64_t>(std::min({kWantedBlocks / blocks, affordable, useful}), 1);
  launch(sum_outer_products<T, kTensorCores>, {blocks * splits, kTileThreads}, stream, p, g,
         static_cast<uint32_t>(splits));
  if (splits == 1) return;
  launch_partial_sums<T>({p.scratch.data, splits, size, g.d_kernel_groups, g.d_kernel}, stream);
}

}  // namespace

void rank_attention(const RankAttention& p, const Tensor& out, cudaStream_t stream) {
  const Chunks chunks(p, p.outputs);
  visit_product(p, [&](auto element, auto tensor_cores) {
    launch(mix_neighbours<decltype(element), decltype(tensor_cores)::value>, chunks.grid(p), stream,
           p, out, chunks);
  });
}

void rank_attention_grad(const RankAttention& p, const RankGradients& g, cudaStream_t stream) {
  visit_product(p, [&](auto element, auto tensor_cores) {
    using T = decltype(element);
    constexpr bool kTensorCores = decltype(tensor_cores)::value;
    if (g.d_x) {
      clear(g.d_x, stream);
      const Chunks chunks(p, p.x.size[1]);
      launch(scatter_to_neighbours<T, kTensorCores>, chunks.grid(p), stream, p, g, chunks);
    }
    if (g.d_kernel) launch_kernel_gradient<T, kTensorCores>(p, g, stream);
  });
}

}  // namespace jax_prune::cuda
