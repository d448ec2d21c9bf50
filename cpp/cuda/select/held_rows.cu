// The first few ranks of a row that one block holds in registers.
#include "cuda/select/shortlist.cuh"
#include "cuda/select/small.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kMaxThreads = 1024, kFewItems = 4, kManyItems = kMaxHeldLength / kMaxThreads;

template <class Bits, int kItems>
__global__ void __launch_bounds__(kMaxThreads, 1)
    held_rows(const __grid_constant__ SmallSelection selection) {
  using Key = KeyOf<Bits>;
  using List = Shortlist<Key, 512>;
  __shared__ typename List::Memory memory;
  List shortlist(memory, selection.k, selection.k * 5 / 4 + 1);  // the fewest comparisons in all
  // Irregular shifts keep a periodic row from giving a few threads all its best entries.
  const auto entries = load_entries<Bits, kItems>(selection, blockIdx.x, [&](int i) {
    return i * blockDim.x + ((threadIdx.x + (i * 0x9e3779b9u >> 23)) & (blockDim.x - 1));
  });
  const Results<Bits, SmallTensor> results(selection, blockIdx.x);

  HeldTile<Key, kItems> tile;
  Entry<Key> least = Entry<Key>::end();
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    tile.set(i, entries[i], true);
    least = lesser(least, entries[i]);
  }
  Entry<Key> bound = shortlist.bound_from(least);
  if (selection.k == 1 && !bound.is_end()) {
    if (threadIdx.x == 0) results.put(0, bound.index - 1);
    return;
  }
  const uint32_t count = shortlist.collect(bound, [&](Entry<Key> before) {
    shortlist.add(tile, mask_of<kItems>([&](int i) { return entries[i] < before; }));
  });
  shortlist.put_winners(selection, results, count);
}

}  // namespace

void select_held_rows(const Selection& selection, cudaStream_t stream) {
  // More items in a thread mean less work for each, and a longer wait for the result.
  const bool is_busy = selection.rows * selection.length > 1 << 19;
  const int items = is_busy || selection.length > kFewItems * 512 ? kManyItems : kFewItems;
  const int threads =
      1 << ceil_log2(std::max({ceil_div(selection.length, items), 2 * selection.k, kWarpSize}));
  visit_width(selection.x.itemsize, [&](auto bits) {
    using Bits = decltype(bits);
    const bool has_few = selection.length <= kFewItems * threads;
    launch(has_few ? held_rows<Bits, kFewItems> : held_rows<Bits, kManyItems>,
           {selection.rows, threads}, stream, as_small(selection));
  });
}

}  // namespace jax_prune::cuda
