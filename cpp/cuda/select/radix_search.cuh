// Finds the entries around one rank, by histograms of the key's digits and then of the index's.
#pragma once

#include "cuda/common/cluster.cuh"
#include "cuda/common/scan.cuh"
#include "cuda/select/tiles.cuh"

namespace jax_prune::cuda {

constexpr int kMaxDigitBits = 11;
constexpr int kHistogramBytes = sizeof(uint32_t) * ((1 << kMaxDigitBits) + 4);

template <class Word>
__device__ Word low_bits(int count) {
  return count >= 8 * static_cast<int>(sizeof(Word)) ? ~Word{0} : (Word{1} << count) - 1;
}

__device__ inline int bit_width(uint32_t x) { return 32 - __clz(x); }
__device__ inline int bit_width(uint64_t x) { return 64 - __clzll(x); }

// What a team knows so far. The rank lies among the entries whose key agrees with `key` in all
// but the lowest `key_bits` bits. Once these are 0, the same goes for the index.
template <class Key>
struct SearchState {
  Key key;
  Key ones, zeros;  // the bits that were set, and clear, in any key of the last pass
  uint32_t index;
  int key_bits, index_bits;
  uint32_t rank;
  uint32_t below;   // entries before the range
  uint32_t inside;  // entries in it; an upper bound until the first pass
  uint32_t listed;  // entries that `gather` has stored
  uint32_t holds_nan;

  __device__ bool by_index() const { return key_bits == 0; }

  __device__ int open_bits() const { return by_index() ? index_bits : key_bits; }

  // Few entries do not pay for a large histogram.
  __device__ int digit_bits() const { return min(open_bits(), inside > 256 ? kMaxDigitBits : 8); }

  __device__ int bins() const { return max(1 << digit_bits(), 4 * kWarpSize); }

  __device__ Range<Key> range(int all_index_bits) const {
    if (index_bits < all_index_bits) return {{index, key}, {index + (1u << index_bits), key}};
    const Key next = key + low_bits<Key>(key_bits) + 1;
    if (next == 0) return {{0, key}, Entry<Key>::end()};
    return {{0, key}, {0, next}};
  }
};

// All threads of the block call every method together, each team for its own row. If blocks share
// a row they form a cluster, whose first block decides and ends up with the list.
template <class Bits>
class RadixSearch {
 public:
  using Key = KeyOf<Bits>;
  using State = SearchState<Key>;

  // `memory` has `team_bytes` for each team. They hold its histogram, and later its list.
  __device__ RadixSearch(const Team& team, State* states, char* memory, int team_bytes,
                         uint32_t row_length)
      : team_(team),
        states_(states),
        memory_(memory),
        team_bytes_(team_bytes),
        index_bits_(bit_width(row_length)) {}

  __device__ const State& state() const { return states_[team_.number]; }
  __device__ Range<Key> range() const { return state().range(index_bits_); }
  __device__ Entry<Key>* list() const { return memory<Entry<Key>>(team_.number); }

  // The source will hold at most `count` entries, all within `bounds`; `below` come before them.
  // With `keeps_below`, the entries before the range are wanted too.
  __device__ void start(uint32_t rank, const Range<Key>& bounds, uint32_t below, uint32_t count,
                        bool keeps_below) {
    keeps_below_ = keeps_below;
    if (team_.member == 0) {
      const int bits =
          bit_width(bounds.low.key ^ min(bounds.high.key, Key{KeyCodec<Bits>::kMaxKey}));
      const Key key = bounds.low.key & ~low_bits<Key>(bits);
      states_[team_.number] = {key, 0, 0, 0, bits, index_bits_, rank, below, count};
    }
    __syncthreads();
  }

  // Narrows the range until at most `limit` entries are kept. A first pass is spared only if they
  // are at most `first_limit`.
  template <class Source>
  __device__ void narrow(const Source& source, uint32_t limit, uint32_t first_limit) {
    for (uint32_t most = first_limit;; most = limit) {
      const State now = state();
      const bool searches = needs_pass(now, most);
      if (!__syncthreads_or(searches)) return;
      uint32_t* histogram = memory<uint32_t>(team_.number);
      for (int bin = 4 * team_.member; searches && bin < now.bins(); bin += 4 * team_.size) {
        Vector<uint32_t, 4>{}.store(histogram + bin);
      }
      if (team_.blocks > 1) arrive_at_cluster();
      __syncthreads();
      count_digits(source, now, searches, histogram);
      if (team_.blocks > 1) send_histogram(now, searches, histogram);
      sync_blocks();
      const int warp = threadIdx.x / kWarpSize;
      if (team_.block == 0 && warp < team_.count && needs_pass(states_[warp], most)) {
        choose_bin(states_[warp], memory<uint32_t>(warp));
        __syncwarp();
        if (lane() > 0 && lane() < team_.blocks) *in_block(&states_[warp], lane()) = states_[warp];
      }
      sync_blocks();
    }
  }

