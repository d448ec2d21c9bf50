// Any one rank of a row that one block holds in registers.
#include "cuda/select/digit_search.cuh"
#include "cuda/select/small.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kMaxThreads = 1024, kFewItems = 4, kManyItems = kMaxHeldRankLength / kMaxThreads;
static_assert(kMaxHeldRankLength <= DigitSearch::kMaxLength);

template <class Bits, int kItems>
__global__ void __launch_bounds__(kMaxThreads, 1)
    held_rank(const __grid_constant__ SmallSelection selection, DigitSearch search) {
  using Key = KeyOf<Bits>;
  __shared__ Entry<Key> following[kMaxThreads / kWarpSize];
  const auto index_of = [](int i, uint32_t thread = threadIdx.x) {
    return i * blockDim.x + thread;
  };
  const uint32_t rank = selection.wanted(blockIdx.x).first;
  const auto entries = load_entries<Bits, kItems>(selection, blockIdx.x, index_of);
  const Results<Bits, SmallTensor> results(selection, blockIdx.x);
  if (threadIdx.x < kWarpSize) following[threadIdx.x] = Entry<Key>::end();

  Vector<Key, kItems> keys;
  uint32_t valid = 0;
  bool has_nan = false;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    keys[i] = entries[i].key;
    valid |= !entries[i].is_end() << i;
    has_nan |= is_last_key<Bits>(entries[i]);
  }
  const Split split = search.split<sizeof(Bits)>(keys, index_of, valid, rank,
                                                 has_nan && selection.is_spoilt_by_nan());

  Entry<Key> next = Entry<Key>::end();
  if (selection.goal == Goal::kRankAndNext) {
#pragma unroll
    for (int i = kItems - 1; i >= 0; --i) {  // so that the lowest index wins a tie
      if (split.after >> i & 1 && keys[i] <= next.key) next = {index_of(i), keys[i]};
    }
    next = least_in_warp(next);
    if (lane() == 0) following[threadIdx.x / kWarpSize] = next;
    __syncthreads();
    if (threadIdx.x < kWarpSize) next = least_in_warp(following[lane()]);
  }
  if (split.at) results.put(0, index_of(__ffs(split.at) - 1));
  if (threadIdx.x != 0) return;
  if (!split.exists) results.fill(0);
  if (selection.goal == Goal::kRank) return;
  next.is_end() ? results.fill(1) : results.put(1, next.index);
}

}  // namespace

void select_held_rank(const Selection& selection, cudaStream_t stream) {
  // More items in a thread mean less work for each, and a longer wait for the result.
  const bool is_busy = selection.rows * selection.length > 1 << 19 && selection.length > 1024;
  const bool has_many = is_busy || selection.length > kFewItems * kMaxThreads;
  const int threads =
      round_up(ceil_div(selection.length, has_many ? kManyItems : kFewItems), kWarpSize);
  visit_width(selection.x.itemsize, [&](auto bits) {
    using Bits = decltype(bits);
    launch(has_many ? held_rank<Bits, kManyItems> : held_rank<Bits, kFewItems>,
           {selection.rows, threads}, stream, as_small(selection), DigitSearch(selection.length));
  });
}

}  // namespace jax_prune::cuda
