// Where entries come from. A source hands each thread tiles: N keys in registers, a bit mask of
// the valid ones, and their indices on demand.
#pragma once

#include "common/selection.h"
#include "cuda/select/carry.cuh"
#include "cuda/select/entry.cuh"
#include "cuda/select/team.cuh"

namespace jax_prune::cuda {

__device__ inline bool has_bit(uint32_t mask, int bit) { return mask & (1u << bit); }

// The bit mask of the items for which `test(i)` holds.
template <int N, class Test>
__device__ uint32_t mask_of(Test test) {
  uint32_t mask = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (test(i)) mask |= 1u << i;
  }
  return mask;
}

// The tile's valid items whose key is less than `bound`.
template <class Tile, class Key>
__device__ uint32_t mask_below(const Tile& tile, Key bound) {
  if (bound == 0) return 0;
  uint32_t at_least = 0;
#pragma unroll
  for (int i = Tile::kSize - 1; i >= 0; --i)
    at_least = shift_in_carry(at_least, tile.keys[i], -bound);
  return tile.valid & ~at_least;
}

// The tile's valid items that lie before `bound`.
template <class Tile, class Key>
__device__ uint32_t mask_before(const Tile& tile, Entry<Key> bound) {
  constexpr int N = Tile::kSize;
  if (bound.is_end()) return tile.valid;
  if (bound.index != 0 && tile.ends_before(bound.index)) {
    if (++bound.key == 0) return tile.valid;
  } else if (bound.index != 0 && !tile.starts_from(bound.index)) {  // the bound splits a tie here
    const auto indices = tile.indices();
    return tile.valid &
           mask_of<N>([&](int i) { return Entry<Key>{indices[i], tile.keys[i]} < bound; });
  }
  return mask_below(tile, bound.key);
}

// Gives the items that are not valid a key that beats no other.
template <class Key, int N>
__device__ void lose_invalid(Vector<Key, N>& keys, uint32_t valid) {
  if (valid == ~0u >> (32 - N)) return;
#pragma unroll
  for (int i = 0; i < N; ++i) keys[i] = has_bit(valid, i) ? keys[i] : ~Key{0};
}

// Stores the entries that `mask` picks, one after the other.
template <class Tile, class Key>
__device__ void store_entries(const Tile& tile, uint32_t mask, Entry<Key>* to) {
  const auto indices = tile.indices();
#pragma unroll
  for (int i = 0; i < Tile::kSize; ++i) {
    if (!has_bit(mask, i)) continue;
    *to = {indices[i], tile.keys[i]};
    ++to;  // after the store, which spares a copy of the address
  }
}

// Entries that a thread holds already. It is its own source.
template <class Key, int N>
struct HeldTile {
  static constexpr int kSize = N;

  Vector<Key, N> keys;
  Vector<uint32_t, N> held_indices;
  uint32_t valid = 0;

  __device__ void set(int i, Entry<Key> entry, bool is_valid) {
    keys[i] = entry.key;
    held_indices[i] = entry.index;
    valid |= uint32_t{is_valid} << i;
  }

  __device__ const Vector<uint32_t, N>& indices() const { return held_indices; }
  __device__ bool ends_before(uint32_t) const { return false; }
  __device__ bool starts_from(uint32_t) const { return false; }

  template <class Visitor>
  __device__ void for_each_tile(const Team&, Visitor visit) const {
    if (valid) visit(*this);
  }
};

