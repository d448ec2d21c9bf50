#include "cuda/rows/copy_slots.cuh"

namespace jax_prune::cuda {
namespace {

template <bool kTransposed>
struct ByStep : SlotCounts {
  using Slot = RunSlot<SlotLengths, kTransposed>;
  static constexpr int kSlotBytes = 3 * sizeof(int32_t);
  static constexpr bool kMayBeEven = !kTransposed;

  explicit ByStep(const Rebuilding& p)
      : SlotCounts(p.step.lengths.size[0], !kTransposed && !p.speculative), p(p) {}

  struct Reader {
    StepSlots lengths_at;

    __device__ Slot operator()(uint32_t slot) const { return {lengths_at(slot)}; }
  };

  HOST_DEVICE Reader reader(uint32_t example) const { return {{p.step, example, p.speculative}}; }

  template <class Sources, class Before>
  __device__ void report(const CopyPlan&, const Tile& tile, Sources, Before rows_before) const {
    if (tile.leads() && tile.row_tile == 0 && threadIdx.x == 0) {
      *p.count.example<uint32_t>(tile.example) = rows_before(slots);
    }
  }

  Rebuilding p;
};

constexpr int kFewSlots = 256;

// A plain step of few slots is two trips to memory and little else. Each block takes a row of one
// slot, and each warp sums the lengths before it, without a barrier.
template <int kSlotsPerLane>
__global__ void __launch_bounds__(kCopyThreads, kCopyBlocksResident)
    copy_row_of_slot(const StepSlots slot_at, uint32_t* count,
                     const __grid_constant__ CopyPlan plan) {
  const uint32_t slot = blockIdx.x / plan.parts;
  int32_t earlier[kSlotsPerLane];
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) {
    const uint32_t other = i * kWarpSize + lane();
    earlier[i] = other < slot ? slot_at.lengths[other] : 0;
  }
  const SlotLengths own = slot_at(slot);
  const TileCopy copy(plan, {0, slot, 1, slot, blockIdx.x % plan.parts});
  uint64_t sum = 0;
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) sum += static_cast<uint32_t>(earlier[i]);
  const uint32_t start = sum_over_warp(static_cast<uint32_t>(min(sum, uint64_t{kLost})));
  if (blockIdx.x == 0 && threadIdx.x == 0) *count = plan.count;
  copy.run_from(own.run().source(0, start, plan.length));
}

// Unlike Run::source, the tables may name a row beyond the run.
__device__ int32_t source_by_offset(SlotLengths slot, int32_t start, uint32_t place,
                                    uint32_t length) {
  const Run run = slot.run();
  const uint32_t row = add_counts(as_count(start), run.skip.from) + place;
  return run.is_bad ? kInvalid : !run.count ? kFilled : within(row, length);
}

// The same as `copy_row_of_slot`, where a table says how far each slot has moved.
__global__ void __launch_bounds__(kCopyThreads, kCopyBlocksResident)
    copy_row_by_offset(const StepSlots slot_at, const int32_t* offsets, uint32_t max_length,
                       int32_t* sources, const __grid_constant__ CopyPlan plan) {
  const uint32_t slot = blockIdx.x / plan.parts, part = blockIdx.x % plan.parts;
  const int32_t source =
      source_by_offset(slot_at(slot), slot * max_length - offsets[slot], 0, plan.length);
  TileCopy(plan, {0, slot, 1, slot, part}).run_from(source);
  if (part == 0 && threadIdx.x == 0) sources[slot] = source;
}

__global__ void __launch_bounds__(kCopyThreads, kCopyBlocksResident)
    copy_by_offsets(const __grid_constant__ CopyPlan plan, const __grid_constant__ PaddingOffsets p,
                    Divisor by_max_length) {
  __shared__ int32_t sources[kMaxTileRows];
  const Tile tile = plan.tile(blockIdx.x);
  const StepSlots slot_at(p.step, tile.example, static_cast<bool>(p.row_offsets));
  const int32_t* slot_offsets = p.slot_offsets.example<int32_t>(tile.example);
  const uint32_t slots = p.slot_offsets.size[0];

  const auto source_at = [&](uint32_t slot, uint32_t place) {
    return source_by_offset(slot_at(slot), slot * by_max_length.value() - slot_offsets[slot], place,
                            plan.length);
  };
  Rows own = {};
#pragma unroll 4
  for (uint32_t slot = threadIdx.x; p.row_offsets && slot < slots; slot += kCopyThreads) {
    own = own + slot_at(slot).run().extent;
  }
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < tile.rows; i += kCopyThreads) {
    uint32_t slot = tile.first_row + i, place = 0;
    if (p.row_offsets) {
      const int32_t padded = slot + p.row_offsets.example<uint32_t>(tile.example)[slot];
      slot = padded < 0 ? slots : padded / by_max_length;
      place = padded - slot * by_max_length.value();
    }
    sources[i] = slot < slots ? source_at(slot, place) : kInvalid;
  }
  const TileCopy copy(plan, tile);
  uint32_t count = slots;
  if (p.row_offsets) {
    count = sum_over_block(own).to;
  } else {
    __syncthreads();
  }
  const auto source_of = [&](uint32_t i) {
    return count == kLost ? kInvalid : tile.first_row + i < count ? sources[i] : kFilled;
  };
  copy.run(source_of);
  for (uint32_t i = threadIdx.x; tile.leads() && i < tile.rows; i += kCopyThreads) {
    p.sources.example<int32_t>(tile.example)[tile.first_row + i] = source_of(i);
  }
}

}  // namespace

void rebuild_padding(const RowCopy& copy, const Rebuilding& p, cudaStream_t stream) {
  if (p.transposed) return copy_slots(copy, ByStep<true>(p), p.scratch, stream);
  const int64_t slots = p.step.lengths.size[0];
  const bool has_row_for_each = !p.speculative && slots > 0 && copy.rows.size[0] == slots;
  if (has_row_for_each && copy.examples == 1 && slots <= kFewSlots) {
    const CopyPlan plan(copy, 0, 1);
    const auto kernel =
        slots <= kWarpSize ? copy_row_of_slot<1> : copy_row_of_slot<kFewSlots / kWarpSize>;
    return launch(kernel, plan.grid(), stream, StepSlots(p.step, 0, false),
                  p.count.example<uint32_t>(0), plan);
  }
  copy_slots(copy, ByStep<false>(p), p.scratch, stream);
}

void rebuild_by_offsets(const RowCopy& copy, const PaddingOffsets& p, cudaStream_t stream) {
  const int64_t slots = p.slot_offsets.size[0];
  if (!p.row_offsets && copy.examples == 1 && slots > 0 && slots <= kFewSlots) {
    const CopyPlan plan(copy, 0, 1);
    return launch(copy_row_by_offset, plan.grid(), stream, StepSlots(p.step, 0, false),
                  p.slot_offsets.example<int32_t>(0), p.max_length, p.sources.example<int32_t>(0),
                  plan);
  }
  // In a speculative step, each block counts the rows of all slots.
  const int64_t read_bytes = p.row_offsets ? 2 * sizeof(int32_t) * slots : 0;
  const CopyPlan plan(copy, kCopiedPerRead * read_bytes);
  launch(copy_by_offsets, plan.grid(), stream, plan, p, Divisor(p.max_length));
}

}  // namespace jax_prune::cuda
