// The forward pass on tensor cores: a block takes 64 queries along their tiles, with a running
// softmax.
#include "cuda/attention/tile_walk.cuh"

namespace jax_prune::cuda {
namespace {

// A thread's share of the weights so far and of the values that they weigh, for its two rows. Both
// are relative to a peak that lies well above the logits, so that most tiles need no maximum: the
// peak moves only when a weight reaches 2, which one bit shows.
template <class T, int kWidth>
struct RunningSoftmax {
  static constexpr float kHeadroom = std::is_same_v<T, __half> ? 3 : 12;
  static constexpr uint32_t kReachesTwo = sizeof(T) == 2 ? 0x40004000 : 0x40000000;

  TileSums<kWidth> out = {};
  TileSums<8> totals = {};
  float peak[2] = {kNoKeys, kNoKeys};
  Cells needs_maximum = ~0u;  // the rows whose peak is missing or huge

  // The weights, which the caller then multiplies with the values.
  __device__ TileFactor<T> add(Logits& logits, Cells cells) {
    logits.keep(cells);
    TileFactor<T> factor;
    TileSums<kTileSide> weights;
#pragma unroll 1
    for (bool is_safe = __any_sync(kAllLanes, cells & needs_maximum);; is_safe = true) {
      if (is_safe) raise_peaks_above(logits);
#pragma unroll
      for (int i = 0; i < kTileSide / 2; ++i) weights[i] = logits.weight(i, peak[half_of(i)]);
      factor = as_factor<T>(weights);
      uint32_t bits = 0;
#pragma unroll
      for (const uint32_t word : factor.items) bits |= word;
      if (!__any_sync(kAllLanes, bits & kReachesTwo) || is_safe) break;
    }
#ifdef ADDS
#pragma unroll
    for (int i = 0; i < kTileSide / 2; ++i) totals[2 * half_of(i)] += weights[i];
#else
    add_rows<T>(totals, factor);  // NaN stays there
#endif
    return factor;
  }

  __device__ float total(int half) const { return totals[2 * half]; }

  __device__ void merge(RunningSoftmax other) {
    raise_peaks(other.peak);
    other.raise_peaks(peak);
    totals += other.totals;
    out += other.out;
  }

  __device__ void raise_peaks_above(Logits& logits) {
    logits.round();
    float greatest[2] = {logits.products[0], logits.products[2]};
#pragma unroll
    for (int i = 1; i < kTileSide / 2; ++i) {
      greatest[half_of(i)] = fmaxf(greatest[half_of(i)], logits.products[i]);
    }
#pragma unroll
    for (float& x : greatest) {
      x = reduce_row(x, [](float a, float b) { return fmaxf(a, b); }) + kHeadroom;
    }
    raise_peaks(greatest);
  }

  __device__ void raise_peaks(const float (&least)[2]) {
    float shrink[2];
    needs_maximum = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float raised = fmaxf(peak[half], least[half]);
      shrink[half] = fast_exp2(peak[half] - raised);
      peak[half] = raised;
      totals[2 * half] *= shrink[half];
      if (fabsf(raised) > kHugeLogit) needs_maximum |= cells_of_half(half);
    }
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) out[i] *= shrink[half_of(i)];
  }
};

#ifndef FS
#define FS (sizeof(T) == 4 ? 1 : 2)
#endif
#ifndef FB
#define FB (kWidth * sizeof(T) <= 128 ? 4 : kWidth == 64 ? 3 : 2)
#endif
template <class T, int kWidth>
using Walk = TileWalk<T, kWidth, WalkShape{1, FS, false}>;

template <class T, int kWidth>
__global__ void __launch_bounds__(kTileThreads, FB)
    attend_tiles(const __grid_constant__ Attention a,
                 const __grid_constant__ AttentionResults results,
                 const __grid_constant__ Pass pass, float scale) {
  const TileTask task(a.rows, pass, true);
  if (!task.exists()) return;
  Walk<T, kWidth> walk(a, a.rows, results.out, results.lse, task.group, task.rows, task.tiles());
  const auto queries = walk.own_tile(0);
  RunningSoftmax<T, kWidth> softmax;
  static_assert(sizeof(softmax) * kTileThreads <= part_bytes(kWidth, 1));

  bool is_present[2], is_invalid[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t row = task.rows.begin + row_of_half(half);
    is_present[half] = walk.has_row(row);
    is_invalid[half] = is_present[half] && a.invalid_rows.example<bool>(task.group)[row];
  }

  walk.for_each_tile([&](const auto& stage, Cells cells, auto prefetch) {
#ifdef NOMATH
    prefetch();
    return;
#endif
    Logits logits{.scale = scale};
    start_product(logits.products, queries, stage.first);
    prefetch();
    wait_for(logits.products);
    auto weights = softmax.add(logits, cells);
    start_adding_product(softmax.out, weights, stage.second);
    wait_for(softmax.out);
  });
  if (!task.merge_parts(softmax)) return;

  float factors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t row = task.rows.begin + row_of_half(half);
    const float total = softmax.total(half);
    const bool has_keys = is_present[half] && total != 0;
    factors[half] = is_invalid[half] ? NAN : has_keys ? __fdividef(1, total) : 0;
    if (row >= task.rows.end || lane() % 4 != 0) continue;
    results.lse.example<float>(task.group)[row] =
        has_keys ? softmax.peak[half] + log2f(total) : kNoKeys;
  }
  store_window({results.out, task.group}, task.rows, queries, softmax.out,
               [&](float sum, int half) { return factors[half] == 0 ? 0 : sum * factors[half]; });
}

}  // namespace

void attend_by_tiles(const Attention& a, const AttentionResults& results, const Pass& pass,
                     cudaStream_t stream) {
  visit_tile_shape(a, [&]<class T, class Width>(T, Width) {
    const Grid grid{TileTask::blocks(a.rows, pass), kTileThreads,
                    Walk<T, Width::value>::kSharedBytes};
    launch(attend_tiles<T, Width::value>, grid, stream, a, results, pass, logit_scale(a));
  });
}

}  // namespace jax_prune::cuda
