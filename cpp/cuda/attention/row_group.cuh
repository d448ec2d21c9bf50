// The row kernels' vocabulary: a few neighbouring lanes own one token of one head, each lane eight
// of its features, and walk along its row or column of the pattern.
#pragma once

#include <algorithm>

#include "cuda/attention/plan.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/mma.cuh"
#include "cuda/common/search.cuh"

namespace jax_prune::cuda {

constexpr int kRowWarps = 8, kRowThreads = kRowWarps * kWarpSize;
// Hubs are found by probing the entries at equal steps: so many probes in all, at least so far
// apart.
constexpr int kHubProbes = 4096, kMinHubRow = 512;
constexpr int kLaneFeatures = 8;
static_assert(kLaneFeatures * kWarpSize == kMaxHeadSize);

template <class T>
using Features = Vector<T, kLaneFeatures>;

template <class T>
using Loaded = Packed<T, kLaneFeatures>;

template <class T>
constexpr int kResidentRowBlocks = sizeof(T) < 8 ? 3 : 1;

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

inline int log_feature_lanes(const Attention& a) {
  return ceil_log2(ceil_div(head_size(a), kLaneFeatures));
}

// The neighbouring lanes that share a token.
struct FeatureLanes {
  int lanes, member;

  __device__ explicit FeatureLanes(int log_lanes)
      : lanes(1 << log_lanes), member(threadIdx.x & (lanes - 1)) {}

  template <class S>
  __device__ S sum(S own) const {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance < lanes) own += __shfl_xor_sync(kAllLanes, own, distance);
    }
    return own;
  }

  template <class S, class Others>
  __device__ S dot(const Features<S>& a, const Others& b) const {
    S own = 0;
#pragma unroll
    for (int i = 0; i < kLaneFeatures; ++i) own += a[i] * static_cast<S>(b[i]);
    return sum(own);
  }
};

// Consecutive groups take the heads of one token, which lie side by side and often share a pattern.
// A hub, which is a row longer than `hub_step`, would hold up the whole kernel there. So the first
// blocks look for hubs, and walk each head of one with all their groups.
struct RowGrid {
  Pass pass;
  int64_t tokens;
  int log_lanes;
  uint32_t max_lone_row = 128;  // a longer one is shared by all warps of its block
  uint32_t hub_blocks = 0, hub_step = UINT32_MAX;  // for each group of examples

  RowGrid(const Attention& a, const Pass& pass, int64_t tokens, int64_t columns)
      : pass(pass), tokens(tokens), log_lanes(log_feature_lanes(a)) {
    const int64_t entries = a.rows.indices.size[0];
    const int64_t probes = kHubProbes / std::max<int64_t>(pass.groups.count, 1);
    const int64_t step =
        std::max<int64_t>(ceil_div(entries, std::max<int64_t>(probes, 1)), kMinHubRow);
    if (step >= std::min(columns, entries) || tokens == 0) return;
    hub_step = step;
    hub_blocks = ceil_div(entries, step * kRowWarps);
  }

  HOST_DEVICE uint32_t all_hub_blocks() const { return hub_blocks * pass.groups.count; }

  Grid grid() const {
    const int64_t groups = round_up(pass.groups.count, pass.interleaved) * tokens;
    return {all_hub_blocks() + ceil_div(groups << log_lanes, kRowThreads), kRowThreads};
  }
};

// A row, and the part of it that a group walks. All lanes of a warp walk in step, so that shuffles
// need no masks; those that have no row write nothing.
struct RowGroup : FeatureLanes {
  int64_t example = 0, token = 0;
  bool exists = false, is_long, rounds_to_tf32;
  int part = 0, parts = 1, log_part_threads = 0;

