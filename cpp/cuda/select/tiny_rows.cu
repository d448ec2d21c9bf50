// A few tiny rows, where only latency counts: each thread takes one element and counts its rank.
#include "cuda/select/plan.h"
#include "cuda/select/sort.cuh"
#include "cuda/select/tiles.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kThreads = 128;

template <class Bits>
__global__ void __launch_bounds__(kThreads)
    tiny_rows(const __grid_constant__ Selection selection, int log_threads) {
  using Key = KeyOf<Bits>;
  __shared__ Entry<Key> entries[kThreads];
  const int length = selection.length;
  const uint32_t index = threadIdx.x & ((1 << log_threads) - 1);
  const bool writes = global_thread() >> log_threads < selection.rows;
  const int64_t number = writes ? global_thread() >> log_threads : selection.rows - 1;
  const Row<Bits> row(selection, number);
  const Wanted wanted = selection.wanted(number);
  const Results<Bits> results(selection, number);

  const Entry<Key>* row_entries = entries + threadIdx.x - index;
  const auto rank_of = [&](Entry<Key> entry) -> uint32_t {
    entries[threadIdx.x] = entry;
    __syncthreads();
    return entry.is_end() ? ~0u : length - 1 - count_after(entry, row_entries, length);
  };
  const auto count_up_to = [&](Key key) -> uint32_t {
    return length - count_after({INT32_MAX, key}, row_entries, length);
  };
  uint32_t rank =
      rank_of(index < length && row.allows(index) ? row.entry(index) : Entry<Key>::end());
  uint32_t count = row.where ? count_up_to(KeyCodec<Bits>::kMaxKey) : length;
  if (selection.is_spoilt_by_nan() && count_up_to(KeyCodec<Bits>::kMaxKey - 1) < count) count = 0;
  if (selection.goal == Goal::kTopByIndex) {
    __syncthreads();
    rank = rank_of(rank <= wanted.last ? Entry<Key>{index, 0} : Entry<Key>::end());
  }

  if (!writes) return;
  if (rank < count && rank - wanted.first < selection.width())
    results.put(rank - wanted.first, index);
  if (index < selection.width() && wanted.first + index >= count) results.fill(index);
}

}  // namespace

void select_tiny_rows(const Selection& selection, cudaStream_t stream) {
  const int log_threads = ceil_log2(std::max<int64_t>(selection.length, selection.width()));
  require(1 << log_threads <= kThreads, "a tiny row must fit into a block");
  visit_width(selection.x.itemsize, [&](auto bits) {
    launch(tiny_rows<decltype(bits)>, {ceil_div(selection.rows << log_threads, kThreads), kThreads},
           stream, selection, log_threads);
  });
}

}  // namespace jax_prune::cuda
