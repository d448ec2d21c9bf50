// The probabilities on tensor cores. A block walks its window twice: for the rows' totals, and to
// write each pair's weight at its place in the CSR arrays.
#include "cuda/attention/tile_walk.cuh"
#include "cuda/common/totals.cuh"

namespace jax_prune::cuda {
namespace {

template <class T, int kWidth>
using Walk = TileWalk<T, kWidth, WalkShape{1, kWidth * sizeof(T) <= 256 ? 2 : 1, false, false}>;

// A bit for each of a tile's columns that one of the thread's rows has.
__device__ uint64_t columns_of_row(Cells cells, int half) {
  uint64_t columns = 0;
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    uint32_t bits = cells >> (16 * part + 2 * half) & 0x3333;  // four pairs, each into its own byte
    bits = (bits | bits << 8) & 0x00ff00ff;
    bits = ((bits | bits << 4) & 0x03030303) << 2 * (lane() % 4);
    columns |= uint64_t{reduce_row(bits, [](uint32_t a, uint32_t b) { return a | b; })}
               << 32 * part;
  }
  return columns;
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kTileThreads, 2)
    weigh_tiles(const __grid_constant__ Attention a, const __grid_constant__ Tensor weights,
                const __grid_constant__ Pass pass, float scale) {
  const TileTask task(a.rows, pass, true);
  if (!task.exists()) return;
  const Span tiles = task.tiles();
  const auto walk_logits = [&](auto use) {
    Walk<T, kWidth> walk(a, a.rows, {{&a.query}, {&a.key}}, weights, task.group, task.rows, tiles);
    Cells present = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (walk.is_present(task.rows.begin + row_of_half(half))) present |= cells_of_half(half);
    }
    walk.for_each_tile([&](const auto& stage, Cells cells, auto prefetch) {
      const uint32_t tile = tiles.end - walk.tiles_left();
      Logits logits{.scale = scale};
      start_product(logits.products, walk.own_tile(0), stage.first);
      prefetch();
      wait_for(logits.products);
      logits.round();
      use(tile, cells & present, logits.products);
    });
  };

  Total<float> totals[2] = {Total<float>::empty(), Total<float>::empty()};
  walk_logits([&](uint32_t, Cells cells, TileSums<kTileSide>& logits) {
#pragma unroll
    for (int i = 0; i < kTileSide / 2; ++i) {
      if (!(cells >> i & 1)) logits[i] = -INFINITY;
    }
    add_tile(totals, logits);
  });

  Span entries[2];  // of a row, from its next pair on
  float factors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t row = min(task.rows.begin + row_of_half(half), task.rows.end - 1);
    entries[half] = a.rows.entries_of(task.group, {row, row + 1});
    totals[half].merge_lanes(4);
    factors[half] = totals[half].inverse();
  }
  T* own = weights.example<T>(task.group);
  const uint32_t* bitmaps = a.rows.tile_bitmaps.example<uint32_t>(task.group) + own_bitmap_word();
  uint32_t passed = tiles.begin;
  walk_logits([&](uint32_t tile, Cells cells, TileSums<kTileSide>& logits) {
    // Pairs keep their places where the masks drop them, or their whole tile.
    Cells pairs = cells;
    for (; a.has_masks && passed <= tile; ++passed) {
      pairs = bitmaps[uint64_t{passed} * kBitmapWords];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (passed < tile) entries[half].begin += sum_row(__popc(pairs & cells_of_half(half)));
      }
    }
    const uint64_t columns[2] = {columns_of_row(pairs, 0), columns_of_row(pairs, 1)};
#pragma unroll
    for (int i = 0; i < kTileSide / 2; ++i) {
      const int half = half_of(i);
      const uint32_t entry =
          entries[half].begin + __popcll(columns[half] & ((1ull << column_of(i)) - 1));
      const float weight = power_of_two(logits[i] - totals[half].reference) * factors[half];
      if (cells >> i & 1 && entry < entries[half].end) own[entry] = static_cast<T>(weight);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) entries[half].begin += __popcll(columns[half]);
  });
}

}  // namespace

void weigh_by_tiles(const Attention& a, const Tensor& weights, const Pass& pass,
                    cudaStream_t stream) {
  visit_tile_shape(a, [&]<class T, class Width>(T, Width) {
    const Grid grid{TileTask::blocks(a.rows, pass), kTileThreads,
                    Walk<T, Width::value>::kSharedBytes};
    launch(weigh_tiles<T, Width::value>, grid, stream, a, weights, pass, logit_scale(a));
  });
}

}  // namespace jax_prune::cuda
