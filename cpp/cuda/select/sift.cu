// Long rows, after Floyd and Rivest: a sample brackets the wanted rank, and one pass at memory
// speed counts what lies before the bracket and lists what lies in it. Brackets are entries, not
// values, so ties cannot overfill a list.
#include <algorithm>

#include "cuda/select/lists.cuh"
#include "cuda/select/radix_search.cuh"

namespace jax_prune::cuda {
namespace {

// 2^log_count elements of a row. Each pass reads them again, from the cache.
template <class Bits>
struct Sample {
  static constexpr int kItems = 4;

  const Row<Bits>& row;
  int log_count;

  struct Tile : HeldTile<KeyOf<Bits>, kItems> {
    const Row<Bits>& row;

    __device__ Vector<uint32_t, kItems> indices() const {
      auto indices = this->held_indices;
#pragma unroll
      for (uint32_t& index : indices.items) index = row.index_at(index);
      return indices;
    }
  };

  template <class Visitor>
  __device__ void for_each_tile(const Team& team, Visitor visit) const {
    for (uint32_t first = (team.block * team.size + team.member) * kItems; first < 1u << log_count;
         first += team.blocks * team.size * kItems) {
      Packed<Bits, kItems> elements;
      Tile tile{{}, row};
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        const uint32_t at = sample_position(first + i, row.length) >> log_count;
        elements.set(i, row.data[at * row.stride]);
        tile.set(i, {at, 0}, row.allows(at));
      }
      tile.keys = row.codec.keys(elements);
      visit(tile);
    }
  }
};

// A cluster finds one end of one row's bracket. Top k needs only the upper end.
template <class Bits>
__global__ void __launch_bounds__(1024)
    choose_bracket(const __grid_constant__ Selection selection,
                   const __grid_constant__ SiftPlan plan, int level, int log_blocks) {
  using Key = KeyOf<Bits>;
  __shared__ SearchState<Key> state;
  __shared__ uint4 histogram[kHistogramBytes / sizeof(uint4)];
  const Team team(0, 1 << log_blocks, blockIdx.x & ((1 << log_blocks) - 1));
  const uint32_t cluster = blockIdx.x >> log_blocks;
  const bool is_upper = selection.is_top_k() || cluster % 2;
  const int64_t number = selection.is_top_k() ? cluster : cluster / 2;
  const Wanted wanted = selection.wanted(number);
  const Candidates<Bits> candidates(selection, plan, level, number, wanted, Reads::kLists);
  if (candidates.levels < level) return;
  const Row<Bits>& row = candidates.row;

  // What `where` excludes ranks after everything, so the window ignores how much that is.
  const int samples = plan.lists[level].samples;
  const float fraction = static_cast<float>(wanted.pivot - candidates.below) / max(row.length, 1u);
  const SampleWindow window(samples, fminf(fraction, 1), selection.sample_margin);
  const float rank = is_upper ? ceilf(window.high) : floorf(window.low);

  Entry<Key> bound = is_upper ? Entry<Key>::end() : Entry<Key>::begin();
  if (rank >= 0 && rank < samples && row.length > 0) {
    RadixSearch<Bits> search(team, &state, reinterpret_cast<char*>(histogram), 0, selection.length);
    search.start(static_cast<uint32_t>(rank), candidates.bounds, 0, samples, false);
    const uint32_t slack = window.slack();
    search.narrow(Sample<Bits>{row, __ffs(samples) - 1}, slack, slack);
    if (!is_upper) bound = search.range().low;
    if (is_upper && state.rank < state.below + state.inside) bound = search.range().high;
  }

  if (team.block != 0 || threadIdx.x != 0) return;
  auto& header = *List<Bits>(plan, level, number).header;
  (is_upper ? header.bracket.high : header.bracket.low) = bound;
  if (selection.is_top_k()) header.bracket.low = Entry<Key>::begin();
  if (is_upper) header.counts = header.holds_nan = 0;
}

constexpr int kFilterThreads = 256;
constexpr int kFilterBlocksPerMultiprocessor = 3;

// As many as fit into registers.
template <class Bits, Reads kReads>
constexpr int kFilterItems = (sizeof(Bits) == 8 ? 12 : 32) / (kReads == Reads::kLists ? 2 : 1);

template <class Bits>
constexpr int kStagedEntries = 32 * 1024 / sizeof(Entry<KeyOf<Bits>>);

// Registers cannot be indexed, so keys take a step for each item. Positions take one for each hit.
template <class Tile, class Key>
__device__ void stage(const Tile& tile, uint32_t hits, Key* keys, uint32_t* positions) {
#pragma unroll
  for (int i = 0; i < Tile::kSize; ++i) {
    if (!has_bit(hits, i)) continue;
    *keys = tile.keys[i];
    ++keys;  // after the store, which spares a copy of the address
  }
#pragma unroll 1
  for (; hits; hits &= hits - 1) *positions++ = tile.position(__ffs(hits) - 1);
}

// A block streams through its tiles without a barrier, and stages the hits in shared memory. It
// then needs one global atomic a row, and writes the list in whole sectors.
template <class Bits, Reads kReads>
__global__ void __launch_bounds__(kFilterThreads, kFilterBlocksPerMultiprocessor)
    filter(const __grid_constant__ Selection selection, const __grid_constant__ SiftPlan plan,
           const __grid_constant__ EntryArrays to, int level, int log_teams, uint32_t groups,
           uint32_t blocks) {
  using Key = KeyOf<Bits>;
  struct Tally {
    uint32_t below, reserved, staged, start;
  };
  // Apart, because storing pairs would tie up a second register beside each key of a tile.
  __shared__ Key staged_keys[kStagedEntries<Bits>];
  __shared__ uint32_t staged_positions[kStagedEntries<Bits>];
  __shared__ Tally tallies[kMaxTeams];
  // Neighbouring blocks take neighbouring rows if those are interleaved, and else one row.
  constexpr bool kStrided = kReads == Reads::kStrided;
  const Team team(kStrided ? log_teams : 0, blocks,
                  kStrided ? blockIdx.x / groups : blockIdx.x % blocks);
  bool writes;
  const int64_t number =
      team.row(kStrided ? blockIdx.x % groups : blockIdx.x / blocks, selection.rows, writes);
  const Candidates<Bits> candidates(selection, plan, level, number,
                                    kReads == Reads::kLists ? selection.wanted(number) : Wanted{},
                                    kReads);
  if (candidates.levels < level) return;  // only lists have levels, and they go one to a block
  const Row<Bits>& row = candidates.row;
  const List<Bits> list(plan, level, number);
  const auto bracket = list.header->bracket;
  const uint32_t room = kStagedEntries<Bits> / team.count;
  Key* keys = staged_keys + team.number * room;
  uint32_t* positions = staged_positions + team.number * room;
  Tally& tally = tallies[team.number];
  if (team.member == 0) tally = {0, 0, ~0u};
  __syncthreads();

  const auto entries = Entries<Bits>::of_row(to, number);
  // An entry that does not fit is dropped. The count then shows that the list is unsound.
  const auto put = [&](uint32_t place, Entry<Key> entry) {
    if (place < to.capacity) entries.set(place, entry);
  };

  uint32_t below = 0;
  const auto sift_tile = [&](const auto& tile) {
    const uint32_t before = mask_before(tile, bracket.low);
    uint32_t hits = mask_before(tile, bracket.high) & ~before;
    below += __popc(before);
    if (kReads != Reads::kLists && holds_nan<Bits>(selection, tile)) list.header->holds_nan = true;
    if (!hits) return;
    const uint32_t place = atomicAdd(&tally.reserved, __popc(hits));
    if (place + __popc(hits) <= room) return stage(tile, hits, keys + place, positions + place);
    // In a sorted row, a few tiles hold all the hits.
    atomicMin(&tally.staged, place);
    uint32_t next = atomicAdd(&list.header->counts, __popc(hits));
#pragma unroll 4
    for (; hits; hits &= hits - 1) put(next++, row.entry(tile.position(__ffs(hits) - 1)));
  };
  constexpr bool kPrefetches = kReads == Reads::kContiguous;
  if (writes) row.template for_each_tile<kFilterItems<Bits, kReads>, kPrefetches>(team, sift_tile);
  team.add_up(below, tally.below);
  __syncthreads();

  const uint32_t count = min(tally.reserved, tally.staged);
  if (team.member == 0 && (count || tally.below)) {
    tally.start =
        atomicAdd(&list.header->counts, static_cast<unsigned long long>(tally.below) << 32 | count);
  }
  __syncthreads();
  for (uint32_t i = team.member; i < count; i += team.size) {
    put(tally.start + i, {row.index_at(positions[i]), keys[i]});
  }
}

}  // namespace

