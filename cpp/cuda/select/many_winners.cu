// Top k for more winners than one block can sort: list them, sort runs, and merge the runs. The
// merges alternate between the list and the results, whose values have room for the keys.
#include <algorithm>

#include "cuda/select/lists.cuh"
#include "cuda/select/sort.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kSortThreads = 512;
constexpr int kRunLength = kSortThreads * kListItems;
constexpr int kThreads = 256;

template <class Bits>
struct Buffer {
  using Key = KeyOf<Bits>;

  Bits* keys;
  uint32_t* indices;
  int64_t stride = 1;

  __device__ Buffer(const Selection& selection, const SiftPlan& plan, int64_t row,
                    bool in_results) {
    const List<Bits> list(plan, 0, row);
    keys = in_results ? selection.values.example<Bits>(row) : list.keys;
    indices = in_results ? selection.indices.example<uint32_t>(row) : list.indices;
    if (in_results) stride = selection.values.stride[0];
  }

  __device__ Entry<Key> get(uint32_t place) const {
    return {indices[place * stride], keys[place * stride]};
  }

  __device__ void set(uint32_t place, Entry<Key> entry) const {
    keys[place * stride] = entry.key;
    indices[place * stride] = entry.index;
  }
};

template <class Bits>
__device__ uint32_t winner_count(const SiftPlan& plan, int64_t row) {
  return List<Bits>(plan, 0, row).header->counts;
}

template <class Bits>
__global__ void bracket_winners(const __grid_constant__ Selection selection,
                                const __grid_constant__ SiftPlan plan,
                                const __grid_constant__ Tensor last_winners) {
  using Key = KeyOf<Bits>;
  const int64_t number = global_thread();
  if (number >= selection.rows) return;
  const Row<Bits> row(selection, number);
  const uint32_t last = *last_winners.example<uint32_t>(number);
  const auto end =
      last < row.length ? Entry<Key>{last + 1, row.entry(last).key} : Entry<Key>::end();
  *List<Bits>(plan, 0, number).header = {{Entry<Key>::begin(), end}, 0, false};
}

template <class Bits>
__global__ void __launch_bounds__(kSortThreads)
    sort_runs(const __grid_constant__ Selection selection, const __grid_constant__ SiftPlan plan,
              bool into_results) {
  const uint32_t runs = ceil_div(selection.width(), kRunLength);
  const int64_t row = blockIdx.x / runs;
  const uint32_t first = blockIdx.x % runs * kRunLength, total = winner_count<Bits>(plan, row);
  if (first >= total) return;
  const int count = min(total - first, uint32_t{kRunLength});
  const Buffer<Bits> from(selection, plan, row, false), to(selection, plan, row, into_results);

  auto* run = reinterpret_cast<Entry<KeyOf<Bits>>*>(dynamic_shared_memory());
  for (int i = threadIdx.x; i < count; i += kSortThreads) {
    run[i] = from.get(first + i);
    if (selection.goal == Goal::kTopByIndex) run[i].key = 0;
  }
  __syncthreads();
  merge_sort(run, count, count, Team());
  for (int i = threadIdx.x; i < count; i += kSortThreads) to.set(first + i, run[i]);
}

// Each entry finds its place among those of the neighbouring run.
template <class Bits>
__global__ void merge_runs(const __grid_constant__ Selection selection,
                           const __grid_constant__ SiftPlan plan, uint32_t run, bool into_results) {
  const uint32_t blocks_per_row = ceil_div(selection.width(), kThreads);
  const int64_t row = blockIdx.x / blocks_per_row;
  const uint32_t place = blockIdx.x % blocks_per_row * kThreads + threadIdx.x;
  const uint32_t total = winner_count<Bits>(plan, row);
  const bool is_last_merge = 2 * run >= selection.width();
  const Results<Bits> results(selection, row);
  if (place >= total) {
    if (is_last_merge && place < selection.width()) results.fill(place);
    return;
  }

  const Buffer<Bits> from(selection, plan, row, !into_results);
  const auto entry = from.get(place);
  const uint32_t own_run = place / run, other_start = min((own_run ^ 1) * run, total);
  uint32_t low = other_start, high = min(other_start + run, total);
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    const KeyOf<Bits> key = from.keys[middle * from.stride];
    if (key == entry.key ? from.indices[middle * from.stride] < entry.index : key < entry.key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  const uint32_t merged = place - own_run % 2 * run + (low - other_start);
  if (is_last_merge) {
    results.put(merged, entry.index);
  } else {
    Buffer<Bits>(selection, plan, row, into_results).set(merged, entry);
  }
}

}  // namespace

void select_many(const Selection& selection, const SiftPlan& plan, const Tensor& last_winners,
                 cudaStream_t stream) {
  visit_width(selection.x.itemsize, [&](auto bits) {
    using Bits = decltype(bits);
    launch(bracket_winners<Bits>, {ceil_div(selection.rows, kThreads), kThreads}, stream, selection,
           plan, last_winners);
    fill_list(selection, plan, 0, stream);

    const int64_t runs = ceil_div(int64_t{selection.k}, kRunLength);
    const int merges = std::max(ceil_log2(runs), 1);  // the last one also writes the values
    const Grid grid{selection.rows * runs, kSortThreads, kRunLength * sizeof(Entry<KeyOf<Bits>>)};
    launch(sort_runs<Bits>, grid, stream, selection, plan, merges % 2 == 0);
    for (int merge = 0; merge < merges; ++merge) {
      launch(merge_runs<Bits>,
             {selection.rows * ceil_div(int64_t{selection.k}, kThreads), kThreads}, stream,
             selection, plan, uint32_t{kRunLength} << merge, (merges - merge) % 2 == 1);
    }
  });
}

}  // namespace jax_prune::cuda
