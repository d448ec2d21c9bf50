// The one row copy. A Finder tells it where each row comes from, in the same launch:
//
//   void find(int64_t example, int64_t first, int count, bool leads, int32_t* sources)
//
// is called by a whole block and stores in shared memory the sources of rows first, first + 1, ...
// Several blocks may ask for the same rows; exactly one of them `leads`.
#pragma once

#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/common/numbers.cuh"
#include "cuda/rows/rows.h"

namespace jax_prune::cuda {

constexpr int kCopyThreads = 256;
constexpr int kMaxBlockRows = 2048;

// A block copies `rows` x `units`, where a unit is the widest access that the rows' addresses
// allow.
struct CopyShape {
  int rows, units;
  uint32_t row_blocks, unit_blocks;
  int64_t row_units;
  Divisor by_units;
};

template <class Unit, class Finder>
__global__ void __launch_bounds__(kCopyThreads)
    copy_rows(const __grid_constant__ RowCopy copy, const __grid_constant__ Finder finder,
              CopyShape shape) {
  constexpr int kInFlight = 4;
  __shared__ int32_t sources[kMaxBlockRows];
  const uint32_t unit_block = blockIdx.x % shape.unit_blocks, rest = blockIdx.x / shape.unit_blocks;
  const int64_t example = rest / shape.row_blocks;
  const int64_t first_row = int64_t{rest % shape.row_blocks} * shape.rows;
  const int64_t first_unit = int64_t{unit_block} * shape.units;
  const int rows = min(int64_t{shape.rows}, copy.rows.size[0] - first_row);
  const uint32_t units = min(int64_t{shape.units}, shape.row_units - first_unit);

  const auto start_of = [&](const Tensor& tensor) {
    char* bytes = static_cast<char*>(tensor.data) + tensor.batch(example) * tensor.itemsize;
    return reinterpret_cast<Unit*>(bytes) + first_unit;
  };
  const int64_t from_stride = copy.x.stride[0] * copy.x.itemsize / sizeof(Unit);
  const int64_t to_stride = copy.rows.stride[0] * copy.x.itemsize / sizeof(Unit);
  const Unit* from = start_of(copy.x);
  Unit* to = start_of(copy.rows) + first_row * to_stride;
  Unit marker;
  memcpy(&marker, copy.marker, sizeof(Unit));

  finder.find(example, first_row, rows, unit_block == 0, sources);
  __syncthreads();

  const uint32_t total = rows * shape.units;
  for (uint32_t first = threadIdx.x; first < total; first += kInFlight * kCopyThreads) {
    Unit values[kInFlight];
    const auto for_items = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint32_t item = first + i * kCopyThreads, unit = item % shape.by_units;
        if (item < total && unit < units) visit(values[i], item / shape.by_units, unit);
      }
    };
    for_items([&](Unit& value, uint32_t row, uint32_t unit) {
      const int32_t source = sources[row];
      value = source < 0 ? marker : Unit{};
      if (source >= 0 && source < copy.x.size[0]) value = from[source * from_stride + unit];
    });
    for_items([&](Unit value, uint32_t row, uint32_t unit) { to[row * to_stride + unit] = value; });
  }
}

// A finder that has much to do asks for blocks of about `block_bytes`.
template <class Finder>
void launch_copy(const RowCopy& copy, const Finder& finder, int64_t block_bytes,
                 cudaStream_t stream) {
  const int64_t row_bytes = copy.rows.size[1] * copy.x.itemsize;
  const auto run = [&](auto unit) {
    using Unit = decltype(unit);
    const int64_t block_units = std::max<int64_t>(4 * kCopyThreads, block_bytes / sizeof(Unit));
    CopyShape shape;
    shape.row_units = row_bytes / sizeof(Unit);
    shape.unit_blocks =
        std::max<int64_t>(ceil_div(shape.row_units, std::min<int64_t>(block_units, 1 << 20)), 1);
    shape.units = std::max<int64_t>(ceil_div(shape.row_units, shape.unit_blocks), 1);
    shape.by_units = Divisor(shape.units);
    shape.rows = std::clamp<int64_t>(block_units / shape.units, 1, kMaxBlockRows);
    // Even with no row to copy, the finder may have a count to report.
    shape.row_blocks = std::max<int64_t>(ceil_div(copy.rows.size[0], shape.rows), 1);
    shape.rows = std::max<int64_t>(ceil_div(copy.rows.size[0], shape.row_blocks), 1);
    shape.row_blocks = std::max<int64_t>(ceil_div(copy.rows.size[0], shape.rows), 1);
    const Grid grid{copy.examples * shape.row_blocks * shape.unit_blocks, kCopyThreads};
    launch(copy_rows<Unit, Finder>, grid, stream, copy, finder, shape);
  };
  // Every stride is a multiple of the row's width.
  const uint64_t offsets = row_bytes | reinterpret_cast<uintptr_t>(copy.x.data) |
                           reinterpret_cast<uintptr_t>(copy.rows.data);
  if (offsets % sizeof(uint4) == 0) return run(uint4{});
  require((offsets & -offsets) >= copy.x.itemsize, "buffers must be aligned to their elements");
  visit_width(offsets & -offsets, run);
}

}  // namespace jax_prune::cuda
