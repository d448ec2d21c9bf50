// Gathered rows of a matrix in shared memory, laid out for the tensor cores.
#pragma once

#include "cuda/common/async_copy.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/mma.cuh"

namespace jax_prune::cuda {

// Four warps work on a tile, and each has 16 rows of every product.
constexpr int kTileRows = 64, kTileThreads = 128;

__device__ inline uint32_t tile_thread() { return threadIdx.x % kTileThreads; }

// One example of a tensor with two axes. Its rows are aligned to 16 bytes, unless a use says not.
template <class T>
struct alignas(16) Matrix {
  char* data;
  uint32_t stride;  // in bytes, and a multiple of a row's
  int row_bytes;

  __device__ Matrix(const Tensor& tensor, int64_t example)
      : data(reinterpret_cast<char*>(tensor.example<T>(example))),
        stride(tensor.stride[0] * sizeof(T)),
        row_bytes(tensor.size[1] * sizeof(T)) {}

  __device__ Matrix(void* data, uint32_t width)
      : data(static_cast<char*>(data)), stride(width * sizeof(T)), row_bytes(stride) {}

  __device__ int width() const { return row_bytes / static_cast<int>(sizeof(T)); }

  __device__ bool is_aligned_to(int bytes) const {
    return (reinterpret_cast<uintptr_t>(data) | stride) % bytes == 0;
  }

  __device__ Matrix from(int column) const {
    Matrix rest = *this;
    rest.data += column * sizeof(T);
    rest.row_bytes -= column * sizeof(T);
    return rest;
  }

  __device__ T* at(uint32_t row, int byte) const {
    return in_global_memory(reinterpret_cast<T*>(data + byte + uint64_t{row} * stride));
  }
};

// Rows wider than 128 bytes are cut into panels. Within a panel, 16-byte chunks are swizzled, so
// that eight rows of one column fall into different banks.
template <class T, int kWidth, int kRows = kTileRows>
struct SharedTile {
  static constexpr int kRowBytes = kWidth * sizeof(T), kBytes = kRows * kRowBytes;
  static constexpr int kPitch = kRowBytes < 128 ? kRowBytes : 128;
  static constexpr int kPanels = kRowBytes / kPitch, kPanelBytes = kRows * kPitch;
  static_assert(kPitch == 64 || kPitch == 128, "wgmma has no other swizzle that is used here");

  // A thread moves one chunk of each panel in each of a few rows.
  static constexpr int kChunk = kVectorBytes / sizeof(T), kRowThreads = kPitch / kVectorBytes;
  static constexpr int kPassRows = kTileThreads / kRowThreads, kPasses = kRows / kPassRows;
  using OwnRows = Vector<uint32_t, kPasses>;

  // A matrix, as this thread reads its chunks.
  struct Source {
    const char* first_chunk;
    uint32_t stride;
    uint32_t rows[kPanels];  // none where the matrix is narrower than the tile

    Source() = default;
    __device__ Source(Matrix<T> matrix, uint32_t count)
        : first_chunk(kept(matrix.data + own_byte())), stride(matrix.stride) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        rows[panel] = kept(panel * kPitch + own_byte() < matrix.row_bytes ? count : 0);
      }
    }
  };

  uint32_t address;  // a multiple of 1024

  // One of the tiles at the start of the block's shared memory. wgmma refuses the address bits for
  // the block's place in a cluster.
  __device__ static SharedTile number(uint32_t i) {
    return {shared_address(dynamic_shared_memory()) % (1 << 18) + i * kBytes};
  }

  // Whole panels, from `column` on.
  template <int kCount>
  __device__ SharedTile<T, kCount, kRows> columns(int column) const {
    return {address + column * static_cast<uint32_t>(sizeof(T)) * kRows};
  }

  __device__ static uint32_t offset(uint32_t row, uint32_t byte) {
    const uint32_t plain = row * kPitch + byte % kPitch;
    return byte / kPitch * kPanelBytes + (plain ^ (plain >> 3 & (kPitch - 16)));
  }

  __device__ uint32_t at(int row, int byte) const { return address + offset(row, byte); }

  __device__ static int own_row(int pass) { return pass * kPassRows + tile_thread() / kRowThreads; }
  __device__ static uint32_t own_offset() { return offset(own_row(0), own_byte()); }

  // Starts to load `rows`. Whatever lies outside the matrix becomes zero.
  __device__ void gather(const Source& from, OwnRows rows, uint32_t own = own_offset()) const {
    const uint32_t stride = kept(from.stride);  // or it is widened outside the caller's loop
    for_own_chunks(own, [&](int pass, int panel, uint32_t chunk) {
      const char* row = from.first_chunk + uint64_t{rows[pass]} * stride;
      start_copy<kVectorBytes>(chunk, row + panel * kPitch, rows[pass] < from.rows[panel]);
    });
  }

  // The same for the rows from `first` on.
  __device__ void load(const Source& from, uint32_t first, uint32_t own = own_offset()) const {
    OwnRows rows;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) rows[pass] = first + own_row(pass);
    gather(from, rows, own);
  }

  // Call this once this thread's copies have arrived.
  __device__ void round_for_tensor_cores() const {
    if constexpr (std::is_same_v<T, float>) {
      for_own_chunks(own_offset(), [](int, int, uint32_t chunk) {
        auto floats = Vector<float, kChunk>::load(shared_pointer<float>(chunk));
#pragma unroll
        for (float& x : floats.items) x = bit_cast<float>(to_tf32(x));
        floats.store(shared_pointer<float>(chunk));
      });
    }
  }

  // Writes the first `count` rows to those from `first` on.
  __device__ void store(Matrix<T> to, uint32_t first, int count) const {
    for_own_chunks(own_offset(), [&](int pass, int panel, uint32_t chunk) {
      const int byte = panel * kPitch + own_byte();
      if (own_row(pass) >= count || byte >= to.row_bytes) return;
      *reinterpret_cast<uint4*>(to.at(first + own_row(pass), byte)) = *shared_pointer<uint4>(chunk);
    });
  }

 private:
  __device__ static int own_byte() { return threadIdx.x % kRowThreads * kVectorBytes; }

  template <class Visitor>
  __device__ void for_own_chunks(uint32_t own, Visitor visit) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        visit(pass, panel, address + own + pass * kPassRows * kPitch + panel * kPanelBytes);
      }
    }
  }
};

}  // namespace jax_prune::cuda
