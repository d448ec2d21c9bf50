// What a block of a tile kernel works on: one window, or a part of a long one.
#pragma once

#include "cuda/attention/plan.h"
#include "cuda/common/search.cuh"
#include "cuda/common/shared_tile.cuh"

namespace jax_prune::cuda {

static_assert(kTileSide == kTileRows);

// Calls `visit` with a value of the element type and the tiles' width as a constant.
template <class Visitor>
void visit_tile_shape(const Attention& a, Visitor&& visit) {
  visit_float(a.query.dtype, [&]<class T>(T element) {
    visit_tile_width<T>(head_size(a), [&](auto width) { visit(element, width); });
  });
}

// The blocks for cuts come first, so that long windows start early. Under a causal pattern the last
// queries and the first keys have the most tiles, so those follow.
class TileTask {
 public:
  uint32_t group;
  Span rows;

  static int64_t blocks(const Pattern& pattern, const Pass& pass) {
    if (!pattern.windows()) return 0;
    return pass.groups.count * pass.cuts +
           round_up(pass.groups.count, pass.together.value()) * pattern.windows();
  }

  __device__ TileTask(const Pattern& pattern, const Pass& pass, bool last_first)
      : pattern_(pattern), pass_(pass) {
    const uint32_t windows = pass.by_windows.value(), cut_blocks = pass.groups.count * pass.cuts;
    const bool is_cut = blockIdx.x < cut_blocks;
    if (is_cut) {
      group = blockIdx.x / pass.by_cuts;
    } else {
      const uint32_t block = blockIdx.x - cut_blocks, rest = block / pass.together;
      group = rest / pass.by_windows * pass.together.value() + block % pass.together;
      window_ = last_first ? windows - 1 - rest % pass.by_windows : rest % pass.by_windows;
      if (group >= pass.groups.count) return;
    }
    if (pass.cuts) {
      // The first member's tiles stand for those of all.
      const int64_t first = pass.groups.first(group);
      const uint32_t total = pattern.tiles_of(first, windows - 1).end;
      const uint32_t cut = blockIdx.x % pass.by_cuts;
      if (is_cut) window_ = 0;
      Span tiles = pattern.tiles_of(first, window_);
      const uint32_t step = max((total + pass.cuts - 1) / pass.by_cuts, pass.min_step);
      if (is_cut) {
        window_ = find_span(pattern.tile_ends.example<uint32_t>(first), windows, cut * step);
        tiles = pattern.tiles_of(first, window_);
        if (cut * step < tiles.begin || cut * step >= tiles.end || tiles.end > total) return;
        part_ = cut - ceil_div(tiles.begin, step);
        parts_ = ceil_div(tiles.end, step) - ceil_div(tiles.begin, step);
      }
      if (is_cut != (tiles.size() > step)) return;
    }
    rows = pattern.rows_of(window_);
    exists_ = pass.takes_tiles(pattern, group, window_);
    if (!exists_ && threadIdx.x == 0) *pass.leaves_rows = true;
  }

  __device__ bool exists() const { return __any_sync(kAllLanes, exists_); }
  __device__ bool is_first_part() const { return part_ == 0; }

  __device__ Span window_tiles(int64_t example) const {
    return pattern_.tiles_of(example, window_);
  }

  // Calls `visit(example, tiles)` for this part's share of the members and of their tiles.
  template <class Visitor>
  __device__ void for_each_member(Visitor visit) const {
    // The part's share, in units of which a member has `parts_`.
    const uint64_t begin = pass_.groups.members * part_, end = begin + pass_.groups.members;
    const uint32_t first = uniform<uint32_t>(parts_ == 1 ? 0 : begin / parts_);
    const uint32_t count = uniform<uint32_t>(parts_ == 1 ? end : ceil_div(end, parts_)) - first;
    for (uint32_t i = 0; i < count; ++i) {
      const uint64_t start = uint64_t{first + i} * parts_;
      const int64_t example = pass_.groups.example(group, first + i);
      visit(example, share(example, max(begin, start) - start, min(end, start + parts_) - start));
    }
  }

  // The same for groups of one.
  __device__ Span tiles() const { return share(group, part_, part_ + 1); }

  // Whether `sums` now holds the whole window's, merged in a fixed order. Only one part gets them.
  template <class Sums>
  __device__ bool merge_parts(Sums& sums) const {
    if (uniform(parts_) == 1) return true;
    constexpr int kWords = sizeof(Sums) / sizeof(float4);
    using Words = Vector<float4, kWords>;
    const uint32_t first = blockIdx.x - part_;
    const auto words_of = [&](uint32_t part) {
      return reinterpret_cast<float4*>(pass_.parts) + (first + part) * kWords * kTileThreads +
             threadIdx.x;
    };
    const Words own = bit_cast<Words>(sums);
#pragma unroll
    for (int i = 0; i < kWords; ++i) words_of(part_)[i * kTileThreads] = own[i];
    __threadfence();
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 &&
                          atomicInc(pass_.arrivals + first, parts_ - 1) == parts_ - 1)) {
      return false;
    }
    __threadfence();
    sums = Sums();
#pragma unroll 1
    for (uint32_t part = 0; part < parts_; ++part) {
      Words other;
#pragma unroll
      for (int i = 0; i < kWords; ++i) other[i] = __ldcg(words_of(part) + i * kTileThreads);
      sums.merge(bit_cast<Sums>(other));
    }
    return true;
  }

 private:
  __device__ Span share(int64_t example, uint32_t from, uint32_t to) const {
    Span tiles = window_tiles(example);
    if (parts_ > 1) {
      const uint32_t each = tiles.size() / parts_, spare = tiles.size() % parts_;
      tiles = {tiles.begin + from * each + min(from, spare),
               tiles.begin + to * each + min(to, spare)};
    }
    return {uniform(tiles.begin), uniform(tiles.end)};
  }

  const Pattern& pattern_;
  const Pass& pass_;
  uint32_t window_, part_ = 0, parts_ = 1;
  bool exists_ = false;
};

}  // namespace jax_prune::cuda
