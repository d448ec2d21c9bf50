// The one row copy. A block takes a tile of the result, finds out where the tile's rows come from,
// and hands that to a TileCopy.
#pragma once

#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/rows/rows.h"

namespace jax_prune::cuda {

constexpr int kCopyThreads = 256;
constexpr int kCopyBlocksResident = 4;
constexpr int kMaxTileRows = 4096;
// A block that reads a whole table to find its rows repays that by copying so many times as much.
constexpr int kCopiedPerRead = 16;

// For each thread: enough to cover the latency of memory.
HOST_DEVICE constexpr int units_in_flight(int unit_bytes) {
  return unit_bytes <= 2 ? 12 : unit_bytes == 4 ? 8 : 4;
}

// Sources that name no row.
constexpr int32_t kFilled = INT32_MAX, kInvalid = -1;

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
    if (unit_bytes < sizeof(uint4)) least_bytes = std::max(least_bytes, kLeastNarrowBytes);
    const int64_t width = std::max<int64_t>(row_units, 1), height = std::max<int64_t>(count, 1);
    const int64_t busy_tiles =
        ceil_div(int64_t{kBusyBlocks} * multiprocessors(), std::max<int64_t>(copy.examples, 1));
    const int64_t share = std::max<int64_t>(ceil_div(height * width, busy_tiles), kCopyThreads);
    const int64_t most_units = std::clamp<int64_t>(
        least_bytes / unit_bytes, units_in_flight(unit_bytes) * kCopyThreads, 1 << 20);
    const int64_t cuts = std::max(ceil_div(width, most_units), width / share);
    units = Divisor(ceil_div(width, cuts));
    parts = Divisor(ceil_div(width, units.value()));
    const int64_t rows =
        std::clamp<int64_t>(std::min(ceil_div(share, width), most_units / width), 1, most_rows);
    // Even with no row to copy, a kernel may have a count to report.
    row_tiles = Divisor(ceil_div(height, rows));
    tile_rows = ceil_div(height, row_tiles.value());
    tiles = copy.examples * row_tiles.value() * parts.value();
    require(tiles <= INT32_MAX, "the input needs more than 2^31 thread blocks");
  }

  Grid grid() const { return {tiles, kCopyThreads}; }

  __device__ Tile tile(uint32_t number) const {
    const uint32_t rest = number / parts, row_tile = rest % row_tiles;
    const uint32_t first_row = row_tile * tile_rows;
    return {rest / row_tiles, first_row, min(tile_rows, count - first_row), row_tile,
            number % parts};
  }

  Divisor parts, row_tiles, units;  // the last: of one row in one tile
  uint32_t tile_rows, length, count;
  int unit_bytes;
  int64_t tiles, row_units, from_stride, to_stride;
  RowCopy copy;
};

// Made before the sources are known, so that its arithmetic overlaps the wait for them.
class TileCopy {
 public:
  __device__ TileCopy(const CopyPlan& plan, const Tile& tile) : plan_(plan), tile_(tile) {
    const int64_t first_unit = uint64_t{tile.part} * plan.units.value();
    const auto start_of = [&](const Tensor& tensor) {
      return static_cast<char*>(tensor.data) + tensor.batch(tile.example) * tensor.itemsize +
             first_unit * plan.unit_bytes;
    };
    from_ = start_of(plan.copy.x);
    to_ = start_of(plan.copy.rows) + tile.first_row * plan.to_stride;
    units_ = min(int64_t{plan.units.value()}, plan.row_units - first_unit);
  }

  // `source_of(i)` is the row of x for the tile's row i.
  template <bool kOneRow = false, class Sources>
  __device__ void run(Sources source_of) const {
    if (plan_.unit_bytes == 16) return run_in<uint4, kOneRow>(source_of);
    if (plan_.unit_bytes == 8) return run_in<uint64_t, kOneRow>(source_of);
    if (plan_.unit_bytes == 4) return run_in<uint32_t, kOneRow>(source_of);
    if (plan_.unit_bytes == 2) return run_in<uint16_t, kOneRow>(source_of);
    run_in<uint8_t, kOneRow>(source_of);
  }

  // For a plan whose tiles have one row.
  __device__ void run_from(int32_t source) const {
    run<true>([source](uint32_t) { return source; });
  }

 private:
  template <class Unit>
  __device__ Unit fill() const {
    const Tensor& fill = plan_.copy.fill;
    Unit unit{};
    if (!fill) return unit;
    const auto* element =
        static_cast<uint8_t*>(fill.data) + fill.batch(tile_.example) * fill.itemsize;
    uint8_t bytes[sizeof(Unit)];
#pragma unroll
    for (int i = 0; i < sizeof(Unit); ++i) bytes[i] = element[i & (fill.itemsize - 1)];
    memcpy(&unit, bytes, sizeof(Unit));
    return unit;
  }

  template <class Unit, bool kOneRow, class Sources>
  __device__ void run_in(Sources source_of) const {
    constexpr int kUnitsInFlight = units_in_flight(sizeof(Unit));
    const Unit filler = fill<Unit>();
    Unit marker;
    memcpy(&marker, plan_.copy.marker, sizeof(Unit));
    const Divisor by_units = plan_.units;
    // Only a tile of one row can be narrower than the plan says.
    const uint32_t items = tile_.rows * units_;
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < items; first += kUnitsInFlight * kCopyThreads) {
      Unit values[kUnitsInFlight];
      const auto for_items = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < kUnitsInFlight; ++i) {
          const uint32_t item = first + i * kCopyThreads, row = kOneRow ? 0 : item / by_units;
          visit(i, item < items, row, item - row * by_units.value());
        }
      };
      // All sources are asked for before the first is waited for.
      int32_t sources[kUnitsInFlight];
      for_items([&](int i, bool exists, uint32_t row, uint32_t) {
        sources[i] = exists ? source_of(row) : kFilled;
      });
      for_items([&](int i, bool, uint32_t, uint32_t unit) {
        const uint32_t source = sources[i];
        values[i] = sources[i] < 0 ? marker : filler;
        const auto* row = reinterpret_cast<const Unit*>(from_ + source * plan_.from_stride);
        if (source < plan_.length) values[i] = row[unit];
      });
      for_items([&](int i, bool exists, uint32_t row, uint32_t unit) {
        if (exists) reinterpret_cast<Unit*>(to_ + row * plan_.to_stride)[unit] = values[i];
      });
    }
  }

  const CopyPlan& plan_;
  Tile tile_;
  const char* from_;
  char* to_;
  uint32_t units_;
};

}  // namespace jax_prune::cuda
