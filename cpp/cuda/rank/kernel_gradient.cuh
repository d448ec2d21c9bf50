// A block owns a tile of the weights for one pair of ranks, and sums the outer products of the
// pairs in a share of the list. The shares' sums are then added in a fixed order.
#pragma once

#include "cuda/common/scan.cuh"
#include "cuda/rank/tile.cuh"

namespace jax_prune::cuda {

// The items of each own rank are cut into shares of up to `length` places. Only the sums of a rank
// with several shares go through `parts`.
struct Shares {
  Divisor length, slots;  // a list has at most `slots` shares
  int64_t stride;         // of a pair of ranks in `parts`
  void* parts;            // [lists, slots, ranks, stride]
  Kernels d_kernel;
  Divisor output_bands, feature_bands, ranks;
  int64_t blocks;
};

// The shares of one own rank.
struct RankShares {
  Span span = {};
  uint32_t first = 0, count = 0;

  __device__ void advance(const RankTask& task, const Shares& shares, uint32_t list) {
    span = {span.rank + 1, 0, task.length};
    if (task.sorted.items) {
      const uint32_t* ends = task.sorted.ends + list * (task.ranks + 1);
      span = {span.rank, ends[span.rank - 1], ends[span.rank]};
    }
    first += count;
    count = (max(span.end - span.begin, 1u) - 1) / shares.length + 1;
  }
};

template <class T>
__device__ T* gradient_of(const RankTask& task, const Shares& shares, uint32_t list,
                          uint32_t own_rank, uint32_t rank) {
  const int64_t pair = (own_rank - 1) * task.ranks + rank - 1;
  return shares.d_kernel.of<T>(task.lists.first_example(list)) + pair * shares.d_kernel.pair_size;
}

template <class S>
__device__ S* part_of(const RankTask& task, const Shares& shares, int64_t list, uint32_t slot,
                      uint32_t rank) {
  const int64_t part = (list * shares.slots.value() + slot) * task.ranks + rank - 1;
  return static_cast<S*>(shares.parts) + part * shares.stride;
}

// The rows of the pairs that are multiplied next.
template <int kSize>
struct Queue {
  static constexpr int kCapacity = Layers<kSize>::kCount / 2 * kSize;
  static constexpr int kPerThread = 4, kAtOnce = kPerThread * kTileThreads;

  uint32_t* x_rows = Layers<kSize>::of_block().rows[0];
  uint32_t* out_rows = x_rows + kCapacity;
  uint32_t count = 0;
  bool has_more = false;  // some item has a further pair of this rank

  // For each of the first kAtOnce items of `span`, appends its pair number `repeat` of `rank`.
  __device__ void append(const RankTask& task, uint32_t list, Span span, int32_t rank, int repeat,
                         bool are_mutual) {
    constexpr int N = kPerThread, kRepeats = 1 << 16;
    uint32_t numbers[N], neighbours[N];
    Item items[N];
    int left[N];  // pairs to go until the wanted one
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint32_t place = span.begin + i * kTileThreads + threadIdx.x;
      numbers[i] = listed_item(task, list, min(place, span.end - 1));
      left[i] = place < span.end ? repeat + 1 : INT32_MAX;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) items[i] = Item(task, numbers[i]);
    bool is_foreign[N];  // a sorted span has no such items
#pragma unroll
    for (int i = 0; i < N; ++i)
      is_foreign[i] = !task.sorted.items && items[i].own_rank() != span.rank;
    const uint32_t slots = are_mutual ? rank : task.ranks;
#pragma unroll 2
    for (uint32_t slot = are_mutual ? rank - 1 : 0; slot < slots; ++slot) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const uint32_t neighbour = items[i].neighbour(slot);
        if (items[i].rank(slot) == rank && --left[i] == 0) neighbours[i] = neighbour;
        if (!task.sorted.items) is_foreign[i] |= items[i].is_bad(task, slot);
      }
    }
    uint32_t own = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (is_foreign[i]) left[i] = 1;
      own += (left[i] <= 0) + (left[i] < 0) * kRepeats;
    }
    const Sums sums = scan_block<kTileThreads>(own);
    uint32_t place = count + sums.before % kRepeats;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (left[i] > 0) continue;
      x_rows[place] = task.x.first(items[i].example) + neighbours[i];
      out_rows[place++] = items[i].row_in(task.out);
    }
    count += sums.total % kRepeats;
    has_more |= sums.total >= kRepeats;
  }
};

