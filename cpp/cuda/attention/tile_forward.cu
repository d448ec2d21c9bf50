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
  Cells needs_maximum = kAllCells;  // the rows whose peak is missing or huge

  __device__ TileFactor<T> weigh(Logits& logits, Cells cells) {
    logits.keep(cells);
#pragma unroll 1
    for (bool takes_maximum = __any_sync(kAllLanes, cells & needs_maximum);; takes_maximum = true) {
      if (takes_maximum) raise_peaks_above(logits);
      TileSums<kTileSide> weights;
#pragma unroll
      for (int i = 0; i < kTileSide / 2; ++i) weights[i] = logits.weight(i, peak[half_of(i)]);
      const TileFactor<T> factor = as_factor<T>(weights);
      uint32_t bits = 0;
#pragma unroll
      for (const uint32_t word : factor.items) bits |= word;
      if (!__any_sync(kAllLanes, bits & kReachesTwo) || takes_maximum) return factor;
    }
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
      if (fabsf(raised) > kMaxFusedLogit) needs_maximum |= cells_of_half(half);
    }
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) out[i] *= shrink[half_of(i)];
  }
};

// Wide rows take one stage, which leaves room for more blocks to hide each other's loads.
template <class T, int kWidth>
using Walk = TileWalk<T, kWidth, WalkShape{1, kWidth * sizeof(T) <= 128 ? 2 : 1, false}>;

template <class T, int kWidth>
constexpr int kResidentBlocks = kWidth <= 64                ? 4
                                : kWidth * sizeof(T) <= 256 ? 3
                                                            : 2;

template <class T, int kWidth>
__global__ void __launch_bounds__(kTileThreads, kResidentBlocks<T, kWidth>)
    attend_tiles(const __grid_constant__ Attention a,
                 const __grid_constant__ AttentionResults results,
                 const __grid_constant__ Pass pass, float scale) {
  const TileTask task(a.rows, pass, true);
  if (!task.exists()) return;
  const WalkArrays arrays{{&a.query}, {&a.key, &a.value}, {&results.out, &results.remainder}};
  Walk<T, kWidth> walk(a, a.rows, arrays, results.lse, task.group, task.rows, task.tiles());
  RunningSoftmax<T, kWidth> softmax;
  static_assert(sizeof(softmax) * kTileThreads <= part_bytes(kWidth));

  // Read now, while the first tile is on its way.
  uint32_t present = 0, invalid = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t row = task.rows.begin + row_of_half(half);
    invalid |= in_global_memory(walk.shared().invalid_rows)[min(row, task.rows.end - 1)] << half;
    present |= walk.is_present(row) << half;
  }
  const uint32_t flags = kept(present | (present & invalid) << 2);

  walk.for_each_tile([&](const auto& stage, Cells cells, auto prefetch) {
    Logits logits{.scale = scale};
    start_product(logits.products, walk.own_tile(0), stage.first);
    prefetch();
    wait_for(logits.products);
    auto weights = softmax.weigh(logits, cells);
    start_adding_rows<T>(softmax.totals, weights, walk.ones());  // NaN stays there
    start_adding_product<Walk<T, kWidth>::kLeavesSecondUnrounded>(softmax.out, weights,
                                                                  stage.second);
    wait_for(softmax.totals);
    wait_for(softmax.out);
  });
  if (!task.merge_parts(softmax)) return;

  const Span rows = walk.shared().rows;
  float factors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t row = rows.begin + row_of_half(half);
    const float total = softmax.total(half);
    const bool has_keys = (flags >> half & 1) && total != 0;
    factors[half] = flags >> half & 4 ? NAN : has_keys ? __fdividef(1, total) : 0;
    const float lse = has_keys ? softmax.peak[half] + __log2f(total) : kNoKeys;
    if (row < rows.end && lane() % 4 == 0)
      in_global_memory(walk.shared().all_query_sums[0])[row] = lse;
  }
  walk.store(0, softmax.out, factors);
  if constexpr (sizeof(T) == 2) {
    if (!results.remainder) return;
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      softmax.out[i] = rounding_error<T>(softmax.out[i] * factors[half_of(i)]);
    }
    walk.store(1, softmax.out, {factors[0] == 0 ? 0.f : 1.f, factors[1] == 0 ? 0.f : 1.f});
  }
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
