// So few elements that only latency counts. Each finds its own rank by comparing itself with its
// whole row, in a loop that a few threads share.
#include "cuda/select/small.cuh"
#include "cuda/select/sort.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kLogThreads = 8, kThreads = 1 << kLogThreads;
constexpr int kInFlight = 4;  // loads
static_assert(kThreads >= kMaxCountedByIndex);

// A block takes 2^log_slots elements of each of its rows, with 2^log_helpers threads for each.
struct CountingShape {
  int log_helpers, log_slots;
  Divisor blocks_per_row;
};

template <class Bits>
__global__ void __launch_bounds__(kThreads)
    count_ranks(const __grid_constant__ SmallSelection selection, CountingShape shape) {
  using Key = KeyOf<Bits>;
  const int length = selection.length, helpers = 1 << shape.log_helpers;
  const int log_row_threads = shape.log_helpers + shape.log_slots,
            row_threads = 1 << log_row_threads;
  const int member = threadIdx.x & (row_threads - 1), helper = member & (helpers - 1);
  const int block_row = threadIdx.x >> log_row_threads;
  const uint32_t own_row =
      (blockIdx.x / shape.blocks_per_row << (kLogThreads - log_row_threads)) + block_row;
  const uint32_t number = min(own_row, static_cast<uint32_t>(selection.rows) - 1);
  const uint32_t index =
      (blockIdx.x % shape.blocks_per_row << shape.log_slots) + (member >> shape.log_helpers);
  const Wanted wanted = selection.wanted(number);

  auto* entries = reinterpret_cast<Entry<Key>*>(dynamic_shared_memory()) + block_row * length;
  __shared__ uint32_t tallies[kThreads];  // of a row's excluded entries, and of NaN above these
  tallies[threadIdx.x] = 0;
  __syncthreads();
  uint32_t tally = 0;
#pragma unroll 1
  for (int first = member; first < length; first += kInFlight * row_threads) {
    const auto loaded = load_entries<Bits, kInFlight>(
        selection, number, [&](int i) { return first + i * row_threads; });
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * row_threads >= length) continue;
      entries[first + i * row_threads] = loaded[i];
      tally += loaded[i].is_end() + (is_last_key<Bits>(loaded[i]) << 16);
    }
  }
  if (tally) atomicAdd(&tallies[block_row], tally);
  const Results<Bits, SmallTensor> results(selection, number);
  __syncthreads();
  tally = tallies[block_row];
  const uint32_t count = selection.is_spoilt_by_nan() && tally >> 16 ? 0 : length - tally % 65536;

  uint32_t rank;
#pragma unroll 1
  for (bool is_last = selection.goal != Goal::kTopByIndex;; is_last = true) {
    const Entry<Key> entry = entry_or_end(entries, index, length);
    rank = rank_in(entries, length, entry, shape.log_helpers);
    if (entry.is_end()) rank = ~0u;
    if (is_last) break;
    __syncthreads();
    if (helper == 0 && index < length) {
      entries[index] = rank <= wanted.last ? Entry<Key>{index, 0} : Entry<Key>::end();
    }
    __syncthreads();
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
      selection.goal == Goal::kTopByIndex ? kLogThreads - ceil_log2(slots) : 4;
  CountingShape shape;
  shape.log_helpers =
      std::max(0, std::min({ceil_log2(ceil_div(slots, kComparisonsPerThread)), log_most_helpers,
                            kLogMostThreads - ceil_log2(selection.rows * slots)}));
  shape.log_slots = std::min(ceil_log2(slots), kLogThreads - shape.log_helpers);
  shape.blocks_per_row = Divisor(ceil_div(slots, 1 << shape.log_slots));
  const int block_rows = kThreads >> (shape.log_helpers + shape.log_slots);
  visit_width(selection.x.itemsize, [&](auto bits) {
    using Bits = decltype(bits);
    const int shared_bytes = block_rows * selection.length * sizeof(Entry<KeyOf<Bits>>);
    const Grid grid{ceil_div(selection.rows, block_rows) * shape.blocks_per_row.value(), kThreads,
                    shared_bytes};
    launch(count_ranks<Bits>, grid, stream, as_small(selection), shape);
  });
}

}  // namespace jax_prune::cuda
