// Inverts the indices, and then copies as take_rows does.
#include "cuda/common/numbers.cuh"
#include "cuda/common/small_tensor.h"
#include "cuda/rows/copy.cuh"

namespace jax_prune::cuda {
namespace {

// What one block can check for repeats, and repays reading.
constexpr int kMaxPlacesOfBlock = 65536, kMaxIndicesOfBlock = 4096;
constexpr int kInFlight = 4;

// The indices from `first` on that a thread takes in one round. Any beyond the last name no row.
template <class View>
__device__ Vector<int32_t, kInFlight> load_indices(const View& indices, uint32_t count,
                                                   uint32_t example, uint32_t first) {
  const int32_t* given = indices.template example<int32_t>(example);
  Vector<int32_t, kInFlight> loaded;
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const uint32_t source = first + i * blockDim.x;
    loaded[i] = source < count ? given[source * indices.stride[0]] : kFilled;
  }
  return loaded;
}

// What the first load needs comes first, because each line of the arguments is a wait.
struct SmallPlacing {
  Divisor example_tiles;
  uint32_t count;
  SmallTensor indices, places, targets;
};

// Each block reads all indices of its example.
__global__ void __launch_bounds__(kCopyThreads, kCopyBlocksResident)
    copy_to_index(const __grid_constant__ SmallPlacing p, const __grid_constant__ CopyPlan plan) {
  const uint32_t example = blockIdx.x / p.example_tiles;
  auto next = load_indices(p.indices, p.count, example, threadIdx.x);
  plan.prefetch.start();
  const Tile tile = plan.tile(blockIdx.x);
  const bool checks = static_cast<bool>(p.targets);
  auto* sources = reinterpret_cast<int32_t*>(dynamic_shared_memory());
  auto* is_taken = reinterpret_cast<uint32_t*>(sources + tile.rows);
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < tile.rows + checks * ceil_div(plan.count, 32);
       i += blockDim.x) {
    sources[i] = i < tile.rows ? p.count : 0;
  }
  const TileCopy copy(plan, tile);
  const bool writes_targets = checks && blockIdx.x % p.example_tiles == 0;
  int32_t *targets = p.targets.example<int32_t>(example),
          *places = p.places.example<int32_t>(example);
  __syncthreads();

  bool is_bad = false;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < p.count; first += kInFlight * blockDim.x) {
    const auto loaded = next;
    next = load_indices(p.indices, p.count, example, first + kInFlight * blockDim.x);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t source = first + i * blockDim.x, row = loaded[i], bit = 1u << row % 32;
      if (source >= p.count) break;
      const bool is_repeated =
          checks && row < plan.count && atomicOr(&is_taken[row / 32], bit) & bit;
      is_bad |= is_repeated || loaded[i] < 0;
      if (!is_repeated && row - tile.first_row < tile.rows) sources[row - tile.first_row] = source;
      if (writes_targets) targets[source * p.targets.stride[0]] = row;
    }
  }
  is_bad = __syncthreads_or(is_bad) && checks;
  const auto source_of = [&](uint32_t i) { return is_bad ? kInvalid : sources[i]; };
#pragma unroll 1
  for (uint32_t i = threadIdx.x; tile.leads() && i < tile.rows; i += blockDim.x) {
    places[(tile.first_row + i) * p.places.stride[0]] = source_of(i);
  }
#pragma unroll 1
  for (uint32_t i = threadIdx.x; is_bad && writes_targets && i < p.count; i += blockDim.x) {
    targets[i * p.targets.stride[0]] = kInvalid;
  }
  copy.run(source_of);
}

// Long lists take three launches. The scratch space says which examples are bad.
constexpr int kChunk = kInFlight * kCopyThreads;

__global__ void __launch_bounds__(kCopyThreads)
    clear_places(const __grid_constant__ Placing p, int64_t examples) {
  if (global_thread() < examples) p.scratch.data[global_thread()] = false;
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t place = int64_t{blockIdx.x} * kChunk + i * kCopyThreads + threadIdx.x;
    if (place < p.places.elements) static_cast<int32_t*>(p.places.data)[place] = p.indices.size[0];
  }
}