void fill_list(const Selection& selection, const SiftPlan& plan, int level, const EntryArrays& to,
               cudaStream_t stream) {
  visit_width(selection.x.itemsize, [&](auto bits) {
    using Bits = decltype(bits);
    const int log_count = level ? 0 : log_teams(selection);
    const int64_t groups = ceil_div(selection.rows, 1 << log_count);
    const int64_t slots = level ? plan.lists[level - 1].expected : row_slots(selection);
    // Enough blocks to stage all hits, rounded up to whole waves of the GPU.
    const int64_t staging = ceil_div(int64_t{to.capacity} << log_count, kStagedEntries<Bits>);
    const int64_t wave = multiprocessors() * kFilterBlocksPerMultiprocessor;
    visit_reads(selection, level, [&](auto reads) {
      // A thread's next offset must not wrap round, so one step covers at most 2^30 slots.
      const int64_t tiles = ceil_div(std::min<int64_t>(slots, 1 << 30),
                                     (kFilterThreads >> log_count) * kFilterItems<Bits, reads()>);
      const int64_t blocks = std::min(round_up(groups * staging, wave) / groups, tiles);
      launch(filter<Bits, reads()>, {groups * blocks, kFilterThreads}, stream, selection, plan, to,
             level, log_count, static_cast<uint32_t>(groups), static_cast<uint32_t>(blocks));
    });
  });
}

void sift(const Selection& selection, const SiftPlan& plan, cudaStream_t stream) {
  for (int level = 0; level < plan.levels; ++level) {
    visit_width(selection.x.itemsize, [&](auto bits) {
      const auto kernel = choose_bracket<decltype(bits)>;
      // Scattered loads are slow on one multiprocessor, so a few large samples spread out.
      const int64_t ends = selection.rows * (selection.is_top_k() ? 1 : 2);
      const int tiles = plan.lists[level].samples / Sample<decltype(bits)>::kItems;
      int log_blocks = 0;
      while (2 << log_blocks <= max_cluster_blocks(kernel) && tiles >> log_blocks > 256 &&
             ends << (log_blocks + 1) <= multiprocessors()) {
        ++log_blocks;
      }
      const Grid grid{ends << log_blocks, std::min(tiles >> log_blocks, 1024), 0, 1 << log_blocks};
      launch(kernel, grid, stream, selection, plan, level, log_blocks);
    });
    fill_list(selection, plan, level, plan.arrays(level, selection.x.itemsize), stream);
  }
}

}  // namespace jax_prune::cuda