// Starts to fetch whole vectors into the L2 cache, on Hopper. This takes no registers.
__device__ inline void prefetch([[maybe_unused]] const void* start, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

// What a kernel reads. Compiling it for each case keeps the common one in fewer registers.
enum class Reads {
  kContiguous,  // rows of the input whose elements are adjacent
  kStrided,     // any rows of the input
  kLists,       // lists drawn from them
};

// A row in global memory: one of the input, or a list of keys and indices drawn from one.
template <class Bits>
struct Row {
  using Key = KeyOf<Bits>;
  static constexpr int kPerVector = kVectorBytes / sizeof(Bits);

  const Bits* data;
  int64_t stride = 1;
  uint32_t length;
  KeyCodec<Bits> codec;
  const uint8_t* where = nullptr;
  int64_t where_stride = 0;
  const uint32_t* listed_indices = nullptr;
  // Tiles begin `head` elements before the row, so that odd rows take 16-byte loads too.
  uint32_t head = 0;
  bool may_overrun = true;  // whether the vectors at the row's ends lie inside the buffer

  __device__ Row(const Selection& selection, int64_t row, Reads reads = Reads::kStrided)
      : data(selection.x.example<Bits>(row)),
        stride(reads == Reads::kContiguous ? 1 : selection.x.stride[0]),
        length(selection.length),
        codec(selection.x.dtype, selection.largest) {
    if (selection.where) {
      where = selection.where.example<uint8_t>(row);
      where_stride = selection.where.stride[0];
    }
    if (stride == 1) head = reinterpret_cast<uintptr_t>(data) / sizeof(Bits) % kPerVector;
    const int64_t start = data - static_cast<const Bits*>(selection.x.data) - head;
    may_overrun = start >= 0 && start + round_up(head + length, kPerVector) <= selection.x.elements;
  }

  // A list, whose arrays are aligned and padded to whole vectors.
  __device__ Row(const Bits* keys, const uint32_t* indices, uint32_t count)
      : data(keys), length(count), listed_indices(indices) {}

  __device__ bool allows(uint32_t position) const {
    return !where || where[position * where_stride];
  }

  __device__ uint32_t index_at(uint32_t position) const {
    return listed_indices ? listed_indices[position] : position;
  }

  __device__ Entry<Key> entry(uint32_t position) const {
    return {index_at(position), codec.key(data[position * stride])};
  }

  // The bound just after a selected element, or after all if `index` is unused.
  __device__ Entry<Key> bound_after(uint32_t index) const {
    if (index >= length) return Entry<Key>::end();
    return {index + 1, entry(index).key};
  }

  template <int N>
  struct Tile {
    static constexpr int kSize = N;

    const Row& row;
    uint32_t first, step;  // positions before the row wrap round, and so lie past its end
    Vector<Key, N> keys;
    uint32_t valid;

    __device__ uint32_t position(uint32_t i) const {
      return first + i / kPerVector * step + i % kPerVector;
    }

    __device__ Vector<uint32_t, N> indices() const {
      Vector<uint32_t, N> indices;
#pragma unroll
      for (int i = 0; i < N; ++i) indices[i] = position(i);
      if (row.listed_indices) {
        constexpr int kWidth = kPerVector < 4 ? kPerVector : 4;
#pragma unroll
        for (int i = 0; i < N; i += kWidth) {
          if (!has_bit(valid, i)) continue;  // only a list's end is not valid
          const auto listed = Vector<uint32_t, kWidth>::load(row.listed_indices + indices[i]);
#pragma unroll
          for (int j = 0; j < kWidth; ++j) indices[i + j] = listed[j];
        }
      }
      return indices;
    }

    __device__ bool ends_before(uint32_t index) const {
      return !row.listed_indices && position(N - 1) < index;
    }

    __device__ bool starts_from(uint32_t index) const {
      return !row.listed_indices && first >= index && first < row.length;
    }
  };

  // Loads N / kPerVector vectors, `step` elements apart, from `offset` elements behind the head.
  // A scattered mask has `kMaskLoads` on their way at a time, each of which takes a register.
  template <int N, int kMaskLoads = 4>
  __device__ Tile<N> load(uint32_t offset, uint32_t step) const {
    constexpr int kVectors = N / kPerVector;
    Tile<N> tile{*this, offset - head, step};
    Packed<Bits, N> elements;
    const bool is_inside = tile.first < length && tile.position(N - 1) < length;
    const Bits* start = data + (int64_t{offset} - head) * stride;

    tile.valid = is_inside ? ~0u >> (32 - N) : mask_inside(tile);
    // Lanes choose together, or the loads of one path would wait for those of the other.
    if (stride == 1 && __all_sync(__activemask(), is_inside)) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        elements.template load<kPerVector>(v * kPerVector, start + v * step);
      }
    } else if (stride == 1 && (is_inside || may_overrun)) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        constexpr uint32_t kOneVector = (1u << kPerVector) - 1;
        if (tile.valid & kOneVector << v * kPerVector)
          elements.template load<kPerVector>(v * kPerVector, start + v * step);
      }
    } else {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const Bits* element = start + v * step * stride;
#pragma unroll
        for (int i = 0; i < kPerVector; ++i, element += stride) {
          if (has_bit(tile.valid, v * kPerVector + i)) elements.set(v * kPerVector + i, *element);
        }
      }
    }
    if (where && tile.valid) tile.valid = mask_allowed<kMaskLoads>(tile, is_inside);
    tile.keys = codec.keys(elements);
    return tile;
  }

  // `kPrefetches` keeps memory busy during a visit. It needs a contiguous row and one team.
  template <int kItems = sizeof(Bits) == 8 ? 8 : 16, bool kPrefetches = false, class Visitor>
  __device__ void for_each_tile(const Team& team, Visitor visit) const {
    // A warp reads one piece of memory, which keeps DRAM pages open.
    const uint32_t lanes = kWarpSize / team.count, own_lane = team.member & (lanes - 1);
    const uint32_t first = (team.block * team.size + team.member - own_lane) * kItems;
    const uint32_t advance = team.blocks * team.size * kItems;
    for (uint32_t offset = first + own_lane * kPerVector; offset < head + length;
         offset += advance) {
      const auto tile = load<kItems>(offset, lanes * kPerVector);
      if (kPrefetches && own_lane == 0 && offset + advance + lanes * kItems <= head + length) {
        prefetch(data + (offset + advance - head), lanes * kItems * sizeof(Bits));
      }
      visit(tile);
    }
  }

 private:
  template <int N>
  __device__ uint32_t mask_inside(const Tile<N>& tile) const {
    uint32_t mask = 0;
#pragma unroll
    for (int i = 0; i < N; i += kPerVector) {
      // The head keeps `end` and the shifted position from wrapping round.
      const uint32_t end = length + head, from = min(tile.position(i) + head, end);
      mask |= ((1u << min(end - from, uint32_t{kPerVector})) - 1) << i;
    }
    return tile.first + head == 0 ? mask & ~0u << head : mask;
  }

  template <int kMaskLoads, int N>
  __device__ uint32_t mask_allowed(const Tile<N>& tile, bool is_inside) const {
    if constexpr (kPerVector >= 4) {
      if (is_inside && where_stride == 1 && Vector<uint8_t, 4>::fits(where + tile.first)) {
        uint32_t mask = 0;
#pragma unroll
        for (int i = 0; i < N; i += 4) {
          const auto bytes = *reinterpret_cast<const uint32_t*>(where + tile.position(i));
          mask |= (bytes * 0x01020408 >> 24) << i;  // gathers the four lowest bits
        }
        return mask;
      }
    }
    uint32_t mask = 0;
#pragma unroll kMaskLoads
    for (int i = 0; i < N; ++i) {
      mask |= uint32_t{where[min(tile.position(i), length - 1) * where_stride]} << i;
    }
    return tile.valid & mask;
  }
};

// Calls `visit` with the `Reads` of a kernel that reads the input, as a constant.
template <class Visitor>
void visit_layout(const Selection& selection, Visitor visit) {
  if (selection.x.stride[0] > 1) return visit(std::integral_constant<Reads, Reads::kStrided>{});
  visit(std::integral_constant<Reads, Reads::kContiguous>{});
}

// The same for a kernel that follows `levels` levels of sifting.
template <class Visitor>
void visit_reads(const Selection& selection, int levels, Visitor visit) {
  if (levels > 0) return visit(std::integral_constant<Reads, Reads::kLists>{});
  visit_layout(selection, visit);
}

// Whether the tile holds a NaN, for a row in rising order.
template <class Bits, class Tile>
__device__ bool holds_nan(const Selection& selection, const Tile& tile) {
  if (!selection.is_spoilt_by_nan()) return false;
  KeyOf<Bits> greatest = 0;
#pragma unroll
  for (int i = 0; i < Tile::kSize; ++i) greatest = max(greatest, tile.keys[i]);
  return greatest == KeyCodec<Bits>::kMaxKey && mask_below(tile, greatest) != tile.valid;
}

}  // namespace jax_prune::cuda
