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
  // Tensor cores transpose only 16-bit factors. For the others, each thread loads square blocks of
  // elements to where their transposes belong, and turns them there.
  static constexpr bool kLiesTransposed = kAdjacent == Adjacent::kLines && sizeof(T) == 2;
  static constexpr bool kNeedsTurning = kAdjacent == Adjacent::kLines && !kLiesTransposed;
  using Tile = std::conditional_t<kLiesTransposed, SharedTile<T, kLines, kStepTerms<T>>,
                                  SharedTile<T, kStepTerms<T>, kLines>>;
  using Chunk = Vector<T, kChunk>;

  __device__ explicit Factor(uint32_t number) : tile_(Tile::number(number)) {}

  // Lines change places within 32, so that a thread's sums lie in runs of four columns, and turned
  // blocks meet no bank twice.
  __device__ static int line_at(int place) {
    if constexpr (kLiesTransposed) return place;
    return place / 32 * 32 + place % 2 * 16 + place / 2 % 4 * 4 + place / 8 % 4;
  }

  // Starts to load row `row_at(r)` of `from` as the step's row r.
  template <class RowAt>
  __device__ void load(Matrix<T> from, RowAt row_at) const {
    const Position own = first_chunk();
    // Where this thread's chunk i comes from, and how many of its bytes exist.
    const auto source = [&](int i, int& bytes) {
      const uint32_t row = row_at(own.row + further(i).row);
      const int byte = own.byte + further(i).byte;
      bytes = row == kNoRow ? 0 : from.row_bytes - byte;
      return from.data + byte + uint64_t{row} * from.stride;
    };
    const auto target = [&](int i) { return own.address + further(i).address; };
    int bytes;
    if (from.is_aligned_to(kVectorBytes)) {
#pragma unroll
      for (int i = 0; i < kOwnChunks; ++i) {
        const char* chunk = source(i, bytes);
        start_copy<kVectorBytes>(target(i), chunk, bytes > 0);
      }
    } else if (sizeof(T) >= 4 || from.is_aligned_to(4)) {
#pragma unroll 4
      for (int i = 0; i < kOwnChunks; ++i) {
        const char* chunk = source(i, bytes);
#pragma unroll
        for (int b = 0; b < kVectorBytes; b += 4)
          start_copy<4>(target(i) + b, chunk + b, b < bytes);
      }
    } else if constexpr (sizeof(T) == 2) {
      load_halves(source, target);
    }
  }

  // Call this once this thread's copies have arrived.
  template <bool kRoundsToTf32>
  __device__ void prepare() const {
    if constexpr (kRoundsToTf32 || kNeedsTurning) {
      const uint32_t own = first_chunk().address;
#pragma unroll
      for (int first = 0; first < kOwnChunks; first += kChunk) {
        const auto chunk = [&](int i) {
          return shared_pointer<T>(own + further(first + i).address);
        };
        Chunk block[kChunk];
#pragma unroll
        for (int i = 0; i < kChunk; ++i) block[i] = Chunk::load(chunk(i));
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          Chunk ready;
#pragma unroll
          for (int j = 0; j < kChunk; ++j) {
            ready[j] = kNeedsTurning ? block[j][i] : block[i][j];
            if constexpr (kRoundsToTf32) ready[j] = bit_cast<float>(to_tf32(ready[j]));
          }
          ready.store(chunk(i));
        }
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
    return wgmma::advance(wgmma::describe(tile_.address, Tile::kPitch),
                          kLiesTransposed ? place / 64 * Tile::kPanelBytes + term * Tile::kPitch
                                          : place * Tile::kPitch + term * sizeof(T));
  }

 private:
  // Of 16 bytes: among the step's rows in global memory, and in shared memory.
  struct Position {
    int row, byte;
    uint32_t address;
  };

  __device__ static int place_of(int line) {
    return line / 32 * 32 + line % 4 * 8 + line / 4 % 4 * 2 + line / 16 % 2;
  }

  // Eight threads share 128 bytes of a row.
  __device__ Position first_chunk() const {
    const int group = tile_thread() / 8, byte = tile_thread() % 8 * kVectorBytes;
    if constexpr (kNeedsTurning) {
      const int far_byte = group / 8 * 128 + byte;
      return {group % 8 * kChunk, far_byte,
              tile_.at(place_of(far_byte / sizeof(T)), group % 8 * kVectorBytes)};
    } else {
      return {line_at(group), byte, tile_.at(group, byte)};
    }
  }

  // From a thread's first chunk to its chunk i.
  __device__ static Position further(uint32_t i) {
    if constexpr (kNeedsTurning) {
      const int row = i % kChunk, byte = i / kChunk * 256;
      return {row, byte, uint32_t(place_of(byte / sizeof(T) + row) * Tile::kPitch)};
    } else {
      const int place = i / Tile::kPanels * 16, panel = i % Tile::kPanels;
      return {line_at(place), panel * 128,
              uint32_t(place * Tile::kPitch + panel * Tile::kPanelBytes)};
    }
  }

  // Asynchronous copies need four-byte alignment.
  template <class Source, class Target>
  __device__ static void load_halves(Source source, Target target) {
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (int first = 0; first < kOwnChunks; first += kAtOnce) {
      uint32_t halves[kAtOnce][kChunk];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        int bytes;
        const auto* chunk = reinterpret_cast<const uint16_t*>(source(first + i, bytes));
#pragma unroll
        for (int h = 0; h < kChunk; ++h) halves[i][h] = 2 * h < bytes ? __ldg(chunk + h) : 0;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const auto word = [&](int w) { return halves[i][2 * w] | halves[i][2 * w + 1] << 16; };
        *shared_pointer<uint4>(target(first + i)) = {word(0), word(1), word(2), word(3)};
      }
    }
  }

  Tile tile_;
};

}  // namespace jax_prune::cuda
