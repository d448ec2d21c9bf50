// One step of a product's factor in shared memory: 128 bytes of terms for each of its lines. A line
// is a row or a column of the product.
#pragma once

#include "cuda/common/tile_math.cuh"

namespace jax_prune::cuda {

constexpr uint32_t kNoRow = ~0u;  // gives zeros

// What lies side by side in global memory.
enum class Adjacent { kTerms, kLines };

template <class T>
constexpr int kStepTerms = 128 / sizeof(T);

template <class T, int kLines, Adjacent kAdjacent>
class Factor {
  static constexpr int kChunk = kVectorBytes / sizeof(T), kOwnChunks = kLines * 8 / kTileThreads;

 public:
  // Tensor cores transpose only 16-bit factors. For the others, a warp owns a quarter of the lines,
  // and each lane turns square blocks of elements in its registers.
  static constexpr bool kLiesTransposed = kAdjacent == Adjacent::kLines && sizeof(T) == 2;
  static constexpr bool kNeedsTurning = kAdjacent == Adjacent::kLines && !kLiesTransposed;
  using Tile = std::conditional_t<kLiesTransposed, SharedTile<T, kLines, kStepTerms<T>>,
                                  SharedTile<T, kStepTerms<T>, kLines>>;
  using Chunk = Vector<T, kChunk>;

  // In a cluster, accesses need the address bits that Tile::number drops, and wgmma must not see
  // them.
  __device__ explicit Factor(uint32_t number)
      : tile_{shared_address(dynamic_shared_memory()) + number * Tile::kBytes}, number_(number) {}

  // Lines change places within 32, so that a thread's sums lie in runs of four columns, and turned
  // blocks meet no bank twice.
  __device__ static int line_at(int place) {
    if constexpr (kLiesTransposed) return place;
    return place / 32 * 32 + place % 2 * 16 + place / 2 % 4 * 4 + place / 8 % 4;
  }

  // Starts to load row `row_at(r)` of `from` as the step's row r.
  template <class RowAt>
  __device__ void load(Matrix<T> from, RowAt row_at) const {
    load_from(from, [&](int byte) { return Source{byte, row_at}; });
  }

  // The same for narrow rows that lie side by side: `row_at(r, n)` from byte `n << log_pitch`.
  template <class RowAt>
  __device__ void load_side_by_side(Matrix<T> from, int log_pitch, RowAt row_at) const {
    static_assert(kAdjacent == Adjacent::kTerms);
    load_from(from, [&](int byte) {
      const int band = byte >> log_pitch;
      return Source{byte - (band << log_pitch), [=](int r) { return row_at(r, band); }};
    });
  }

  // All lanes call this, each once its own copies have arrived.
  template <bool kRoundsToTf32>
  __device__ void prepare() const {
    if constexpr (kRoundsToTf32 || kNeedsTurning) {
      const uint32_t own = first_chunk().address;
      Chunk loaded[kOwnChunks];
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kOwnChunks; ++i) {
        loaded[i] = Chunk::load(shared_pointer<T>(own + further(i).address));
      }
      if constexpr (kNeedsTurning) __syncwarp();
#pragma unroll
      for (int i = 0; i < kOwnChunks; ++i) {
        Chunk ready = loaded[i];
#pragma unroll
        for (int j = 0; j < kChunk; ++j) {
          if constexpr (kNeedsTurning) ready[j] = loaded[i - i % kChunk + j][i % kChunk];
          if constexpr (kRoundsToTf32) ready[j] = bit_cast<float>(to_tf32(ready[j]));
        }
        ready.store(shared_pointer<T>(kNeedsTurning ? turned(i) : own + further(i).address));
      }
    }
  }

  // The terms from `term` on, of the line at `place`.
  __device__ Chunk chunk(int place, int term) const {
    return Chunk::load(shared_pointer<T>(tile_.at(place, term * sizeof(T))));
  }

  // 16 lines and 32 bytes of terms, as mma.sync takes its left factor.
  __device__ Vector<uint32_t, 4> fragment(int place, int term) const {
    if constexpr (kLiesTransposed) {
      const int byte = (place + lane() / 8 % 2 * 8) * sizeof(T);
      return load_matrices<true>(tile_.at(lane() / 16 * 8 + lane() % 8, byte) +
                                 term * Tile::kPitch);
    } else {
      const int byte = term * sizeof(T) + lane() / 16 * kVectorBytes;
      return load_matrices(tile_.at(lane() % 16, byte) + place * Tile::kPitch);
    }
  }

  // The same for wgmma, from a multiple of 64 lines on.
  __device__ uint64_t description(int place, int term) const {
    return wgmma::advance(wgmma::describe(Tile::number(number_).address, Tile::kPitch),
                          kLiesTransposed ? place / 64 * Tile::kPanelBytes + term * Tile::kPitch
                                          : place * Tile::kPitch + term * sizeof(T));
  }

 private:
  // Of 16 bytes: among the step's rows in global memory, and in shared memory.
  struct Position {
    int row, byte;
    uint32_t address;
  };

  // Where a column of chunks comes from.
  template <class RowAt>
  struct Source {
    __device__ Source(int byte, RowAt row_at) : byte(byte), row_at(row_at) {}

    int byte;
    RowAt row_at;
  };

