// The first rank alone is a plain reduction, by a team of threads for each row.
#include <algorithm>

#include "cuda/select/plan.h"
#include "cuda/select/tiles.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kMaxThreads = 1024;

// Measured on an H200.
struct Tuning {
  // A whole warp takes adjacent rows, where that leaves so many blocks.
  static constexpr int kEnoughBlocks = 128;
  // A thread for each tile has the least latency. Where threads abound, each takes a few.
  static constexpr int kBusyThreads = 1 << 17, kTilesIfBusy = 4;
};

template <class Bits, Reads kReads>
constexpr int kItems = sizeof(Bits) == 8                                ? 8
                       : sizeof(Bits) == 4 || kReads == Reads::kStrided ? 16
                                                                        : 32;

template <class Bits, Reads kReads>
__global__ void __launch_bounds__(kMaxThreads)
    first_rank(const __grid_constant__ Selection selection, int log_teams) {
  using Key = KeyOf<Bits>;
  constexpr int N = kItems<Bits, kReads>;
  const Team team(kReads == Reads::kStrided ? log_teams : 0);
  bool writes;
  const int64_t number = team.row(blockIdx.x, selection.rows, writes);
  const Row<Bits> row(selection, number, kReads);
  const Results<Bits> results(selection, number);

  Entry<Key> best = Entry<Key>::end();
  row.template for_each_tile<N>(team, [&](auto tile) {
    lose_invalid(tile.keys, tile.valid);
    Key least = tile.keys[0];
#pragma unroll
    for (int i = 1; i < N; ++i) least = min(least, tile.keys[i]);
    // A thread's tiles come in the order of the row, so a tie stays with the earlier one.
    if (!tile.valid || (least >= best.key && !best.is_end())) return;
    const uint32_t ties = tile.valid & mask_of<N>([&](int i) { return tile.keys[i] == least; });
    best = {tile.position(__ffs(ties) - 1), least};
  });

  const auto least_of_team = [&](Entry<Key> own) {
    if constexpr (kReads == Reads::kContiguous) return least_in_warp(own);
    return team.reduce_in_warp(own, [](auto a, auto b) { return lesser(a, b); });
  };
  auto* by_warp = reinterpret_cast<Entry<Key>*>(dynamic_shared_memory());
  best = least_of_team(best);
  if (team.speaks_for_warp()) by_warp[threadIdx.x / kWarpSize * team.count + lane()] = best;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
#pragma unroll 4
  for (uint32_t i = lane(); i < blockDim.x / kWarpSize * team.count; i += kWarpSize) {
    best = lesser(best, by_warp[i]);
  }
  best = least_of_team(best);
  if (!writes || !team.speaks_for_warp()) return;
  best.is_end() ? results.fill(0) : results.put(0, best.index);
}

}  // namespace

void select_first_rank(const Selection& selection, cudaStream_t stream) {
  const int most_teams = std::clamp(ceil_log2(selection.rows / Tuning::kEnoughBlocks + 1) - 1,
                                    kMaxLogTeams, ceil_log2(kWarpSize));
  const int log_teams = std::min(ceil_log2(selection.x.stride[0]), most_teams);
  const int64_t blocks = ceil_div(selection.rows, 1 << log_teams);
  visit_width(selection.x.itemsize, [&]<class Bits>(Bits) {
    visit_layout(selection, [&](auto reads) {
      const int64_t tiles = ceil_div(row_slots(selection), kItems<Bits, reads()>) << log_teams;
      const int64_t wanted =
          std::max(std::min(tiles, Tuning::kBusyThreads / blocks), tiles / Tuning::kTilesIfBusy);
      const int64_t rounds = ceil_div(tiles, std::clamp<int64_t>(wanted, kWarpSize, kMaxThreads));
      const int threads = round_up(ceil_div(tiles, rounds), kWarpSize);
      const int shared_bytes = (threads / kWarpSize << log_teams) * sizeof(Entry<KeyOf<Bits>>);
      launch(first_rank<Bits, reads()>, {blocks, threads, shared_bytes}, stream, selection,
             log_teams);
    });
  });
}

}  // namespace jax_prune::cuda
