// Finds the rows of slots and copies them, in one launch. A Layout describes the slots:
//
//   Slot               has `extent()` and `source(place, start, length)`, as a RunSlot has
//   kSlotBytes         what is read to know one
//   kMayBeEven         whether all may have the same rows in the result
//   reader(example)    a Reader, which loads a Slot by its number
//   report(plan, tile, source_of, rows_before)     writes any further results
#pragma once

#include "cuda/rows/grid.cuh"
#include "cuda/rows/slots.cuh"

namespace jax_prune::cuda {

// The base of a Layout. `even_rows` is what each slot has in the result, or 0 if they differ.
struct SlotCounts {
  SlotCounts(int64_t slots, int64_t even_rows)
      : slots(slots), even_rows(even_rows), by_even_rows(even_rows) {}

  uint32_t slots, even_rows;
  Divisor by_even_rows;
};

// The source of `row`, which lies in one of the directory's `count` slots from `first` on.
// `slot_at` counts from there.
template <class Directory, class Slots>
__device__ int32_t find_source(uint32_t row, const SlotCounts& layout, const Directory& directory,
                               Slots slot_at, uint32_t first, uint32_t count, uint32_t length) {
  const uint32_t slot =
      layout.even_rows ? row / layout.by_even_rows - first : directory.slot_of(row, count);
  const Rows start = directory.start(slot);
  return directory.slot(slot, slot_at).source(row - start.to, start.from, length);
}

// For one example, a row to each block and a slot to each lane. No barrier stands before the copy,
// and the first load waits for no other argument. If the grid has one more block for each row, that
// reports while the others copy.
template <class Layout>
__global__ void __launch_bounds__(kCopyThreads, kCopyBlocksResident)
    copy_row_by_warps(const typename Layout::Reader slot_at, uint32_t slots,
                      const __grid_constant__ CopyPlan plan,
                      const __grid_constant__ Layout layout) {
  __shared__ uint32_t rows_before[kWarpSize + 1];
  typename Layout::Slot slot = {};
  if (lane() < slots) slot = slot_at(lane());
  plan.prefetch.start();
  const bool copies = blockIdx.x < plan.tiles;
  Tile tile = plan.tile(copies ? blockIdx.x : (blockIdx.x - plan.tiles) * plan.parts.value());
  tile.example = 0;
  const TileCopy copy(plan, tile);
  const Rows end = running_sum_over_warp(lane() < slots ? slot.extent() : Rows{});
  const Rows start = from_earlier_lane(end, 1);
  const uint32_t row = tile.first_row;
  const int32_t own = slot.source(row - start.to, start.from, plan.length);
  const bool is_own = start.to <= row && row < end.to;
  const int32_t source = __reduce_min_sync(kAllLanes, is_own ? own : kFilled);
  if (copies) copy.run_from(source);
  if (copies && gridDim.x > plan.tiles) return;

  if (threadIdx.x < kWarpSize) rows_before[lane() + 1] = end.to;
  if (threadIdx.x == 0) rows_before[0] = 0;
  __syncthreads();
  layout.report(
      plan, tile, [&](uint32_t) { return source; },
      [&](uint32_t number) { return rows_before[number]; });
}

// The same for tiles of several rows. Each warp lists the slots for itself, and a row looks for its
// own from the tile's first on.
template <class Layout>
__global__ void __launch_bounds__(kCopyThreads, kCopyBlocksResident)
    copy_rows_by_warps(const typename Layout::Reader slot_at, uint32_t slots,
                       const __grid_constant__ CopyPlan plan,
                       const __grid_constant__ Layout layout) {
  __shared__ struct {
    Rows starts[kWarpSize + 1];
    typename Layout::Slot slots[kWarpSize];
  } by_warp[kCopyThreads / kWarpSize];
  typename Layout::Slot slot = {};
  if (lane() < slots) slot = slot_at(lane());
  plan.prefetch.start();
  Tile tile = plan.tile(blockIdx.x);
  tile.example = 0;
  const TileCopy copy(plan, tile);
  auto& listed = by_warp[threadIdx.x / kWarpSize];
  if (lane() == 0) listed.starts[0] = {};
  const Rows end = running_sum_over_warp(lane() < slots ? slot.extent() : Rows{});
  listed.starts[lane() + 1] = end;
  listed.slots[lane()] = slot;
  const uint32_t first = __popc(__ballot_sync(kAllLanes, end.to <= tile.first_row));
  __syncwarp();

  const auto source_of = [&](uint32_t i) {
    const uint32_t row = tile.first_row + i;
    uint32_t number = first;
#pragma unroll 1
    while (number < slots && listed.starts[number + 1].to <= row) ++number;
    const Rows start = listed.starts[number];
    return number < slots ? listed.slots[number].source(row - start.to, start.from, plan.length)
                          : kFilled;
  };
  copy.run(source_of);
  layout.report(plan, tile, source_of, [&](uint32_t number) { return listed.starts[number].to; });
}

// Each block sums all slots for itself. For a single example, the first load waits for no other
// argument.
template <int kSlotsPerThread, class Layout>
__global__ void __launch_bounds__(kCopyThreads, kCopyBlocksResident)
    copy_few_slots(const typename Layout::Reader first_reader, uint32_t slots, bool is_single,
                   const __grid_constant__ CopyPlan plan, const __grid_constant__ Layout layout) {
  __shared__ Directory<typename Layout::Slot, kSlotsPerThread> directory;
  __shared__ int32_t sources[kMaxTileRows];
  auto slot_at = first_reader;
  if (!is_single) slot_at = layout.reader(plan.tile(blockIdx.x).example);
  const typename decltype(directory)::Loaded loaded(slot_at, slots);
  plan.prefetch.start();
  // The copy is prepared while the slots arrive, if the registers hold both.
  if constexpr (kSlotsPerThread > 1) directory.build(loaded, slots, {});
  const Tile tile = plan.tile(blockIdx.x);
  const TileCopy copy(plan, tile);
  if constexpr (kSlotsPerThread == 1) directory.build(loaded, slots, {});
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < tile.rows; i += kCopyThreads) {
    const uint32_t row = tile.first_row + i;
    sources[i] = row < directory.start(layout.slots).to
                     ? find_source(row, layout, directory, slot_at, 0, layout.slots, plan.length)
                     : kFilled;
  }
  __syncthreads();
  const auto source_of = [&](uint32_t i) { return sources[i]; };
  copy.run(source_of);
  layout.report(plan, tile, source_of, [&](uint32_t slot) { return directory.start(slot).to; });
}

