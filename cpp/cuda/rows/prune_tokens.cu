// Chooses tokens and copies them in one launch. Each block repeats the choice for its example.
#include "cuda/common/scan.cuh"
#include "cuda/rows/copy.cuh"
#include "cuda/select/radix_search.cuh"
#include "cuda/select/sort.cuh"

namespace jax_prune::cuda {
namespace {

// Entries that are ranked by counting: at once, or after histograms have narrowed them down.
constexpr int kCountedAtOnce = 160, kCounted = 64;

// The keys of all scores lie between these.
constexpr uint32_t kForced = 0, kExcluded = ~0u;

// A row's keys in shared memory, padded with excluded ones to whole tiles.
struct Keys {
  static constexpr int kItems = 4, kStep = kItems * kCopyThreads;

  const uint32_t* keys;
  uint32_t length;

  __device__ HeldTile<uint32_t, kItems> tile(uint32_t first) const {
    HeldTile<uint32_t, kItems> tile;
    const auto loaded = Vector<uint32_t, kItems>::load(keys + first);
#pragma unroll
    for (int i = 0; i < kItems; ++i) tile.set(i, {first + i, loaded[i]}, loaded[i] != kExcluded);
    return tile;
  }

  template <class Visitor>
  __device__ void for_each_tile(const Team&, Visitor visit) const {
    for (uint32_t first = threadIdx.x * kItems; first < length; first += kStep) visit(tile(first));
  }
};

class BestTokens {
 public:
  explicit BestTokens(const Pruning& pruning) : p_(pruning) {}

  // Called by the whole block. Stores the tokens of places first, first + 1, ... in `sources`.
  __device__ void find(int64_t example, int64_t first, int count, bool leads,
                       int32_t* sources) const {
    static_assert(kMaxPrunedLength % Keys::kStep == 0);
    static_assert(kMaxRankedTokens * sizeof(Entry<uint32_t>) <= kHistogramBytes);
    __shared__ uint4 key_words[kMaxPrunedLength / 4], memory[kHistogramBytes / sizeof(uint4)];
    const Keys keys{reinterpret_cast<uint32_t*>(key_words),
                    static_cast<uint32_t>(p_.scores.size[0])};
    int32_t k = p_.indices.size[0];
    if (p_.num_keep) k = max(min(*p_.num_keep.example<int32_t>(example), k), 0);
    for (int i = threadIdx.x; i < count; i += kCopyThreads) sources[i] = keys.length;
    load_keys(example, reinterpret_cast<uint32_t*>(key_words));
    const auto end = end_of_winners(keys, k, reinterpret_cast<char*>(memory));

    const auto put = [&](uint32_t place, uint32_t index) {
      if (place >= first && place < first + count) sources[place - first] = index;
    };
    auto* winners = reinterpret_cast<Entry<uint32_t>*>(memory);
    uint32_t total = 0;
    for (uint32_t start = 0; start < keys.length; start += Keys::kStep) {
      const auto tile = keys.tile(start + threadIdx.x * Keys::kItems);
      const uint32_t wins = mask_before(tile, end);
      const Sums sums = scan_block<kCopyThreads>(__popc(wins));
      uint32_t place = total + sums.before;
      total += sums.total;
      if (!p_.keep_order) store_entries(tile, wins, winners + place);
#pragma unroll
      for (int i = 0; i < Keys::kItems; ++i) {
        if (p_.keep_order && has_bit(wins, i)) put(place++, tile.held_indices[i]);
      }
    }
    __syncthreads();
    if (!p_.keep_order) {
      for (int i = threadIdx.x; i < total; i += kCopyThreads) {
        put(total - 1 - count_after(winners[i], winners, total), winners[i].index);
      }
      __syncthreads();
    }

    for (int i = threadIdx.x; leads && i < count; i += kCopyThreads) {
      p_.indices.example<int32_t>(example)[(first + i) * p_.indices.stride[0]] = sources[i];
      p_.in_use.example<bool>(example)[(first + i) * p_.in_use.stride[0]] =
          sources[i] < keys.length;
    }
  }

