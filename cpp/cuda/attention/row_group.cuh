// The row kernels' vocabulary: a few neighbouring lanes own one token of one head, each lane eight
// of its features, and walk along its row or column of the pattern.
#pragma once

#include <algorithm>

#include "cuda/attention/plan.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/mma.cuh"

namespace jax_prune::cuda {

constexpr int kRowWarps = 8, kRowThreads = kRowWarps * kWarpSize;
// A longer row is shared by all warps of its block, or a hub would hold up the whole kernel.
constexpr int kMaxLoneRow = 128;
constexpr int kLaneFeatures = 8;
static_assert(kLaneFeatures * kWarpSize == kMaxHeadSize);

template <class T>
using Features = Vector<T, kLaneFeatures>;

template <class T>
using Loaded = Packed<T, kLaneFeatures>;

// How many pairs a group loads before it uses the first.
template <class T>
constexpr int kPairsInFlight = 8 / sizeof(T);

template <class S, class Others>
__device__ void add_scaled(Features<S>& sum, S factor, const Others& features) {
#pragma unroll
  for (int i = 0; i < kLaneFeatures; ++i) sum[i] += factor * static_cast<S>(features[i]);
}

template <class S>
__device__ Features<S> scaled(Features<S> features, S factor) {
#pragma unroll
  for (S& feature : features.items) feature *= factor;
  return features;
}

// Consecutive groups take the heads of one token, which lie side by side and often share a pattern.
struct RowGrid {
  Pass pass;
  int64_t tokens;
  int log_lanes;

  RowGrid(const Attention& attention, const Pass& pass, int64_t tokens)
      : pass(pass), tokens(tokens) {
    log_lanes = ceil_log2(ceil_div(head_size(attention), kLaneFeatures));
  }

  Grid grid() const {
    const int64_t groups = round_up(pass.groups.count, pass.interleaved) * tokens;
    return {ceil_div(groups << log_lanes, kRowThreads), kRowThreads};
  }
};

// A group's place in the grid, and the part of its row that it walks. All lanes of a warp walk in
// step, so that shuffles need no masks; those that have no row, or one in a tile, write nothing.
struct RowGroup {
  int64_t example, token;
  bool exists, rounds_to_tf32;
  int lanes, member;
  int part, parts;

  __device__ RowGroup(const RowGrid& grid, const Pattern& pattern, int warp, int part = 0,
                      int parts = 1)
      : lanes(1 << grid.log_lanes), member(threadIdx.x & (lanes - 1)), part(part), parts(parts) {
    const int64_t thread = int64_t{blockIdx.x} * kRowThreads + warp * kWarpSize + lane();
    const Pass& pass = grid.pass;
    const uint64_t group = thread >> grid.log_lanes, rest = group / pass.interleaved;
    token = rest % grid.tokens;
    example = rest / grid.tokens * pass.interleaved + group % pass.interleaved;
    exists = example < pass.groups.count &&
             !(pass.has_tiles && pass.takes_tiles(pattern, example, pattern.window_of(token)));
    if (!exists) example = 0;
    rounds_to_tf32 = pass.has_tiles;
  }

  __device__ Span entries(const Pattern& pattern, int64_t in_example) const {
    const uint32_t row = token;
    if (!exists) return {};
    return pattern.entries_of(in_example, {row, row + 1});
  }

  // A query or key, as the tile kernels see it: another pass may take the same pair by tiles.
  template <class T>
  __device__ Features<Sum<T>> factor(const Loaded<T>& loaded) const {
    auto features = loaded.template as<Sum<T>>();
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (float& x : features.items) x = rounds_to_tf32 ? bit_cast<float>(to_tf32(x)) : x;
    }
    return features;
  }

  template <class S, class Others>
  __device__ S dot(const Features<S>& a, const Others& b) const {
    S sum = 0;
#pragma unroll
    for (int i = 0; i < kLaneFeatures; ++i) sum += a[i] * static_cast<S>(b[i]);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance < lanes) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    return sum;
  }
};

// Calls `finish(group, walk(group))` for each group of the grid. If a row is long, each
// warp walks a part, and their sums are merged in a fixed order.
template <class Walk, class Finish>
__device__ void walk_rows(const RowGrid& grid, const Pattern& pattern, Walk walk, Finish finish) {
  using Sums = decltype(walk(RowGroup(grid, pattern, 0)));
  __shared__ bool is_long[kRowWarps];
  __shared__ Sums parts[kRowThreads];
  if (grid.pass.has_tiles && !*grid.pass.leaves_rows) return;
  const int warp = threadIdx.x / kWarpSize;
  RowGroup group(grid, pattern, warp);
  const Span own = group.entries(pattern, grid.pass.groups.first(group.example));
  const bool is_own_long = __any_sync(kAllLanes, own.size() > kMaxLoneRow);
  if (lane() == 0) is_long[warp] = is_own_long;
  if (!__syncthreads_or(group.exists)) return;
#pragma unroll 1
  for (int owner = -1; owner < kRowWarps; ++owner) {  // first the warp's own short rows
    const bool is_shared = owner >= 0;
    if (is_shared ? !is_long[owner] : is_own_long) continue;
    if (is_shared) group = RowGroup(grid, pattern, owner, warp, kRowWarps);
    Sums sums = walk(group);
    if (is_shared) {
      __syncthreads();
      parts[threadIdx.x] = sums;
      __syncthreads();
      if (warp != owner) continue;
      sums = parts[lane()];
#pragma unroll 1
      for (int part = 1; part < kRowWarps; ++part) sums.merge(parts[part * kWarpSize + lane()]);
    }
    if (group.exists) finish(group, sums);
  }
}

