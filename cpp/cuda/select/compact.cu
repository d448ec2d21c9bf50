// Top k by index for more winners than one block can hold. They need no sort: one pass notes a bit
// for each element and a count for each chunk, and a second turns the bits into results.
#include <algorithm>

#include "cuda/common/scan.cuh"
#include "cuda/select/plan.h"
#include "cuda/select/tiles.cuh"

namespace jax_prune::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWordBits = 32;
constexpr int kMaxChunks = 2048;  // each block adds up the counts before its own

// A row's scratch space holds the words of bits, and then the counts.
struct Chunks {
  uint32_t words, words_in_each, count;

  explicit Chunks(int32_t length)
      : words(ceil_div(int64_t{length} + kVectorBytes - 1, kWordBits)),  // with any head
        words_in_each(round_up(ceil_div(words, kMaxChunks), kThreads)),
        count(ceil_div(words, words_in_each)) {}

  __device__ uint32_t begin(uint32_t chunk) const { return chunk * words_in_each; }
  __device__ uint32_t end(uint32_t chunk) const { return min(begin(chunk + 1), words); }
};

template <class Bits, Reads kReads>
__global__ void __launch_bounds__(kThreads)
    mark_winners(const __grid_constant__ Selection selection,
                 const __grid_constant__ Tensor last_winners, const __grid_constant__ Tensor notes,
                 Chunks chunks, int log_teams) {
  __shared__ uint32_t counts[kMaxTeams];
  const Team team(kReads == Reads::kStrided ? log_teams : 0);
  const uint32_t groups = gridDim.x / chunks.count, chunk = blockIdx.x / groups;
  bool writes;
  const int64_t number = team.row(blockIdx.x % groups, selection.rows, writes);
  const Row<Bits> row(selection, number, kReads);
  const auto bound = row.bound_after(*last_winners.example<uint32_t>(number));
  uint32_t* words = notes.example<uint32_t>(number);
  if (team.member == 0) counts[team.number] = 0;
  __syncthreads();

  uint32_t count = 0;
  for (uint32_t word = chunks.begin(chunk) + team.member; writes && word < chunks.end(chunk);
       word += team.size) {
    const auto tile = row.template load<kWordBits>(word * kWordBits, Row<Bits>::kPerVector);
    const uint32_t winners = mask_before(tile, bound);
    words[word] = winners;
    count += __popc(winners);
  }
  team.add_up(count, counts[team.number]);
  __syncthreads();
  if (writes && team.member == 0) words[chunks.words + chunk] = counts[team.number];
}

template <class Bits>
__global__ void __launch_bounds__(kThreads)
    write_winners(const __grid_constant__ Selection selection, const __grid_constant__ Tensor notes,
                  Chunks chunks) {
  __shared__ uint16_t staged[kThreads * kWordBits];  // so that the writes coalesce
  const int64_t number = blockIdx.x / chunks.count;
  const uint32_t chunk = blockIdx.x % chunks.count, head = Row<Bits>(selection, number).head;
  const uint32_t* words = notes.example<uint32_t>(number);
  const Results<Bits> results(selection, number);

  uint32_t earlier = 0, all = 0;
  for (uint32_t other = threadIdx.x; other < chunks.count; other += kThreads) {
    const uint32_t count = words[chunks.words + other];
    earlier += other < chunk ? count : 0;
    all += count;
  }
  uint32_t place = scan_block<kThreads>(earlier).total;
  for (uint32_t first = chunks.begin(chunk); first < chunks.end(chunk); first += kThreads) {
    uint32_t winners = first + threadIdx.x < chunks.words ? words[first + threadIdx.x] : 0;
    const Sums sums = scan_block<kThreads>(__popc(winners));
    for (uint32_t i = sums.before; winners; winners &= winners - 1) {
      staged[i++] = threadIdx.x * kWordBits + __ffs(winners) - 1;
    }
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < sums.total; i += kThreads) {
      results.put(place + i, first * kWordBits + staged[i] - head);
    }
    place += sums.total;
  }
  for (place = scan_block<kThreads>(all).total + chunk * kThreads + threadIdx.x;
       place < selection.width(); place += chunks.count * kThreads) {
    results.fill(place);
  }
}

}  // namespace

int64_t scratch_to_compact(int32_t length) {
  const Chunks chunks(length);
  return round_up((chunks.words + chunks.count) * sizeof(uint32_t), kVectorBytes);
}

void compact_winners(const Selection& selection, const SiftPlan& plan, const Tensor& last_winners,
                     cudaStream_t stream) {
  const Chunks chunks(selection.length);
  const Tensor notes = plan.tensor_at(0, DType::kUnsigned, sizeof(uint32_t));
  const int log_count = log_teams(selection);
  const int64_t groups = ceil_div(selection.rows, 1 << log_count);
  visit_width(selection.x.itemsize, [&](auto bits) {
    using Bits = decltype(bits);
    visit_layout(selection, [&](auto reads) {
      launch(mark_winners<Bits, reads()>, {groups * chunks.count, kThreads}, stream, selection,
             last_winners, notes, chunks, log_count);
    });
    launch(write_winners<Bits>, {selection.rows * chunks.count, kThreads}, stream, selection, notes,
           chunks);
  });
}

}  // namespace jax_prune::cuda
