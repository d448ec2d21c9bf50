// Many ranks of a small input: each row is sorted whole, indices included.
#include "cuda/select/bitonic.cuh"
#include "cuda/select/small.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kMaxThreads = 512, kItems = kMaxSortedLength / kMaxThreads, kLeastThreads = 128;

// A narrow key shares a word with its index, which then sorts at a third of the cost.
template <class Bits>
using Sortable = std::conditional_t<sizeof(Bits) <= 2, uint32_t, Entry<KeyOf<Bits>>>;

template <class Bits>
__device__ Sortable<Bits> as_sortable(Entry<KeyOf<Bits>> entry) {
  if constexpr (sizeof(Bits) <= 2) {
    return entry.key << 16 | entry.index;
  } else {
    return entry;
  }
}

__device__ uint32_t index_of(uint32_t word) { return word % (1 << 16); }

template <class Key>
__device__ uint32_t index_of(Entry<Key> entry) {
  return entry.index;
}

// Whether any of the row's threads says so. The whole block calls it, once.
__device__ bool any_in_row(bool own, int log_threads) {
  __shared__ bool by_row[kLeastThreads];
  if (threadIdx.x < kLeastThreads) by_row[threadIdx.x] = false;
  __syncthreads();
  if (own) by_row[threadIdx.x >> log_threads] = true;
  __syncthreads();
  return by_row[threadIdx.x >> log_threads];
}

template <class Bits>
__global__ void __launch_bounds__(kMaxThreads, 1)
    sorted_rows(const __grid_constant__ SmallSelection selection, int log_threads) {
  const uint32_t own_row = global_thread() >> log_threads;
  const uint32_t row = min(own_row, static_cast<uint32_t>(selection.rows) - 1);
  const uint32_t member = threadIdx.x & ((1 << log_threads) - 1);
  const uint32_t first_rank = selection.wanted(row).first;
  const auto entries =
      load_entries<Bits, kItems>(selection, row, [&](int i) { return i << log_threads | member; });
  const Results<Bits, SmallTensor> results(selection, row);

  Vector<Sortable<Bits>, kItems> items;
  bool has_nan = false;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    items[i] = as_sortable<Bits>(entries[i]);
    has_nan |= is_last_key<Bits>(entries[i]);
  }
  sort_across_threads<true>(items, 1 << log_threads);

  const bool is_spoilt = selection.is_spoilt_by_nan() && any_in_row(has_nan, log_threads);
  const uint32_t usable = is_spoilt ? 0 : selection.length;
  if (own_row != row) return;

  // The values are all asked for before the first is stored.
  const Bits* x = selection.x.example<Bits>(row);
  Vector<Bits, kItems> values;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const uint32_t place = member * kItems + i - first_rank, index = index_of(items[i]);
    values[i] = selection.filler;
    if (place < selection.width() && index < usable) values[i] = x[index * selection.x.stride[0]];
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const uint32_t place = member * kItems + i - first_rank, index = index_of(items[i]);
    if (place < selection.width())
      results.write(place, values[i], index < usable ? index : selection.length);
  }
  const uint32_t slots = kItems << log_threads;
  for (uint32_t place = slots - min(first_rank, slots); member == 0 && place < selection.width();
       ++place) {
    results.fill(place);
  }
}

}  // namespace

void select_by_sorting(const Selection& selection, cudaStream_t stream) {
  const int log_threads = ceil_log2(ceil_div(selection.length, kItems));
  const int threads = std::max(1 << log_threads, kLeastThreads);
  visit_width(selection.x.itemsize, [&](auto bits) {
    using Bits = decltype(bits);
    const int shared_bytes = threads * kItems * sizeof(Sortable<Bits>);
    const Grid grid{ceil_div(selection.rows << log_threads, threads), threads, shared_bytes};
    launch(sorted_rows<Bits>, grid, stream, as_small(selection), log_threads);
  });
}

}  // namespace jax_prune::cuda