template <class Kind>
__device__ void sum_share(const RankTask& task, const Shares& shares, uint32_t block) {
  using T = typename Kind::Element;
  uint32_t rest = block;
  const auto next_digit = [&](const Divisor& base) {
    const uint32_t digit = rest % base;
    rest = rest / base;
    return digit;
  };
  const uint32_t first_output = next_digit(shares.output_bands) * Kind::size;
  const uint32_t first_feature = next_digit(shares.feature_bands) * Kind::size;
  const uint32_t rank = next_digit(shares.ranks) + 1, slot = next_digit(shares.slots), list = rest;

  const bool are_mutual = has_mutual_pairs(task, list);
  RankShares own;
  while (own.first + own.count <= slot) {
    if (own.span.rank == task.ranks) return;
    own.advance(task, shares, list);
  }
  const uint32_t length = ceil_div(own.span.end - own.span.begin, own.count);
  const uint32_t begin = own.span.begin + (slot - own.first) * length;
  const uint32_t end = min(begin + length, own.span.end);

  const Matrix<T> x = matrix_of<T>(task.x).from(first_feature);
  const Matrix<T> d_out = matrix_of<T>(task.out).from(first_output);
  BlockProduct<Kind, Adjacent::kLines, Adjacent::kLines> product;
  // The queue takes the items' first pairs of `rank`, then their second ones, and so on.
  Queue<Kind::size> queue;
  for (uint32_t first = begin, repeat = 0; first < end;) {
    queue.count = 0;
    for (; first < end && queue.count + queue.kAtOnce <= queue.kCapacity; first += queue.kAtOnce) {
      queue.append(task, list, {own.span.rank, first, end}, rank, repeat, are_mutual);
    }
    __syncthreads();
    uint32_t next = 0;
    const auto load = [&](auto left, auto right) {
      const auto queued = [&](const uint32_t* rows) {
        return [&, rows](int r) { return next + r < queue.count ? rows[next + r] : kNoRow; };
      };
      left.load(x, queued(queue.x_rows));
      right.load(d_out, queued(queue.out_rows));
      next += kStepTerms<T>;
    };
    product.add(ceil_div(queue.count, kStepTerms<T>), load, [] {});
    if (first >= end && queue.has_more) first = begin, ++repeat, queue.has_more = false;
  }

  const auto store = [&]<class To>(To* pair) {
    product.store(Matrix<To>(pair, task.out.width).from(first_output),
                  [&](int r) { return r < x.width() ? first_feature + r : kNoRow; });
  };
  T* gradient = gradient_of<T>(task, shares, list, own.span.rank, rank);
  Sum<T>* part = part_of<Sum<T>>(task, shares, list, slot, rank);
  if constexpr (std::is_same_v<T, Sum<T>>) {
    store(own.count == 1 ? gradient : part);
  } else {
    own.count == 1 ? store(gradient) : store(part);
  }
}

// A block adds `kThreads / ways` runs of four. So many threads take turns at the parts of each.
struct AddBlocks {
  static constexpr int kThreads = 256, kMostWays = 8, kInFlight = 8;

  Divisor runs, pair_blocks;
};

template <class T>
__global__ void __launch_bounds__(AddBlocks::kThreads)
    add_shares(const __grid_constant__ RankTask task, const __grid_constant__ Shares shares,
               AddBlocks blocks) {
  using Run = Vector<Sum<T>, 4>;
  __shared__ Run by_thread[AddBlocks::kThreads];
  const uint32_t pair = blockIdx.x / blocks.pair_blocks, rank = pair % shares.ranks + 1;
  const uint32_t own_rank = pair / shares.ranks % shares.ranks + 1,
                 list = pair / shares.ranks / shares.ranks;
  RankShares own;
#pragma unroll 4
  while (own.span.rank < own_rank) own.advance(task, shares, list);
  if (own.count == 1) return;

  const uint32_t runs = blocks.runs.value(), ways = AddBlocks::kThreads / blocks.runs;
  const int64_t first =
      (int64_t{blockIdx.x % blocks.pair_blocks} * runs + threadIdx.x % blocks.runs) * 4;
  const int64_t count = shares.d_kernel.pair_size - first;
  const Sum<T>* parts = part_of<Sum<T>>(task, shares, list, own.first, rank) + first;
  Run sum = {};
  for (uint32_t part = threadIdx.x / blocks.runs; count > 0 && part < own.count;) {
    Run loaded[AddBlocks::kInFlight] = {};
#pragma unroll
    for (Run& run : loaded) {
      if (part < own.count) run = Run::load(parts + part * (task.ranks * shares.stride));
      part += ways;
    }
#pragma unroll
    for (const Run& run : loaded) sum += run;
  }
  by_thread[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= runs) return;
  for (uint32_t way = 1; way < ways; ++way) sum += by_thread[way * runs + threadIdx.x];
  convert<T>(sum).store_first(gradient_of<T>(task, shares, list, own_rank, rank) + first, count);
}

}  // namespace jax_prune::cuda
