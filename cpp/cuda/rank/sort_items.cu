// A stable counting sort by own rank. One launch counts in chunks, and the next places the items.
#include "cuda/rank/item.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize, kMaxChunks = 256;
constexpr int kMaxClasses = 64;  // the ranks, and 0

struct Chunks {
  uint32_t count, length;
  uint32_t* tallies;     // [lists, ranks + 1, count]
  uint32_t* are_mutual;  // [lists, count]
};

// Calls `visit(number, rank, peers)` in all threads for the chunk's items, in order. `peers` are
// the lanes with the same rank. Past the end, that is kMaxClasses.
template <class Visitor>
__device__ void for_each_item(const RankTask& task, const Chunks& chunks, Visitor visit) {
  const uint32_t list = blockIdx.x / chunks.count,
                 begin = blockIdx.x % chunks.count * chunks.length;
  const uint32_t end = min(begin + chunks.length, task.length);
  for (uint32_t place = begin + threadIdx.x; place - threadIdx.x < end; place += kThreads) {
    const uint32_t number = unsorted_item(task, list, min(place, end - 1));
    const uint32_t rank = place < end ? Item(task, number).sound_rank(task) : kMaxClasses;
    visit(number, rank, __match_any_sync(kAllLanes, rank));
  }
}

__device__ uint32_t peers_before(uint32_t peers) { return __popc(peers & ((1u << lane()) - 1)); }

__global__ void __launch_bounds__(kThreads)
    count_items(const __grid_constant__ RankTask task, Chunks chunks) {
  __shared__ uint32_t counts[kMaxClasses + 1];
  if (threadIdx.x <= kMaxClasses) counts[threadIdx.x] = 0;
  __syncthreads();
  bool is_mutual = true;
  for_each_item(task, chunks, [&](uint32_t number, uint32_t rank, uint32_t peers) {
    if (task.sorted.are_mutual) is_mutual &= Item(task, number).is_mutual(task);
    if (peers_before(peers) == 0) atomicAdd(&counts[rank], __popc(peers));
  });
  is_mutual = __syncthreads_and(is_mutual);
  if (threadIdx.x == 0) chunks.are_mutual[blockIdx.x] = is_mutual;
  if (threadIdx.x > task.ranks) return;
  const uint32_t list = blockIdx.x / chunks.count, chunk = blockIdx.x % chunks.count;
  chunks.tallies[(list * (task.ranks + 1) + threadIdx.x) * chunks.count + chunk] =
      counts[threadIdx.x];
}

// Of one rank's items: how many lie before this chunk, up to its end, and in the list.
struct Tally {
  uint32_t before, through, total;
};

// A warp sums `term(rank)` over all ranks.
template <class Term>
__device__ uint32_t sum_over_ranks(const RankTask& task, Term term) {
  uint32_t sum = 0;
  for (uint32_t rank = lane(); rank <= task.ranks; rank += kWarpSize) sum += term(rank);
  return __reduce_add_sync(kAllLanes, sum);
}

// A warp lists the tiles of `rank` that begin in this chunk, after all of earlier chunks. Blocks
// that run at the same time then gather the same rows.
__device__ void list_tiles(const RankTask& task, const Tally* tallies, uint32_t rank,
                           uint32_t start, bool is_last, Span* tiles) {
  const uint32_t size = task.tile_size;
  const auto tiles_in = [&](uint32_t items) { return (items + size - 1) >> (__ffs(size) - 1); };
  const uint32_t others = sum_over_ranks(task, [&](uint32_t other) {
    return other == rank ? 0
                         : tiles_in(other < rank ? tallies[other].through : tallies[other].before);
  });
  const Tally own = tallies[rank];
  const uint32_t end = is_last ? task.sorted.tile_count - others : tiles_in(own.through);
  for (uint32_t tile = tiles_in(own.before) + lane(); tile < end; tile += kWarpSize) {
    tiles[others + tile] = {rank, start + min(tile * size, own.total),
                            start + min((tile + 1) * size, own.total)};
  }
}