  template <class Sources>
  __device__ void load_from(Matrix<T> from, Sources source_at) const {
    if (from.is_aligned_to(kVectorBytes)) return start_copies<kVectorBytes>(from, source_at);
    if (sizeof(T) == 8 || from.is_aligned_to(8)) return start_copies<8>(from, source_at);
    if (sizeof(T) == 4 || from.is_aligned_to(4)) return start_copies<4>(from, source_at);
    if constexpr (sizeof(T) == 2) copy_halves(from, source_at);
  }

  __device__ static int place_of(int line) {
    return line / 32 * 32 + line % 4 * 8 + line / 4 % 4 * 2 + line / 16 % 2;
  }

  // In a factor that needs turning: the lanes that share a row, and a warp's first line.
  static constexpr int kRowLanes = kLines / 4 / kChunk;
  __device__ static int warp_line() { return tile_thread() / kWarpSize * (kLines / 4); }
  __device__ static int first_line(uint32_t owner = lane()) {
    return warp_line() + owner % kRowLanes * kChunk;
  }

  // Eight threads fill 128 adjacent bytes of shared memory. Other copies are several times slower.
  __device__ Position first_chunk(uint32_t owner = lane()) const {
    const int group = tile_thread() / kWarpSize * 4 + owner / 8, byte = owner % 8 * kVectorBytes;
    if constexpr (kNeedsTurning) {
      return {static_cast<int>(owner / kRowLanes * kChunk),
              first_line(owner) * static_cast<int>(sizeof(T)),
              tile_.address + place_of(warp_line() + owner / 8) * Tile::kPitch + byte};
    } else {
      return {line_at(group), byte, tile_.at(group, byte)};
    }
  }

  // From a thread's first chunk to its chunk i.
  __device__ static Position further(int i) {
    if constexpr (kNeedsTurning) {
      return {i % kChunk + i / kChunk * (kWarpSize / kRowLanes * kChunk), 0,
              static_cast<uint32_t>(place_of(4 * i) * Tile::kPitch)};
    } else {
      const int place = i / Tile::kPanels * 16, panel = i % Tile::kPanels;
      return {line_at(place), panel * 128,
              static_cast<uint32_t>(place * Tile::kPitch + panel * Tile::kPanelBytes)};
    }
  }

  // Where row i of this thread's turned blocks belongs.
  __device__ uint32_t turned(int i) const {
    const int term = first_chunk().row + further(i - i % kChunk).row;
    return tile_.at(place_of(first_line()), term * sizeof(T)) + place_of(i % kChunk) * Tile::kPitch;
  }

  // For narrow copies, neighbouring lanes share a chunk, and the warp takes its lanes' chunks in
  // turns.
  template <int kBytes, class Sources>
  __device__ void start_copies(Matrix<T> from, Sources source_at) const {
    constexpr uint32_t kSharers = kVectorBytes / kBytes;
    // Only the usual case may keep its addresses in registers from step to step.
    const uint32_t own_lane = kSharers == 1 ? lane() : kept(lane());
    const int part = own_lane % kSharers * kBytes;
#pragma unroll 1
    for (uint32_t turn = 0; turn < kSharers; ++turn) {
      const Position own = first_chunk((turn * kWarpSize + own_lane) / kSharers);
      const auto source = source_at(own.byte + part);
      const char* first = kept(from.data + source.byte);
      const int own_bytes = from.row_bytes - source.byte;
      uint32_t rows[kOwnChunks];  // a copy makes later reads of shared memory wait
#pragma unroll
      for (int i = 0; i < kOwnChunks; ++i) rows[i] = source.row_at(own.row + further(i).row);
#pragma unroll
      for (int i = 0; i < kOwnChunks; ++i) {
        start_copy<kBytes>(own.address + part + further(i).address,
                           first + uint64_t{rows[i]} * from.stride + further(i).byte,
                           rows[i] < (further(i).byte < own_bytes ? kNoRow : 0));
      }
    }
  }

  // Asynchronous copies need whole words.
  template <class Sources>
  __device__ void copy_halves(Matrix<T> from, Sources source_at) const {
    constexpr int kAtOnce = 4;
    const Position own = first_chunk(kept(lane()));
    const auto source = source_at(own.byte);
#pragma unroll 1
    for (int done = 0; done < kOwnChunks; done += kAtOnce) {
      uint32_t halves[kAtOnce][kChunk];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int byte = source.byte + further(done + i).byte;
        const uint32_t row = source.row_at(own.row + further(done + i).row);
        const int bytes = row == kNoRow ? 0 : from.row_bytes - byte;
        const auto* first = reinterpret_cast<const uint16_t*>(from.at(row, byte));
#pragma unroll
        for (int h = 0; h < kChunk; ++h) halves[i][h] = 2 * h < bytes ? __ldg(first + h) : 0;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const auto word = [&](int w) { return halves[i][2 * w] | halves[i][2 * w + 1] << 16; };
        // nvcc 13.0 never finishes compiling this store through `shared_pointer`.
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(own.address +
                                                                      further(done + i).address),
                     "r"(word(0)), "r"(word(1)), "r"(word(2)), "r"(word(3))
                     : "memory");
      }
    }
  }

  Tile tile_;
  uint32_t number_;
};

}  // namespace jax_prune::cuda