__global__ void __launch_bounds__(kCopyThreads)
    invert_indices(const __grid_constant__ Placing p, Divisor chunks) {
  const uint32_t example = blockIdx.x / chunks, first = blockIdx.x % chunks * kChunk + threadIdx.x;
  const auto loaded = load_indices(p.indices, p.indices.size[0], example, first);
  int32_t* places = p.places.example<int32_t>(example);
  const int32_t unused = p.indices.size[0];
  Vector<int32_t, kInFlight> before;
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const uint32_t row = loaded[i];
    before[i] = loaded[i] < 0 ? kInvalid : unused;
    if (row < p.places.size[0]) {
      before[i] = atomicExch(places + row * p.places.stride[0], first + i * kCopyThreads);
    }
  }
#pragma unroll
  for (const int32_t source : before.items) {
    if (p.checks && source != unused) p.scratch.data[example] = true;
  }
}

__global__ void __launch_bounds__(kCopyThreads, kCopyBlocksResident)
    copy_by_places(const __grid_constant__ CopyPlan plan, const __grid_constant__ Placing p) {
  const Tile tile = plan.tile(blockIdx.x);
  const int64_t stride = p.places.stride[0];
  int32_t* own = p.places.example<int32_t>(tile.example) + tile.first_row * stride;
  const int32_t spoilt = p.scratch.data[tile.example] ? kInvalid : 0;
  static_assert(kInvalid == ~0);
  TileCopy(plan, tile).run([&](uint32_t i) { return own[i * stride] | spoilt; });
  for (uint32_t i = threadIdx.x; spoilt && i < tile.rows; i += blockDim.x)
    own[i * stride] = kInvalid;
  if (!p.checks || !tile.leads()) return;
#pragma unroll 1
  for (uint64_t i = uint64_t{tile.row_tile} * blockDim.x + threadIdx.x; i < plan.length;
       i += uint64_t{plan.row_tiles.value()} * blockDim.x) {
    p.targets.example<int32_t>(tile.example)[i * p.targets.stride[0]] =
        p.indices.example<int32_t>(tile.example)[i * p.indices.stride[0]] | spoilt;
  }
}

}  // namespace

void place_rows(const RowCopy& copy, const Placing& p, cudaStream_t stream) {
  const int64_t indices = p.indices.size[0], places = p.places.size[0];
  if (indices <= kMaxIndicesOfBlock && places <= kMaxPlacesOfBlock &&
      SmallTensor::suits(p.indices, copy.examples) && SmallTensor::suits(p.places, copy.examples) &&
      SmallTensor::suits(p.targets, copy.examples)) {
    const CopyPlan plan(copy, kCopiedPerRead * sizeof(int32_t) * indices);
    Grid grid = plan.tight_grid();
    grid.shared_bytes = (plan.tile_rows + ceil_div(places, 32)) * sizeof(int32_t);
    const SmallPlacing small{Divisor(int64_t{plan.row_tiles.value()} * plan.parts.value()),
                             static_cast<uint32_t>(indices), p.indices, p.places, p.targets};
    return launch(copy_to_index, grid, stream, small, plan);
  }
  require(p.scratch.bytes >= copy.examples, "too little scratch space");
  const CopyPlan plan(copy);
  const int64_t chunks = ceil_div(indices, kChunk);
  const int64_t clearing =
      std::max(ceil_div(p.places.elements, kChunk), ceil_div(copy.examples, kCopyThreads));
  launch(clear_places, {clearing, kCopyThreads}, stream, p, copy.examples);
  launch(invert_indices, {copy.examples * chunks, kCopyThreads}, stream, p, Divisor(chunks));
  launch(copy_by_places, plan.tight_grid(), stream, plan, p);
}

}  // namespace jax_prune::cuda