// This lane's features of every token of one head.
template <class T>
class Tokens {
 public:
  __device__ Tokens(const Tensor& tensor, int64_t example, const RowGroup& group)
      : data_(tensor.example<T>(example) + group.member * kLaneFeatures),
        stride_(tensor.stride[0]),
        has_features_(group.member * kLaneFeatures < tensor.size[1]) {}

  // Zeros for token -1.
  __device__ Loaded<T> operator[](int64_t token) const {
    Loaded<T> features;
    if (token >= 0 && has_features_) features.load(0, data_ + token * stride_);
    return features;
  }

  __device__ Features<Sum<T>> widened(int64_t token) const {
    return (*this)[token].template as<Sum<T>>();
  }

  __device__ void store(int64_t token, const Features<Sum<T>>& features) const {
    if (has_features_) features.template as<T>().store(data_ + token * stride_);
  }

 private:
  T* data_;
  int64_t stride_;
  bool has_features_;
};

// One row of a CSR matrix.
struct PatternRow : Span {
  const int32_t* indices;

  __device__ PatternRow(const Pattern& pattern, int64_t example, const RowGroup& group)
      : Span(group.entries(pattern, example)), indices(pattern.indices.example<int32_t>(example)) {}

  // Calls `use(first entry, tokens, loaded)` for N entries at a time, with each token's
  // `load(token)`. A token that is not there, or that `allows` refuses, is -1.
  template <int N, class Allows, class Load, class Use>
  __device__ void for_each_batch(const RowGroup& group, Allows allows, Load load, Use use) const {
    const auto read = [&](uint32_t first) {
      Vector<int32_t, N> tokens;
#pragma unroll
      for (int i = 0; i < N; ++i) tokens[i] = first + i < end ? indices[first + i] : -1;
      return tokens;
    };
    uint32_t first = begin + group.part * N;
    for (auto next = read(first); __any_sync(kAllLanes, first < end);) {
      Vector<int32_t, N> tokens;
      decltype(load(0)) loaded[N];
#pragma unroll
      for (int i = 0; i < N; ++i) tokens[i] = allows(next[i]) ? next[i] : -1;
#pragma unroll
      for (int i = 0; i < N; ++i) loaded[i] = load(tokens[i]);
      const uint32_t current = first;
      first = min(first + group.parts * N, end);
      next = read(first);
      use(current, tokens, loaded);
    }
  }
};

template <class T>
struct KeyAndValue {
  Loaded<T> key, value;
};

// The query that a group owns, and the keys that it sees.
template <class T>
class QueryRow {
 public:
  static constexpr int N = kPairsInFlight<T>;

  __device__ QueryRow(const Attention& a, const RowGroup& group)
      : group_(group),
        masks_(a, group.example),
        row_(a.rows, group.example, group),
        keys_(a.key, group.example, group),
        values_(a.value, group.example, group),
        has_values_(static_cast<bool>(a.value)) {
    if (!masks_.has_query(group.token)) row_.end = row_.begin;
    const auto query = group.factor(Tokens<T>(a.query, group.example, group)[group.token]);
    query_ = scaled(query, static_cast<Sum<T>>(a.scale * kLog2E));
  }

  // Calls `use(first entry, keys, logits, pairs)` for N entries at a time. Where the masks refuse
  // one, its key is -1, its logit -inf, and its features are zeros.
  template <class Use>
  __device__ void for_each_batch(Use use) const {
    row_.for_each_batch<N>(
        group_,
        [&](int32_t key) { return masks_.has_key(key) && masks_.has_pair(group_.token, key); },
        [&](int32_t key) { return KeyAndValue<T>{keys_[key], values_[has_values_ ? key : -1]}; },
        [&](uint32_t first, const auto& keys, const auto& pairs) {
          Vector<Sum<T>, N> logits;
#pragma unroll
          for (int i = 0; i < N; ++i) {
            logits[i] = group_.dot(query_, group_.factor(pairs[i].key));
            if (keys[i] < 0) logits[i] = -INFINITY;
          }
          use(first, keys, logits, pairs);
        });
  }

 private:
  const RowGroup& group_;
  Masks masks_;
  PatternRow row_;
  Tokens<T> keys_, values_;
  bool has_values_;
  Features<Sum<T>> query_;
};

}  // namespace jax_prune::cuda
