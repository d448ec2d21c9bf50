#include "cuda/common/launch.cuh"
#include "cuda/common/numbers.cuh"
#include "cuda/merge/merge_tokens.h"
namespace jax_prune::cuda {
namespace {

constexpr int kMeanThreads = 128, kMeanWarps = kMeanThreads / kWarpSize;

// The tokens that move to one place, in the order of their matches. A whole warp asks for them.
class Arrivals {
 public:
  static constexpr uint32_t kNone = ~0u;

  // Called by the whole block, whose warps have places from `first_place` on.
  __device__ Arrivals(const Merges& merges, uint32_t example, uint32_t first_place, uint32_t place)
      : moved_(merges.moved.example<uint32_t>(example)),
        moved_to_(merges.moved_to.example<uint32_t>(example)),
        place_(place) {
    __shared__ Range ranges[kMeanWarps];
    if (threadIdx.x < kMeanWarps) ranges[threadIdx.x] = {kNone, 0, 0};
    __syncthreads();
    constexpr int kInFlight = 8;
    const uint32_t count = merges.moved.size[0];
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < count; first += kInFlight * kMeanThreads) {
      uint32_t own[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint32_t m = first + i * kMeanThreads;
        own[i] = m < count ? moved_to_[m] - first_place : kNone;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (own[i] >= kMeanWarps) continue;
        atomicMin(&ranges[own[i]].begin, first + i * kMeanThreads);
        atomicMax(&ranges[own[i]].last, first + i * kMeanThreads);
        atomicAdd(&ranges[own[i]].count, 1);
      }
    }
    __syncthreads();
    left_ = ranges[place - first_place];
  }

  __device__ bool any() const { return lanes_ || left_.count; }

  __device__ uint32_t next() {
    for (; !lanes_ && left_.count; left_.begin += kWarpSize) {
      if (left_.count == 1) left_.begin = left_.last;
      const uint32_t m = left_.begin + lane();
      const bool arrives = m <= left_.last && moved_to_[m] == place_;
      if (arrives) own_ = moved_[m];
      lanes_ = __ballot_sync(kAllLanes, arrives);
      left_.count -= __popc(lanes_);
    }
    const uint32_t token = __shfl_sync(kAllLanes, own_, __ffs(lanes_) - 1);
    const uint32_t found = lanes_ ? token : kNone;
    lanes_ &= lanes_ - 1;
    return found;
  }

 private:
  // Of the merges that lead to a place.
  struct Range {
    uint32_t begin, last, count;
  };

  const uint32_t *moved_, *moved_to_;
  Range left_;
  uint32_t place_, lanes_ = 0, own_ = kNone;
};

// A lane's share of a band of one token's row: kVectors of N elements, and the token's size.
template <class T, int N>
struct Band {
  static constexpr int kVectors = N == 1 ? 8 : 4, kColumns = kVectors * kWarpSize * N;
  using Bits = std::conditional_t<N == 1, T, uint4>;

  Bits vectors[kVectors] = {};
  Sum<T> size = 0;

  __device__ Vector<Sum<T>, N> widened(int v) const {
    return convert<Sum<T>>(bit_cast<Vector<T, N>>(vectors[v]));
  }
};

// A warp takes a band of one place, and adds its tokens in a fixed order.
template <class T, int N>
__global__ void __launch_bounds__(kMeanThreads)
    mean(const __grid_constant__ Merges merges, const __grid_constant__ Means p, Divisor bands,
         Divisor blocks_per_example) {
  using Own = Band<T, N>;
  using Bits = typename Own::Bits;
  const uint32_t example = blockIdx.x / blocks_per_example, length = p.x.size[0];
  const uint32_t first_task = blockIdx.x % blocks_per_example * kMeanWarps;
  const uint32_t task = first_task + threadIdx.x / kWarpSize, place = task / bands;
  const bool exists = place < merges.kept.size[0];
  const int64_t width = p.x.size[1], column = int64_t{task % bands} * Own::kColumns + lane() * N;
  const int columns_left = min(width - column, int64_t{Own::kColumns});
  const T* x = p.x.example<T>(example) + column;
  const Sum<T>* sizes = p.sizes.example<Sum<T>>(example);
  const auto load = [&](uint32_t token) {
    Own band;
    if (token >= length) return band;
    const auto* row = reinterpret_cast<const Bits*>(x + token * width);
#pragma unroll
    for (int v = 0; v < Own::kVectors; ++v) {
      if (v * kWarpSize * N < columns_left) band.vectors[v] = row[v * kWarpSize];
    }
    band.size = sizes[token];
    return band;
  };

  Own result = load(exists ? merges.kept.example<uint32_t>(example)[place] : length);
  Arrivals arrivals(merges, example, first_task / bands, place);
  if (!exists) return;
  if (arrivals.any()) {  // a token that stays alone keeps its bits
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
    for (Own first = result;; first = load(arrivals.next())) {
      const Own second = load(arrivals.next());
      add(first);
      add(second);
      if (!arrivals.any()) break;
    }
    const Sum<T> share = 1 / total;
#pragma unroll
    for (int v = 0; v < Own::kVectors; ++v) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[v][i] *= share;
      result.vectors[v] = bit_cast<Bits>(convert<T>(sums[v]));
    }
    result.size = total;
  }

  auto* row = reinterpret_cast<Bits*>(p.means.example<T>(example) + place * width + column);
#pragma unroll
  for (int v = 0; v < Own::kVectors; ++v) {
    if (v * kWarpSize * N < columns_left) row[v * kWarpSize] = result.vectors[v];
  }
  if (column == 0) p.totals.example<Sum<T>>(example)[place] = result.size;
}

template <class T, int N>
void launch_mean(const Merges& merges, const Means& p, cudaStream_t stream) {
  const int64_t bands = std::max<int64_t>(ceil_div(p.x.size[1], Band<T, N>::kColumns), 1);
  const int64_t tasks = merges.kept.size[0] * bands;
  require(tasks <= INT32_MAX, "an example has too many tokens");
  const int64_t blocks = ceil_div(tasks, kMeanWarps);
  launch(mean<T, N>, {merges.examples * blocks, kMeanThreads}, stream, merges, p, Divisor(bands),
         Divisor(blocks));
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
