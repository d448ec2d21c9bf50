// The weighted means of merged tokens. Each has one owner, so they repeat exactly.
#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/common/numbers.cuh"
#include "cuda/common/scan.cuh"
#include "cuda/merge/merge_tokens.h"

namespace jax_prune::cuda {
namespace {

constexpr int kMeanThreads = 128;
constexpr uint32_t kNoToken = ~0u;

// The tokens that one chunk of an example's merges brings to a block's places, in a fixed order.
class Arrivals {
 public:
  static constexpr int kInFlight = 8, kChunk = kInFlight * kMeanThreads;

  // Called by the whole block.
  __device__ Arrivals(const Merges& merges, uint32_t example, uint32_t first_merge,
                      uint32_t first_place, uint32_t places) {
    __shared__ Arrival list[kChunk];
    const uint32_t* moved = merges.moved.example<uint32_t>(example);
    const uint32_t* moved_to = merges.moved_to.example<uint32_t>(example);
    const uint32_t count = merges.moved.size[0], first = first_merge + threadIdx.x;
    uint32_t own[kInFlight], hits = 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      own[i] = first + i * kMeanThreads < count ? moved_to[first + i * kMeanThreads] : ~0u;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) hits |= (own[i] - first_place < places) << i;
    const Sums sums = scan_block<kMeanThreads>(__popc(hits));
    Arrival* to = list + sums.before;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (hits >> i & 1) *to++ = {own[i], moved[first + i * kMeanThreads]};
    }
    __syncthreads();
    next_ = list, end_ = list + sums.total;
  }

  __device__ uint32_t next_at(uint32_t place) {
    while (next_ < end_ && next_->place != place) ++next_;
    return next_ < end_ ? next_++->token : kNoToken;
  }

 private:
  struct Arrival {
    uint32_t place, token;
  };

  const Arrival *next_, *end_;
};

// A lane's share of a band of one token's row: kVectors of N elements, and the token's size.
template <class T, int N>
struct Band {
  static constexpr int kVectors = N == 1 ? 8 : 4, kColumns = kVectors * N;
  using Bits = std::conditional_t<N == 1, T, uint4>;

  Bits vectors[kVectors] = {};
  Sum<T> size = 0;

  __device__ Vector<Sum<T>, N> widened(int v) const {
    return convert<Sum<T>>(bit_cast<Vector<T, N>>(vectors[v]));
  }
};

// A task is a band of one place. It takes a warp, or fewer lanes if the rows are narrow.
struct MeanGrid {
  int log_lanes;
  Divisor bands, blocks_per_example;
};

template <class T, int N>
__global__ void __launch_bounds__(kMeanThreads, 5)
    mean(const __grid_constant__ Merges merges, const __grid_constant__ Means p, MeanGrid grid) {
  using Own = Band<T, N>;
  using Bits = typename Own::Bits;
  const uint32_t example = blockIdx.x / grid.blocks_per_example, length = p.x.size[0];
  const int lanes = 1 << grid.log_lanes, tasks = kMeanThreads >> grid.log_lanes;
  const uint32_t first_task = blockIdx.x % grid.blocks_per_example * tasks;
  const uint32_t task = first_task + (threadIdx.x >> grid.log_lanes), place = task / grid.bands;
  const uint32_t k = merges.kept.size[0], first_place = first_task / grid.bands;
  const uint32_t places = min((first_task + tasks - 1) / grid.bands + 1, k) - first_place;
  const int64_t width = p.x.size[1];
  const int64_t column =
      int64_t{task % grid.bands} * Own::kColumns * lanes + (threadIdx.x & (lanes - 1)) * N;
  const int columns_left = min(width - column, int64_t{Own::kColumns * kWarpSize});
  const T* x = p.x.example<T>(example) + column;
  const Sum<T>* sizes = p.sizes.example<Sum<T>>(example);
  const auto load = [&](uint32_t token) {
    Own band;
    if (token >= length) return band;
    const auto* row = reinterpret_cast<const Bits*>(x + token * width);
#pragma unroll
    for (int v = 0; v < Own::kVectors; ++v) {
      if (v * lanes * N < columns_left) band.vectors[v] = row[v * lanes];
    }
    band.size = sizes[token];
    return band;
  };

  Vector<Sum<T>, N> sums[Own::kVectors] = {};
  Sum<T> total = 0;
  const auto add = [&](const Own& band) {
    total += band.size;
#pragma unroll
    for (int v = 0; v < Own::kVectors; ++v) {
      const auto terms = band.widened(v);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[v][i] += band.size * terms[i];
    }
  };
  Own held = load(place < k ? merges.kept.example<uint32_t>(example)[place] : kNoToken);
  bool is_joined = false;
#pragma unroll 1
  for (uint32_t first = 0; first < merges.moved.size[0]; first += Arrivals::kChunk) {
    Arrivals arrivals(merges, example, first, first_place, places);
    for (uint32_t token; (token = arrivals.next_at(place)) != kNoToken; is_joined = true) {
      if (is_joined) held = load(arrivals.next_at(place));  // two rows are on their way at a time
      const Own other = load(token);
      add(held);
      add(other);
    }
  }
  if (place >= k) return;
  if (is_joined) {  // a token that stays alone keeps its bits
    const Sum<T> share = 1 / total;
#pragma unroll
    for (int v = 0; v < Own::kVectors; ++v) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[v][i] *= share;
      held.vectors[v] = bit_cast<Bits>(convert<T>(sums[v]));
    }
    held.size = total;
  }

  auto* row = reinterpret_cast<Bits*>(p.means.example<T>(example) + place * width + column);
#pragma unroll
  for (int v = 0; v < Own::kVectors; ++v) {
    if (v * lanes * N < columns_left) row[v * lanes] = held.vectors[v];
  }
  if (column == 0) p.totals.example<Sum<T>>(example)[place] = held.size;
}

template <class T, int N>
void launch_mean(const Merges& merges, const Means& p, cudaStream_t stream) {
  const int64_t shares = std::max<int64_t>(ceil_div(p.x.size[1], Band<T, N>::kColumns), 1);
  const int log_lanes = std::clamp(ceil_log2(shares), 1, ceil_log2(kWarpSize));
  const int64_t bands = ceil_div(shares, 1 << log_lanes), tasks = merges.kept.size[0] * bands;
  require(tasks <= INT32_MAX, "an example has too many tokens");
  const int64_t blocks = ceil_div(tasks, kMeanThreads >> log_lanes);
  launch(mean<T, N>, {merges.examples * blocks, kMeanThreads}, stream, merges, p,
         MeanGrid{log_lanes, Divisor(bands), Divisor(blocks)});
}

}  // namespace

void mean_tokens(const Merges& merges, const Means& p, cudaStream_t stream) {
  const uint64_t offsets = p.x.size[1] * p.x.itemsize | reinterpret_cast<uintptr_t>(p.x.data) |
                           reinterpret_cast<uintptr_t>(p.means.data);
  visit_float(p.x.dtype, [&]<class T>(T) {
    if (offsets % kVectorBytes) return launch_mean<T, 1>(merges, p, stream);
    launch_mean<T, kVectorBytes / sizeof(T)>(merges, p, stream);
  });
}

}  // namespace jax_prune::cuda
