// A block owns a tile of the weights for one pair of ranks, and sums the outer products of the
// pairs in a share of the list. The shares' sums are then added in a fixed order.
#include "cuda/common/block_product.cuh"
#include "cuda/common/scan.cuh"
#include "cuda/rank/item.cuh"

namespace jax_prune::cuda {
namespace {

// The items of each own rank are cut into shares of up to `length` places. Only the sums of a rank
// with several shares go through `parts`.
struct Shares {
  Divisor length, slots;  // a list has at most `slots` shares
  int64_t stride;         // of a pair of ranks in `parts`
  void* parts;            // [lists, slots, ranks, stride]
  Tensor d_kernel;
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
  return shares.d_kernel.example<T>(task.lists.first(list)) + pair * shares.d_kernel.size[2];
}

template <class S>
__device__ S* part_of(const RankTask& task, const Shares& shares, int64_t list, uint32_t slot,
                      uint32_t rank) {
  const int64_t part = (list * shares.slots.value() + slot) * task.ranks + rank - 1;
  return static_cast<S*>(shares.parts) + part * shares.stride;
}

// The rows of the pairs that are multiplied next.
struct Queue {
  static constexpr int kPerThread = 4, kCapacity = kPerThread * kTileThreads;

  uint32_t x_rows[kCapacity], out_rows[kCapacity];
};

// Calls `use(count)` until all pairs of `rank` in `span`, of at most kCapacity places, have been in
// the queue. `use` must end with a barrier.
template <class Use>
__device__ void for_all_pairs(const RankTask& task, uint32_t list, Span span, int32_t rank,
                              Queue& queue, Use use) {
  constexpr int N = Queue::kPerThread, kRepeats = 1 << 16;
  for (int repeat = 0;; ++repeat) {
    uint32_t numbers[N], slots[N];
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
#pragma unroll 4
    for (uint32_t slot = 0; slot < task.ranks; ++slot) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (items[i].rank(slot) == rank && --left[i] == 0) slots[i] = slot;
      }
    }
    uint32_t own = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (left[i] <= 0 && !task.sorted.items &&
          (items[i].own_rank() != span.rank || items[i].is_bad(task))) {
        left[i] = 1;
      }
      own += (left[i] <= 0) + (left[i] < 0) * kRepeats;
      if (left[i] <= 0) slots[i] = items[i].neighbour(slots[i]);
    }
    const Sums sums = scan_block<kTileThreads>(own);
    uint32_t place = sums.before % kRepeats;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (left[i] > 0) continue;
      queue.x_rows[place] = task.x.first(items[i].example) + slots[i];
      queue.out_rows[place++] = items[i].row_in(task.out);
    }
    __syncthreads();
    use(sums.total % kRepeats);
    if (sums.total < kRepeats) return;
  }
}

struct Blocks {
  Divisor output_bands, feature_bands, ranks;
};

template <class Kind>
__global__ void __launch_bounds__(kTileThreads, Kind::size == 64 ? 3 : 2)
    sum_share(const __grid_constant__ RankTask task, const __grid_constant__ Shares shares,
              const __grid_constant__ Blocks blocks) {
  using T = typename Kind::Element;
  __shared__ Queue queue;
  uint32_t rest = blockIdx.x;
  const auto next_digit = [&](const Divisor& base) {
    const uint32_t digit = rest % base;
    rest = rest / base;
    return digit;
  };
  const uint32_t first_output = next_digit(blocks.output_bands) * Kind::size;
  const uint32_t first_feature = next_digit(blocks.feature_bands) * Kind::size;
  const uint32_t rank = next_digit(blocks.ranks) + 1, slot = next_digit(shares.slots), list = rest;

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
  for (uint32_t first = begin; first < end; first += Queue::kCapacity) {
    const Span span{own.span.rank, first, min(first + Queue::kCapacity, end)};
    for_all_pairs(task, list, span, rank, queue, [&](uint32_t count) {
      uint32_t next = 0;
      const auto load = [&](auto left, auto right) {
        left.load(x, [&](int r) { return next + r < count ? queue.x_rows[next + r] : kNoRow; });
        right.load(d_out, [&](int r) { return next + r < count ? queue.out_rows[next + r] : kNoRow; });
        next += kStepTerms<T>;
      };
      product.add(ceil_div(count, kStepTerms<T>), load, [] {});
    });
  }

  const auto write = [&]<class To>(To* pair) {
    const auto sums = Matrix<To>(pair, task.out.width).from(first_output);
    product.write([&](int r) {
      To* row = sums.at(first_feature + r, 0);
      const int width = r < x.width() ? sums.width() : 0;
      return [=](int column, auto run) { run.template as<To>().store_first(row + column, width - column); };
    });
  };
  if (own.count == 1) return write(gradient_of<T>(task, shares, list, own.span.rank, rank));
  write(part_of<Sum<T>>(task, shares, list, slot, rank));
}