  // Stores the kept entries in `list()`, in any order, and returns their number. If rank `last`
  // lies just past the range, up to one entry a warp is added, the least of which is that rank.
  // The state notes whether `finds_nan(tile)` for any tile.
  template <class Source, class FindsNan>
  __device__ int gather(const Source& source, uint32_t last, FindsNan finds_nan) {
    State& shared = states_[team_.number];
    Range<Key> kept = range();
    if (keeps_below_) kept.low = Entry<Key>::begin();
    const bool needs_next = !keeps_below_ && last == shared.below + shared.inside;
    Entry<Key> next = Entry<Key>::end();

    source.for_each_tile(team_, [&](const auto& tile) {
      constexpr int N = std::decay_t<decltype(tile)>::kSize;
      if (finds_nan(tile)) atomicOr(&shared.holds_nan, 1u);
      const uint32_t before_end = mask_before(tile, kept.high);
      const uint32_t hits = before_end & ~mask_before(tile, kept.low);
      if (hits) store_entries(tile, hits, list() + atomicAdd(&shared.listed, __popc(hits)));
      if (!needs_next) return;
      const auto indices = tile.indices();
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Entry<Key> entry{indices[i], tile.keys[i]};
        if (has_bit(tile.valid & ~before_end, i) && entry < next) next = entry;
      }
    });
    if (__any_sync(kAllLanes, needs_next)) {
      next = team_.reduce_in_warp(next, [](auto a, auto b) { return lesser(a, b); });
      if (team_.speaks_for_warp() && !next.is_end()) list()[atomicAdd(&shared.listed, 1u)] = next;
    }
    sync_blocks();
    if (team_.blocks > 1) send_list();
    return shared.listed;
  }

  // For the first block of a cluster, once the others have left.
  __device__ void go_on_alone() { team_.blocks = 1; }

