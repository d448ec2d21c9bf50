// The one row copy. A block takes a tile of the result, finds out where the tile's rows come from,
// and hands that to a TileCopy.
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

// From this width on, rows with narrow units are stored in vectors, but for their ends.
constexpr int kMinAskewBytes = 256;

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
  template <bool kMayBeLight = true, bool kOneRow = false, class Sources>
  __device__ void run(Sources source_of) const {
    const bool is_light = tile_.rows * units_ <= kFewInFlight * blockDim.x;
    const auto in = [&]<class Unit>(Unit) {
      const auto whole = [](uint32_t, uint32_t unit) { return unit; };
      // Only a tile of one row can be narrower than the plan says.
      const Walk all{tile_.rows * units_, plan_.units};
      if (kMayBeLight && is_light) {
        return run_in<Unit, kFewInFlight, kOneRow>(source_of, all, blockDim.x, whole);
      }
      if constexpr (sizeof(Unit) < sizeof(uint4) && !kOneRow) {
        if (units_ * sizeof(Unit) >= kMinAskewBytes) return run_askew<Unit>(source_of);
      }
      run_in<Unit, units_in_flight(sizeof(Unit)), kOneRow>(source_of, all, kCopyThreads, whole);
    };
    if (plan_.unit_bytes == 16) return in(uint4{});
    if (plan_.unit_bytes == 8) return in(uint64_t{});
    if (plan_.unit_bytes == 4) return in(uint32_t{});
    if (plan_.unit_bytes == 2) return in(uint16_t{});
    in(uint8_t{});
  }

  // For a plan whose tiles have one row.
  __device__ void run_from(int32_t source) const {
    run<true, true>([source](uint32_t) { return source; });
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

  template <class Unit>
  __device__ Unit marker() const {
    Unit unit;
    memcpy(&unit, plan_.copy.marker, sizeof(Unit));
    return unit;
  }

  // So many items, row by row.
  struct Walk {
    uint32_t items;
    Divisor in_row;
  };

  static constexpr uint32_t kNoUnit = ~0u;

  // `unit_of(row, place)` says which unit an item copies, if any.
  template <class Unit, int kInFlight, bool kOneRow, class Sources, class UnitOf>
  __device__ void run_in(Sources source_of, Walk walk, uint32_t threads, UnitOf unit_of) const {
    const Unit filler = fill<Unit>(), invalid = marker<Unit>();
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < walk.items; first += kInFlight * threads) {
      Unit values[kInFlight];
      const auto for_items = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const uint32_t item = first + i * threads, row = kOneRow ? 0 : item / walk.in_row;
          const uint32_t place = item - row * walk.in_row.value();
          __builtin_assume(place != kNoUnit);
          const uint32_t unit = unit_of(row, place);
          visit(i, item < walk.items && unit != kNoUnit, row, unit);
        }
      };
      // All sources are asked for before the first is waited for.
      int32_t sources[kInFlight];
      for_items([&](int i, bool exists, uint32_t row, uint32_t) {
        sources[i] = exists ? source_of(row) : kFilled;
      });
      for_items([&](int i, bool, uint32_t, uint32_t unit) {
        const uint32_t source = sources[i];
        values[i] = sources[i] < 0 ? invalid : filler;
        const auto* row = reinterpret_cast<const Unit*>(from_ + source * plan_.from_stride);
        if (source < plan_.length) values[i] = row[unit];
      });
      for_items([&](int i, bool exists, uint32_t row, uint32_t unit) {
        if (exists) reinterpret_cast<Unit*>(to_ + row * plan_.to_stride)[unit] = values[i];
      });
    }
  }

  // The bytes of a result's row that are stored in aligned vectors. A margin lets their source be
  // read in whole words, without leaving its row.
  template <class Unit>
  struct Middle {
    static constexpr uint32_t kMargin = sizeof(Unit) < 4 ? 3 : 0, kMask = sizeof(uint4) - 1;
    static constexpr uint32_t kEndUnits =
        (kMargin + kMask) / sizeof(Unit);  // at most, on each side

    uint32_t begin, end;

    __device__ Middle(const char* row, uint32_t bytes)
        : begin(kMargin +
                (-(static_cast<uint32_t>(reinterpret_cast<uintptr_t>(row)) + kMargin) & kMask)),
          end(begin + ((bytes - kMargin - begin) & ~kMask)) {}
  };

  template <class Unit, class Sources>
  __device__ void run_askew(Sources source_of) const {
    constexpr int kInFlight = 3;
    constexpr uint32_t kEndUnits = Middle<Unit>::kEndUnits;
    const uint32_t bytes = units_ * sizeof(Unit), items = tile_.rows * plan_.vectors.value();
    const uint4 filler = fill<uint4>();
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < items; first += kInFlight * kCopyThreads) {
      uint32_t words[kInFlight][5] = {}, shifts[kInFlight];
      int32_t sources[kInFlight];
      const auto for_items = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const uint32_t item = first + i * kCopyThreads, row = item / plan_.vectors;
          char* to = to_ + row * plan_.to_stride;
          const Middle<Unit> middle(to, bytes);
          const uint32_t byte = middle.begin + item % plan_.vectors * sizeof(uint4);
          visit(i, item < items && byte < middle.end, row, byte, to + byte);
        }
      };
      for_items([&](int i, bool exists, uint32_t row, uint32_t, char*) {
        sources[i] = exists ? source_of(row) : kFilled;
      });
      for_items([&](int i, bool, uint32_t, uint32_t byte, char*) {
        const uint32_t source = sources[i];
        const char* from = from_ + source * plan_.from_stride + byte;
        const uint32_t askew = sizeof(Unit) < 4 ? reinterpret_cast<uintptr_t>(from) % 4 : 0;
        shifts[i] = 8 * askew;
#pragma unroll
        for (int w = 0; w < 5; ++w) {
          if (source < plan_.length && (w < 4 || askew)) {
            words[i][w] = reinterpret_cast<const uint32_t*>(from - askew)[w];
          }
        }
      });
      for_items([&](int i, bool exists, uint32_t, uint32_t, char* to) {
        const auto word = [&](int w) {
          return __funnelshift_r(words[i][w], words[i][w + 1], shifts[i]);
        };
        uint4 value = sources[i] < 0 ? marker<uint4>() : filler;
        if (static_cast<uint32_t>(sources[i]) < plan_.length)
          value = {word(0), word(1), word(2), word(3)};
        if (exists) *reinterpret_cast<uint4*>(to) = value;
      });
    }

    constexpr Divisor kByEnds(2 * kEndUnits);
    run_in<Unit, 4, false>(
        source_of, {tile_.rows * 2 * kEndUnits, kByEnds}, kCopyThreads,
        [&](uint32_t row, uint32_t place) {
          const Middle<Unit> middle(to_ + row * plan_.to_stride, bytes);
          const bool is_head = place < kEndUnits;
          const uint32_t unit = is_head ? place : middle.end / sizeof(Unit) + place - kEndUnits;
          return unit * sizeof(Unit) < (is_head ? middle.begin : bytes) ? unit : kNoUnit;
        });
  }

  const CopyPlan& plan_;
  Tile tile_;
  const char* from_;
  char* to_;
  uint32_t units_;
};

}  // namespace jax_prune::cuda