constexpr int kAddThreads = 128, kAddRun = 4;

template <class T>
__global__ void __launch_bounds__(kAddThreads)
    add_shares(const __grid_constant__ RankTask task, const __grid_constant__ Shares shares,
               Divisor pair_blocks, Divisor ranks) {
  using Run = Vector<Sum<T>, kAddRun>;
  const uint32_t pair = blockIdx.x / pair_blocks, rank = pair % ranks + 1;
  const uint32_t own_rank = pair / ranks % ranks + 1, list = pair / ranks / ranks;
  const int64_t first = (int64_t{blockIdx.x % pair_blocks} * kAddThreads + threadIdx.x) * kAddRun;
  RankShares own;
#pragma unroll 4
  while (own.span.rank < own_rank) own.advance(task, shares, list);
  const int64_t count = shares.d_kernel.size[2] - first;
  if (own.count == 1 || count <= 0) return;

  const Sum<T>* part = part_of<Sum<T>>(task, shares, list, own.first, rank) + first;
  Run sum = {};
#pragma unroll 8
  for (uint32_t i = 0; i < own.count; ++i, part += task.ranks * shares.stride) sum += Run::load(part);
  sum.template as<T>().store_first(gradient_of<T>(task, shares, list, own_rank, rank) + first, count);
}

}  // namespace

void sum_outer_products(const RankTask& task, const Tensor& d_kernel, Scratch scratch,
                        cudaStream_t stream) {
  // Constants, so that sums are the same on every card.
  constexpr int kMultiprocessors = 132, kLeastShare = 256;
  const uint32_t features = task.x.width, outputs = task.out.width, ranks = task.ranks;
  const auto tiles = [&](int size) { return int64_t{ceil_div(features, size)} * ceil_div(outputs, size); };
  const int64_t useful = ceil_div(task.length, kLeastShare);
  const auto most_blocks = [&](int size) {
    return task.lists.count * ranks * tiles(size) * (task.sorted.items ? useful + ranks : useful * ranks);
  };
  const int size = getenv("WS") ? atoi(getenv("WS")) : faster_tile_size(task, most_blocks, kMultiprocessors); //TUNE

  Shares shares{.stride = round_up(d_kernel.size[2], kAddRun), .parts = scratch.data, .d_kernel = d_kernel};
  const int64_t slot_blocks = task.lists.count * ranks * tiles(size);
  const int64_t slot_bytes = task.lists.count * ranks * shares.stride * (task.dtype == DType::kF64 ? 8 : 4);
  const int64_t wanted = (getenv("WB") ? atoi(getenv("WB")) : kMultiprocessors * (size == 64 ? 3 : 2)) / slot_blocks; //TUNE
  const int64_t most = std::min(wanted, scratch.bytes / slot_bytes);
  // Sorted ranks have unknown lengths, and each may end with a short share.
  const int64_t cuts = std::clamp<int64_t>(task.sorted.items ? most - ranks + 1 : most / ranks, 1, useful);
  shares.length = Divisor(ceil_div(task.length, cuts));
  shares.slots = Divisor(task.sorted.items ? cuts + ranks - 1 : cuts * ranks);

  const Blocks blocks{Divisor(ceil_div(outputs, size)), Divisor(ceil_div(features, size)), Divisor(ranks)};
  visit_product(task.dtype, task.full_precision, size, [&]<class Kind>(Kind) {
    const Grid grid{slot_blocks * shares.slots.value(), kTileThreads, product_shared_bytes(size)};
    launch(sum_share<Kind>, grid, stream, task, shares, blocks);
    if (cuts == 1) return;
    const Divisor pair_blocks(ceil_div(shares.stride, kAddThreads * kAddRun));
    launch(add_shares<typename Kind::Element>,
           {task.lists.count * ranks * ranks * pair_blocks.value(), kAddThreads}, stream, task,
           shares, pair_blocks, blocks.ranks);
  });
}

}  // namespace jax_prune::cuda
