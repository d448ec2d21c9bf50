// The backward pass on tensor cores. One kernel walks windows of queries, the other windows of
// keys. Each result has one owner, so they need no atomics and repeat exactly.
#include "cuda/attention/tile_walk.cuh"

namespace jax_prune::cuda {
namespace {

enum QuerySum { kLse, kMean };

__device__ bool is_huge(float lse) { return fabsf(lse) > kMaxFusedLogit && lse != kNoKeys; }

// The weights of a tile and the gradients of its logits, from both of a window's own tiles.
// `sum_of(which, i)` belongs to the query of sum i.
template <class Walk, class Prefetch, class SumOf>
__device__ void differentiate_softmax(const Walk& walk, const typename Walk::Stage& stage,
                                      Cells cells, float scale, bool has_huge, Prefetch prefetch,
                                      SumOf sum_of, TileSums<kTileSide>& weights,
                                      TileSums<kTileSide>& d_logits) {
  Logits logits{.scale = scale};
  start_product(logits.products, walk.own_tile(0), stage.first);
  start_product(d_logits, walk.own_tile(1), stage.second);
  prefetch();
  wait_for<1>(logits.products);
  logits.keep(cells);
  if (__any_sync(kAllLanes, has_huge)) {
    logits.round();
#pragma unroll
    for (int i = 0; i < kTileSide / 2; ++i)
      logits.products[i] = at_most(logits.products[i], sum_of(kLse, i));
  }
#pragma unroll
  for (int i = 0; i < kTileSide / 2; ++i) weights[i] = logits.weight(i, sum_of(kLse, i));
  wait_for(d_logits);
#pragma unroll
  for (int i = 0; i < kTileSide / 2; ++i)
    d_logits[i] = weights[i] * (d_logits[i] - sum_of(kMean, i));
}

// The product of a row of the output and its gradient, for the row's four lanes. The gradient is
// rounded as in the tiles, so that the gradients of the logits cancel.
template <class T, int kWidth>
__device__ float find_mean(Matrix<T> d_out, Matrix<T> out, Matrix<T> remainder, uint32_t row) {
  constexpr int kChunk = kVectorBytes / sizeof(T);
  float sum = 0;
#pragma unroll
  for (int first = 0; first < kWidth * sizeof(T); first += 4 * kVectorBytes) {
    const int byte = first + lane() % 4 * kVectorBytes;
    Packed<T, kChunk> left, right, rest;
    if (byte < out.row_bytes) {
      left.load(0, d_out.at(row, byte));
      right.load(0, out.at(row, byte));
      if (sizeof(T) == 2 && remainder.data) rest.load(0, remainder.at(row, byte));
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if constexpr (sizeof(T) == 2) {
        sum += static_cast<float>(left[i]) *
               (static_cast<float>(right[i]) + static_cast<float>(rest[i]));
      } else {
        sum += bit_cast<float>(to_tf32(left[i])) * right[i];
      }
    }
  }
  return sum_row(sum);
}

template <class T, int kWidth>
constexpr int kStages = kWidth * sizeof(T) <= 256 ? 2 : 1;

template <class T, int kWidth>
constexpr int kResidentBlocks = kWidth * sizeof(T) <= 128 ? 3 : 2;

template <class T, int kWidth>
using QueryWalk = TileWalk<T, kWidth, WalkShape{2, kStages<T, kWidth>, false}>;

template <class T, int kWidth>
__global__ void __launch_bounds__(kTileThreads, kResidentBlocks<T, kWidth> + (kWidth == 32))
    differentiate_query_tiles(const __grid_constant__ Attention a,
                              const __grid_constant__ AttentionResults results,
                              const __grid_constant__ AttentionGradients g,
                              const __grid_constant__ Pass pass, float scale) {
  using Walk = QueryWalk<T, kWidth>;
  const TileTask task(a.rows, pass, true);
  if (!task.exists()) return;
  const WalkArrays arrays{
      {&a.query, &g.d_out}, {&a.key, &a.value}, {&g.d_query, &results.out, &results.remainder}};
  Walk walk(a, a.rows, arrays, results.lse, task.group, task.rows,
            g.d_query ? task.tiles() : Span{});

  const auto& found = walk.shared();
  float sums[2][2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t row = min(task.rows.begin + row_of_half(half), task.rows.end - 1);
    sums[kLse][half] = in_global_memory(found.all_query_sums[kLse])[row];
    sums[kMean][half] = find_mean<T, kWidth>(found.own[1], found.results[1], found.results[2], row);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t row = task.rows.begin + row_of_half(half);
    if (row < task.rows.end && task.is_first_part() && lane() % 4 == 0) {
      in_global_memory(found.all_query_sums[kMean])[row] = sums[kMean][half];
    }
  }

  const bool has_huge = is_huge(sums[kLse][0]) || is_huge(sums[kLse][1]);
  Gradients<kWidth, 1> gradients;
  walk.for_each_tile([&](const auto& stage, Cells cells, auto prefetch) {
    TileSums<kTileSide> weights, d_logits;
    const auto sum_of = [&](QuerySum which, int i) { return sums[which][half_of(i)]; };
    differentiate_softmax(walk, stage, cells, scale, has_huge, prefetch, sum_of, weights, d_logits);
    auto factor = as_factor<T>(d_logits);
    start_adding_product(gradients.sums[0], factor, stage.first);
    wait_for(gradients.sums[0]);
  });
  if (!g.d_query || !task.merge_parts(gradients)) return;
  const float factor = a.scale;
  walk.store(0, gradients.sums[0],
             {sums[kLse][0] == kNoKeys ? 0 : factor, sums[kLse][1] == kNoKeys ? 0 : factor});
}

template <class T, int kWidth>
using KeyWalk = TileWalk<T, kWidth, WalkShape{2, kStages<T, kWidth>, true}>;

// The registers hold so many features of both gradients. Wider heads take a launch for each part.
template <int kWidth>
constexpr int kFeatures = kWidth < 128 ? kWidth : 128;

// Here all matrices are transposed: rows are keys, and columns queries.
template <class T, int kWidth>
__global__ void __launch_bounds__(kTileThreads, kResidentBlocks<T, kWidth>)
    differentiate_key_tiles(const __grid_constant__ Attention a,
                            const __grid_constant__ AttentionResults results,
                            const __grid_constant__ AttentionGradients g,
                            const __grid_constant__ Pass pass, float scale, int first_feature) {
  using Walk = KeyWalk<T, kWidth>;
  constexpr int kCount = kFeatures<kWidth>;
  const int first = kCount < kWidth ? first_feature : 0;
  const TileTask task(g.columns, pass, false);
  if (!task.exists()) return;
  Gradients<kCount, 2> gradients;
  task.for_each_member([&](int64_t example, Span tiles) {
    const WalkArrays arrays{{&a.key, &a.value}, {&a.query, &g.d_out}, {&g.d_key, &g.d_value}};
    Walk walk(a, g.columns, arrays, results.lse, example, task.rows, tiles);
    // Members may differ in their key masks, so a padded key cannot wait to be cleared at the end.
    Cells present = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (walk.is_present(task.rows.begin + row_of_half(half))) present |= cells_of_half(half);
    }
    walk.for_each_tile([&](const auto& stage, Cells cells, auto prefetch) {
      TileSums<kTileSide> weights, d_logits;
      const auto sum_of = [&](QuerySum which, int i) { return stage.query_sum(which, i); };
      const bool has_huge = is_huge(stage.query_sums[kLse][2 * lane()]) |
                            is_huge(stage.query_sums[kLse][2 * lane() + 1]);
      differentiate_softmax(walk, stage, cells & present, scale, has_huge, prefetch, sum_of,
                            weights, d_logits);
      auto key_factor = as_factor<T>(d_logits), value_factor = as_factor<T>(weights);
      start_adding_product(gradients.sums[0], key_factor,
                           stage.first.template columns<kCount>(first));
      start_adding_product(gradients.sums[1], value_factor,
                           stage.second.template columns<kCount>(first));
      wait_for(gradients.sums[0]);
      wait_for(gradients.sums[1]);
    });
  });
  if (!task.merge_parts(gradients)) return;

