// The general kernel: a team of threads narrows a row down to what fits into shared memory, narrows
// that down in registers, and sorts the rest. It takes any length, and finishes sifted rows too.
#include <algorithm>

#include "cuda/select/lists.cuh"
#include "cuda/select/radix_search.cuh"
#include "cuda/select/sort.cuh"

namespace jax_prune::cuda {
namespace {

struct Tuning {
  // Up to this many entries, counting those after each one beats a merge sort.
  static constexpr int kMaxCountedEntries = 128;
  // Many rows want few threads each, which share the fixed costs. Few rows want low latency.
  static constexpr int kItemsIfMany = 32, kItemsIfFew = 16;
  // Barriers in a cluster are slow, so each of its blocks needs so many elements.
  static constexpr int min_cluster_share(Reads reads) {
    return reads == Reads::kLists ? 4096 : 8192;
  }
};

template <class Bits>
constexpr int kMaxThreads = sizeof(Bits) == 8 ? 512 : 1024;

struct BlockShape {
  int log_teams, log_blocks;
  int team_bytes;
  int capacity;    // of the list in shared memory
  int final_size;  // the list is sorted once it is this short
};

template <class Bits, Reads kReads, bool kInClusters>
__global__ void __launch_bounds__(kMaxThreads<Bits>)
    block_rows(const __grid_constant__ Selection selection, const __grid_constant__ SiftPlan plan,
               BlockShape shape) {
  using Key = KeyOf<Bits>;
  __shared__ SearchState<Key> states[kMaxTeams];
  const int log_blocks = kInClusters ? shape.log_blocks : 0, blocks = 1 << log_blocks;
  const Team team(kReads == Reads::kStrided ? shape.log_teams : 0, blocks,
                  blockIdx.x & (blocks - 1));
  bool writes;
  const int64_t number = team.row(blockIdx.x >> log_blocks, selection.rows, writes);
  const Wanted wanted = selection.wanted(number);
  const Candidates<Bits> candidates(selection, plan, plan.levels, number, wanted, kReads);

  RadixSearch<Bits> search(team, states, dynamic_shared_memory(), shape.team_bytes,
                           selection.length);
  search.start(wanted.pivot, candidates.bounds, candidates.below, candidates.row.length,
               selection.is_top_k());
  search.narrow(candidates.row, shape.capacity, shape.final_size);
  int count = search.gather(candidates.row, wanted.last,
                            [&](const auto& tile) { return holds_nan<Bits>(selection, tile); });
  if (team.block != 0) return;
  search.go_on_alone();
  if (__syncthreads_or(count > shape.final_size)) {
    const auto held = search.template take_list<kListItems>(count);
    search.narrow(held, shape.final_size, shape.final_size);
    count = search.gather(held, wanted.last, [](const auto&) { return false; });
  }

  Entry<Key>* list = search.list();
  if (selection.goal == Goal::kTopByIndex) {
    for (int i = team.member; i < count; i += team.size) list[i].key = 0;
  }
  const bool is_sorted = __syncthreads_or(count > Tuning::kMaxCountedEntries);
  if (is_sorted) merge_sort(list, count, team.count == 1 ? count : shape.final_size, team);

  if (!writes) return;
  const Results<Bits> results(selection, number);
  const uint32_t skipped = selection.is_top_k() ? 0 : wanted.first - search.state().below;
  if (candidates.holds_nan || search.state().holds_nan) count = 0;
#pragma unroll 1
  for (int i = team.member; i < count; i += team.size) {
    const uint32_t place =
        (is_sorted ? i : count - 1 - count_after(list[i], list, count)) - skipped;
    if (place < selection.width()) results.put(place, list[i].index);
  }
  const uint32_t filled = count - min(skipped, static_cast<uint32_t>(count));
  for (uint32_t place = filled + team.member; place < selection.width(); place += team.size) {
    results.fill(place);
  }
}

template <class Bits>
int threads_for(int64_t entries, int per_thread) {
  const int64_t threads = int64_t{1} << ceil_log2(ceil_div(entries, per_thread));
  return std::clamp<int64_t>(threads, kWarpSize, kMaxThreads<Bits>);
}

template <class Bits, Reads kReads>
void launch_block_rows(const Selection& selection, const SiftPlan& plan, cudaStream_t stream) {
  const int k = selection.is_top_k() ? selection.k : 1;
  const int least_team = threads_for<Bits>(k + k / 16 + 1, kListItems);
  const int64_t length = plan.levels ? plan.lists[plan.levels - 1].expected : selection.length;
  const int64_t processors = multiprocessors();
  const bool may_cluster = length > 2 * Tuning::min_cluster_share(kReads);
  const int most_blocks = may_cluster ? max_cluster_blocks(block_rows<Bits, kReads, true>) : 1;

  // Teams share sectors, but that is worth less than filling the GPU.
  BlockShape shape = {kReads == Reads::kStrided ? log_teams(selection) : 0};
  const auto blocks = [&] {
    return ceil_div(selection.rows, 1 << shape.log_teams) << shape.log_blocks;
  };
  while (shape.log_teams > 0 && (least_team << shape.log_teams > kMaxThreads<Bits> ||
                                 4 * blocks() * most_blocks <= processors)) {
    --shape.log_teams;
  }
  while (2 << shape.log_blocks <= most_blocks && 2 * blocks() <= processors &&
         length << shape.log_teams > int64_t{2 * Tuning::min_cluster_share(kReads)}
                                         << shape.log_blocks) {
    ++shape.log_blocks;
  }

  // Large clusters of whole multiprocessors do not tile the GPU.
  const bool is_alone = blocks() <= (shape.log_blocks <= 1 ? processors : processors * 3 / 4);
  const int most_team = (is_alone ? kMaxThreads<Bits> : 512) >> shape.log_teams;
  const int64_t share = ceil_div(length, 1 << shape.log_blocks);
  int team = threads_for<Bits>(share, Tuning::kItemsIfFew);
  if ((blocks() * team << shape.log_teams) > processors * kMaxThreads<Bits>) {
    team = threads_for<Bits>(share, Tuning::kItemsIfMany);
  }
  team = std::max(std::min(team, most_team), least_team);
  const int threads = team << shape.log_teams;

  shape.team_bytes = std::max<int>(kHistogramBytes, team * kListItems * sizeof(Entry<KeyOf<Bits>>));
  // Each warp may add one entry for the next rank.
  const int spare = selection.is_top_k() ? 0 : threads / kWarpSize << shape.log_blocks;
  shape.capacity = team * kListItems - spare;
  // Sorting a few entries too many is cheaper than another pass, but needs them in order of value.
  const int roomy_size = std::min(std::max(2 * k, Tuning::kMaxCountedEntries / 2), shape.capacity);
  shape.final_size = selection.goal == Goal::kTopByIndex ? k : roomy_size;

  const Grid grid{blocks(), threads, shape.team_bytes << shape.log_teams, 1 << shape.log_blocks};
  const auto kernel =
      shape.log_blocks ? block_rows<Bits, kReads, true> : block_rows<Bits, kReads, false>;
  launch(kernel, grid, stream, selection, plan, shape);
}

}  // namespace

void select_in_blocks(const Selection& selection, const SiftPlan& plan, cudaStream_t stream) {
  visit_width(selection.x.itemsize, [&](auto bits) {
    visit_reads(selection, plan.levels, [&](auto reads) {
      launch_block_rows<decltype(bits), reads()>(selection, plan, stream);
    });
  });
}

}  // namespace jax_prune::cuda
