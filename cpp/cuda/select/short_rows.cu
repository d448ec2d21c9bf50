// Short rows: a few lanes hold a row in registers and sort its keys, whatever the data.
#include "cuda/common/scan.cuh"
#include "cuda/select/bitonic.cuh"
#include "cuda/select/plan.h"
#include "cuda/select/tiles.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kThreads = 128;

// Gives every lane of the row its first kFewRanks ranks, at half the cost of a whole sort.
template <class Key, int kItems>
__device__ void sort_first_ranks(Vector<Key, kItems>& keys, int lanes) {
  sort_registers(keys);
  for (int distance = 1; distance < lanes; distance *= 2) {
    exchange<kFewRanks, true>(keys, distance, false);
    sort_bitonic<kFewRanks>(keys);
  }
}

// Item `i` of the first N, without an index at run time, which would push them out of registers.
template <int N, class Key, int kItems>
__device__ Key item_at(Vector<Key, kItems> keys, uint32_t i) {
  if constexpr (N == 1) {
    return keys[0];
  } else {
#pragma unroll
    for (int j = 0; j < N / 2; ++j) keys[j] = i & N / 2 ? keys[j + N / 2] : keys[j];
    return item_at<N / 2>(keys, i);
  }
}

// Which of a lane's elements have the ranks up to a given one, found from that rank's key.
struct Winners {
  uint32_t mask;
  int last = -1;    // the item that has the rank itself, if this lane holds it
  uint32_t before;  // winners in earlier lanes
  uint32_t count;   // in the row; short of the rank if the row is

  template <class Tile, class Key>
  __device__ Winners(const Tile& tile, Key key, uint32_t rank, int lanes) {
    mask = mask_below(tile, key);
    uint32_t ties = (key == ~Key{0} ? tile.valid : mask_below(tile, key + 1)) & ~mask;
    const uint32_t own = __popc(mask) | __popc(ties) << 16;
    const uint32_t through = scan_lanes(own, lanes), earlier = through - own;
    const uint32_t total = __shfl_sync(kAllLanes, through, lanes - 1, lanes);
    const uint32_t winning_ties = rank + 1 - (total & 0xffff);
    before = (earlier & 0xffff) + min(earlier >> 16, winning_ties);
    count = (total & 0xffff) + min(total >> 16, winning_ties);
    for (uint32_t tie = earlier >> 16; ties && tie < winning_ties; ties &= ties - 1) {
      mask |= ties & -ties;
      if (++tie == winning_ties) last = __ffs(ties) - 1;
    }
  }
};

// A lane holds kItems consecutive elements.
template <class Bits, int kItems, bool kOnlyFirstRanks>
__global__ void __launch_bounds__(kThreads)
    short_rows(const __grid_constant__ Selection selection, int log_lanes) {
  using Key = KeyOf<Bits>;
  const int lanes = 1 << log_lanes, member = threadIdx.x & (lanes - 1);
  // Lanes past the last row repeat it, because shuffles need them.
  const bool writes = global_thread() >> log_lanes < selection.rows;
  const int64_t number = writes ? global_thread() >> log_lanes : selection.rows - 1;
  const Row<Bits> row(selection, number);
  const auto tile = row.template load<kItems>(member * kItems, Row<Bits>::kPerVector);
  const Wanted wanted = selection.wanted(number);

  Vector<Key, kItems> sorted = tile.keys;
  lose_invalid(sorted, tile.valid);
  kOnlyFirstRanks ? sort_first_ranks(sorted, lanes) : sort_across_threads<false>(sorted, lanes);
  const auto winners_up_to = [&](uint32_t rank) {
    const uint32_t slot = min(rank, static_cast<uint32_t>(lanes * kItems - 1));
    Key key = item_at<kOnlyFirstRanks ? kFewRanks : kItems>(sorted, slot);
    if (!kOnlyFirstRanks) key = __shfl_sync(kAllLanes, key, slot / kItems, lanes);
    return Winners(tile, key, rank, lanes);
  };

  const Results<Bits> results(selection, number);
  if (!selection.is_top_k()) {
    const uint32_t nan_lanes = __ballot_sync(kAllLanes, holds_nan<Bits>(selection, tile));
    const bool is_spoilt = nan_lanes >> (lane() - member) & kAllLanes >> (kWarpSize - lanes);
#pragma unroll 1
    for (uint32_t place = 0; place < selection.width(); ++place) {
      const Winners winners = winners_up_to(wanted.pivot + place);
      if (is_spoilt || winners.count <= wanted.pivot + place) {
        if (writes && member == 0) results.fill(place);
      } else if (writes && winners.last >= 0) {
        results.put(place, tile.first + winners.last);
      }
    }
    return;
  }

  const Winners winners = winners_up_to(wanted.pivot);
  auto* list = reinterpret_cast<Entry<Key>*>(dynamic_shared_memory());
  list += (threadIdx.x >> log_lanes) * (selection.k | 1);
  uint32_t place = winners.before;
  for (uint32_t mask = winners.mask; mask; mask &= mask - 1) {
    const uint32_t index = tile.first + __ffs(mask) - 1;
    list[place++] = {index, row.codec.key(row.data[index * row.stride])};
  }
  __syncwarp();
  for (place = member; writes && place < selection.width(); place += lanes) {
    if (place >= winners.count) {
      results.fill(place);
    } else if (selection.goal == Goal::kTopByIndex) {
      results.put(place, list[place].index);
    } else {
      results.put(winners.count - 1 - count_after(list[place], list, winners.count),
                  list[place].index);
    }
  }
}

}  // namespace

int64_t row_slots(const Selection& selection) {
  const Tensor& x = selection.x;
  uint64_t offsets = reinterpret_cast<uintptr_t>(x.data);
  for (const BatchMap::Axis& axis : x.batch.axes) offsets |= axis.stride * x.itemsize;
  if (x.stride[0] != 1 || offsets % kVectorBytes == 0) return selection.length;
  const int alignment = offsets & -offsets;
  return int64_t{selection.length} + (kVectorBytes - alignment) / x.itemsize;
}

void select_short_rows(const Selection& selection, cudaStream_t stream) {
  // More items in a lane mean less work for each, and a longer wait for the first result.
  const int64_t slots = row_slots(selection);
  const bool is_busy = selection.rows * slots > 1 << 20 && selection.x.itemsize < 8;
  const int items = slots > (is_busy ? 16 : 16 * kWarpSize) ? 32 : 16;
  const int log_lanes = ceil_log2(ceil_div(slots, items));
  const bool only_first_ranks =
      selection.k > 0 && selection.k <= kFewRanks - (selection.goal == Goal::kRankAndNext);
  visit_width(selection.x.itemsize, [&](auto bits) {
    using Bits = decltype(bits);
    Grid grid{ceil_div(selection.rows << log_lanes, kThreads), kThreads};
    if (selection.is_top_k()) {
      grid.shared_bytes = (kThreads >> log_lanes) * (selection.k | 1) * sizeof(Entry<KeyOf<Bits>>);
    }
    auto kernel = only_first_ranks ? short_rows<Bits, 16, true> : short_rows<Bits, 16, false>;
    if (items == 32)
      kernel = only_first_ranks ? short_rows<Bits, 32, true> : short_rows<Bits, 32, false>;
    launch(kernel, grid, stream, selection, log_lanes);
  });
}

}  // namespace jax_prune::cuda
