// Chooses tokens and copies them in one launch. Each block repeats the choice for its example.
#include "cuda/rows/copy.cuh"
#include "cuda/select/digit_search.cuh"
#include "cuda/select/sort.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kFewItems = 4, kManyItems = kMaxPrunedLength / kCopyThreads;

// Tokens are listed by score by counting those after each. A block does so for its own, or for more
// where that spares it a search: for all up to its own, or for a whole short row.
constexpr int kMaxRankedRows = 512, kRankedLength = 160;

template <int kItems>
constexpr int kFewRanked = kItems == kFewItems ? 96 : 256;

// The keys of all scores come after this.
constexpr uint32_t kForced = 0;

// A thread's consecutive tokens of one example.
template <int kItems>
struct Tokens {
  Vector<uint32_t, kItems> keys;
  uint32_t allowed = 0;  // a bit for each

  __device__ static uint32_t index_of(int i, uint32_t thread = threadIdx.x) {
    return thread * kItems + i;
  }

  __device__ Tokens(const Pruning& p, int64_t example) {
    const uint32_t length = p.scores.size[0];
    const uint32_t* scores = p.scores.example<uint32_t>(example);
    const uint8_t* mask = p.mask ? p.mask.example<uint8_t>(example) : nullptr;
    const uint8_t* keep = p.keep ? p.keep.example<uint8_t>(example) : nullptr;
    Vector<uint8_t, kItems> is_allowed = {}, is_forced = {};
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const uint32_t token = index_of(i);
      keys[i] = token < length ? scores[token * p.scores.stride[0]] : 0;
      if (token < length) is_allowed[i] = mask ? mask[token * p.mask.stride[0]] : 1;
      if (token < length && keep) is_forced[i] = keep[token * p.keep.stride[0]];
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) allowed |= (is_allowed[i] != 0) << i;
    const uint32_t first = !p.keep_first ? ~0u : mask ? first_allowed() : 0;
    const KeyCodec<uint32_t> codec(DType::kF32, true);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      keys[i] =
          is_forced[i] || index_of(i) == first ? kForced : max(codec.key(keys[i]), kForced + 1);
    }
  }

  __device__ uint32_t first_allowed() const {
    constexpr int kWarps = kCopyThreads / kWarpSize;
    __shared__ uint32_t by_warp[kWarps];
    const uint32_t own = least_in_warp(allowed ? index_of(__ffs(allowed) - 1) : ~0u);
    if (lane() == 0) by_warp[threadIdx.x / kWarpSize] = own;
    __syncthreads();
    return least_in_warp(by_warp[lane() % kWarps]);
  }

  // Which of them are among the best `count` of the example.
  __device__ uint32_t best(const DigitSearch& search, uint32_t count) const {
    if (count == 0) return 0;
    const auto indices = [](int i, uint32_t thread) { return index_of(i, thread); };
    return allowed & ~search.split<4>(keys, indices, allowed, count - 1).after;
  }
};

// Stores the tokens of the tile's places in `sources`, which must begin as unused.
template <int kItems>
__device__ void choose(const Pruning& p, const DigitSearch& search, const Tile& tile,
                       int32_t* sources) {
  __shared__ Entry<uint32_t> ranked[kMaxRankedRows];
  uint32_t k = p.indices.size[0];
  if (p.num_keep)
    k = min(max(*p.num_keep.example<int32_t>(tile.example), 0), static_cast<int32_t>(k));
  const Tokens<kItems> tokens(p, tile.example);
  const bool ranks_all = !p.keep_order && p.scores.size[0] <= kRankedLength;
  const uint32_t end = p.keep_order ? k : min(k, tile.first_row + tile.rows);
  const uint32_t skipped =
      p.keep_order || end <= kFewRanked<kItems> || ranks_all ? 0 : min(tile.first_row, end);
  uint32_t chosen = ranks_all ? tokens.allowed : 0;
#pragma unroll 1
  for (int bound = 0; bound < 2 && !ranks_all; ++bound)
    chosen ^= tokens.best(search, bound ? end : skipped);

  const Sums sums = scan_block<kCopyThreads>(__popc(chosen));
  const auto put = [&](uint32_t place, uint32_t index) {
    if (place < end && place - tile.first_row < tile.rows) sources[place - tile.first_row] = index;
  };
  uint32_t place = sums.before;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (!(chosen >> i & 1)) continue;
    if (p.keep_order) put(place, tokens.index_of(i));
    if (!p.keep_order) ranked[place] = {tokens.index_of(i), tokens.keys[i]};
    ++place;
  }
  __syncthreads();
  if (p.keep_order) return;
  for (uint32_t i = threadIdx.x; i < sums.total; i += kCopyThreads) {
    put(skipped + sums.total - 1 - count_after(ranked[i], ranked, sums.total), ranked[i].index);
  }
  __syncthreads();
}

template <int kItems>
__global__ void __launch_bounds__(kCopyThreads, kCopyBlocksResident)
    copy_best_tokens(const __grid_constant__ CopyPlan plan, const __grid_constant__ Pruning p,
                     DigitSearch search) {
  __shared__ int32_t sources[kMaxTileRows];
  const Tile tile = plan.tile(blockIdx.x);
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < tile.rows; i += kCopyThreads) sources[i] = plan.length;
  choose<kItems>(p, search, tile, sources);
  TileCopy(plan, tile).run([&](uint32_t i) { return sources[i]; });
#pragma unroll 1
  for (uint32_t i = threadIdx.x; tile.leads() && i < tile.rows; i += kCopyThreads) {
    const int64_t place = tile.first_row + i;
    p.indices.example<int32_t>(tile.example)[place * p.indices.stride[0]] = sources[i];
    p.in_use.example<bool>(tile.example)[place * p.in_use.stride[0]] = sources[i] < plan.length;
  }
}

}  // namespace

void prune_tokens(const RowCopy& copy, const Pruning& p, cudaStream_t stream) {
  const int64_t length = p.scores.size[0];
  require(length <= kMaxPrunedLength, "too many tokens to choose in one block");
  // Blocks few enough to run at the same time, so that the choice is waited for only once.
  const CopyPlan plan(copy, INT64_MAX, p.keep_order ? kMaxTileRows : kMaxRankedRows);
  const auto kernel = length <= kFewItems * kCopyThreads ? copy_best_tokens<kFewItems>
                                                         : copy_best_tokens<kManyItems>;
  launch(kernel, plan.grid(), stream, plan, p, DigitSearch(length));
}

}  // namespace jax_prune::cuda
