// A sparse attention problem, as the kernels of every platform get it.
#pragma once

#include "common/tensor.h"

namespace jax_prune {

constexpr int kMaxHeadSize = 256;
constexpr double kLog2E = 1.4426950408889634;

// Rows of a window, and columns of a tile.
constexpr int kTileSide = 64;

// A tile's bitmap has the layout of a tensor core's sums: the cell in row 16 w + 8 h + g and
// column 8 j + 2 t + e is bit 4 j + 2 h + e of word 32 t + 8 w + g.
constexpr int kBitmapWords = kTileSide * kTileSide / 32;

// Consecutive entries of a CSR matrix, or consecutive tiles, or rows.
struct Span {
  uint32_t begin, end;

  HOST_DEVICE uint32_t size() const { return end - begin; }

  // Whatever a pattern's arrays hold, spans stay inside their buffer.
  HOST_DEVICE static Span within(uint32_t begin, uint32_t end, uint32_t limit) {
    end = end < limit ? end : limit;
    return {begin < end ? begin : end, end};
  }
};

// A pattern or its transpose, as compressed rows and as tiles. The rows form segments of equal
// length, and each segment is cut into windows. A window's tiles hold its distinct columns, in
// rising order. An index outside the pattern is padding.
struct Pattern {
  Tensor indptr, indices;
  Tensor tile_ends;     // [segments, windows of one]: the running count of tiles; optional
  Tensor tile_indices;  // [tiles, kTileSide]
  Tensor tile_bitmaps;  // [tiles, kBitmapWords]
  bool all_tiled;       // otherwise a window may have pairs but no tiles
  Divisor segment_rows, segment_windows;

  HOST_DEVICE uint32_t windows() const { return tile_ends.size[0] * tile_ends.size[1]; }

  HOST_DEVICE Span rows_of(uint32_t window) const {
    const uint32_t start = window / segment_windows * segment_rows.value();
    const uint32_t first = start + window % segment_windows * kTileSide;
    return Span::within(first, first + kTileSide, start + segment_rows.value());
  }

  HOST_DEVICE uint32_t window_of(uint32_t row) const {
    return row / segment_rows * segment_windows.value() + row % segment_rows / kTileSide;
  }

  HOST_DEVICE Span entries_of(int64_t example, Span rows) const {
    const uint32_t* pointers = indptr.example<uint32_t>(example);
    return Span::within(pointers[rows.begin], pointers[rows.end], indices.size[0]);
  }

  HOST_DEVICE Span tiles_of(int64_t example, uint32_t window) const {
    const uint32_t* ends = tile_ends.example<uint32_t>(example);
    return Span::within(window ? ends[window - 1] : 0, ends[window], tile_indices.size[0]);
  }

  // Whether a window of the examples in `group` is better walked by tiles than by rows, if one
  // tile costs as much as `tile_cost` single pairs.
  HOST_DEVICE bool takes_tiles(const Groups& groups, int64_t group, uint32_t window,
                               int tile_cost) const {
    int64_t gain = 0;
    NO_UNROLL for (int64_t member = 0; member < groups.members; ++member) {
      const int64_t example = groups.example(group, member);
      const int64_t tiles = tiles_of(example, window).size();
      const int64_t pairs = entries_of(example, rows_of(window)).size();
      if (pairs && !tiles) return false;
      gain += pairs - tiles * tile_cost;
    }
    return gain >= 0;
  }
};

// An example is one query head.
struct Attention {
  int64_t examples;
  int64_t interleaved;  // so many examples have their rows side by side in memory
  double scale;
  Tensor query, key, value;  // [tokens, dim]; no value is needed for the weights
  Pattern rows;
  Tensor invalid_rows;
  // Optional. The offset is present in causal attention.
  Tensor key_mask, query_mask, mask, query_offset;
  bool has_masks;
  Scratch scratch;
};

struct AttentionResults {
  Tensor out;
  Tensor lse;  // each query's log-sum-exp in base 2: log2 of the sum of exp(logit)
  // What rounding to 16 bits took from `out`, if a gradient follows. Without it the gradients of a
  // row's logits would not cancel, and what its keys have in common would reach the query's
  // gradient.
  Tensor remainder;
};

struct AttentionGradients {
  Pattern columns;
  Tensor d_out;                    // or, without values, the weights' cotangent
  Tensor d_query, d_key, d_value;  // each optional
  Groups key_groups;               // the examples that add to one gradient of keys and values
};

// The masks of one head. Padded tokens are never loaded, so NaN in them reaches nothing.
class Masks {
 public:
  HOST_DEVICE Masks(const Attention& a, int64_t example)
      : queries_(a.query.size[0], a.query_mask, example),
        keys_(a.key.size[0], a.key_mask, example),
        pairs_(a.mask ? a.mask.example<bool>(example) : nullptr),
        query_stride_(a.mask.stride[0]),
        key_stride_(a.mask.stride[1]),
        reach_(a.query_offset ? *a.query_offset.example<int32_t>(example) : INT32_MAX) {}

  // These also refuse a token that does not exist.
  HOST_DEVICE bool has_query(uint32_t query) const { return queries_.has(query); }
  HOST_DEVICE bool has_key(uint32_t key) const { return keys_.has(key); }

  HOST_DEVICE int32_t reach() const { return reach_; }
  HOST_DEVICE bool reaches(int32_t query, int32_t key) const { return key - query <= reach_; }

  // Only where there is a mask of pairs.
  HOST_DEVICE bool mask_at(uint32_t query, uint32_t key) const {
    return pairs_[uint64_t{query} * query_stride_ + key * key_stride_];
  }

  HOST_DEVICE bool has_pair(uint32_t query, uint32_t key) const {
    return reaches(query, key) && (!pairs_ || mask_at(query, key));
  }

 private:
  struct Tokens {
    const bool* mask;
    uint32_t count, stride;

    HOST_DEVICE Tokens(int64_t count, const Tensor& masks, int64_t example)
        : mask(masks ? masks.example<bool>(example) : nullptr),
          count(count),
          stride(masks.stride[0]) {}

    HOST_DEVICE bool has(uint32_t token) const {
      return token < count && (!mask || mask[token * stride]);
    }
  };

  Tokens queries_, keys_;
  const bool* pairs_;
  uint32_t query_stride_, key_stride_;
  int32_t reach_;
};

}  // namespace jax_prune