// For slots with even rows, a block knows which are its own, and of those before needs only the
// sum. It has at most one for each thread.
template <class Layout>
__global__ void __launch_bounds__(kCopyThreads, kCopyBlocksResident)
    copy_own_slots(const __grid_constant__ CopyPlan plan, const __grid_constant__ Layout layout) {
  __shared__ Directory<typename Layout::Slot, 1> directory;
  __shared__ int32_t sources[kMaxTileRows];
  const Tile tile = plan.tile(blockIdx.x);
  const auto read = layout.reader(tile.example);
  const uint32_t first = min(tile.first_row / layout.by_even_rows, layout.slots);
  const uint32_t count = min(layout.slots - first, uint32_t{kCopyThreads});
  constexpr int kInFlight = 8;
  Rows own = {};
  for (uint32_t next = threadIdx.x; next < first;) {
    typename Layout::Slot earlier[kInFlight] = {};
#pragma unroll
    for (auto& slot : earlier) {
      if (next < first) slot = read(next);
      next += kCopyThreads;
    }
#pragma unroll
    for (const auto& slot : earlier) own.from = add_counts(own.from, slot.extent().from);
  }
  const auto rows_before = [&](uint32_t slot) { return slot * layout.even_rows; };
  const Rows start{sum_over_block(own).from, rows_before(first)};
  __syncthreads();
  const auto slot_at = [&](uint32_t i) { return read(first + i); };
  directory.build({slot_at, count}, count, start);
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < tile.rows; i += kCopyThreads) {
    const uint32_t row = tile.first_row + i;
    sources[i] = row < rows_before(layout.slots)
                     ? find_source(row, layout, directory, slot_at, first, count, plan.length)
                     : kFilled;
  }
  __syncthreads();
  const auto source_of = [&](uint32_t i) { return sources[i]; };
  TileCopy(plan, tile).run(source_of);
  layout.report(plan, tile, source_of, rows_before);
}

// What the blocks of `copy_many_slots` tell each other. A chunk has a slot for each thread.
struct SharedSums {
  SharedSums(const CopyPlan& plan, uint32_t slots, Scratch scratch)
      : chunks(ceil_div(slots, kCopyThreads)),
        slots(slots),
        example_words(int64_t{2} * chunks + slots + 1 + plan.count),
        words(reinterpret_cast<uint32_t*>(scratch.data)) {
    require(scratch.bytes / 4 > plan.copy.examples * example_words, "too little scratch space");
    next_tile = words + plan.copy.examples * example_words;
  }

