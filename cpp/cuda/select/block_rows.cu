// The general kernel: a team of threads narrows a row down to what fits into shared memory, narrows
// that down in registers, and sorts the rest. It takes any length, and finishes sifted rows too.
#include <algorithm>

#include "cuda/select/lists.cuh"
#include "cuda/select/radix_search.cuh"
#include "cuda/select/sort.cuh"

namespace jax_prune::cuda {
namespace {

// Up to this many entries, counting those before each one beats a merge sort.
constexpr int kMaxCountedEntries = 128;

struct BlockShape {
  int log_teams;
  int team_bytes;
  int capacity;    // of the list in shared memory
  int final_size;  // the list is sorted once it is this short
};

template <class Bits, Reads kReads>
__global__ void __launch_bounds__(sizeof(Bits) == 8 ? 512 : 1024)
    block_rows(const __grid_constant__ Selection selection, const __grid_constant__ SiftPlan plan,
               BlockShape shape) {
  using Key = KeyOf<Bits>;
  __shared__ SearchState<Key> states[kMaxTeams];
  __shared__ uint32_t nan_teams;
  const Team team(kReads == Reads::kStrided ? shape.log_teams : 0);
  // Teams past the last row repeat it, because barriers need them.
  const bool writes = int64_t{blockIdx.x} * team.count + team.number < selection.rows;
  const int64_t number =
      writes ? int64_t{blockIdx.x} * team.count + team.number : selection.rows - 1;
  const Wanted wanted = selection.wanted(number);
  const Candidates<Bits> candidates(selection, plan, plan.levels, number, wanted, kReads);

  RadixSearch<Bits> search(team, states, dynamic_shared_memory(), shape.team_bytes,
                           selection.length, selection.is_top_k());
  if (threadIdx.x == 0) nan_teams = candidates.holds_nan;
  search.start(wanted.pivot, candidates.bounds, candidates.below, candidates.row.length);
  search.narrow(candidates.row, shape.capacity, shape.final_size);
  int count = search.gather(candidates.row, wanted.last, [&](const auto& tile) {
    if (holds_nan<Bits>(selection, tile)) atomicOr(&nan_teams, 1u << team.number);
  });
  if (__syncthreads_or(count > shape.final_size)) {
    const auto held = search.template take_list<kListItems>(count);
    search.narrow(held, shape.final_size, shape.final_size);
    count = search.gather(held, wanted.last, [](const auto&) {});
  }

  Entry<Key>* list = search.list();
  if (selection.goal == Goal::kTopByIndex) {
    for (int i = team.member; i < count; i += team.size) list[i].key = 0;
  }
  const bool is_sorted = __syncthreads_or(count > kMaxCountedEntries);
  if (is_sorted) merge_sort(list, count, shape.final_size, team);
  if (!writes) return;

  if (has_bit(nan_teams, team.number)) count = 0;
  const Results<Bits> results(selection, number);
  const uint32_t skipped = selection.is_top_k() ? 0 : wanted.first - search.state().below;
#pragma unroll 2
  for (int i = team.member; i < count; i += team.size) {
    const uint32_t place = (is_sorted ? i : count_before(list, count, list[i])) - skipped;
    if (place < selection.width()) results.put(place, list[i].index);
  }
  const uint32_t filled = count - min(skipped, static_cast<uint32_t>(count));
  for (uint32_t place = filled + team.member; place < selection.width(); place += team.size) {
    results.fill(place);
  }
}

}  // namespace

void select_in_blocks(const Selection& selection, const SiftPlan& plan, cudaStream_t stream) {
  visit_width(selection.x.itemsize, [&](auto bits) {
    using Bits = decltype(bits);
    constexpr int kMaxThreads = sizeof(Bits) == 8 ? 512 : 1024;
    // Each warp may add one entry for the next rank.
    constexpr int kSpareEntries = kMaxThreads / kWarpSize;
    const auto threads_for = [](int64_t entries, int per_thread) {
      return std::clamp(int64_t{1} << ceil_log2(ceil_div(entries, per_thread)), int64_t{kWarpSize},
                        int64_t{kMaxThreads});
    };

    const int k = selection.is_top_k() ? selection.k : 1;
    const int least_threads = threads_for(k + k / 16 + kSpareEntries, kListItems);
    int log_count = plan.levels ? 0 : log_teams(selection);
    while (least_threads << log_count > kMaxThreads) --log_count;

    // Many rows want few threads each, which share the fixed costs; few rows want low latency.
    const int64_t length = plan.levels ? plan.lists[plan.levels - 1].capacity : selection.length;
    int team_size = threads_for(length, tune("BLOCK_ITEMS", 32));
    const int64_t resident_threads = int64_t{multiprocessors()} * kMaxThreads;
    while (team_size < threads_for(length, tune("BLOCK_MIN_ITEMS", 8)) &&
           selection.rows * team_size * 2 <= resident_threads) {
      team_size *= 2;
    }
    team_size = std::min(team_size,
                         std::min(kMaxThreads, tune("BLOCK_MAX", 512) *
                                                   (selection.rows > multiprocessors() ? 1 : 2)) >>
                             log_count);
    team_size = std::max(team_size, least_threads);

    BlockShape shape;
    shape.log_teams = log_count;
    const int list_bytes = team_size * kListItems * sizeof(Entry<KeyOf<Bits>>);
    shape.team_bytes = std::max(kHistogramBytes, list_bytes);
    shape.capacity = team_size * kListItems - kSpareEntries;
    shape.final_size =
        selection.goal == Goal::kTopByIndex
            ? k
            : std::min(std::max(k + k * tune("FINAL_SLACK", 4) / 8, tune("FINAL", 48)),
                       shape.capacity);
    const Grid grid{ceil_div(selection.rows, 1 << log_count), team_size << log_count,
                    shape.team_bytes << log_count};
    visit_reads(selection, plan.levels, [&](auto reads) {
      launch(block_rows<Bits, reads()>, grid, stream, selection, plan, shape);
    });
  });
}

}  // namespace jax_prune::cuda