  const float factor = a.scale;
  if (g.d_key) Walk::store(0, gradients.sums[0], {factor, factor}, first);
  if (g.d_value) Walk::store(1, gradients.sums[1], {1, 1}, first);
}

}  // namespace

void query_gradient_by_tiles(const Attention& a, const AttentionResults& results,
                             const AttentionGradients& g, const Pass& pass, cudaStream_t stream) {
  visit_tile_shape(a, [&]<class T, class Width>(T, Width) {
    const Grid grid{TileTask::blocks(a.rows, pass), kTileThreads,
                    QueryWalk<T, Width::value>::kSharedBytes};
    launch(differentiate_query_tiles<T, Width::value>, grid, stream, a, results, g, pass,
           logit_scale(a));
  });
}

void key_gradients_by_tiles(const Attention& a, const AttentionResults& results,
                            const AttentionGradients& g, const Pass& pass, cudaStream_t stream) {
  visit_tile_shape(a, [&]<class T, class Width>(T, Width) {
    const Grid grid{TileTask::blocks(g.columns, pass), kTileThreads,
                    KeyWalk<T, Width::value>::kSharedBytes};
    for (int first = 0; first < Width::value; first += kFeatures<Width::value>) {
      launch(differentiate_key_tiles<T, Width::value>, grid, stream, a, results, g, pass,
             logit_scale(a), first);
    }
  });
}

}  // namespace jax_prune::cuda