  // Moves the list into registers, which frees its memory for the next histogram.
  template <int N>
  __device__ HeldTile<Key, N> take_list(int count) {
    HeldTile<Key, N> tile;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int place = team_.member * N + i;
      tile.set(i, place < count ? list()[place] : Entry<Key>::end(), place < count);
    }
    __syncthreads();
    if (team_.member == 0) states_[team_.number].listed = 0;
    __syncthreads();
    return tile;
  }

 private:
  template <class T>
  __device__ T* memory(int team) const {
    return reinterpret_cast<T*>(memory_ + team * team_bytes_);
  }

  __device__ void sync_blocks() const { team_.blocks > 1 ? sync_cluster() : __syncthreads(); }

  // In words, because a 64-bit atomicOr on another block's shared memory is a plain load and store.
  __device__ static void add_seen(State& state, Key ones, Key zeros) {
#pragma unroll
    for (int word = 0; word < sizeof(Key) / 4; ++word) {
      atomicOr(reinterpret_cast<uint32_t*>(&state.ones) + word,
               static_cast<uint32_t>(ones >> 32 * word));
      atomicOr(reinterpret_cast<uint32_t*>(&state.zeros) + word,
               static_cast<uint32_t>(zeros >> 32 * word));
    }
  }

  __device__ void send_histogram(const State& now, bool searches, uint32_t* histogram) {
    wait_for_cluster();  // whose first block has cleared its histogram then
    __syncthreads();
    if (team_.block == 0 || !searches) return;
    uint32_t* totals = in_block(histogram, 0);
    for (int bin = team_.member; bin < now.bins(); bin += team_.size) {
      if (const uint32_t count = histogram[bin]) atomicAdd(&totals[bin], count);
    }
    State& own = states_[team_.number];
    if (team_.member == 0) add_seen(*in_block(&own, 0), own.ones, own.zeros);
  }

  __device__ void send_list() {
    State& own = states_[team_.number];
    const uint32_t count = team_.block == 0 ? 0 : own.listed;
    __syncthreads();
    if (team_.block != 0 && team_.member == 0) {
      own.listed = atomicAdd(&in_block(&own, 0)->listed, count);
      if (own.holds_nan) atomicOr(&in_block(&own, 0)->holds_nan, 1u);
    }
    __syncthreads();
    for (uint32_t i = team_.member; i < count; i += team_.size) {
      in_block(list(), 0)[own.listed + i] = list()[i];
    }
    sync_cluster();
  }

  __device__ bool needs_pass(const State& state, uint32_t limit) const {
    return state.inside + (keeps_below_ ? state.below : 0) > limit && state.open_bits() > 0;
  }

  template <class Source>
  __device__ void count_digits(const Source& source, const State& now, bool searches,
                               uint32_t* histogram) {
    // Entries outside the range go to a spare bin: a branch would cost more than the atomic, which
    // merges the lanes that hit one address.
    constexpr uint32_t kSpareBin = 1 << kMaxDigitBits;
    const int shift = now.open_bits() - now.digit_bits();
    const Key open = low_bits<Key>(now.open_bits());
    Vector<Key, 2> seen = {};  // ones and zeros

    const auto count = [&](const auto& tile) {
      constexpr int N = std::decay_t<decltype(tile)>::kSize;
      if (now.by_index()) {
        const auto indices = tile.indices();
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const uint32_t rest = indices[i] ^ now.index;
          const bool counts = has_bit(tile.valid, i) && tile.keys[i] == now.key && rest <= open;
          atomicAdd(&histogram[counts ? rest >> shift : kSpareBin], 1u);
        }
      } else if (open == KeyCodec<Bits>::kMaxKey && tile.valid == ~0u >> (32 - N)) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          atomicAdd(&histogram[tile.keys[i] >> shift], 1u);
          seen[0] |= tile.keys[i];
          seen[1] |= ~tile.keys[i];
        }
      } else {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const Key rest = tile.keys[i] ^ now.key;
          const Key counts = has_bit(tile.valid, i) & (rest <= open) ? ~Key{0} : 0;
          atomicAdd(
              &histogram[static_cast<uint32_t>((rest >> shift & counts) | (kSpareBin & ~counts))],
              1u);
          seen[0] |= rest & counts;
          seen[1] |= ~rest & counts;
        }
      }
    };
    if (searches) source.for_each_tile(team_, count);

    seen = team_.or_in_warp(seen);
    if (searches && team_.speaks_for_warp()) add_seen(states_[team_.number], seen[0], seen[1]);
  }

  // One warp finds the bin of the rank: first the lane whose share holds it, then the bin there.
  // A rank beyond all entries is taken as the last.
  __device__ static void choose_bin(State& shared, const uint32_t* histogram) {
    State state = shared;
    const int per_lane = state.bins() / kWarpSize;
    uint32_t share = 0;
#pragma unroll 4
    for (int i = 0; i < per_lane; i += 4) {
      const int rotated = (i + 4 * lane()) & (per_lane - 1);  // against bank conflicts
      const auto counts = Vector<uint32_t, 4>::load(histogram + lane() * per_lane + rotated);
      share += counts[0] + counts[1] + counts[2] + counts[3];
    }
    const uint32_t through = scan_lanes(share);
    const uint32_t total = __shfl_sync(kAllLanes, through, kWarpSize - 1);
    __syncwarp();
    if (total == 0) {
      if (lane() == 0) shared.inside = 0;
      return;
    }
    const uint32_t rank = min(state.rank - state.below, total - 1);
    const int owner = __ffs(__ballot_sync(kAllLanes, through > rank)) - 1;

    int bin = owner * per_lane + 2 * lane();
    Vector<uint32_t, 2> pair = {};
    if (2 * lane() < per_lane) pair = Vector<uint32_t, 2>::load(histogram + bin);
    uint32_t before = __shfl_sync(kAllLanes, through - share, owner);
    before += scan_lanes(pair[0] + pair[1]) - pair[0] - pair[1];
    if (rank < before || rank >= before + pair[0] + pair[1]) return;
    const bool is_second = rank >= before + pair[0];
    bin += is_second;

    const int shift = state.open_bits() - state.digit_bits();
    if (state.by_index()) {
      state.index |= static_cast<uint32_t>(bin) << shift;
      state.index_bits = shift;
    } else {
      // Leading bits in which no two keys differed need no pass. This makes ties cheap.
      const Key rest = low_bits<Key>(shift);
      state.key_bits = bit_width(state.ones & state.zeros & rest);
      state.key |=
          static_cast<Key>(bin) << shift | (state.ones & rest & ~low_bits<Key>(state.key_bits));
    }
    state.below += before + (is_second ? pair[0] : 0);
    state.inside = is_second ? pair[1] : pair[0];
    state.ones = state.zeros = 0;
    shared = state;
  }

  Team team_;
  State* states_;
  char* memory_;
  int team_bytes_;
  int index_bits_;
  bool keeps_below_ = false;
};

}  // namespace jax_prune::cuda
