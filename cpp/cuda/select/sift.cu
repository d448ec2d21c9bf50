// Long rows, after Floyd and Rivest: a sample brackets the wanted rank, and one pass at memory
// speed counts what lies before the bracket and lists what lies in it. Brackets are entries, not
// values, so ties cannot overfill a list.
#include "cuda/select/lists.cuh"
#include "cuda/select/radix_search.cuh"

namespace jax_prune::cuda {
namespace {

// One position from each of `samples` equal strata, jittered against periodic rows. All rows take
// the same positions, so that the columns of a matrix share their sectors.
__device__ uint32_t sample_position(uint32_t stratum, int log_samples, uint32_t length) {
  uint32_t hash = (stratum + 1) * 0x9e3779b1u;
  hash = (hash ^ hash >> 15) * 0x85ebca77u;
  hash = (hash ^ hash >> 13) * 0xc2b2ae3du;
  return (uint64_t{stratum} * length + __umulhi(hash, length)) >> log_samples;
}

// A block finds one end of one row's bracket. Top k needs only the upper end.
template <class Bits, int kItems>
__global__ void __launch_bounds__(1024)
    choose_bracket(const __grid_constant__ Selection selection,
                   const __grid_constant__ SiftPlan plan, int level) {
  using Key = KeyOf<Bits>;
  __shared__ SearchState<Key> state;
  __shared__ uint4 histogram[kHistogramBytes / sizeof(uint4)];
  const bool is_upper = selection.is_top_k() || blockIdx.x % 2;
  const int64_t number = selection.is_top_k() ? blockIdx.x : blockIdx.x / 2;
  const Wanted wanted = selection.wanted(number);
  const Candidates<Bits> candidates(selection, plan, level, number, wanted, Reads::kLists);
  if (candidates.levels < level) return;
  const Row<Bits>& row = candidates.row;

  // What `where` excludes ranks after everything, so the window ignores how much that is.
  const int samples = blockDim.x * kItems;
  const float fraction = static_cast<float>(wanted.pivot - candidates.below) / max(row.length, 1u);
  const SampleWindow window(samples, fminf(fraction, 1), selection.sample_margin);
  const float rank = is_upper ? ceilf(window.high) : floorf(window.low);

  Entry<Key> bound = is_upper ? Entry<Key>::end() : Entry<Key>::begin();
  if (rank >= 0 && rank < samples && row.length > 0) {
    Vector<Bits, kItems> elements;
    HeldTile<Key, kItems> sample;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const uint32_t at =
          sample_position(i * blockDim.x + threadIdx.x, __ffs(samples) - 1, row.length);
      elements[i] = row.data[at * row.stride];
      sample.set(i, {row.listed_indices ? row.listed_indices[at] : at, 0}, row.allows(at));
    }
    sample.keys = row.codec.keys(elements);

    const Team team;
    RadixSearch<Bits> search(team, &state, reinterpret_cast<char*>(histogram), 0, selection.length,
                             false);
    search.start(static_cast<uint32_t>(rank), candidates.bounds, 0, samples);
    const uint32_t slack = max(2, static_cast<int>(window.high - window.low) / 16);
    search.narrow(sample, slack, slack);
    if (!is_upper) bound = search.range().low;
    if (is_upper && state.rank < state.below + state.inside) bound = search.range().high;
  }

