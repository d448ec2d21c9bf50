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

// Sorts each team's list. `longest` is the same in the whole block, and no count exceeds it.
template <class Key>
__device__ void merge_sort(Entry<Key>* list, int count, int longest, const Team& team) {
  const auto read = [&](int place, int end) {
    return place < end ? list[place] : Entry<Key>::end();
  };
  const int first = team.member * kListItems;
  Vector<Entry<Key>, kListItems> mine;
  if (first < count) {
#pragma unroll
    for (int i = 0; i < kListItems; ++i) mine[i] = read(first + i, count);
    sort_registers(mine);
  }
  for (int threads = 1;; threads *= 2) {  // that share a sorted run
#pragma unroll
    for (int i = 0; i < kListItems; ++i) {
      if (first + i < count) list[first + i] = mine[i];
    }
    __syncthreads();
    const int run = threads * kListItems;
    if (run >= longest) return;
    if (first < count) {
      const int left = (team.member & -2 * threads) * kListItems;
      const int right = min(left + run, count), end = min(right + run, count);
      // Merge path: how much of the left run comes before this thread's share.
      const int before = first - left;
      int low = max(0, before - (end - right)), high = min(before, right - left);
      while (low < high) {
        const int middle = (low + high) / 2;
        if (list[right + before - 1 - middle] < list[left + middle]) {
          high = middle;
        } else {
          low = middle + 1;
        }
      }
      int a = left + low, b = right + before - low;
      Entry<Key> from_left = read(a, right), from_right = read(b, end);
#pragma unroll
      for (int i = 0; i < kListItems; ++i) {
        const bool takes_right = from_right < from_left;
        mine[i] = takes_right ? from_right : from_left;
        a += !takes_right;
        b += takes_right;
        const Entry<Key> next = read(takes_right ? b : a, takes_right ? end : right);
        from_left = takes_right ? from_left : next;
        from_right = takes_right ? next : from_right;
      }
    }
    __syncthreads();
  }
}

}  // namespace jax_prune::cuda
