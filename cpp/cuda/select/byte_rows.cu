// One rank of a few long rows of bytes. One histogram tells all keys apart, so two kernels suffice:
// the first counts each chunk's keys, and the second finds the key, its chunk and its place there.
#include "cuda/common/scan.cuh"
#include "cuda/select/plan.h"
#include "cuda/select/tiles.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kKeys = 256;
constexpr int kThreads = 1024, kChunkLength = kThreads * kVectorBytes;
using Count = uint16_t;
static_assert(kChunkLength <= UINT16_MAX);

uint32_t chunk_count(int32_t length) {
  return ceil_div(int64_t{length} + kVectorBytes - 1, kChunkLength);  // with any head
}

__device__ auto own_tile(const Row<uint8_t>& row, uint32_t chunk) {
  return row.load<kVectorBytes>(chunk * kChunkLength + threadIdx.x * kVectorBytes, 0);
}

__global__ void __launch_bounds__(kThreads)
    count_keys(const __grid_constant__ Selection selection,
               const __grid_constant__ Tensor histograms, uint32_t chunks) {
  __shared__ uint32_t histogram[kKeys + 1];  // the last bin takes what is not valid
  const uint32_t number = blockIdx.x / chunks, chunk = blockIdx.x % chunks;
  const Row<uint8_t> row(selection, number, Reads::kContiguous);
  const auto tile = own_tile(row, chunk);
  if (threadIdx.x < kKeys) histogram[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < tile.kSize; ++i) {
    atomicAdd(&histogram[has_bit(tile.valid, i) ? tile.keys[i] : kKeys], 1u);
  }
  __syncthreads();
  if (threadIdx.x >= kKeys) return;
  histograms.example<Count>(number)[chunk * kKeys + threadIdx.x] = histogram[threadIdx.x];
}

struct Holder {
  uint32_t thread;  // kThreads if there is none
  uint32_t rank;    // among its own
};

// Each thread stands for `count` consecutive ranks. Finds the one that has `rank`.
__device__ Holder find_holder(uint32_t count, uint32_t rank) {
  __shared__ Holder holder;
  const Sums sums = scan_block<kThreads>(count);
  if (rank >= sums.total) return {kThreads, 0};
  if (rank - sums.before < count) holder = {threadIdx.x, rank - sums.before};
  __syncthreads();
  return holder;
}

// A block serves one place of the results.
__global__ void __launch_bounds__(kThreads)
    find_rank(const __grid_constant__ Selection selection,
              const __grid_constant__ Tensor histograms, uint32_t chunks) {
  __shared__ uint32_t totals[kKeys];
  const uint32_t number = blockIdx.x / selection.width(), place = blockIdx.x % selection.width();
  const uint32_t rank = selection.wanted(number).first + place;
  const Count* counts = histograms.example<Count>(number);
  const Results<uint8_t> results(selection, number);
  if (threadIdx.x < kKeys) totals[threadIdx.x] = 0;
  __syncthreads();

  constexpr int kWidth = 4;
  Vector<uint32_t, kWidth> sums = {};
#pragma unroll 8
  for (uint32_t at = threadIdx.x * kWidth; at < chunks * kKeys; at += kThreads * kWidth) {
    Packed<Count, kWidth> some;
    some.load(0, counts + at);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i] += some[i];
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) atomicAdd(&totals[threadIdx.x * kWidth % kKeys + i], sums[i]);
  __syncthreads();

  const Holder key = find_holder(threadIdx.x < kKeys ? totals[threadIdx.x] : 0, rank);
  if (key.thread == kThreads) {
    if (threadIdx.x == 0) results.fill(place);
    return;
  }
  const Holder chunk =
      find_holder(threadIdx.x < chunks ? counts[threadIdx.x * kKeys + key.thread] : 0, key.rank);
  const Row<uint8_t> row(selection, number, Reads::kContiguous);
  const auto tile = own_tile(row, chunk.thread);
  uint32_t ties = mask_below(tile, key.thread + 1) & ~mask_below(tile, key.thread);
  const Holder tie = find_holder(__popc(ties), chunk.rank);
  if (threadIdx.x != tie.thread) return;
  for (uint32_t i = 0; i < tie.rank; ++i) ties &= ties - 1;
  results.put(place, tile.position(__ffs(ties) - 1));
}

}  // namespace

int64_t scratch_for_histograms(int32_t length) {
  const uint32_t chunks = chunk_count(length);
  return chunks <= kThreads ? chunks * kKeys * sizeof(Count) : 0;
}

void select_by_histograms(const Selection& selection, const SiftPlan& plan, cudaStream_t stream) {
  const Tensor histograms = plan.tensor_at(0, DType::kUnsigned, sizeof(Count));
  const uint32_t chunks = chunk_count(selection.length);
  launch(count_keys, {selection.rows * chunks, kThreads}, stream, selection, histograms, chunks);
  launch(find_rank, {selection.rows * selection.width(), kThreads}, stream, selection, histograms,
         chunks);
}

}  // namespace jax_prune::cuda
