// How a row copy is cut into tiles.
#pragma once

#include <algorithm>

#include "cuda/common/prefetch.cuh"
#include "cuda/rows/rows.h"

namespace jax_prune::cuda {

constexpr int kCopyThreads = 256;
constexpr int kCopyBlocksResident = 4;
constexpr int kMaxTileRows = 4096;
// A block that reads a whole table to find its rows repays that by copying so many times as much.
constexpr int kCopiedPerRead = 16;
constexpr int kPrefetchedBytes = 4 << 20;

// For each thread: enough to cover the latency of memory.
HOST_DEVICE constexpr int units_in_flight(int unit_bytes) {
  return unit_bytes <= 2 ? 12 : unit_bytes == 4 ? 8 : 4;
}

// A tile that needs no more takes a shorter loop, whose code arrives sooner.
constexpr int kFewInFlight = 2;

// A unit is the widest access that the rows' addresses allow.
struct Tile {
  uint32_t example, first_row, rows;
  uint32_t row_tile, part;  // wide rows are cut into parts

  // Of the tiles that share their rows, one writes what else is known about them.
  __device__ bool leads() const { return part == 0; }
};

struct CopyPlan {
  // `least_bytes` is the size at which a tile repays the search for its rows. It gives way where
  // it would leave multiprocessors idle.
  explicit CopyPlan(const RowCopy& copy, int64_t least_bytes = 0, int most_rows = kMaxTileRows)
      : length(copy.x.size[0]),
        count(copy.rows.size[0]),
        from_stride(copy.x.stride[0] * copy.x.itemsize),
        to_stride(copy.rows.stride[0] * copy.x.itemsize),
        // Not if most of x stays behind.
        prefetch(copy.x,
                 std::min<int64_t>(kPrefetchedBytes, 4 * copy.rows.elements * copy.x.itemsize)),
        copy(copy) {
    require(std::max(copy.x.size[0], copy.rows.size[0]) <= INT32_MAX, "too many rows");
    // Every stride is a multiple of the row's width.
    const int64_t row_bytes = copy.rows.size[1] * copy.x.itemsize;
    const uint64_t offsets = sizeof(uint4) | row_bytes | reinterpret_cast<uintptr_t>(copy.x.data) |
                             reinterpret_cast<uintptr_t>(copy.rows.data);
    unit_bytes = offsets & -offsets;
    require(unit_bytes >= copy.x.itemsize, "buffers must be aligned to their elements");
    row_units = row_bytes / unit_bytes;

    constexpr int kBusyBlocks = 2;  // on each multiprocessor
    constexpr int64_t kLeastNarrowBytes = 32 * 1024;
    const bool prefers_light = unit_bytes < sizeof(uint4) && least_bytes < kLeastNarrowBytes;
    if (unit_bytes < sizeof(uint4)) least_bytes = std::max(least_bytes, kLeastNarrowBytes);
    const int64_t width = std::max<int64_t>(row_units, 1), height = std::max<int64_t>(count, 1);
    const int64_t busy_tiles =
        ceil_div(int64_t{kBusyBlocks} * multiprocessors(), std::max<int64_t>(copy.examples, 1));
    const int64_t share = std::max<int64_t>(ceil_div(height * width, busy_tiles), kCopyThreads);
    int64_t most_units = std::clamp<int64_t>(least_bytes / unit_bytes,
                                             units_in_flight(unit_bytes) * kCopyThreads, 1 << 20);
    constexpr int kLightUnits = kFewInFlight * kCopyThreads;
    if (prefers_light && share <= 2 * kLightUnits) most_units = kLightUnits;
    const int64_t cuts = std::max(ceil_div(width, most_units), width / share);
    units = Divisor(ceil_div(width, cuts));
    parts = Divisor(ceil_div(width, units.value()));
    vectors = Divisor(int64_t{units.value()} * unit_bytes / sizeof(uint4));
    const int64_t rows =
        std::clamp<int64_t>(std::min(ceil_div(share, width), most_units / width), 1, most_rows);
    // Even with no row to copy, a kernel may have a count to report.
    row_tiles = Divisor(ceil_div(height, rows));
    tile_rows = ceil_div(height, row_tiles.value());
    tiles = copy.examples * row_tiles.value() * parts.value();
    require(tiles <= INT32_MAX, "the input needs more than 2^31 thread blocks");
  }

  Grid grid() const { return {tiles, kCopyThreads}; }

  // For kernels that take any number of warps. Many tiny tiles then need fewer waves of blocks. A
  // smaller block still has the threads for the shorter loop.
  Grid tight_grid() const {
    const int64_t needed = ceil_div(int64_t{tile_rows} * units.value(), kFewInFlight);
    const int64_t room = kCopyBlocksResident * kCopyThreads /
                         std::max<int64_t>(ceil_div(tiles, multiprocessors()), 1);
    const int64_t threads = std::max(round_up(needed, kWarpSize), room / kWarpSize * kWarpSize);
    return {tiles, static_cast<int>(std::clamp<int64_t>(threads, kWarpSize, kCopyThreads))};
  }

  __device__ Tile tile(uint32_t number) const {
    const uint32_t rest = number / parts, row_tile = rest % row_tiles;
    const uint32_t first_row = row_tile * tile_rows;
    return {rest / row_tiles, first_row, min(tile_rows, count - first_row), row_tile,
            number % parts};
  }

  Divisor parts, row_tiles;
  Divisor units, vectors;  // of one row in one tile
  uint32_t tile_rows, length, count;
  int unit_bytes;
  int64_t tiles, row_units, from_stride, to_stride;
  Prefetch prefetch;
  RowCopy copy;
};

}  // namespace jax_prune::cuda
