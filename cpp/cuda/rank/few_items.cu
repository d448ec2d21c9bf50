// For so little work that tiles would mostly wait for their code. A block lists the pairs that add
// to one row of a result, or to one matrix of the kernel's gradient, and sums their products one by
// one.
#include "cuda/common/scan.cuh"
#include "cuda/rank/item.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kLogThreads = 8, kThreads = 1 << kLogThreads;
constexpr int kColumns = 4, kInFlight = 4, kRounds = 4;  // of a thread
static_assert(kMaxFewPairs <= 32 * kThreads, "a thread has a bit for each pair that it reads");

// Into the two factors.
struct alignas(8) Offsets {
  uint32_t left, right;
};

// Sums of products, with `terms` for each pair. A block takes a band of one sum's columns. Its
// threads stand for `lanes` columns and for `ways` shares of the terms.
struct SumShape {
  uint32_t columns;
  Divisor terms, bands;
  int log_lanes;
  int64_t blocks;

  SumShape(int64_t sums, int64_t columns, int64_t terms, int64_t likely_pairs)
      : columns(columns), terms(terms) {
    const int log_ways = ceil_log2(ceil_div(likely_pairs * terms, kRounds * kInFlight));
    const int log_needed = ceil_log2(ceil_div(columns, kColumns));
    log_lanes = std::clamp(std::min(kLogThreads - log_ways, log_needed), 2, kLogThreads - 2);
    bands = Divisor(ceil_div(columns, kColumns << log_lanes));
    blocks = columns ? sums * bands.value() : 0;
  }
};

__device__ Offsets* listed_pairs() { return reinterpret_cast<Offsets*>(dynamic_shared_memory()); }

// Term t of a listed pair is `left[t] * right[t * term_stride]`, from the offsets of the pair and
// of the column on. Where terms are adjacent in `right`, so are the ways that read them.
template <class T, class ColumnOffsets>
__device__ void sum_products(const SumShape& shape, uint32_t band, uint32_t pairs, const T* left,
                             const T* right, uint32_t term_stride, ColumnOffsets offsets_of,
                             Sum<T> start, T* result) {
  __shared__ Sum<T> by_way[kThreads * kColumns];
  const uint32_t lanes = 1 << shape.log_lanes, ways = kThreads >> shape.log_lanes;
  const bool terms_are_adjacent = term_stride == 1;
  const uint32_t member = terms_are_adjacent ? threadIdx.x >> (kLogThreads - shape.log_lanes)
                                             : threadIdx.x & (lanes - 1);
  const uint32_t way =
      terms_are_adjacent ? threadIdx.x & (ways - 1) : threadIdx.x >> shape.log_lanes;
  const uint32_t first_column = band * kColumns * lanes;
  Offsets columns[kColumns];
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    columns[c] = offsets_of(min(first_column + c * lanes + member, shape.columns - 1));
  }

  Vector<Sum<T>, kColumns> sums = {};
  const uint32_t all_terms = pairs * shape.terms.value();
#pragma unroll 1
  for (uint32_t first = way; first < all_terms; first += kInFlight * ways) {
    T lefts[kInFlight][kColumns], rights[kInFlight][kColumns];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t number = min(first + i * ways, all_terms - 1), term = number % shape.terms;
      const Offsets pair = listed_pairs()[number / shape.terms];
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        lefts[i][c] = left[pair.left + term + columns[c].left];
        rights[i][c] = right[pair.right + term * term_stride + columns[c].right];
      }
    }
#pragma unroll
    for (int n = 0; n < kInFlight * kColumns; ++n) {
      const int i = n / kColumns, c = n % kColumns;
      if (first + i * ways < all_terms) sums[c] += Sum<T>{lefts[i][c]} * Sum<T>{rights[i][c]};
    }
  }

#pragma unroll
  for (int c = 0; c < kColumns; ++c) by_way[(way * kColumns + c) * lanes + member] = sums[c];
  __syncthreads();
  if (threadIdx.x >= kColumns * lanes || first_column + threadIdx.x >= shape.columns) return;