  // For a lane of the block's `warp`.
  __device__ RowGroup(const RowGrid& grid, const Pattern& pattern, int warp)
      : FeatureLanes(grid.log_lanes), rounds_to_tf32(grid.pass.has_tiles) {
    const Pass& pass = grid.pass;
    const bool seeks_hub = blockIdx.x < grid.all_hub_blocks();
    // A block's probes lie far apart, so that neighbouring hubs go to different blocks.
    uint32_t probe = 0;
    if (seeks_hub) {
      example = blockIdx.x / grid.hub_blocks;
      probe = (warp * grid.hub_blocks + blockIdx.x % grid.hub_blocks) * grid.hub_step;
      token = find_span(pattern.indptr.example<uint32_t>(pass.groups.first(example)) + 1,
                        grid.tokens, probe);
    } else {
      const int64_t block = blockIdx.x - grid.all_hub_blocks();
      const uint64_t group = (block * kRowThreads + warp * kWarpSize + lane()) >> grid.log_lanes;
      const uint64_t rest = group / pass.interleaved;
      token = rest % grid.tokens;
      example = rest / grid.tokens * pass.interleaved + group % pass.interleaved;
    }
    exists = example < pass.groups.count &&
             !(pass.has_tiles && pass.takes_tiles(pattern, example, pattern.window_of(token)));
    if (!exists) example = 0;
    // The first member's row stands for those of all. A hub belongs to the first probe in it.
    const Span row = entries(pattern, pass.groups.first(example));
    const bool is_hub = row.size() > grid.hub_step;
    exists &= seeks_hub ? is_hub && probe - row.begin < grid.hub_step : !is_hub;
    is_long = exists && row.size() > grid.max_lone_row;
  }

  __device__ Span entries(const Pattern& pattern, int64_t in_example) const {
    const uint32_t row = token;
    if (!exists) return {};
    return pattern.entries_of(in_example, {row, row + 1});
  }

  // A query or key, as the tile kernels see it: another pass may take the same pair by tiles.
  template <class T>
  __device__ Features<Sum<T>> factor(const Loaded<T>& loaded) const {
    auto features = convert<Sum<T>>(loaded);
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (float& x : features.items) x = rounds_to_tf32 ? bit_cast<float>(to_tf32(x)) : x;
    }
    return features;
  }
};

// Calls `visit(group)` for each group of the grid. Several groups share a long row.
template <class Visitor>
__device__ void for_each_row(const RowGrid& grid, const Pattern& pattern, Visitor visit) {
  __shared__ bool is_long[kRowWarps];
  if (grid.pass.has_tiles && !*grid.pass.leaves_rows) return;
  const int warp = threadIdx.x / kWarpSize;
  RowGroup group(grid, pattern, warp);
  const bool is_own_long = __any_sync(kAllLanes, group.is_long);
  if (lane() == 0) is_long[warp] = is_own_long;
  if (!__syncthreads_or(group.exists)) return;
  // All groups of a warp that seeks a hub have the same row.
  const int log_threads =
      blockIdx.x < grid.all_hub_blocks() ? grid.log_lanes : ceil_log2(kWarpSize);
#pragma unroll 1
  for (int owner = -1; owner < kRowWarps; ++owner) {  // first the warp's own short rows
    const bool is_shared = owner >= 0;
    if (is_shared ? !is_long[owner] : is_own_long) continue;
    if (is_shared) {
      group = RowGroup(grid, pattern, owner);
      group.log_part_threads = log_threads;
      group.part = threadIdx.x >> log_threads;
      group.parts = kRowThreads >> log_threads;
    }
    visit(group);
  }
}

// Gives all parts of a row the sums of the whole, merged in a fixed order.
template <class Sums>
__device__ void merge_parts(const RowGroup& group, Sums& sums) {
  __shared__ Sums parts[kRowThreads];
#pragma unroll 1
  for (int half = group.parts / 2; group.parts > 1; half /= 2) {
    __syncthreads();
    parts[threadIdx.x] = sums;
    __syncthreads();
    if (group.part < half) sums.merge(parts[threadIdx.x + (half << group.log_part_threads)]);
    if (half > 0) continue;
    sums = parts[threadIdx.x - (group.part << group.log_part_threads)];
    return;
  }
}

// Calls `finish(group, walk(group))` once for each row.
template <class Walk, class Finish>
__device__ void walk_rows(const RowGrid& grid, const Pattern& pattern, Walk walk, Finish finish) {
  for_each_row(grid, pattern, [&](const RowGroup& group) {
    auto sums = walk(group);
    merge_parts(group, sums);
    if (group.exists && group.part == 0) finish(group, sums);
  });
}

// This lane's features of every token of one head.
template <class T>
class Tokens {
 public:
  __device__ Tokens(const Tensor& tensor, int64_t example, const FeatureLanes& group)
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
    return convert<Sum<T>>((*this)[token]);
  }

  __device__ void store(int64_t token, const Features<Sum<T>>& features) const {
    if (has_features_) convert<T>(features).store(data_ + token * stride_);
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
        values_(a.value, group.example, group) {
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
        [&](int32_t key) { return KeyAndValue<T>{keys_[key], values_[key]}; },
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
  Features<Sum<T>> query_;
};

}  // namespace jax_prune::cuda
