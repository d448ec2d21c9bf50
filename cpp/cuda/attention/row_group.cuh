// The row kernels' vocabulary: a few neighbouring lanes own one token of one head, each lane eight
// of its features, and walk along its row or column of the pattern.
#pragma once

#include <algorithm>

#include "cuda/attention/sparse_attention.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/numbers.cuh"

namespace jax_prune::cuda {

constexpr int kRowThreads = 128;
constexpr int kLaneFeatures = 8;
static_assert(kLaneFeatures * kWarpSize == kMaxHeadSize);

template <class T>
using Features = Vector<T, kLaneFeatures>;

// How many pairs a group loads before it uses the first.
template <class T>
constexpr int kPairsInFlight = 8 / sizeof(T);

template <class T>
__device__ void add_scaled(Features<Sum<T>>& sum, Sum<T> factor, const Features<T>& features) {
#pragma unroll
  for (int i = 0; i < kLaneFeatures; ++i) sum[i] += factor * static_cast<Sum<T>>(features[i]);
}

template <class S>
__device__ Features<S> scaled(Features<S> features, S factor) {
#pragma unroll
  for (S& feature : features.items) feature *= factor;
  return features;
}

// Consecutive groups take the heads of one token, which lie side by side and often share a pattern.
struct RowGrid {
  int64_t examples, tokens, interleaved;
  int log_lanes;

  RowGrid(const Attention& attention, int64_t examples, int64_t tokens, int64_t interleaved)
      : examples(examples), tokens(tokens), interleaved(std::max<int64_t>(interleaved, 1)) {
    const int64_t features = std::max(attention.query.size[1], attention.value.size[1]);
    log_lanes = ceil_log2(ceil_div(features, kLaneFeatures));
  }

  Grid grid() const {
    const int64_t groups = round_up(examples, interleaved) * tokens;
    return {ceil_div(groups << log_lanes, kRowThreads), kRowThreads};
  }
};

struct RowGroup {
  int64_t example, token;
  bool has_work;
  int lanes, member;
  unsigned lane_mask;

  __device__ explicit RowGroup(const RowGrid& grid)
      : lanes(1 << grid.log_lanes),
        member(threadIdx.x & (lanes - 1)),
        lane_mask(kAllLanes >> (kWarpSize - lanes) << (lane() - member)) {
    const uint64_t group = global_thread() >> grid.log_lanes, rest = group / grid.interleaved;
    token = rest % grid.tokens;
    example = rest / grid.tokens * grid.interleaved + group % grid.interleaved;
    has_work = example < grid.examples;
  }

  template <class S, class T>
  __device__ S dot(const Features<S>& a, const Features<T>& b) const {
    S sum = 0;
#pragma unroll
    for (int i = 0; i < kLaneFeatures; ++i) sum += a[i] * static_cast<S>(b[i]);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance < lanes) sum += __shfl_xor_sync(lane_mask, sum, distance);
    }
    return sum;
  }
};

// This lane's features of every token of one head.
template <class T>
class Tokens {
 public:
  __device__ Tokens(const Tensor& tensor, int64_t example, const RowGroup& group)
      : data_(tensor.example<T>(example) + group.member * kLaneFeatures),
        stride_(tensor.stride[0]),
        count_(tensor.size[1] - group.member * kLaneFeatures) {}

  __device__ Features<T> operator[](int64_t token) const {
    return Features<T>::load_first(data_ + token * stride_, count_);
  }

  __device__ Features<Sum<T>> widened(int64_t token) const {
    return (*this)[token].template as<Sum<T>>();
  }

  __device__ void store(int64_t token, const Features<Sum<T>>& features) const {
    features.template as<T>().store_first(data_ + token * stride_, count_);
  }

 private:
  T* data_;
  int64_t stride_;
  int count_;
};

