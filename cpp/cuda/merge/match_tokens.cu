// A block takes a tile of the even rows through the odd ones, and keeps only each row's best match.
#include "cuda/common/block_product.cuh"
#include "cuda/merge/merge_tokens.h"

namespace jax_prune::cuda {
namespace {

constexpr int kSize = kTileRows;

template <class S>
struct alignas(2 * sizeof(S)) BestTarget {
  S score = -INFINITY;
  uint32_t target = 0;

  // As in argmax, NaN beats any number.
  __device__ bool is_beaten_by(S other) const { return !(other <= score) && score == score; }

  __device__ void merge(BestTarget other) {
    if (is_beaten_by(other.score) || (!other.is_beaten_by(score) && other.target < target)) {
      *this = other;
    }
  }
};

__device__ float inverse(float x) { return __fdividef(1, x); }
__device__ double inverse(double x) { return 1 / x; }

// The blocks of a cluster share a tile, and each takes a part of the targets.
template <class Kind, class T = typename Kind::Element>
__global__ void __launch_bounds__(kTileThreads)
    match(const __grid_constant__ MatchTask p, Divisor splits, Divisor tiles) {
  using S = Sum<T>;
  constexpr int kRing = kPlainStages + 1;
  __shared__ Vector<S, kSize> target_norms[kRing];
  __shared__ BestTarget<S> by_row[kSize];

  const uint32_t split = blockIdx.x % splits, example = blockIdx.x / splits / tiles;
  const uint32_t first_source = blockIdx.x / splits % tiles * kSize;
  const uint32_t length = p.metric.size[0], dim = p.metric.size[1];
  const Matrix<T> metric{p.metric.example<T>(example), dim};
  const S* norms = p.norms.example<S>(example);
  const auto existing = [&](uint32_t row) { return row < length ? row : kNoRow; };

  struct Step {
    uint32_t tile, term = 0;

    __device__ void advance(uint32_t dim) {
      term += kStepTerms<T>;
      if (term >= dim) ++tile, term = 0;
    }
  };
  Step loaded{tiles.value() * split / splits}, added = loaded;
  const uint32_t own_tiles = tiles.value() * (split + 1) / splits - loaded.tile;

  const auto load = [&](auto sources, auto targets) {
    const auto target_at = [&](int r) { return existing(2 * (loaded.tile * kSize + r) + 1); };
    const Matrix<T> terms = metric.from(loaded.term);
    sources.load(terms, [&](int r) { return existing(2 * (first_source + r)); });
    targets.load(terms, target_at);
    if (loaded.term == 0 && threadIdx.x < kSize) {
      const uint32_t row = target_at(threadIdx.x);
      start_copy<sizeof(S)>(shared_address(&target_norms[loaded.tile % kRing][threadIdx.x]),
                            norms + min(row, length - 1), row != kNoRow);
    }
    loaded.advance(dim);
  };

  BlockProduct<Kind, Adjacent::kTerms, Adjacent::kTerms> product;
  BestTarget<S> best[2];
  product.add(own_tiles * max(ceil_div(dim, kStepTerms<T>), 1u), load, [&] {
    const uint32_t tile = added.tile;
    added.advance(dim);
    if (added.term != 0) return;
    int half = 0;
    product.write([&](int) {
      return [&, &own = best[half++]](int column, Vector<S, 4> products) {
        const auto by = Vector<S, 4>::load(&target_norms[tile % kRing][column]);
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const S score = products[c] * inverse(by[c]);
          if (by[c] != 0 && own.is_beaten_by(score)) own = {score, tile * kSize + column + c};
        }
      };
    });
    product.clear();
  });

  int half = 0;
  product.write([&](int row) {
    BestTarget<S>& own = best[half++];
    for (int distance = 1; distance < 4; distance *= 2) {
      own.merge({__shfl_xor_sync(kAllLanes, own.score, distance),
                 __shfl_xor_sync(kAllLanes, own.target, distance)});
    }
    if (lane() % 4 == 0) by_row[row] = own;
    return [](int, Vector<S, 4>) {};
  });
  splits.value() > 1 ? sync_cluster() : __syncthreads();
  const uint32_t source = first_source + threadIdx.x;
  if (split == 0 && threadIdx.x < kSize && 2 * source < length) {
    BestTarget<S> found = by_row[threadIdx.x];
    for (uint32_t other = 1; other < splits.value(); ++other) {
      found.merge(*in_block(&by_row[threadIdx.x], other));
    }
    p.similarity.example<S>(example)[source] = found.score / norms[2 * source];
    p.targets.example<uint32_t>(example)[source] = found.target;
  }
  if (splits.value() > 1) leave_cluster();
}

}  // namespace

void match_tokens(const MatchTask& p, cudaStream_t stream) {
  require(p.metric.size[1] * p.metric.itemsize <= INT32_MAX, "the metric's rows are too long");
  const int64_t tiles = ceil_div(p.targets.size[0], kSize), blocks = p.examples * tiles;
  if (blocks == 0) return;
  visit_product<false>(p.metric.dtype, p.full_precision, kSize, [&]<class Kind>(Kind) {
    constexpr int kBusyBlocks = 4;  // on each multiprocessor
    const int splits =
        std::clamp<int64_t>(kBusyBlocks * multiprocessors() / blocks, 1,
                            std::min<int64_t>(tiles, max_cluster_blocks(match<Kind>)));
    launch(match<Kind>, {blocks * splits, kTileThreads, product_shared_bytes(kSize), splits},
           stream, p, Divisor(splits), Divisor(tiles));
  });
}

}  // namespace jax_prune::cuda