#pragma unroll 4
  for (uint32_t other = 0; other < ways; ++other)
    start += by_way[other * kColumns * lanes + threadIdx.x];
  result[first_column + threadIdx.x] = static_cast<T>(start);
}

// Lists `offsets_of(number)` for each number below `count` that `is_wanted` and then `is_sound`, in
// a fixed order. Returns how many.
template <class Wanted, class Sound, class PairOffsets>
__device__ uint32_t list_pairs(uint32_t count, Wanted is_wanted, Sound is_sound,
                               PairOffsets offsets_of) {
  const auto number_of = [](uint32_t bit) { return bit * kThreads + threadIdx.x; };
  uint32_t own = 0;
#pragma unroll 1
  for (uint32_t first = 0; first * kThreads < count; first += kInFlight) {
#pragma unroll
    for (uint32_t bit = first; bit < first + kInFlight; ++bit) {
      own |= (is_wanted(min(number_of(bit), count - 1)) & (number_of(bit) < count)) << bit;
    }
  }
  for (uint32_t rest = own; rest; rest &= rest - 1) {
    if (!is_sound(number_of(__ffs(rest) - 1))) own ^= rest & -rest;
  }
  const Sums sums = scan_block<kThreads>(__popc(own));
  for (uint32_t place = sums.before; own; own &= own - 1) {
    listed_pairs()[place++] = offsets_of(number_of(__ffs(own) - 1));
  }
  __syncthreads();
  return sums.total;
}

__device__ uint32_t weights_of(const RankTask& task, const Item& item, uint32_t slot) {
  return ((item.own_rank() - 1) * task.ranks + item.rank(slot) - 1) * task.kernels.pair_size;
}