  __device__ uint32_t* totals(uint32_t example) const { return words + example * example_words; }
  // Where slots begin in the result; or in x, if all have the same rows and so need no `sources`.
  __device__ uint32_t* starts(uint32_t example) const { return totals(example) + 2 * chunks; }
  __device__ uint32_t* sources(uint32_t example) const { return starts(example) + slots + 1; }

  uint32_t chunks, slots;
  int64_t example_words;
  uint32_t *words, *next_tile;
};

template <class Layout>
__device__ void sum_chunks(const Layout& layout, const SharedSums& sums, uint32_t examples) {
  for (uint32_t task = blockIdx.x; task < examples * sums.chunks; task += gridDim.x) {
    const uint32_t example = task / sums.chunks, chunk = task % sums.chunks;
    const uint32_t slot = chunk * kCopyThreads + threadIdx.x;
    const Rows total =
        sum_over_block(slot < layout.slots ? layout.reader(example)(slot).extent() : Rows{});
    if (threadIdx.x < 2)
      sums.totals(example)[2 * chunk + threadIdx.x] = threadIdx.x ? total.to : total.from;
    __syncthreads();
  }
}

template <class Layout>
__device__ void list_sources(const CopyPlan& plan, const Layout& layout, const SharedSums& sums) {
  __shared__ Directory<typename Layout::Slot, 1> directory;
  // Where chunks are few, several blocks share the rows of each.
  const uint32_t all_chunks = plan.copy.examples * sums.chunks;
  const uint32_t shares = layout.even_rows ? 1 : max(gridDim.x / all_chunks, 1u),
                 share = blockIdx.x % shares;
  uint32_t summed = 0;  // `start` is the sum of this example's chunks before that one
  Rows start = {};
  for (uint32_t task = blockIdx.x / shares; task < all_chunks;
       task += ceil_div(gridDim.x, shares)) {
    const uint32_t example = task / sums.chunks, chunk = task % sums.chunks;
    if (summed <= task - chunk) summed = task - chunk, start = {};
    const uint32_t* totals = sums.totals(example);
    Rows own = {};
#pragma unroll 4
    for (uint32_t i = summed - (task - chunk) + threadIdx.x; i < chunk; i += kCopyThreads) {
      own = own + Rows{totals[2 * i], totals[2 * i + 1]};
    }
    start = start + sum_over_block(own);
    summed = task;
    __syncthreads();

    const uint32_t first = chunk * kCopyThreads;
    const auto slot_at = [&, read = layout.reader(example)](uint32_t i) { return read(first + i); };
    const uint32_t count = min(layout.slots - first, uint32_t{kCopyThreads});
    directory.build({slot_at, count}, count, start);
    if (share == 0 && threadIdx.x < count) {
      uint32_t* starts = sums.starts(example) + first;
      const Rows next = directory.start(threadIdx.x + 1);
      starts[threadIdx.x + 1] = layout.even_rows ? next.from : next.to;
      if (first + threadIdx.x == 0) starts[0] = 0;
    }
    if (layout.even_rows) continue;
    uint32_t* sources = sums.sources(example);
    const uint32_t end = min(directory.start(count).to, plan.count);
    for (uint32_t row = start.to + share * kCopyThreads + threadIdx.x; row < end;
         row += shares * kCopyThreads) {
      sources[row] = find_source(row, layout, directory, slot_at, first, count, plan.length);
    }
  }
}

// A thread takes consecutive rows, which mostly share a slot and so a trip to memory.
template <class Layout>
__device__ void find_even_sources(const CopyPlan& plan, const Layout& layout, const Tile& tile,
                                  const uint32_t* starts, int32_t* sources) {
  const auto slot_at = layout.reader(tile.example);
  const uint32_t share = ceil_div(tile.rows, kCopyThreads) | 1;  // odd, against bank conflicts
  const uint32_t end = min((threadIdx.x + 1) * share, tile.rows);
  for (uint32_t i = threadIdx.x * share; i < end;) {
    const uint32_t number = (tile.first_row + i) / layout.by_even_rows;
    const auto slot = slot_at(min(number, layout.slots - 1));
    const uint32_t start = starts[min(number, layout.slots - 1)];
#pragma unroll 1
    for (uint32_t place = tile.first_row + i - number * layout.even_rows;
         i < end && place < layout.even_rows; ++i, ++place) {
      sources[i] = number < layout.slots ? slot.source(place, start, plan.length) : kFilled;
    }
  }
}

