// The first few ranks of a row that one block holds in registers. The row is dealt into more than k
// groups. The k-th of their least entries bounds the winners, and lets few others through.
#include "cuda/select/small.cuh"
#include "cuda/select/sort.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kMaxThreads = 512;

template <class Bits, int kItems>
__global__ void __launch_bounds__(kMaxThreads)
    held_rows(const __grid_constant__ SmallSelection selection, int log_group_threads) {
  using Key = KeyOf<Bits>;
  __shared__ Entry<Key> bound;
  __shared__ int listed;
  auto* list = reinterpret_cast<Entry<Key>*>(dynamic_shared_memory());
  const uint32_t threads = blockDim.x, k = selection.k;
  // Irregular shifts keep a periodic row from filling a few groups with all its best entries.
  const auto entries = load_entries<Bits, kItems>(selection, blockIdx.x, [&](int i) {
    return i * threads + ((threadIdx.x + (i * 0x9e3779b9u >> 23)) & (threads - 1));
  });
  const Results<Bits, SmallTensor> results(selection, blockIdx.x);

  Entry<Key> least = entries[0];
#pragma unroll
  for (int i = 1; i < kItems; ++i) least = lesser(least, entries[i]);
#pragma unroll 1
  for (int distance = 1; distance < 1 << log_group_threads; distance *= 2) {
    least = lesser(least, shuffle_xor(least, distance));
  }
  const bool leads = threadIdx.x % (1u << log_group_threads) == 0;
  if (leads) list[threadIdx.x >> log_group_threads] = least;
  if (threadIdx.x == 0) bound = Entry<Key>::end(), listed = 0;
  __syncthreads();
  const int rank = rank_in(list, threads >> log_group_threads, least, log_group_threads);
  if (leads && rank == k - 1 && !least.is_end()) bound = {least.index + 1, least.key};
  __syncthreads();

  const Entry<Key> past_winners = bound;
  if (k == 1 && !past_winners.is_end()) {
    if (threadIdx.x == 0) results.put(0, past_winners.index - 1);
    return;
  }
  int passed = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) passed += entries[i] < past_winners;
  Entry<Key>* next = list + (passed ? atomicAdd(&listed, passed) : 0);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (entries[i] < past_winners) *next++ = entries[i];
  }
  __syncthreads();

  const uint32_t count = listed, first = k - selection.width();
  uint32_t place = threadIdx.x;
  Entry<Key> own;
  if (count > threads) {
    merge_sort(list, count, count, Team());
    own = list[place];
  } else {
    const int log_helpers = min(__clz(max(count, 1u) - 1) - __clz(threads - 1), 3);
    own = entry_or_end(list, threadIdx.x >> log_helpers, count);
    if (__any_sync(kAllLanes, !own.is_end())) place = rank_in(list, count, own, log_helpers);
    if (threadIdx.x % (1u << log_helpers)) own = Entry<Key>::end();
  }
  if (!own.is_end() && place - first < selection.width()) results.put(place - first, own.index);
  if (threadIdx.x < selection.width() && first + threadIdx.x >= count) results.fill(threadIdx.x);
}

}  // namespace

void select_held_rows(const Selection& selection, cudaStream_t stream) {
  constexpr int kFewItems = 4, kManyItems = kMaxHeldLength / kMaxThreads;
  static_assert(kManyItems / 2 <= kListItems && 2 * kMaxHeldK <= kMaxThreads);
  // More items in a thread mean less work for each, and a longer wait for the result.
  const bool is_busy = selection.rows * selection.length > 1 << 19;
  const auto log_threads_for = [&](int items) {
    return std::max({ceil_log2(ceil_div(selection.length, items)), ceil_log2(2 * selection.k), 5});
  };
  const int log_threads = is_busy || 1 << log_threads_for(kFewItems) > kMaxThreads
                              ? log_threads_for(kManyItems)
                              : log_threads_for(kFewItems);
  const int items = selection.length <= kFewItems << log_threads ? kFewItems : kManyItems;
  // Only k groups reach before the bound. With many items, sorting has room for half of all.
  const int log_groups = ceil_log2(items == kFewItems ? selection.k * 5 / 4 : 2 * selection.k);
  visit_width(selection.x.itemsize, [&](auto bits) {
    using Bits = decltype(bits);
    const int shared_bytes =
        (std::min(items, kManyItems / 2) << log_threads) * sizeof(Entry<KeyOf<Bits>>);
    launch(items == kFewItems ? held_rows<Bits, kFewItems> : held_rows<Bits, kManyItems>,
           {selection.rows, 1 << log_threads, shared_bytes}, stream, as_small(selection),
           std::min(log_threads - log_groups, 3));
  });
}

}  // namespace jax_prune::cuda