__global__ void __launch_bounds__(kThreads)
    place_items(const __grid_constant__ RankTask task, Chunks chunks) {
  __shared__ Tally tallies[kMaxClasses];
  __shared__ uint32_t next_place[kMaxClasses], by_warp[kMaxClasses + 1][kWarps + 1];
  const uint32_t list = blockIdx.x / chunks.count, chunk = blockIdx.x % chunks.count;
  const uint32_t warp = threadIdx.x / kWarpSize, classes = task.ranks + 1;
  static_assert(kMaxChunks <= kThreads);
  const bool decides = task.sorted.are_mutual && chunk == 0;
  const uint32_t is_mutual =
      decides && threadIdx.x < chunks.count ? chunks.are_mutual[blockIdx.x + threadIdx.x] : 1;
  for (uint32_t rank = warp; rank < classes; rank += kWarps) {
    const uint32_t* counts = chunks.tallies + (list * classes + rank) * chunks.count;
    Tally sums = {};
#pragma unroll
    for (uint32_t first = 0; first < kMaxChunks; first += kWarpSize) {
      const uint32_t other = first + lane(), count = other < chunks.count ? counts[other] : 0;
      sums.before += other < chunk ? count : 0;
      sums.through += other <= chunk ? count : 0;
      sums.total += count;
    }
    sums = {__reduce_add_sync(kAllLanes, sums.before), __reduce_add_sync(kAllLanes, sums.through),
            __reduce_add_sync(kAllLanes, sums.total)};
    if (lane() == 0) tallies[rank] = sums;
  }
  const bool are_mutual = __syncthreads_and(is_mutual);
  if (decides && threadIdx.x == 0) task.sorted.are_mutual[list] = are_mutual;
  for (uint32_t rank = warp; rank < classes; rank += kWarps) {
    const uint32_t start = sum_over_ranks(
        task, [&](uint32_t other) { return other < rank ? tallies[other].total : 0; });
    list_tiles(task, tallies, rank, start, chunk + 1 == chunks.count && rank == task.ranks,
               task.sorted.tiles + list * task.sorted.tile_count);
    if (lane() == 0) next_place[rank] = start + tallies[rank].before;
    if (lane() == 0 && chunk == 0)
      task.sorted.ends[list * classes + rank] = start + tallies[rank].total;
  }

  for_each_item(task, chunks, [&](uint32_t number, uint32_t rank, uint32_t peers) {
    for (uint32_t i = lane(); i < classes; i += kWarpSize) by_warp[i][warp] = 0;
    __syncwarp();
    if (peers_before(peers) == 0) by_warp[rank][warp] = __popc(peers);
    __syncthreads();
    if (threadIdx.x < classes) {
      uint32_t place = next_place[threadIdx.x];
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        const uint32_t count = by_warp[threadIdx.x][w];
        by_warp[threadIdx.x][w] = place;
        place += count;
      }
      next_place[threadIdx.x] = place;
    }
    __syncthreads();
    if (rank < classes) {
      task.sorted.items[list * task.length + by_warp[rank][warp] + peers_before(peers)] = number;
    }
    __syncwarp();
  });
}

}  // namespace

void sort_items(RankTask& task, bool checks_pairs, Scratch& scratch, cudaStream_t stream) {
  const int64_t lists = task.lists.count, classes = task.ranks + 1;
  Chunks chunks;
  chunks.length = round_up(ceil_div(task.length, kMaxChunks), kThreads);
  chunks.count = ceil_div(task.length, chunks.length);
  SortedLists sorted;
  sorted.tile_count = most_tiles(task.length, classes, task.tile_size);

  Scratch rest = scratch;
  sorted.tiles = rest.take<Span>(lists * sorted.tile_count);
  sorted.items = rest.take<uint32_t>(lists * task.length);
  sorted.ends = rest.take<uint32_t>(lists * classes);
  chunks.tallies = rest.take<uint32_t>(lists * classes * chunks.count);
  chunks.are_mutual = rest.take<uint32_t>(lists * chunks.count);
  if (checks_pairs) sorted.are_mutual = rest.take<uint32_t>(lists);
  if (classes > kMaxClasses || rest.bytes < 0) return;
  scratch = rest;
  task.sorted = sorted;
  launch(count_items, {lists * chunks.count, kThreads}, stream, task, chunks);
  launch(place_items, {lists * chunks.count, kThreads}, stream, task, chunks);
}

}  // namespace jax_prune::cuda
