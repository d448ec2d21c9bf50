// The backward pass on tensor cores. One kernel walks windows of queries, the other windows of
// keys. Each result has one owner, so they need no atomics and repeat exactly.
#include "cuda/attention/tile_walk.cuh"

namespace jax_prune::cuda {
namespace {

template <int kWidth, int kCount>
struct Gradients {
  TileSums<kWidth> sums[kCount] = {};

  __device__ void merge(const Gradients& other) {
    static_assert(sizeof(Gradients) * kTileThreads <= part_bytes(kWidth, 2));
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += other.sums[i];
  }
};

__device__ bool is_huge(float lse) { return fabsf(lse) > kHugeLogit && lse != kNoKeys; }

// The weights of a tile and the gradients of its logits, from both of a window's own tiles.
// `sums_of(i)` belongs to the query of sum i.
template <class Walk, class Prefetch, class SumsOf>
__device__ void differentiate_softmax(const Walk& walk, const typename Walk::Stage& stage,
                                      Cells cells, float scale, bool has_huge, Prefetch prefetch,
                                      SumsOf sums_of, TileSums<kTileSide>& weights,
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
      logits.products[i] = at_most(logits.products[i], sums_of(i).lse);
  }
#pragma unroll
  for (int i = 0; i < kTileSide / 2; ++i) weights[i] = logits.weight(i, sums_of(i).lse);
  wait_for(d_logits);
#pragma unroll
  for (int i = 0; i < kTileSide / 2; ++i)
    d_logits[i] = weights[i] * (d_logits[i] - sums_of(i).mean);
}

// For the four lanes of a row.
template <class T, int kWidth>
__device__ float dot_rows(Matrix<T> a, Matrix<T> b, uint32_t row, bool exists) {
  constexpr int kChunk = kVectorBytes / sizeof(T);
  float sum = 0;
#pragma unroll
  for (int first = 0; first < kWidth * sizeof(T); first += 4 * kVectorBytes) {
    const int byte = first + lane() % 4 * kVectorBytes;
    Packed<T, kChunk> left, right;
    if (exists && byte < a.row_bytes) {
      left.load(0, a.at(row, byte));
      right.load(0, b.at(row, byte));
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      sum += static_cast<float>(left[i]) * static_cast<float>(right[i]);
  }
  return sum_row(sum);
}

#ifndef QS
#define QS (sizeof(T) == 4 ? 1 : 2)
#endif
#ifndef QB
#define QB (kWidth == 32 ? 4 : kWidth == 64 ? 3 : 2)
#endif
#ifndef KS
#define KS (sizeof(T) == 4 ? 1 : 2)
#endif
#ifndef KB
#define KB (kWidth == 32 ? 3 : kWidth == 64 && sizeof(T) == 2 ? 3 : 2)
#endif
template <class T, int kWidth>
using QueryWalk = TileWalk<T, kWidth, WalkShape{2, QS, false}>;

template <class T, int kWidth>
__global__ void __launch_bounds__(kTileThreads, QB)
    differentiate_query_tiles(const __grid_constant__ Attention a,
                              const __grid_constant__ AttentionResults results,
                              const __grid_constant__ AttentionGradients g,
                              const __grid_constant__ Pass pass, float scale) {
  using Walk = QueryWalk<T, kWidth>;
  const TileTask task(a.rows, pass, true);
  if (!task.exists()) return;
  Walk walk(a, a.rows, g.d_out, results.lse, task.group, task.rows,
            g.d_query ? task.tiles() : Span{});

  QuerySums sums[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t row = task.rows.begin + row_of_half(half);
    const bool exists = row < task.rows.end;
    sums[half].lse = exists ? results.lse.example<float>(task.group)[row] : kNoKeys;
    sums[half].mean =
        dot_rows<T, kWidth>({g.d_out, task.group}, {results.out, task.group}, row, exists);
    if (exists && task.is_first_part() && lane() % 4 == 0) {
      means_of<float>(a, task.group)[row] = sums[half].mean;
    }
  }

  const bool has_huge = is_huge(sums[0].lse) || is_huge(sums[1].lse);
  Gradients<kWidth, 1> gradients;
  auto& [d_query] = gradients.sums;
  walk.for_each_tile([&](const auto& stage, Cells cells, auto prefetch) {
    TileSums<kTileSide> weights, d_logits;
    const auto sums_of = [&](int i) { return sums[half_of(i)]; };
    differentiate_softmax(walk, stage, cells, scale, has_huge, prefetch, sums_of, weights,
                          d_logits);
    auto factor = as_factor<T>(d_logits);
    start_adding_product(gradients.sums[0], factor, stage.first);
    wait_for(gradients.sums[0]);
  });
  if (!g.d_query || !task.merge_parts(gradients)) return;
  const float factor = a.scale;
  store_window({g.d_query, task.group}, task.rows, walk.own_tile(0), d_query,
               [&](float sum, int half) { return sums[half].lse == kNoKeys ? 0 : sum * factor; });
}

template <class T, int kWidth>
using KeyWalk = TileWalk<T, kWidth, WalkShape{2, KS, true}>;

// Here all matrices are transposed: rows are keys, and columns queries.
template <class T, int kWidth>
__global__ void __launch_bounds__(kTileThreads, KB)
    differentiate_key_tiles(const __grid_constant__ Attention a,
                            const __grid_constant__ AttentionResults results,
                            const __grid_constant__ AttentionGradients g,
                            const __grid_constant__ Pass pass, float scale) {
  using Walk = KeyWalk<T, kWidth>;
  const TileTask task(g.columns, pass, false);
  if (!task.exists()) return;
  Gradients<kWidth, 2> gradients;
  task.for_each_member([&](int64_t example, Span tiles) {
    Walk walk(a, g.columns, g.d_out, results.lse, example, task.rows, tiles);
    // Members may differ in their key masks, so a padded key cannot wait to be cleared at the end.
    Cells present = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (walk.has_row(task.rows.begin + row_of_half(half))) present |= cells_of_half(half);
    }
    walk.for_each_tile([&](const auto& stage, Cells cells, auto prefetch) {
      TileSums<kTileSide> weights, d_logits;
      const auto sums_of = [&](int i) { return stage.sums[column_of(i)]; };
      const bool has_huge =
          is_huge(stage.sums[lane()].lse) | is_huge(stage.sums[kWarpSize + lane()].lse);
      differentiate_softmax(walk, stage, cells & present, scale, has_huge, prefetch, sums_of,
                            weights, d_logits);
      auto key_factor = as_factor<T>(d_logits), value_factor = as_factor<T>(weights);
      start_adding_product(gradients.sums[0], key_factor, stage.first);
      start_adding_product(gradients.sums[1], value_factor, stage.second);
      wait_for(gradients.sums[0]);
      wait_for(gradients.sums[1]);
    });
  });
  if (!task.merge_parts(gradients)) return;

  const int64_t first = pass.groups.first(task.group);
  const auto store = [&](const Tensor& to, int which, float factor) {
    if (!to) return;
    store_window({to, first}, task.rows, SharedTile<T, kWidth>::number(which),
                 gradients.sums[which], [&](float sum, int) { return sum * factor; });
  };
  store(g.d_key, 0, a.scale);
  store(g.d_value, 1, 1);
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
    launch(differentiate_key_tiles<T, Width::value>, grid, stream, a, results, g, pass,
           logit_scale(a));
  });
}

}  // namespace jax_prune::cuda
