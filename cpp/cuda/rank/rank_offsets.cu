// Finds each item's page in a hash table, where the first item to arrive stands for its page. The
// result does not depend on which that is.
#include "cuda/common/launch.cuh"
#include "cuda/rank/rank_attention.h"

namespace jax_prune::cuda {
namespace {

constexpr int kThreads = 256, kEntriesPerBlock = 4 * kThreads;
constexpr int32_t kAbsent = -1;

// An example's scratch space, which begins as kAbsent throughout.
struct Pages {
  int32_t* leaders;    // [2 * items]: the hash table
  int32_t* leader_of;  // [items]
  int32_t* winners;    // [items, ranks]: by leader, the last item of each rank

  __device__ Pages(const RankOffsets& p, uint32_t example) {
    const int64_t items = p.ranks.size[0];
    leaders = reinterpret_cast<int32_t*>(p.scratch.data) + example * words(p);
    leader_of = leaders + 2 * items;
    winners = leader_of + items;
  }

  HOST_DEVICE static int64_t words(const RankOffsets& p) {
    return p.ranks.size[0] * (3 + p.max_rank());
  }
};

template <class Id>
__global__ void __launch_bounds__(kThreads)
    find_pages(const __grid_constant__ RankOffsets p, Divisor blocks) {
  const uint32_t example = blockIdx.x / blocks, item = blockIdx.x % blocks * kThreads + threadIdx.x;
  const uint32_t items = p.ranks.size[0];
  if (item >= items) return;
  const Id* page_ids = p.page_ids.example<Id>(example);
  const Id page = page_ids[item];
  const uint32_t slot = p.ranks.example<uint32_t>(example)[item] - 1;
  if (slot >= p.max_rank()) return;

  const Pages pages(p, example);
  int32_t leader;
  for (uint32_t place = __umulhi(hash_page(page), 2 * items);;
       place = place + 1 < 2 * items ? place + 1 : 0) {
    leader = atomicCAS(pages.leaders + place, kAbsent, item);
    if (leader == kAbsent) leader = item;
    if (leader == item || page_ids[leader] == page) break;
  }
  pages.leader_of[item] = leader;
  atomicMax(pages.winners + leader * p.max_rank() + slot, item);
}

// A block writes `rows` items' entries.
__global__ void __launch_bounds__(kThreads)
    write_table(const __grid_constant__ RankOffsets p, Divisor blocks, uint32_t rows,
                Divisor width) {
  const uint32_t example = blockIdx.x / blocks, first = blockIdx.x % blocks * rows;
  const uint32_t entries = min(int64_t{rows}, p.ranks.size[0] - first) * width.value();
  const Pages pages(p, example);
  const int32_t* ranks = p.ranks.example<int32_t>(example);
  int32_t* table = p.table.example<int32_t>(example) + int64_t{first} * width.value();
#pragma unroll 4
  for (uint32_t entry = threadIdx.x; entry < entries; entry += kThreads) {
    const uint32_t item = first + entry / width, column = entry % width, slot = (column - 1) / 2;
    const int32_t leader = __ldg(pages.leader_of + item);
    const int32_t* source = column ? pages.winners + leader * p.max_rank() + slot : ranks + item;
    const int32_t value = leader == kAbsent ? kAbsent : __ldg(source);
    table[entry] = column % 2 && value != kAbsent ? slot + 1 : value;
  }
}

}  // namespace

void rank_offsets(const RankOffsets& p, cudaStream_t stream) {
  if (p.table.elements == 0) return;
  const int64_t items = p.ranks.size[0], bytes = p.examples * Pages::words(p) * sizeof(int32_t);
  require(items <= INT32_MAX && p.table.size[1] <= INT32_MAX, "the table's axes are too long");
  require(bytes <= p.scratch.bytes, "too little scratch space");
  check(cudaMemsetAsync(p.scratch.data, kAbsent, bytes, stream));
  visit_width(p.page_ids.itemsize, [&]<class Id>(Id) {
    const Divisor blocks(ceil_div(items, kThreads));
    launch(find_pages<Id>, {p.examples * blocks.value(), kThreads}, stream, p, blocks);
  });
  const uint32_t rows = std::max<int64_t>(kEntriesPerBlock / p.table.size[1], 1);
  const Divisor blocks(ceil_div(items, rows));
  launch(write_table, {p.examples * blocks.value(), kThreads}, stream, p, blocks, rows,
         Divisor(p.table.size[1]));
}

}  // namespace jax_prune::cuda
