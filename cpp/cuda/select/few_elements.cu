// So few elements that only latency counts. Each finds its own rank by comparing itself with its
// whole row, in a loop that a few threads share.
#include "cuda/select/plan.h"
#include "cuda/select/sort.cuh"
#include "cuda/select/tiles.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kLogThreads = 8, kThreads = 1 << kLogThreads;
static_assert(kThreads >= kMaxCountedByIndex);

// A block takes 2^log_slots elements of each of its rows, with 2^log_helpers threads for each.
struct CountingShape {
  int log_helpers, log_slots;
  uint32_t blocks_per_row;
};

template <class Bits>
__global__ void __launch_bounds__(kThreads)
    count_ranks(const __grid_constant__ Selection selection, CountingShape shape) {
  using Key = KeyOf<Bits>;
  const int length = selection.length, helpers = 1 << shape.log_helpers;
  const int log_row_threads = shape.log_helpers + shape.log_slots,
            row_threads = 1 << log_row_threads;
  const int member = threadIdx.x & (row_threads - 1), helper = member & (helpers - 1);
  const int block_row = threadIdx.x >> log_row_threads;
  const int64_t own_row =
      (blockIdx.x / shape.blocks_per_row << (kLogThreads - log_row_threads)) + block_row;
  const int64_t number = min(own_row, selection.rows - 1);
  const uint32_t index =
      (blockIdx.x % shape.blocks_per_row << shape.log_slots) + (member >> shape.log_helpers);
  const Row<Bits> row(selection, number);
  const Wanted wanted = selection.wanted(number);

  auto* entries = reinterpret_cast<Entry<Key>*>(dynamic_shared_memory()) + block_row * length;
#pragma unroll 4
  for (int i = member; i < length; i += row_threads) {
    const Entry<Key> entry = row.entry(i);
    entries[i] = row.allows(i) ? entry : Entry<Key>::end();
  }
  const Results<Bits> results(selection, number);
  __syncthreads();

  const int share = ceil_div(length, helpers) | 1;  // odd, against bank conflicts
  const int first = min(helper * share, length), own_share = min(share, length - first);
  const auto count_up_to = [&](Entry<Key> bound) -> uint32_t {
    int later = count_after(bound, entries + first, own_share);
    for (int distance = 1; distance < helpers; distance *= 2) later += shuffle_xor(later, distance);
    return length - later;
  };
  const auto own_rank = [&] {
    const Entry<Key> entry = index < length ? entries[index] : Entry<Key>::end();
    const uint32_t rank = count_up_to(entry) - 1;
    return entry.is_end() ? ~0u : rank;
  };
  constexpr Key kMaxKey = KeyCodec<Bits>::kMaxKey;
  uint32_t rank = own_rank(), count = row.where ? count_up_to({INT32_MAX, kMaxKey}) : length;
  if (selection.is_spoilt_by_nan() && count_up_to({INT32_MAX, kMaxKey - 1}) < count) count = 0;
  if (selection.goal == Goal::kTopByIndex) {
    __syncthreads();
    if (helper == 0 && index < length) {
      entries[index] = rank <= wanted.last ? Entry<Key>{index, 0} : Entry<Key>::end();
    }
    __syncthreads();
    rank = own_rank();
  }

  if (helper != 0 || own_row != number) return;
  if (rank < count && rank - wanted.first < selection.width())
    results.put(rank - wanted.first, index);
  if (index < selection.width() && wanted.first + index >= count) results.fill(index);
}

}  // namespace

void select_by_counting(const Selection& selection, cudaStream_t stream) {
  constexpr int kComparisonsPerThread = 16, kLogMostThreads = 17;
  const int64_t slots = std::max<int64_t>(selection.length, selection.width());
  // Listing the winners by index takes a second count, for which one block must hold the row.
  const int log_most_helpers =
      selection.goal == Goal::kTopByIndex ? kLogThreads - ceil_log2(slots) : 5;
  CountingShape shape;
  shape.log_helpers =
      std::max(0, std::min({ceil_log2(ceil_div(slots, kComparisonsPerThread)), log_most_helpers,
                            kLogMostThreads - ceil_log2(selection.rows * slots)}));
  shape.log_slots = std::min(ceil_log2(slots), kLogThreads - shape.log_helpers);
  shape.blocks_per_row = ceil_div(slots, 1 << shape.log_slots);
  const int block_rows = kThreads >> (shape.log_helpers + shape.log_slots);
  visit_width(selection.x.itemsize, [&](auto bits) {
    using Bits = decltype(bits);
    const int shared_bytes = block_rows * selection.length * sizeof(Entry<KeyOf<Bits>>);
    const Grid grid{ceil_div(selection.rows, block_rows) * shape.blocks_per_row, kThreads,
                    shared_bytes};
    launch(count_ranks<Bits>, grid, stream, selection, shape);
  });
}

}  // namespace jax_prune::cuda
