// The first few ranks of a long row. One pass notes the least key of each segment. The k segments
// with the least of those hold all k winners, so the second kernel reads few others.
#include <algorithm>
#include <numeric>

#include "cuda/select/lists.cuh"
#include "cuda/select/shortlist.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kThreads = 128;

template <class Bits>
constexpr int kSegment = kSegmentBytes / sizeof(Bits);

template <class Bits>
constexpr int kItems = sizeof(Bits) == 8 ? 16 : 32;

template <class Bits>
constexpr int kWarpSegments = kItems<Bits> / Row<Bits>::kPerVector;

template <class Bits>
__device__ uint32_t segment_count(const Row<Bits>& row, uint32_t segment) {
  return (row.head + row.length + segment - 1) >> (__ffs(segment) - 1);
}

template <class Bits>
__global__ void __launch_bounds__(kThreads)
    screen_rows(const __grid_constant__ Selection selection, const __grid_constant__ SiftPlan plan,
                uint32_t blocks_per_row) {
  using Key = KeyOf<Bits>;
  constexpr int kPerVector = Row<Bits>::kPerVector;
  const int64_t number = blockIdx.x / blocks_per_row;
  const uint32_t warp = (blockIdx.x % blocks_per_row * kThreads + threadIdx.x) / kWarpSize;
  const uint32_t first = warp * kWarpSegments<Bits>;
  const Row<Bits> row(selection, number, Reads::kContiguous);
  auto tile =
      row.template load<kItems<Bits>>(first * kSegment<Bits> + lane() * kPerVector, kSegment<Bits>);
  lose_invalid(tile.keys, tile.valid);

  Key own_least;
  bool own_is_empty;
#pragma unroll
  for (int s = 0; s < kWarpSegments<Bits>; ++s) {
    Key least = tile.keys[s * kPerVector];
#pragma unroll
    for (int i = 1; i < kPerVector; ++i) least = min(least, tile.keys[s * kPerVector + i]);
    least = least_in_warp(least);
    const bool is_empty =
        !__any_sync(kAllLanes, tile.valid >> s * kPerVector & (1 << kPerVector) - 1);
    if (s == 0 || lane() == s) own_least = least, own_is_empty = is_empty;
  }
  if (lane() >= kWarpSegments<Bits> || first + lane() >= segment_count(row, kSegment<Bits>)) return;
  const List<Bits> list(plan, 0, number);
  list.keys[first + lane()] = own_least;
  if (row.where) list.indices[first + lane()] = own_is_empty;
}

template <class Bits>
void launch_screen_rows(const Selection& selection, const SiftPlan& plan, cudaStream_t stream) {
  const uint32_t blocks_per_row = ceil_div(row_slots(selection), kThreads * kItems<Bits>);
  launch(screen_rows<Bits>, {selection.rows * blocks_per_row, kThreads}, stream, selection, plan,
         blocks_per_row);
}

// A thread takes a stretch of whole segments, and its neighbours the same of the adjacent rows.
struct ColumnGrid {
  uint32_t segment, stretch;
  Divisor adjacent_rows, stretches;
};

template <class Bits>
__global__ void __launch_bounds__(kThreads, 7)
    screen_columns(const __grid_constant__ Selection selection,
                   const __grid_constant__ SiftPlan plan, const __grid_constant__ ColumnGrid grid) {
  using Key = KeyOf<Bits>;
  const uint32_t thread = global_thread(), rest = thread / grid.adjacent_rows;
  const int64_t number =
      int64_t{rest / grid.stretches} * grid.adjacent_rows.value() + thread % grid.adjacent_rows;
  if (number >= selection.rows) return;
  const Row<Bits> row(selection, number);
  __builtin_assume(row.stride > 1);
  const List<Bits> list(plan, 0, number);
  uint32_t offset = rest % grid.stretches * grid.stretch;
  const uint32_t end = min(offset + grid.stretch, row.length);
  for (uint32_t segment = offset / grid.segment; offset < end; ++segment) {
    Key least = ~Key{0};
    bool is_empty = true;
    do {
      auto tile = row.template load<kItems<Bits>, 16>(offset, Row<Bits>::kPerVector);
      lose_invalid(tile.keys, tile.valid);
#pragma unroll
      for (const Key key : tile.keys.items) least = min(least, key);
      is_empty &= !tile.valid;
      offset += kItems<Bits>;
    } while (offset & (grid.segment - 1) && offset < end);
    list.keys[segment] = least;
    if (row.where) list.indices[segment] = is_empty;
  }
}

template <class Bits>
void launch_screen_columns(const Selection& selection, const SiftPlan& plan, cudaStream_t stream) {
  // Longer stretches repay a thread's start, where they leave enough threads.
  constexpr int64_t kLongStretch = 128, kEnoughThreads = 1 << 18;
  const uint32_t segment = column_segment(selection.length);
  const bool are_many = selection.rows * selection.length >= kEnoughThreads * kLongStretch;
  const uint32_t stretch = std::max<uint32_t>(segment, are_many * kLongStretch);
  const ColumnGrid grid{segment, stretch, Divisor(std::gcd(selection.x.stride[0], selection.rows)),
                        Divisor(ceil_div(int64_t{selection.length}, stretch))};
  const int64_t threads = selection.rows * grid.stretches.value();
  require(threads <= INT32_MAX, "the input needs more than 2^31 threads");
  launch(screen_columns<Bits>, {ceil_div(threads, kThreads), kThreads}, stream, selection, plan,
         grid);
}

