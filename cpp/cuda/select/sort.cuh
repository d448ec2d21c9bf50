// Sorting in registers and in shared memory, for counts that are known only at run time.
#pragma once

#include <utility>

#include "cuda/select/carry.cuh"
#include "cuda/select/entry.cuh"
#include "cuda/select/team.cuh"

namespace jax_prune::cuda {

// Batcher's odd-even merge sort on N items, as a list of comparisons.
template <int N>
struct SortingNetwork {
  int size = 0;
  int low[N * N] = {}, high[N * N] = {};

  __host__ __device__ constexpr SortingNetwork() {
    for (int run = 1; run < N; run *= 2) {
      for (int gap = run; gap >= 1; gap /= 2) {
        for (int start = gap % run; start + gap < N; start += 2 * gap) {
          for (int i = start; i < start + gap && i + gap < N; ++i) {
            if (i / (2 * run) != (i + gap) / (2 * run)) continue;
            low[size] = i;
            high[size++] = i + gap;
          }
        }
      }
    }
  }
};

template <class T>
__device__ void put_in_order(T& a, T& b) {
  const T least = b < a ? b : a;
  b = b < a ? a : b;
  a = least;
}

template <class T, int N, int... kSteps>
__device__ void apply_network(Vector<T, N>& items, std::integer_sequence<int, kSteps...>) {
  constexpr SortingNetwork<N> kNetwork;
  (put_in_order(items[std::integral_constant<int, kNetwork.low[kSteps]>::value],
                items[std::integral_constant<int, kNetwork.high[kSteps]>::value]),
   ...);
}

template <class T, int N>
__device__ void sort_registers(Vector<T, N>& items) {
  apply_network(items, std::make_integer_sequence<int, SortingNetwork<N>().size>());
}

// A list in shared memory holds this many entries for each thread. An odd number spreads the
// threads' shares over the banks.
constexpr int kListItems = 9;

// How many of the first `count` entries in `list` come after `entry`.
template <class Key>
__device__ int count_after(Entry<Key> entry, const Entry<Key>* list, int count) {
  uint32_t later = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    if constexpr (sizeof(Key) == 4) {
      later = add_carry(later, bit_cast<uint64_t>(list[i]), ~bit_cast<uint64_t>(entry));
    } else {
      later += entry < list[i];
    }
  }
  return later;
}

// The rank of `entry`, which is among them. 2^log_helpers neighbouring lanes ask together.
template <class Key>
__device__ int rank_in(const Entry<Key>* list, int count, Entry<Key> entry, int log_helpers) {
  const int helpers = 1 << log_helpers;
  const int share = (count + helpers - 1) >> log_helpers | 1;  // odd, against bank conflicts
  const int first = min(static_cast<int>(threadIdx.x & (helpers - 1)) * share, count);
  int later = count_after(entry, list + first, min(share, count - first));
#pragma unroll 1
  for (int distance = 1; distance < helpers; distance *= 2) later += shuffle_xor(later, distance);
  return count - 1 - later;
}

// Merge path: how many of the first `before` entries of two merged runs come from the left one.
// kLanes is 1, or the whole warp, which then needs fewer reads that wait for each other.
template <int kLanes, class Run>
__device__ int taken_from_left(const Run& left, int left_count, const Run& right, int right_count,
                               int before) {
  int low = max(0, before - right_count), high = min(before, left_count);
  while (low < high) {
    const auto probe = [low, span = high - low](int number) -> int {
      return low + (kLanes == 1 ? span >> 1 : int64_t{span} * number / kLanes);
    };
    const int own = probe(lane());
    const bool is_taken = !(right[before - 1 - own] < left[own]);
    const int taken = kLanes == 1 ? is_taken : __popc(__ballot_sync(kAllLanes, is_taken));
    if (taken > 0) low = probe(taken - 1) + 1;
    if (taken < kLanes) high = probe(taken);
  }
  return low;
}

template <class Key>
using Share = Vector<Entry<Key>, kListItems>;

template <class Key>
__device__ Entry<Key> entry_or_end(const Entry<Key>* list, int place, int end) {
  return place < end ? list[place] : Entry<Key>::end();
}

template <class Key>
__device__ void store_share(const Share<Key>& share, Entry<Key>* list, int first, int count) {
#pragma unroll
  for (int i = 0; i < kListItems; ++i) {
    if (first + i < count) list[first + i] = share[i];
  }
}

// What belongs at `first` and after once the runs of `list` at `left` and `right` are merged.
template <class Key>
__device__ Share<Key> merged_share(const Entry<Key>* list, int left, int right, int end,
                                   int first) {
  const int taken =
      taken_from_left<1>(list + left, right - left, list + right, end - right, first - left);
  int a = left + taken, b = right + first - a;
  Entry<Key> from_left = entry_or_end(list, a, right), from_right = entry_or_end(list, b, end);
  Share<Key> share;
#pragma unroll
  for (int i = 0; i < kListItems; ++i) {
    const bool takes_right = from_right < from_left;
    share[i] = takes_right ? from_right : from_left;
    a += !takes_right;
    b += takes_right;
    const Entry<Key> next = entry_or_end(list, takes_right ? b : a, takes_right ? end : right);
    from_left = takes_right ? from_left : next;
    from_right = takes_right ? next : from_right;
  }
  return share;
}

// Sorts each team's list. `longest` is the same in the whole block, and no count exceeds it.
template <class Key>
__device__ void merge_sort(Entry<Key>* list, int count, int longest, const Team& team) {
  const int first = team.member * kListItems;
  Share<Key> share;
  if (first < count) {
#pragma unroll
    for (int i = 0; i < kListItems; ++i) share[i] = entry_or_end(list, first + i, count);
    sort_registers(share);
  }
  for (int threads = 1;; threads *= 2) {  // that share a sorted run
    store_share(share, list, first, count);
    __syncthreads();
    const int run = threads * kListItems;
    if (run >= longest) return;
    if (first < count) {
      const int left = (team.member & -2 * threads) * kListItems, right = min(left + run, count);
      share = merged_share(list, left, right, min(right + run, count), first);
    }
    __syncthreads();
  }
}

}  // namespace jax_prune::cuda
