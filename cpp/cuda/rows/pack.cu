// Packing and unpacking are each other's transpose, so they share their slots.
#include "cuda/rows/copy_slots.cuh"

namespace jax_prune::cuda {
namespace {

// Writes the segments, positions and offsets. `offset_of(b)` counts the tokens before sequence b.
template <class Sources, class Offsets>
__device__ void label(const Packing& p, Divisor by_seq, const CopyPlan& plan, const Tile& tile,
                      Sources source_of, Offsets offset_of) {
  if (!p.offsets || !tile.leads()) return;
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < tile.rows; i += kCopyThreads) {
    const int32_t source = source_of(i);
    const uint32_t row = tile.first_row + i;
    int32_t segment = label_without_token(source), position = segment;
    if (static_cast<uint32_t>(source) < plan.length) {
      segment = source / by_seq;
      position = row - offset_of(segment);
    }
    p.segment_ids.example<int32_t>(tile.example)[row] = segment;
    p.positions.example<int32_t>(tile.example)[row] = position;
  }
#pragma unroll 1
  for (int64_t b = int64_t{tile.row_tile} * kCopyThreads + threadIdx.x; b <= p.batch;
       b += int64_t{plan.row_tiles.value()} * kCopyThreads) {
    p.offsets.example<uint32_t>(tile.example)[b] = offset_of(b);
  }
}

template <bool kPacks>
struct ByLengths : SlotCounts {
  using Slot = RunSlot<Sequence, !kPacks>;
  static constexpr int kSlotBytes = sizeof(int32_t);
  static constexpr bool kMayBeEven = !kPacks;

  explicit ByLengths(const Packing& p)
      : SlotCounts(p.batch, kPacks ? 0 : p.seq), by_seq(p.seq), p(p) {}

  struct Reader {
    const int32_t* lengths;
    uint32_t seq;

    __device__ Slot operator()(uint32_t slot) const { return {{lengths[slot], seq}}; }
  };

  HOST_DEVICE Reader reader(uint32_t example) const {
    return {p.lengths.example<int32_t>(example), static_cast<uint32_t>(p.seq)};
  }

  template <class Sources, class Before>
  __device__ void report(const CopyPlan& plan, const Tile& tile, Sources source_of,
                         Before rows_before) const {
    if constexpr (kPacks) label(p, by_seq, plan, tile, source_of, rows_before);
  }

  Divisor by_seq;
  Packing p;
};

// So many places of the flat mask make a slot: one load.
constexpr uint32_t kPlaces = sizeof(uint4);

template <bool kPacks>
struct MaskSlot {
  uint32_t words[kPlaces / 4];  // a byte for each place, 0 or 1

  __device__ static MaskSlot load(const uint8_t* places, uint32_t count) {
    MaskSlot slot = {};
    if (count >= kPlaces && reinterpret_cast<uintptr_t>(places) % kPlaces == 0) {
      const uint4 all = *reinterpret_cast<const uint4*>(places);
      return {{all.x, all.y, all.z, all.w}};
    }
#pragma unroll
    for (uint32_t i = 0; i < kPlaces; ++i) {
      if (i < count) slot.words[i / 4] |= places[i] << i % 4 * 8;
    }
    return slot;
  }

  __device__ Rows extent() const {
    const uint32_t tokens = __popc(words[0] + 2 * words[1] + 4 * words[2] + 8 * words[3]);
    return kPacks ? Rows{kPlaces, tokens} : Rows{tokens, kPlaces};
  }

  __device__ uint32_t bits() const {
    const auto nibble = [&](int i) { return words[i] * 0x01020408 >> 24 << 4 * i; };
    return nibble(0) | nibble(1) | nibble(2) | nibble(3);
  }

  __device__ uint32_t tokens_before(uint32_t place) const {
    return __popc(bits() & ((1u << place) - 1));
  }

  __device__ int32_t source(uint32_t place, uint32_t start, uint32_t length) const {
    if constexpr (kPacks) {
      uint32_t found = 0;
#pragma unroll
      for (uint32_t step = kPlaces / 2; step; step /= 2) {
        if (tokens_before(found + step) <= place) found += step;
      }
      return start + found;
    } else {
      const uint32_t row = start + tokens_before(place);
      return !(bits() >> place & 1) ? kFilled : within(row, length);
    }
  }
};

template <bool kPacks>
struct ByMask : SlotCounts {
  using Slot = MaskSlot<kPacks>;
  static constexpr int kSlotBytes = kPlaces;
  static constexpr bool kMayBeEven = !kPacks;

  explicit ByMask(const Packing& p)
      : SlotCounts(ceil_div(p.batch * p.seq, kPlaces), kPacks ? 0 : kPlaces),
        places(p.batch * p.seq),
        by_seq(p.seq),
        p(p) {}

  struct Reader {
    const uint8_t* mask;
    uint32_t places;

    __device__ Slot operator()(uint32_t slot) const {
      return Slot::load(mask + slot * kPlaces, places - slot * kPlaces);
    }
  };

  HOST_DEVICE Reader reader(uint32_t example) const {
    return {p.mask.example<uint8_t>(example), places};
  }

  template <class Sources, class Before>
  __device__ void report(const CopyPlan& plan, const Tile& tile, Sources source_of,
                         Before rows_before) const {
    if constexpr (kPacks) {
      label(p, by_seq, plan, tile, source_of, [&](uint32_t sequence) {
        const uint32_t first = sequence * p.seq, slot = first / kPlaces, place = first % kPlaces;
        return rows_before(slot) + (place ? reader(tile.example)(slot).tokens_before(place) : 0);
      });
    }
  }

  uint32_t places;
  Divisor by_seq;
  Packing p;
};

template <bool kPacks>
void copy_sequences(const RowCopy& copy, const Packing& p, cudaStream_t stream) {
  if (p.mask) return copy_slots(copy, ByMask<kPacks>(p), p.scratch, stream);
  copy_slots(copy, ByLengths<kPacks>(p), p.scratch, stream);
}

}  // namespace

void pack(const RowCopy& copy, const Packing& packing, cudaStream_t stream) {
  copy_sequences<true>(copy, packing, stream);
}

void unpack(const RowCopy& copy, const Packing& packing, cudaStream_t stream) {
  copy_sequences<false>(copy, packing, stream);
}

}  // namespace jax_prune::cuda
