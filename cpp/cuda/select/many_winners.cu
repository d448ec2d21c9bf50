// Top k by value for more winners than one block can sort: list a band of ranks, sort runs, and
// merge them. The merges alternate between a spare list and the band's own part of the results,
// whose values have room for the keys.
#include <algorithm>

#include "cuda/select/lists.cuh"
#include "cuda/select/sort.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kSortThreads = 512, kRunLength = kSortThreads * kListItems;
constexpr int kThreads = 256, kTileLength = kThreads * kListItems;
static_assert(kRunLength % kTileLength == 0);

// Less than the band's count if `where` leaves too few.
template <class Bits>
__device__ int listed_count(const SiftPlan& plan, int64_t row) {
  return static_cast<uint32_t>(List<Bits>(plan, 0, row).header->counts);
}

// Issues all of a thread's loads before it waits for one.
template <int kBlockThreads, class Key, class EntryAt>
__device__ void stage(Entry<Key>* list, int count, EntryAt entry_at) {
  Share<Key> loaded;
#pragma unroll
  for (int i = 0; i < kListItems; ++i) {
    loaded[i] = entry_at(min(i * kBlockThreads + static_cast<int>(threadIdx.x), count - 1));
  }
#pragma unroll
  for (int i = 0; i < kListItems; ++i) list[i * kBlockThreads + threadIdx.x] = loaded[i];
  __syncthreads();
}

template <class Bits>
__global__ void bracket_band(const __grid_constant__ Selection selection,
                             const __grid_constant__ SiftPlan plan,
                             const __grid_constant__ Band band) {
  const int64_t number = global_thread();
  if (number >= selection.rows) return;
  const Row<Bits> row(selection, number);
  auto low = Entry<KeyOf<Bits>>::begin();
  if (band.first > 0) low = row.bound_after(*band.last_before.example<uint32_t>(number));
  const auto high = row.bound_after(*band.last.example<uint32_t>(number));
  *List<Bits>(plan, 0, number).header = {{low, high}, 0, false};
}

template <class Bits>
__global__ void __launch_bounds__(kSortThreads)
    sort_runs(const __grid_constant__ SiftPlan plan, const __grid_constant__ EntryArrays arrays) {
  const uint32_t runs = ceil_div(arrays.capacity, kRunLength);
  const int64_t row = blockIdx.x / runs;
  const int first = blockIdx.x % runs * kRunLength;
  const int count = min(listed_count<Bits>(plan, row) - first, kRunLength);
  if (count <= 0) return;
  const auto entries = Entries<Bits>::of_row(arrays, row) + first;

  auto* run = reinterpret_cast<Entry<KeyOf<Bits>>*>(dynamic_shared_memory());
  stage<kSortThreads>(run, count, [&](int i) { return entries[i]; });
  merge_sort(run, count, count, Team());
  for (int i = threadIdx.x; i < count; i += kSortThreads) entries.set(i, run[i]);
}

// Leaves in `tile` the `count` entries from `first` on that merging pairs of runs gives.
template <class Bits>
__device__ void merge_tile(Entries<Bits> runs, int run_length, int total, int first, int count,
                           Entry<KeyOf<Bits>>* tile) {
  __shared__ int splits[2];  // what the left run gives before the tile, and before its end
  const int before = first % (2 * run_length), start = first - before;
  const int left_count = min(total - start, run_length);
  const int right_count = min(total - start - left_count, run_length);
  const Entries<Bits> left = runs + start, right = left + left_count;
  if (const int warp = threadIdx.x / kWarpSize; warp < 2) {
    const int split =
        taken_from_left<kWarpSize>(left, left_count, right, right_count, before + warp * count);
    if (lane() == 0) splits[warp] = split;
  }
  __syncthreads();

  const int from_left = splits[1] - splits[0];
  const int left_shift = splits[0], right_shift = left_count + before - splits[1];
  stage<kThreads>(tile, count,
                  [&](int i) { return left[i + (i < from_left ? left_shift : right_shift)]; });
  const int own_first = threadIdx.x * kListItems;
  Share<KeyOf<Bits>> share;
  if (own_first < count) share = merged_share(tile, 0, from_left, count, own_first);
  __syncthreads();
  store_share(share, tile, own_first, count);
  __syncthreads();
}