// The masks of one head. Padded tokens are never loaded, so NaN in them reaches nothing.
class Masks {
 public:
  __device__ Masks(const Attention& a, int64_t example)
      : a_(a),
        key_mask_(a.key_mask ? a.key_mask.example<bool>(example) : nullptr),
        query_mask_(a.query_mask ? a.query_mask.example<bool>(example) : nullptr),
        mask_(a.mask ? a.mask.example<bool>(example) : nullptr),
        reach_(a.query_offset ? *a.query_offset.example<int32_t>(example) : INT32_MAX) {}

  // These also refuse a token that does not exist.
  __device__ bool has_query(uint32_t query) const {
    return query < a_.query.size[0] &&
           (!query_mask_ || query_mask_[query * a_.query_mask.stride[0]]);
  }

  __device__ bool has_key(uint32_t key) const {
    return key < a_.key.size[0] && (!key_mask_ || key_mask_[key * a_.key_mask.stride[0]]);
  }

  __device__ bool has_pair(int32_t query, int32_t key) const {
    return key - query <= reach_ &&
           (!mask_ || mask_[query * a_.mask.stride[0] + key * a_.mask.stride[1]]);
  }

 private:
  const Attention& a_;
  const bool *key_mask_, *query_mask_, *mask_;
  int32_t reach_;
};

// One row of a CSR matrix. It stays inside its buffer whatever the pointers hold.
struct PatternRow {
  const int32_t* indices;
  uint32_t begin, end;

  __device__ PatternRow(const Tensor& indptr, const Tensor& all_indices, int64_t example,
                        int64_t row)
      : indices(all_indices.example<int32_t>(example)) {
    const uint32_t* pointers = indptr.example<uint32_t>(example) + row;
    end = min(pointers[1], static_cast<uint32_t>(all_indices.size[0]));
    begin = min(pointers[0], end);
  }

  // Calls `use(entry, load(token))` for the tokens that `allows`, with N loads in flight.
  template <int N, class Allows, class Load, class Use>
  __device__ void for_each(Allows allows, Load load, Use use) const {
    for (uint32_t first = begin; first < end; first += N) {
      int32_t tokens[N];
      decltype(load(0)) loaded[N];
#pragma unroll
      for (int i = 0; i < N; ++i) tokens[i] = first + i < end ? indices[first + i] : -1;
#pragma unroll
      for (int i = 0; i < N; ++i) tokens[i] = allows(tokens[i]) ? tokens[i] : -1;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (tokens[i] >= 0) loaded[i] = load(tokens[i]);
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (tokens[i] >= 0) use(first + i, loaded[i]);
      }
    }
  }
};

template <class T>
struct KeyAndValue {
  Features<T> key, value;
};

// The query that a group owns, and the keys that it sees.
template <class T>
class QueryRow {
 public:
  __device__ QueryRow(const Attention& a, const RowGroup& group)
      : group_(group),
        masks_(a, group.example),
        row_(a.indptr, a.indices, group.example, group.token),
        keys_(a.key, group.example, group),
        values_(a.value, group.example, group),
        has_values_(static_cast<bool>(a.value)),
        is_padding_(!masks_.has_query(group.token)) {
    const auto query = Tokens<T>(a.query, group.example, group).widened(group.token);
    query_ = scaled(query, static_cast<Sum<T>>(a.scale));
  }

  __device__ bool is_padding() const { return is_padding_; }

  // Calls `use(entry, logit, key and value)` for each pair that the masks allow.
  template <class Use>
  __device__ void for_each_key(Use use) const {
    if (is_padding_) return;
    row_.for_each<kPairsInFlight<T>>(
        [&](int32_t key) { return masks_.has_key(key) && masks_.has_pair(group_.token, key); },
        [&](int32_t key) {
          return KeyAndValue<T>{keys_[key], has_values_ ? values_[key] : Features<T>{}};
        },
        [&](uint32_t entry, const KeyAndValue<T>& pair) {
          use(entry, group_.dot(query_, pair.key), pair);
        });
  }

 private:
  const RowGroup& group_;
  Masks masks_;
  PatternRow row_;
  Tokens<T> keys_, values_;
  bool has_values_, is_padding_;
  Features<Sum<T>> query_;
};

}  // namespace jax_prune::cuda
