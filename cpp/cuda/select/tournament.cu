// The first few ranks of a small input. Each lane sorts a few entries, and a warp draws the least
// of its lanes' first ones, k times. If a row has several warps, their winners meet likewise.
#include "cuda/select/small.cuh"
#include "cuda/select/sort.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kItems = kTournamentWarpLength / kWarpSize;
constexpr int kLogLeastWarps = 2;  // in a block

// Gives lane r the warp's entry of rank r, for r below k. `next()` is a lane's following entry.
template <class Key, class Next>
__device__ Entry<Key> draw(int k, Entry<Key> own, Next next) {
  Entry<Key> drawn = Entry<Key>::end();
#pragma unroll 1
  for (int rank = 0; rank < k; ++rank) {
    const Entry<Key> least = least_in_warp(own);
    if (rank == lane()) drawn = least;
    if (least.index == own.index) own = next();
  }
  return drawn;
}

template <class Bits>
__global__ void __launch_bounds__(1024)
    tournament(const __grid_constant__ SmallSelection selection, int log_warps) {
  using Key = KeyOf<Bits>;
  const uint32_t warp = (blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize;
  const uint32_t own_row = warp >> log_warps, part = warp - (own_row << log_warps);
  const uint32_t row = min(own_row, static_cast<uint32_t>(selection.rows) - 1);
  auto entries = load_entries<Bits, kItems>(
      selection, row, [&](int i) { return part * kTournamentWarpLength + i * kWarpSize + lane(); });
  const Results<Bits, SmallTensor> results(selection, row);
  const int k = selection.k;

  sort_registers(entries);
  Entry<Key> winner = draw(k, entries[0], [&] {
#pragma unroll
    for (int i = 0; i < kItems; ++i)
      entries[i] = i + 1 < kItems ? entries[i + 1] : Entry<Key>::end();
    return entries[0];
  });
  if (log_warps > 0) {
    auto* lists = reinterpret_cast<Entry<Key>*>(dynamic_shared_memory());
    lists += threadIdx.x / kWarpSize * (k | 1);
    if (lane() < k) lists[lane()] = winner;
    __syncthreads();
    if (part != 0) return;
    int place = lane() * (k | 1);
    const int end = lane() >> log_warps ? 0 : place + k;
    const auto next = [&] { return entry_or_end(lists, place++, end); };
    winner = draw(k, next(), next);
  }

  const uint32_t place = lane() - (k - selection.width());
  if (place >= selection.width() || own_row != row) return;
  winner.is_end() ? results.fill(place) : results.put(place, winner.index);
}

}  // namespace

void select_by_tournament(const Selection& selection, cudaStream_t stream) {
  const int log_warps = ceil_log2(ceil_div(selection.length, kTournamentWarpLength));
  const int warps = 1 << std::max(log_warps, kLogLeastWarps);
  visit_width(selection.x.itemsize, [&](auto bits) {
    using Bits = decltype(bits);
    const int shared_bytes = warps * (selection.k | 1) * sizeof(Entry<KeyOf<Bits>>);
    const Grid grid{ceil_div(selection.rows << log_warps, warps), warps * kWarpSize, shared_bytes};
    launch(tournament<Bits>, grid, stream, as_small(selection), log_warps);
  });
}

}  // namespace jax_prune::cuda