// The blocks sum the slots together, so the work is linear in their number.
template <class Layout>
__global__ void __launch_bounds__(kCopyThreads, kCopyBlocksResident)
    copy_many_slots(const __grid_constant__ CopyPlan plan, const __grid_constant__ Layout layout,
                    const __grid_constant__ SharedSums sums) {
  if (global_thread() == 0) *sums.next_tile = gridDim.x;
  sum_chunks(layout, sums, plan.copy.examples);
  sync_grid();
  list_sources(plan, layout, sums);
  sync_grid();
  __shared__ int32_t sources[kMaxTileRows];
  __shared__ uint32_t next_tile;
  // Tiles go to whichever block is free, so that the blocks stay close together in memory.
  for (uint32_t number = blockIdx.x; number < plan.tiles;) {
    uint32_t next = gridDim.x;
    if (threadIdx.x == 0 && next < plan.tiles) next = atomicAdd(sums.next_tile, 1);
    const Tile tile = plan.tile(number);
    const uint32_t *starts = sums.starts(tile.example), *listed = sums.sources(tile.example);
    const auto rows_before = [&](uint32_t slot) {
      return layout.even_rows ? slot * layout.even_rows : starts[slot];
    };
    if (Layout::kMayBeEven && layout.even_rows) {
      find_even_sources(plan, layout, tile, starts, sources);
    } else {
      const uint32_t total = starts[layout.slots];
#pragma unroll 4
      for (uint32_t i = threadIdx.x; i < tile.rows; i += kCopyThreads) {
        const int32_t source = listed[tile.first_row + i];
        sources[i] = tile.first_row + i < total ? source : kFilled;
      }
    }
    if (threadIdx.x == 0) next_tile = next;
    __syncthreads();
    const auto source_of = [&](uint32_t i) { return sources[i]; };
    layout.report(plan, tile, source_of, rows_before);
    TileCopy(plan, tile).run<false>(source_of);
    number = next_tile;
    __syncthreads();
  }
}

template <class Layout>
void copy_slots(const RowCopy& copy, const Layout& layout, Scratch scratch, cudaStream_t stream) {
  constexpr int kMostPerThread = 8, kMostSummedBytes = 128 * 1024;
  constexpr int kCopiedPerSlotByte = 4;  // larger tiles lie too far apart in memory
  const int64_t slot_bytes = int64_t{layout.slots} * Layout::kSlotBytes;
  const int64_t rows = copy.examples * copy.rows.size[0];
  const int resident = kCopyBlocksResident * multiprocessors();
  if (copy.examples == 1 && layout.slots <= kWarpSize && rows <= resident) {
    const CopyPlan plan(copy, 0, 1);
    const Grid grid{plan.tiles + (plan.tiles + rows <= resident ? rows : 0), kCopyThreads};
    return launch(copy_row_by_warps<Layout>, grid, stream, layout.reader(0), layout.slots, plan,
                  layout);
  }
  if (layout.slots <= kMostPerThread * kCopyThreads) {
    const CopyPlan plan(copy, kCopiedPerSlotByte * slot_bytes);
    // Looking for each unit's slot pays only for wide units, and while the copy is too short to
    // hide a barrier.
    if (copy.examples == 1 && layout.slots <= kWarpSize && plan.tiles <= 2 * resident &&
        plan.unit_bytes == sizeof(uint4)) {
      return launch(copy_rows_by_warps<Layout>, plan.grid(), stream, layout.reader(0), layout.slots,
                    plan, layout);
    }
    const auto kernel = layout.slots <= kCopyThreads ? copy_few_slots<1, Layout>
                                                     : copy_few_slots<kMostPerThread, Layout>;
    return launch(kernel, plan.grid(), stream, layout.reader(0), layout.slots, copy.examples == 1,
                  plan, layout);
  }
  if constexpr (Layout::kMayBeEven) {
    if (layout.even_rows && slot_bytes <= kMostSummedBytes) {
      const int64_t most_rows = int64_t{layout.even_rows} * (kCopyThreads - 1);
      const CopyPlan plan(copy, kCopiedPerSlotByte * slot_bytes,
                          std::min<int64_t>(most_rows, kMaxTileRows));
      return launch(copy_own_slots<Layout>, plan.grid(), stream, plan, layout);
    }
  }
  constexpr int kLeastTileBytes = 32 * 1024;
  const CopyPlan plan(copy, kLeastTileBytes);
  const SharedSums sums(plan, layout.slots, scratch);
  const int64_t chunks = copy.examples * sums.chunks;
  require(chunks <= INT32_MAX, "too many slots");
  launch_together(copy_many_slots<Layout>, {std::max(plan.tiles, chunks), kCopyThreads}, stream,
                  plan, layout, sums);
}

}  // namespace jax_prune::cuda