 private:
  __device__ void load_keys(int64_t example, uint32_t* keys) const {
    __shared__ uint32_t first_allowed;
    const uint32_t length = p_.scores.size[0];
    const uint32_t* scores = p_.scores.example<uint32_t>(example);
    const bool* mask = p_.mask ? p_.mask.example<bool>(example) : nullptr;
    const bool* keep = p_.keep ? p_.keep.example<bool>(example) : nullptr;
    const KeyCodec<uint32_t> codec(DType::kF32, true);
    if (threadIdx.x == 0) first_allowed = length;
    __syncthreads();
    uint32_t own_first = length;
    for (uint32_t start = threadIdx.x; start < round_up(length, Keys::kStep);
         start += Keys::kStep) {
      uint32_t loaded[Keys::kItems];
      bool is_allowed[Keys::kItems], is_forced[Keys::kItems];
#pragma unroll
      for (int i = 0; i < Keys::kItems; ++i) {
        const uint32_t token = min(start + i * kCopyThreads, length - 1);
        loaded[i] = scores[token * p_.scores.stride[0]];
        is_allowed[i] = !mask || mask[token * p_.mask.stride[0]];
        is_forced[i] = keep && keep[token * p_.keep.stride[0]];
      }
#pragma unroll
      for (int i = 0; i < Keys::kItems; ++i) {
        const uint32_t token = start + i * kCopyThreads;
        const uint32_t key = is_forced[i] ? kForced : max(codec.key(loaded[i]), kForced + 1);
        keys[token] = token < length && is_allowed[i] ? key : kExcluded;
        if (is_allowed[i]) own_first = min(own_first, token);
      }
    }
    own_first = __reduce_min_sync(kAllLanes, own_first);
    if (lane() == 0) atomicMin(&first_allowed, own_first);
    __syncthreads();
    if (p_.keep_first && threadIdx.x == 0 && first_allowed < length) keys[first_allowed] = kForced;
  }

  // The entry just past the best `k`.
  __device__ static Entry<uint32_t> end_of_winners(const Keys& keys, uint32_t k, char* memory) {
    using Bound = Entry<uint32_t>;
    __shared__ SearchState<uint32_t> state;
    __shared__ Bound end;
    if (threadIdx.x == 0) end = Bound::end();  // unless more than `k` are allowed
    RadixSearch<uint32_t> search(Team(), &state, memory, 0, keys.length);
    search.start(k, {Bound::begin(), Bound::end()}, 0, keys.length, false);
    search.narrow(keys, kCounted, kCountedAtOnce);
    const int listed = search.gather(keys, ~0u, [](const auto&) { return false; });
    if (threadIdx.x < listed) {
      const Bound own = search.list()[threadIdx.x];
      if (state.below + listed - 1 - count_after(own, search.list(), listed) == k) end = own;
    }
    __syncthreads();
    return end;
  }

  Pruning p_;
};

__global__ void __launch_bounds__(kCopyThreads, kCopyBlocksResident)
    copy_best_tokens(const __grid_constant__ CopyPlan plan,
                     const __grid_constant__ BestTokens best) {
  __shared__ int32_t sources[kMaxTileRows];
  const Tile tile = plan.tile(blockIdx.x);
  best.find(tile.example, tile.first_row, tile.rows, tile.leads(), sources);
  TileCopy(plan, tile).run([&](uint32_t i) { return sources[i]; });
}

}  // namespace

void prune_tokens(const RowCopy& copy, const Pruning& pruning, cudaStream_t stream) {
  require(pruning.scores.size[0] <= kMaxPrunedLength &&
              (pruning.keep_order || pruning.indices.size[0] <= kMaxRankedTokens),
          "too many tokens to choose in one block");
  // Blocks few enough to run at the same time, so that the choice is waited for only once.
  const CopyPlan plan(copy, INT64_MAX);
  launch(copy_best_tokens, plan.grid(), stream, plan, BestTokens(pruning));
}

}  // namespace jax_prune::cuda
