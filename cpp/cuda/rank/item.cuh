// One item's row of the table.
#pragma once

#include "cuda/common/shared_tile.cuh"
#include "cuda/rank/plan.h"

namespace jax_prune::cuda {

// The number of the item at `place` in a list, before it is sorted.
__device__ inline uint32_t unsorted_item(const RankTask& task, uint32_t list, uint32_t place) {
  const uint32_t example =
      task.lists.first_example(list) + task.lists.member_offset(place / task.items);
  return example * task.items.value() + place % task.items;
}

__device__ inline uint32_t listed_item(const RankTask& task, uint32_t list, uint32_t place) {
  if (!task.sorted.items) return unsorted_item(task, list, place);
  return task.sorted.items[list * task.length + place];
}

__device__ inline bool has_mutual_pairs(const RankTask& task, uint32_t list) {
  return task.sorted.are_mutual && task.sorted.are_mutual[list];
}

template <class T>
__device__ Matrix<T> matrix_of(const StackedRows& rows) {
  return {rows.data, rows.width};
}

// Class 0 takes the own ranks that name no weights.
__device__ inline uint32_t class_of(const RankTask& task, uint32_t own_rank) {
  return own_rank > task.ranks ? 0 : own_rank;
}

struct Item {
  uint32_t example, row;
  const int32_t* entries;

  Item() = default;
  __device__ Item(const RankTask& task, uint32_t number)
      : example(number / task.items),
        row(number % task.items),
        entries(matrix_of<int32_t>(task.table).at(row_in(task.table), 0)) {}

  __device__ uint32_t row_in(const StackedRows& rows) const { return rows.first(example) + row; }

  __device__ int32_t own_rank() const { return entries[0]; }
  __device__ int32_t rank(uint32_t slot) const { return entries[1 + 2 * slot]; }
  __device__ uint32_t neighbour(uint32_t slot) const { return entries[2 + 2 * slot]; }

  __device__ uint32_t equal_ranks_before(uint32_t slot) const {
    uint32_t count = 0;
#pragma unroll 1
    for (uint32_t other = 0; other < slot; ++other) count += rank(other) == rank(slot);
    return count;
  }

  // Whether a pair counts, and names a rank or a row that does not exist.
  __device__ bool is_bad(const RankTask& task, uint32_t slot) const {
    const int32_t own = own_rank(), ranks = task.ranks;
    return (min(own, rank(slot)) >= 1) &
           ((max(own, rank(slot)) > ranks) | (neighbour(slot) >= task.items.value()));
  }

  // The first round's slots lie all over the row, so that the later ones find it in the cache.
  __device__ bool is_bad(const RankTask& task) const {
    constexpr uint32_t kInFlight = 4;
    const uint32_t rounds = ceil_div(task.ranks, kInFlight);
    bool bad = false;
#pragma unroll 1
    for (uint32_t round = 0; round < rounds; ++round) {
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; ++i) {
        bad |= is_bad(task, min((i + 1) * rounds - 1 - round, task.ranks - 1));
      }
    }
    return bad;
  }

  // Whether each pair that counts stands in its rank's slot, and its neighbour returns it likewise.
  __device__ bool is_mutual(const RankTask& task) const {
    const int32_t own = own_rank();
    if (own < 1 || own > task.ranks) return own < 1;
    bool mutual = true;
#pragma unroll 4
    for (int slot = 0; slot < task.ranks; ++slot) {
      const bool exists = rank(slot) == slot + 1 && neighbour(slot) < task.items.value();
      Item other = *this;
      other.entries += (exists ? int64_t{neighbour(slot)} - row : 0) * task.table.width;
      mutual &=
          (rank(slot) < 1) | (exists & (other.own_rank() == slot + 1) &
                              (other.rank(own - 1) == own) & (other.neighbour(own - 1) == row));
    }
    return mutual;
  }

  // The rank of the spans that it belongs to.
  __device__ uint32_t sound_rank(const RankTask& task) const {
    const uint32_t own = class_of(task, own_rank());
    return is_bad(task) ? 0 : own;
  }
};

}  // namespace jax_prune::cuda
