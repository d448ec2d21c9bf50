// Finds one rank among the entries that a block holds in registers. Histograms read off its key
// byte by byte, and then its index, until one entry is left. The code is short, for small inputs.
#pragma once

#include "cuda/common/scan.cuh"
#include "cuda/select/entry.cuh"

namespace jax_prune::cuda {

// A bit for each of a thread's items. Both are 0 everywhere if no entry has the rank.
struct Split {
  uint32_t at, after;
  bool exists;
};

class DigitSearch {
 public:
  static constexpr int kBins = 256, kMaxLength = kBins * kBins;

  explicit DigitSearch(int64_t length) : first_index_shift_(std::max(ceil_log2(length) - 8, 0)) {}

  // Called by the whole block. `valid` has a bit for each item that counts, and `index_of(item,
  // thread)` its index. If any thread says that the row `is_spoilt`, none does.
  template <int kKeyBytes, class Key, int kItems, class IndexOf>
  __device__ Split split(const Vector<Key, kItems>& keys, IndexOf index_of, uint32_t valid,
                         uint32_t rank, bool is_spoilt = false) const {
    constexpr int kDigits = kKeyBytes + 2;
    __shared__ LaneCounts histograms[kDigits * kWarpSize];
    __shared__ Bin found;
#pragma unroll 1
    for (int i = threadIdx.x; i < kDigits * kWarpSize; i += blockDim.x) histograms[i] = {};
    uint32_t tied = __syncthreads_or(is_spoilt) ? 0 : valid, after = 0;

#pragma unroll 1
    for (int pass = 0;; ++pass) {
      const bool is_key = pass < kKeyBytes;
      const int shift = is_key              ? 8 * (kKeyBytes - 1 - pass)
                        : pass == kKeyBytes ? first_index_shift_
                                            : 0;
      const auto digit_of = [&](int i, uint32_t thread) -> uint32_t {
        return ((is_key ? keys[i] : index_of(i, thread)) >> shift) % kBins;
      };
      if (tied) {
        const uint32_t thread = kept(threadIdx.x);  // or all digits stay in registers
#pragma unroll
        for (int i = 0; i < kItems; ++i) {
          if (tied >> i & 1)
            atomicAdd(histograms[pass * kWarpSize].items + digit_of(i, thread), 1u);
        }
      }
      __syncthreads();
      if (threadIdx.x < kWarpSize) {
        const Bin bin = bin_of_rank(histograms[pass * kWarpSize + lane()], rank);
        if (threadIdx.x == 0) found = bin;
      }
      __syncthreads();
      const Bin bin = found;
      rank -= bin.before;
      if (tied) {
        uint32_t equal = 0, greater = 0;
        const uint32_t thread = kept(threadIdx.x);
#pragma unroll
        for (int i = 0; i < kItems; ++i) {
          equal |= (digit_of(i, thread) == bin.number) << i;
          greater |= (digit_of(i, thread) > bin.number) << i;
        }
        after |= tied & greater;
        tied &= equal;
      }
      if (bin.count == 1 || bin.number == kBins) return {tied, after, bin.number < kBins};
    }
  }

 private:
  static constexpr int kLaneBins = kBins / kWarpSize;
  using LaneCounts = Vector<uint32_t, kLaneBins>;

  struct alignas(16) Bin {
    uint32_t number;  // kBins if the counts do not reach the rank
    uint32_t before, count;
  };

  // Called by a whole warp.
  __device__ static Bin bin_of_rank(LaneCounts counts, uint32_t rank) {
#pragma unroll
    for (int i = 1; i < kLaneBins; ++i) counts[i] += counts[i - 1];
    const uint32_t start = scan_warp(counts[kLaneBins - 1]).before;
    uint32_t passed = 0, before = 0, through = ~0u;
#pragma unroll
    for (const uint32_t count : counts.items) {
      const uint32_t end = start + count;
      if (end <= rank) ++passed, before = end;
      if (end > rank) through = min(through, end);
    }
    before = __reduce_max_sync(kAllLanes, before);
    return {__reduce_add_sync(kAllLanes, passed), before, least_in_warp(through) - before};
  }

  int first_index_shift_;
};

}  // namespace jax_prune::cuda