constexpr int kPickThreads = 512;

// The first rank alone needs no list: it is the first entry of the best segment with its key.
template <class Bits, class SegmentAt>
__device__ void pick_first(const Row<Bits>& row, uint32_t segment, uint32_t listed,
                           SegmentAt segment_at, const Results<Bits>& results) {
  using Key = KeyOf<Bits>;
  constexpr int kWarps = kPickThreads / kWarpSize, kPerVector = Row<Bits>::kPerVector;
  __shared__ Entry<Key> by_warp[kWarps];
  Entry<Key> best = Entry<Key>::end();
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < listed; i += kPickThreads) best = lesser(best, segment_at(i));
  best = least_in_warp(best);
  if (lane() == 0) by_warp[threadIdx.x / kWarpSize] = best;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  best = least_in_warp(by_warp[lane() % kWarps]);
  if (best.is_end()) {
    if (lane() == 0) results.fill(0);
    return;
  }
  uint32_t index = ~0u;
  for (uint32_t place = lane() * kPerVector; place < segment; place += kSegment<Bits>) {
    const auto tile = row.template load<kPerVector>(best.index * segment + place, 0);
    const uint32_t ties =
        tile.valid & mask_of<kPerVector>([&](int i) { return tile.keys[i] == best.key; });
    if (ties) index = min(index, tile.position(__ffs(ties) - 1));
  }
  index = least_in_warp(index);
  if (lane() == 0) results.put(0, index);
}

template <class Bits, Reads kReads>
__global__ void __launch_bounds__(kPickThreads, 2)
    pick_from_segments(const __grid_constant__ Selection selection,
                       const __grid_constant__ SiftPlan plan) {
  using Key = KeyOf<Bits>;
  using Candidates = Shortlist<Key, 1536>;
  __shared__ typename Candidates::Memory memory;
  __shared__ uint32_t chosen[kPickThreads];
  Candidates shortlist(memory, selection.k, 2 * selection.k);
  const Results<Bits> results(selection, blockIdx.x);
  const Row<Bits> row(selection, blockIdx.x, kReads);
  const List<Bits> segments(plan, 0, blockIdx.x);
  const uint32_t segment =
      kReads == Reads::kContiguous ? kSegment<Bits> : column_segment(selection.length);
  const uint32_t listed = segment_count(row, segment);

  const auto segment_at = [&](uint32_t i) {
    return row.where && segments.indices[i] ? Entry<Key>::end() : Entry<Key>{i, segments.keys[i]};
  };
  if (selection.k == 1) return pick_first(row, segment, listed, segment_at, results);
  Entry<Key> bound = shortlist.bound_for(listed, segment_at);
  const uint32_t chosen_count = shortlist.collect(bound, [&](Entry<Key> before) {
#pragma unroll 2
    for (uint32_t i = threadIdx.x; i < listed; i += kPickThreads) {
      HeldTile<Key, 1> one;
      one.set(0, segment_at(i), true);
      shortlist.add(one, Entry<Key>{one.indices()[0], one.keys[0]} < before);
    }
  });
  if (threadIdx.x < chosen_count) chosen[threadIdx.x] = memory.list[threadIdx.x].index;
  shortlist.clear();

  // No winner has a greater key than the last of these segments.
  bound = bound.is_end() || bound.key + 1 == 0 ? Entry<Key>::end() : Entry<Key>{0, bound.key + 1};
  const uint32_t count = shortlist.collect(bound, [&](Entry<Key> before) {
    constexpr int kPickItems = sizeof(Bits) == 8                                ? 8
                               : sizeof(Bits) == 4 || kReads == Reads::kStrided ? 16
                                                                                : 32;
    constexpr int kPerVector = Row<Bits>::kPerVector;
    const uint32_t lanes = segment / kPickItems;
    for (uint32_t i = threadIdx.x / lanes; i < chosen_count; i += kPickThreads / lanes) {
      const uint32_t offset = chosen[i] * segment + threadIdx.x % lanes * kPerVector;
      const auto tile = row.template load<kPickItems>(offset, lanes * kPerVector);
      shortlist.add(tile, mask_before(tile, before));
    }
  });
  shortlist.put_winners(selection, results, count);
}

}  // namespace

void select_by_screening(const Selection& selection, const SiftPlan& plan, cudaStream_t stream) {
  visit_width(selection.x.itemsize, [&](auto bits) {
    using Bits = decltype(bits);
    visit_layout(selection, [&](auto reads) {
      const auto screen =
          reads() == Reads::kStrided ? launch_screen_columns<Bits> : launch_screen_rows<Bits>;
      screen(selection, plan, stream);
      launch(pick_from_segments<Bits, reads()>, {selection.rows, kPickThreads}, stream, selection,
             plan);
    });
  });
}

}  // namespace jax_prune::cuda