  if (threadIdx.x != 0) return;
  auto& header = *List<Bits>(plan, level, number).header;
  (is_upper ? header.bracket.high : header.bracket.low) = bound;
  if (selection.is_top_k()) header.bracket.low = Entry<Key>::begin();
  if (is_upper) header.counts = header.holds_nan = 0;
}

constexpr int kFilterThreads = 256;

template <class Bits>
constexpr int kFilterItems = sizeof(Bits) == 8 ? 16 : 32;

// A block reads one tile of its rows. It notes where the hits are in shared memory, so that it
// needs one global atomic a row and writes the list in whole sectors.
template <class Bits, Reads kReads>
__global__ void __launch_bounds__(kFilterThreads, 4)
    filter(const __grid_constant__ Selection selection, const __grid_constant__ SiftPlan plan,
           int level, int log_teams, uint32_t row_groups) {
  constexpr int kItems = kFilterItems<Bits>;
  __shared__ uint16_t all_hits[kFilterThreads * kItems];
  __shared__ uint32_t belows[kMaxTeams], counts[kMaxTeams], starts[kMaxTeams];
  if (kReads != Reads::kStrided) log_teams = 0;
  const Team team(log_teams);
  // Neighbouring blocks take neighbouring rows if those are interleaved, and else one row.
  const uint32_t tiles = gridDim.x / row_groups;
  const uint32_t group = log_teams ? blockIdx.x % row_groups : blockIdx.x / tiles;
  const uint32_t tile_number = log_teams ? blockIdx.x / row_groups : blockIdx.x % tiles;
  const bool writes = int64_t{group} * team.count + team.number < selection.rows;
  const int64_t number = writes ? int64_t{group} * team.count + team.number : selection.rows - 1;
  const Candidates<Bits> candidates(selection, plan, level, number,
                                    kReads == Reads::kLists ? selection.wanted(number) : Wanted{}, kReads);
  if (candidates.levels < level) return;  // only lists have levels, and they go one to a block
  const Row<Bits>& row = candidates.row;
  const List<Bits> list(plan, level, number);
  const auto bracket = list.header->bracket;

  constexpr int kPerVector = Row<Bits>::kPerVector;
  const uint32_t offset = tile_number * team.size * kItems;
  const auto tile =
      row.template load<kItems>(offset + team.member * kPerVector, team.size * kPerVector);
  if (team.member == 0) belows[team.number] = counts[team.number] = 0;
  __syncthreads();

  const uint32_t before = mask_before(tile, bracket.low);
  uint32_t hits = mask_before(tile, bracket.high) & ~before;
  if (level == 0 && holds_nan<Bits>(selection, tile)) list.header->holds_nan = true;
  const uint32_t below = team.reduce_in_warp(__popc(before), [](int a, int b) { return a + b; });
  if (team.speaks_for_warp()) atomicAdd(&belows[team.number], below);
  uint16_t* team_hits = all_hits + team.number * team.size * kItems;
  const uint32_t origin = offset - row.head;
  if (hits) {
    uint16_t* to = team_hits + atomicAdd(&counts[team.number], __popc(hits));
    for (; hits; hits &= hits - 1) *to++ = tile.position(__ffs(hits) - 1) - origin;
  }
  __syncthreads();

  const uint32_t count = writes ? counts[team.number] : 0;
  if (team.member == 0 && writes && (count || belows[team.number])) {
    const auto both = static_cast<unsigned long long>(belows[team.number]) << 32 | count;
    starts[team.number] = atomicAdd(&list.header->counts, both);
  }
  __syncthreads();
  for (uint32_t i = team.member; i < count; i += team.size) {
    const uint32_t place = starts[team.number] + i;
    if (place >= list.capacity) break;
    const auto entry = row.entry(origin + team_hits[i]);
    list.keys[place] = entry.key;
    list.indices[place] = entry.index;
  }
}

}  // namespace

void fill_list(const Selection& selection, const SiftPlan& plan, int level, cudaStream_t stream) {
  visit_width(selection.x.itemsize, [&](auto bits) {
    using Bits = decltype(bits);
    const int log_count = level ? 0 : log_teams(selection);
    const int64_t slots = level ? plan.lists[level - 1].capacity : row_slots(selection);
    const int64_t tiles = ceil_div(slots, (kFilterThreads >> log_count) * kFilterItems<Bits>);
    const int64_t row_groups = ceil_div(selection.rows, 1 << log_count);
    visit_reads(selection, level, [&](auto reads) {
      launch(filter<Bits, reads()>, {row_groups * tiles, kFilterThreads}, stream, selection, plan, level,
           log_count, static_cast<uint32_t>(row_groups));
    });
  });
}

void sift(const Selection& selection, const SiftPlan& plan, cudaStream_t stream) {
  for (int level = 0; level < plan.levels; ++level) {
    visit_width(selection.x.itemsize, [&](auto bits) {
      using Bits = decltype(bits);
      const int samples = plan.lists[level].samples;
      const int items = samples <= tune("SAMPLE_SMALL", 4096) ? 4 : 16;
      const Grid grid{selection.rows * (selection.is_top_k() ? 1 : 2), samples / items};
      launch(items == 4 ? choose_bracket<Bits, 4> : choose_bracket<Bits, 16>, grid, stream,
             selection, plan, level);
    });
    fill_list(selection, plan, level, stream);
  }
}

}  // namespace jax_prune::cuda
