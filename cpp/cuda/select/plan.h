// Which kernels a selection takes, and how they divide a row's scratch space.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>

#include "common/sampling.h"
#include "common/selection.h"
#include "cuda/common/small_tensor.h"

namespace jax_prune::cuda {

// A list in a row's scratch space: a header with the bracket, the indices, and then the keys.
struct ListPlan {
  static constexpr int kHeaderBytes = 64;

  int64_t offset = 0;
  int32_t capacity = 0;  // a multiple of 16
  int32_t samples = 0;   // that choose its bracket
  int32_t expected = 0;  // entries, on average

  HOST_DEVICE int64_t indices_offset() const { return offset + kHeaderBytes; }
  HOST_DEVICE int64_t keys_offset() const { return indices_offset() + capacity * sizeof(uint32_t); }
  int64_t end(int itemsize) const { return keys_offset() + int64_t{capacity} * itemsize; }
};

// Room for `capacity` adjacent entries in each row.
struct EntryArrays {
  Tensor keys, indices;
  int32_t capacity;
};

// A long row is sifted into ever shorter lists of candidates before one block finishes it.
struct SiftPlan {
  static constexpr int kMaxLevels = 4;

  char* scratch = nullptr;
  int64_t row_bytes = 0;
  int levels = 0;
  ListPlan lists[kMaxLevels];

  // The elements at `offset` in each row's scratch space.
  Tensor tensor_at(int64_t offset, DType dtype, int itemsize) const {
    Tensor tensor{scratch + offset, dtype, itemsize};
    tensor.batch.axes[0].stride = row_bytes / itemsize;
    return tensor;
  }

  EntryArrays arrays(int level, int itemsize) const {
    const ListPlan& list = lists[level];
    return {tensor_at(list.keys_offset(), DType::kUnsigned, itemsize),
            tensor_at(list.indices_offset(), DType::kUnsigned, sizeof(uint32_t)), list.capacity};
  }
};

// The longest row for counting, and the longest whose winners it can list by index.
constexpr int kMaxCountedLength = 5120, kMaxCountedByIndex = 256;

// The elements of each warp in a tournament. A row may have 32 warps, and as many winners.
constexpr int kTournamentWarpLength = 128;

// The longest rows that a block holds in registers: for their first ranks, for any one, to sort.
constexpr int kMaxHeldLength = 16384, kMaxHeldRankLength = 8192, kMaxSortedLength = 2048;

// The most slots that a warp's lanes sort, and the greatest k that one block does.
constexpr int kMaxShortLength = 1024;
constexpr int kFewRanks = 8;  // that lanes find without sorting the whole row
constexpr int max_block_k(int itemsize) { return itemsize == 8 ? 4096 : 8192; }

// Screening looks at a contiguous row in segments of one load by a warp.
constexpr int kSegmentBytes = 512;

// Each element of a strided row that is read again drags a sector in. So its segments are as short
// as one block can list them.
HOST_DEVICE constexpr uint32_t column_segment(int32_t length) {
  return length <= 1 << 17 ? 32 : length <= 1 << 18 ? 64 : length <= 1 << 19 ? 128 : 256;
}

// The greatest k for screening and for held rows.
constexpr int kMaxShortlistK = 128;

// Where rows are the columns of a matrix, a block takes several, and neighbouring lanes belong to
// different teams. Loads then coalesce across the rows, and nothing has to be transposed.
constexpr int kMaxLogTeams = 3;
constexpr int kMaxTeams = 1 << kMaxLogTeams;

inline int log_teams(const Selection& selection) {
  return std::min(ceil_log2(std::min(selection.x.stride[0], selection.rows)), kMaxLogTeams);
}

// The slots that a row takes in tiles: its length, and what alignment may put in front.
int64_t row_slots(const Selection& selection);

// These five need tensors that suit a SmallTensor.
void select_by_counting(const Selection& selection, cudaStream_t stream);
void select_by_sorting(const Selection& selection, cudaStream_t stream);
void select_held_rank(const Selection& selection, cudaStream_t stream);
void select_held_rows(const Selection& selection, cudaStream_t stream);
void select_by_tournament(const Selection& selection, cudaStream_t stream);

void select_first_rank(const Selection& selection, cudaStream_t stream);
void select_short_rows(const Selection& selection, cudaStream_t stream);
void select_in_blocks(const Selection& selection, const SiftPlan& plan, cudaStream_t stream);

// The first list of `plan` must have a place for each segment.
void select_by_screening(const Selection& selection, const SiftPlan& plan, cudaStream_t stream);

// One rank of contiguous bytes. The scratch is 0 for a row that is too long.
void select_by_histograms(const Selection& selection, const SiftPlan& plan, cudaStream_t stream);
int64_t scratch_for_histograms(int32_t length);

void sift(const Selection& selection, const SiftPlan& plan, cudaStream_t stream);

// Lists the entries inside the bracket in the header of list `level`, which gets their count.
void fill_list(const Selection& selection, const SiftPlan& plan, int level, const EntryArrays& to,
               cudaStream_t stream);

// The winners of some consecutive ranks, for a top k beyond `max_block_k`.
struct Band {
  int32_t first, count;
  // Each row's index of the last winner before the band, unless `first` is 0, and in the band.
  Tensor last_before, last;
};

// Sorts a band into the results. If the list of `plan` is too short for it, as many results again
// must follow it, and are overwritten.
void sort_band(const Selection& selection, const SiftPlan& plan, const Band& band,
               cudaStream_t stream);

// Lists by index the winners up to each row's index in `last_winners`.
void compact_winners(const Selection& selection, const SiftPlan& plan, const Tensor& last_winners,
                     cudaStream_t stream);
int64_t scratch_to_compact(int32_t length);

}  // namespace jax_prune::cuda
