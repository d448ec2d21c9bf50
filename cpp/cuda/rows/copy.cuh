// The one row copy. A block takes a tile of the result, finds out where the tile's rows come from,
// and hands that to a TileCopy.
#pragma once

#include "cuda/rows/copy_plan.cuh"

namespace jax_prune::cuda {

// From this width on, rows with narrow units are stored in vectors, but for their ends.
constexpr int kMinAskewBytes = 256;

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