template <class T>
__device__ T* example_of(const StackedRows& rows, uint32_t example) {
  return matrix_of<T>(rows).at(rows.first(example), 0);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    mix_few(const __grid_constant__ SumShape shape, const __grid_constant__ RankTask task) {
  const Item item(task, blockIdx.x / shape.bands);
  const T *x = example_of<T>(task.x, item.example), *kernel = task.kernels.of<T>(item.example);
  T* out = matrix_of<T>(task.out).at(item.row_in(task.out), 0);

  // Each warp finds the pairs, so that all know how many there are.
  const uint32_t slot = min(static_cast<uint32_t>(lane()), task.ranks - 1);
  const Offsets own{item.neighbour(slot) * task.x.width, weights_of(task, item, slot)};
  const bool is_bad = __any_sync(kAllLanes, item.is_bad(task, slot));
  const bool counts = slot == lane() && min(item.own_rank(), item.rank(slot)) >= 1 && !is_bad;
  const uint32_t counting = __ballot_sync(kAllLanes, counts);
  if (counts && threadIdx.x == slot) listed_pairs()[__popc(counting & ((1u << slot) - 1))] = own;
  __syncthreads();
  sum_products(
      shape, blockIdx.x % shape.bands, __popc(counting), x, kernel, task.out.width,
      [](uint32_t column) { return Offsets{0, column}; }, is_bad ? NAN : 0, out);
}

struct FewGradients {
  SumShape of_x, of_kernel;
  Divisor ranks, outputs;
  StackedRows d_x;
  Kernels d_kernel;
};

// The pairs of one example, by number.
struct Pairs {
  const RankTask& task;
  Divisor ranks;
  Item first;

  __device__ uint32_t count() const { return task.items.value() * task.ranks; }
  __device__ uint32_t slot(uint32_t number) const { return number % ranks; }
  __device__ Item item(uint32_t number) const {
    const uint32_t row = number / ranks;
    Item found = first;
    found.row = row;
    found.entries += row * task.table.width;
    return found;
  }

  __device__ bool counts(uint32_t number) const {
    const Item own = item(number);
    return min(own.own_rank(), own.rank(slot(number))) >= 1 && !own.is_bad(task);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    differentiate_few(const __grid_constant__ FewGradients g,
                      const __grid_constant__ RankTask task) {
  const bool is_kernel = blockIdx.x < g.of_kernel.blocks;
  const uint32_t block = blockIdx.x - (is_kernel ? 0 : g.of_kernel.blocks);
  const SumShape& shape = is_kernel ? g.of_kernel : g.of_x;
  const uint32_t sum = block / shape.bands, band = block % shape.bands;
  const uint32_t example = is_kernel ? sum / g.ranks / g.ranks : sum / task.items;
  const Pairs pairs{task, g.ranks, Item(task, example * task.items.value())};
  const auto counts = [&](uint32_t number) { return pairs.counts(number); };
  const T* d_out = example_of<T>(task.out, example);
  const uint32_t features = task.x.width, outputs = task.out.width;

  if (is_kernel) {
    const int32_t own_rank = sum / g.ranks % g.ranks + 1, rank = sum % g.ranks + 1;
    const auto has_ranks = [&](uint32_t number) {
      const Item item = pairs.item(number);
      return (item.own_rank() == own_rank) & (item.rank(pairs.slot(number)) == rank);
    };
    const uint32_t count = list_pairs(pairs.count(), has_ranks, counts, [&](uint32_t number) {
      const Item item = pairs.item(number);
      return Offsets{item.neighbour(pairs.slot(number)) * features, item.row * outputs};
    });
    T* d_weights =
        g.d_kernel.of<T>(example) + ((own_rank - 1) * task.ranks + rank - 1) * shape.columns;
    const auto offsets_of = [&](uint32_t c) { return Offsets{c / g.outputs, c % g.outputs}; };
    sum_products(shape, band, count, example_of<T>(task.x, example), d_out, 0, offsets_of, 0,
                 d_weights);
  } else {
    const uint32_t row = sum % task.items;
    const auto names_row = [&](uint32_t number) {
      return pairs.item(number).neighbour(pairs.slot(number)) == row;
    };
    const uint32_t count = list_pairs(pairs.count(), names_row, counts, [&](uint32_t number) {
      const Item item = pairs.item(number);
      return Offsets{item.row * outputs, weights_of(task, item, pairs.slot(number))};
    });
    const auto offsets_of = [&](uint32_t feature) { return Offsets{0, feature * outputs}; };
    sum_products(shape, band, count, d_out, task.kernels.of<T>(example), 1, offsets_of, 0,
                 example_of<T>(g.d_x, example) + row * features);
  }
}

}  // namespace

void mix_few_items(const RankTask& task, int64_t examples, cudaStream_t stream) {
  const SumShape shape(examples * task.items.value(), task.out.width, task.x.width, task.ranks);
  visit_float(task.dtype, [&]<class T>(T) {
    const Grid grid{shape.blocks, kThreads, kMaxFewRanks * sizeof(Offsets)};
    launch(mix_few<T>, grid, stream, shape, task);
  });
}

void differentiate_few_items(const RankTask& task, int64_t examples, const Tensor& d_x,
                             const Tensor& d_kernel, cudaStream_t stream) {
  const int64_t items = task.items.value(), ranks = task.ranks;
  const FewGradients g{
      {d_x ? examples * items : 0, task.x.width, task.out.width, ranks},
      {d_kernel ? examples * ranks * ranks : 0, task.kernels.pair_size, 1, ceil_div(items, ranks)},
      Divisor(ranks),
      Divisor(task.out.width),
      StackedRows(d_x),
      Kernels(d_kernel)};
  visit_float(task.dtype, [&]<class T>(T) {
    const int shared_bytes = items * ranks * sizeof(Offsets);
    launch(differentiate_few<T>, {g.of_x.blocks + g.of_kernel.blocks, kThreads, shared_bytes},
           stream, g, task);
  });
}

}  // namespace jax_prune::cuda
