// The steps of the probabilities and their gradient that take tensor cores.
#include "cuda/attention/tile_walk.cuh"
#include "cuda/attention/weights.h"

namespace jax_prune::cuda {
namespace {

// Where the cells of a thread's two rows lie in the CSR arrays: a pair's place is the count of the
// bitmaps' bits before it.
class TileEntries {
 public:
  __device__ TileEntries(const Pattern& pattern, int64_t example, const TileTask& task)
      : bitmaps_(pattern.tile_bitmaps.example<uint32_t>(example) + own_bitmap_word()),
        passed_(task.window_tiles(example).begin) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = task.rows.begin + row_of_half(half);
      left_[half] = row < task.rows.end ? pattern.entries_of(example, {row, row + 1}) : Span{};
    }
  }

  // Calls `visit(i, entry)` for each of the thread's sums that is a pair. Tiles must rise.
  template <class Visitor>
  __device__ void for_each_pair(uint32_t tile, Visitor visit) {
    const Cells pairs = cells_of(tile);
    if (passed_ < tile) skip_to(tile);
    ++passed_;
#pragma unroll
    for (int part = 0; part < 4; ++part) {  // 32 columns of one row
      const int half = part % 2, first = part / 2 * 16 + 2 * half;
      uint32_t own = pairs >> first & 0x3333;  // four pairs of cells, each into its own byte
      own = (own | own << 8) & 0x00ff00ff;
      own = ((own | own << 4) & 0x03030303) << 2 * (lane() % 4);
      const uint32_t columns = reduce_row(own, [](uint32_t a, uint32_t b) { return a | b; });
      const uint32_t begin = left_[half].begin;
      left_[half].begin += __popc(columns);
      if (left_[half].begin > left_[half].end) continue;  // only in a spoilt pattern
#pragma unroll
      for (int i = first; i < first + 16; i += 4) {
        const uint32_t entry = begin + __popc(columns & ((1u << column_of(i % 16)) - 1));
        if (pairs >> i & 1) visit(i, entry);
        if (pairs >> i & 2) visit(i + 1, entry + (pairs >> i & 1));
      }
    }
  }

 private:
  __device__ Cells cells_of(uint32_t tile) const { return bitmaps_[uint64_t{tile} * kBitmapWords]; }

  __device__ void skip_to(uint32_t tile) {
    uint32_t counts[2] = {};
#pragma unroll 8
    for (; passed_ < tile; ++passed_) {
      const Cells pairs = cells_of(passed_);
      for (int half = 0; half < 2; ++half) counts[half] += __popc(pairs & cells_of_half(half));
    }
    for (int half = 0; half < 2; ++half) left_[half].begin += sum_row(counts[half]);
  }

  const uint32_t* bitmaps_;
  uint32_t passed_;
  Span left_[2];  // of a row, from its next pair on
};

template <class T, int kWidth, int kOwnTiles>
using Walk =
    TileWalk<T, kWidth, WalkShape{kOwnTiles, kWidth * sizeof(T) <= 256 ? 2 : 1, false, false}>;

template <class T, int kWidth>
__global__ void __launch_bounds__(kTileThreads, 4)
    find_tile_logits(const __grid_constant__ Attention a, EntryValues logits,
                     const __grid_constant__ Pass pass, float scale) {
  const TileTask task(a.rows, pass, true);
  if (!task.exists()) return;
  const Span tiles = task.tiles();
  Walk<T, kWidth, 1> walk(a, a.rows, {{&a.query}, {&a.key}}, a.query, task.group, task.rows, tiles);
  TileEntries entries(a.rows, task.group, task);
  float* own = logits.of<float>(task.group);
  walk.for_each_tile([&](const auto& stage, Cells, auto prefetch) {
    const uint32_t tile = tiles.end - walk.tiles_left();
    TileSums<kTileSide> products;
    start_product(products, walk.own_tile(0), stage.first);
    prefetch();
    wait_for(products);
    entries.for_each_pair(tile, [&](int i, uint32_t entry) { own[entry] = products[i] * scale; });
  });
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kTileThreads, kWidth <= 128 ? 3 : 2)
    sum_key_tiles(const __grid_constant__ Attention a, EntryValues factors,
                  const __grid_constant__ Tensor results, const __grid_constant__ Pass pass) {
  const TileTask task(a.rows, pass, true);
  if (!task.exists()) return;
  Gradients<kWidth, 1> gradients;
  task.for_each_member([&](int64_t example, Span tiles) {
    const WalkArrays arrays{{}, {&a.key}, {&results}};
    Walk<T, kWidth, 0> walk(a, a.rows, arrays, a.query, example, task.rows, tiles);
    TileEntries entries(a.rows, example, task);
    const float* own = factors.of<float>(example);
    walk.for_each_tile([&](const auto& stage, Cells, auto prefetch) {
      TileSums<kTileSide> loaded = {};
      entries.for_each_pair(tiles.end - walk.tiles_left(),
                            [&](int i, uint32_t entry) { loaded[i] = own[entry]; });
      prefetch();
      auto factor = as_factor<T>(loaded);
      start_adding_product(gradients.sums[0], factor, stage.first);
      wait_for(gradients.sums[0]);
    });
  });
  if (!task.merge_parts(gradients)) return;
  const float scale = a.scale;
  Walk<T, kWidth, 0>::store(0, gradients.sums[0], {scale, scale});
}

}  // namespace

void logits_by_tiles(const Attention& a, EntryValues logits, const Pass& pass,
                     cudaStream_t stream) {
  Attention unmasked = a;
  unmasked.has_masks = false;
  visit_tile_shape(a, [&]<class T, class Width>(T, Width) {
    const Grid grid{TileTask::blocks(a.rows, pass), kTileThreads,
                    Walk<T, Width::value, 1>::kSharedBytes};
    launch(find_tile_logits<T, Width::value>, grid, stream, unmasked, logits, pass, logit_scale(a));
  });
}

void sum_keys_by_tiles(const Attention& a, EntryValues factors, const Tensor& sums,
                       const Pass& pass, cudaStream_t stream) {
  visit_tile_shape(a, [&]<class T, class Width>(T, Width) {
    const Grid grid{TileTask::blocks(a.rows, pass), kTileThreads,
                    Walk<T, Width::value, 0>::kSharedBytes};
    launch(sum_key_tiles<T, Width::value>, grid, stream, a, factors, sums, pass);
  });
}

}  // namespace jax_prune::cuda
