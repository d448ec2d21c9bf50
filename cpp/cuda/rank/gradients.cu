// Both gradients come from one launch, so that the blocks of one fill the gaps of the other.
#include "cuda/rank/kernel_gradient.cuh"
#include "cuda/rank/x_gradient.cuh"

namespace jax_prune::cuda {
namespace {

template <class Kind>
__global__ void __launch_bounds__(kTileThreads, Kind::resident_blocks)
    find_gradients(const __grid_constant__ RankTask task, const __grid_constant__ Shares shares,
                   const __grid_constant__ XGradient d_x) {
  if (blockIdx.x < shares.blocks) return sum_share<Kind>(task, shares, blockIdx.x);
  find_x_gradient<Kind>(task, d_x, blockIdx.x - shares.blocks);
}

// About `wanted` blocks, as far as their sums fit into `scratch`.
Shares plan_shares(const RankTask& task, const Tensor& d_kernel, int64_t wanted, int sum_bytes,
                   Scratch scratch) {
  constexpr int kLeastShare = 256, kLeastToShare = 768;  // adding the shares takes a launch
  const int64_t ranks = task.ranks;
  Shares shares{.stride = round_up(d_kernel.size[2], 4),
                .parts = scratch.data,
                .d_kernel = Kernels(d_kernel),
                .output_bands = Divisor(ceil_div(task.out.width, task.tile_size)),
                .feature_bands = Divisor(ceil_div(task.x.width, task.tile_size)),
                .ranks = Divisor(ranks)};
  const int64_t slot_parts = task.lists.count * ranks;
  const int64_t slot_blocks =
      slot_parts * shares.output_bands.value() * shares.feature_bands.value();
  const int64_t slots =
      std::min(wanted / slot_blocks, scratch.bytes / (slot_parts * shares.stride * sum_bytes));
  // Sorted ranks have unknown lengths, and each may end with a short share.
  const int64_t cuts =
      std::clamp<int64_t>(task.sorted.items ? slots - ranks + 1 : slots / ranks, 1,
                          task.length < kLeastToShare ? 1 : task.length / kLeastShare);
  shares.length = Divisor(ceil_div(task.length, cuts));
  shares.slots = Divisor(task.sorted.items ? cuts + ranks - 1 : cuts * ranks);
  shares.blocks = slot_blocks * shares.slots.value();
  return shares;
}

template <class T>
void launch_add_shares(const RankTask& task, const Shares& shares, cudaStream_t stream) {
  // The commonest rank has perhaps twice the mean number of shares.
  const int64_t parts = 2 * shares.slots.value() / task.ranks;
  const int ways =
      std::min(1 << ceil_log2(ceil_div(parts, AddBlocks::kInFlight)), AddBlocks::kMostWays);
  const int runs = AddBlocks::kThreads / ways;
  const AddBlocks blocks{Divisor(runs), Divisor(ceil_div(shares.stride / 4, runs))};
  const int64_t pairs = task.lists.count * task.ranks * task.ranks;
  launch(add_shares<T>, {pairs * blocks.pair_blocks.value(), AddBlocks::kThreads}, stream, task,
         shares, blocks);
}

}  // namespace

void sum_gradients(const RankTask& task, const Tensor& d_x, void* d_x_sums, const Tensor& d_kernel,
                   Scratch scratch, cudaStream_t stream) {
  const XGradient x{StackedRows(d_x), static_cast<char*>(d_x_sums),
                    ItemTiles(task, d_x ? task.x.width : 0, task.splits)};
  const RunBlocks runs(task);
  const Grid pass{d_x ? task.lists.count * runs.list_blocks.value() : 0, RunBlocks::kThreads};
  visit_product(task.dtype, task.full_precision, task.tile_size, [&]<class Kind>(Kind) {
    using T = typename Kind::Element;
    // Shares take long, so they start first, and leave the other gradient a quarter of the room.
    const int wanted = multiprocessors() * Kind::resident_blocks * (d_x ? 3 : 4) / 4;
    const Shares shares =
        d_kernel ? plan_shares(task, d_kernel, wanted, sizeof(Sum<T>), scratch) : Shares{};

    if (task.sorted.are_mutual) {
      launch(pass_over_sums<Sum<T>, true>, pass, stream, task, x, runs);
    } else if (d_x) {
      check(cudaMemsetAsync(d_x_sums, 0, d_x.elements * sizeof(Sum<T>), stream));
    }
    launch(find_gradients<Kind>, product_grid(task, shares.blocks + x.tiles.blocks), stream, task,
           shares, x);
    if (d_kernel && shares.length.value() < task.length) launch_add_shares<T>(task, shares, stream);
    if constexpr (sizeof(T) == 2) launch(pass_over_sums<T, false>, pass, stream, task, x, runs);
  });
}

}  // namespace jax_prune::cuda