// The last merge writes the results from place `band_first` on, and the others write `to`.
template <class Bits>
__global__ void __launch_bounds__(kThreads)
    merge_runs(const __grid_constant__ Selection selection, const __grid_constant__ SiftPlan plan,
               const __grid_constant__ EntryArrays from, const __grid_constant__ EntryArrays to,
               int run_length, int band_first) {
  __shared__ Entry<KeyOf<Bits>> tile[kTileLength];
  const uint32_t tiles = ceil_div(from.capacity, kTileLength);
  const int64_t row = blockIdx.x / tiles;
  const int first = blockIdx.x % tiles * kTileLength, total = listed_count<Bits>(plan, row);
  const int count = min(total - first, kTileLength);
  if (count > 0)
    merge_tile(Entries<Bits>::of_row(from, row), run_length, total, first, count, tile);

  if (2 * run_length < from.capacity) {
    const auto merged = Entries<Bits>::of_row(to, row) + first;
    for (int i = threadIdx.x; i < count; i += kThreads) merged.set(i, tile[i]);
    return;
  }
  const Results<Bits> results(selection, row);
  for (int i = threadIdx.x; i < min(from.capacity - first, kTileLength); i += kThreads) {
    const uint32_t place = band_first + first + i;
    i < count ? results.put(place, tile[i].index) : results.fill(place);
  }
}

// The memory of `count` places of the results, from `first` on. Rows that are interleaved there
// share it out anew, so that each gets adjacent entries.
EntryArrays room_in_results(const Selection& selection, int32_t first, int32_t count) {
  const auto share_out = [&](Tensor tensor) {
    const int64_t interleaved = tensor.stride[0];
    tensor.data = static_cast<char*>(tensor.data) + first * interleaved * tensor.itemsize;
    for (BatchMap::Axis& axis : tensor.batch.axes) {
      if (axis.stride < interleaved) axis.stride *= count;
    }
    return tensor;
  };
  return {share_out(selection.values), share_out(selection.indices), count};
}

}  // namespace

void sort_band(const Selection& selection, const SiftPlan& plan, const Band& band,
               cudaStream_t stream) {
  EntryArrays spare = plan.arrays(0, selection.x.itemsize);
  if (band.count > spare.capacity) {
    spare = room_in_results(selection, band.first + band.count, band.count);
  }
  spare.capacity = band.count;
  const EntryArrays own = room_in_results(selection, band.first, band.count);
  const auto source = [&](int merges_left) { return merges_left % 2 ? spare : own; };
  const int64_t runs = ceil_div(band.count, kRunLength);
  const int merges = std::max(ceil_log2(runs), 1);  // the last one also writes the values

  visit_width(selection.x.itemsize, [&](auto bits) {
    using Bits = decltype(bits);
    launch(bracket_band<Bits>, {ceil_div(selection.rows, kThreads), kThreads}, stream, selection,
           plan, band);
    fill_list(selection, plan, 0, source(merges), stream);
    const Grid grid{selection.rows * runs, kSortThreads, kRunLength * sizeof(Entry<KeyOf<Bits>>)};
    launch(sort_runs<Bits>, grid, stream, plan, source(merges));
    for (int merge = 0; merge < merges; ++merge) {
      launch(merge_runs<Bits>, {selection.rows * ceil_div(band.count, kTileLength), kThreads},
             stream, selection, plan, source(merges - merge), source(merges - merge - 1),
             kRunLength << merge, band.first);
    }
  });
}

}  // namespace jax_prune::cuda
