#include "cuda/common/launch.cuh"
#include "cuda/common/scan.cuh"
#include "cuda/merge/merge_tokens.h"

namespace jax_prune::cuda {
namespace {

constexpr int kAssignThreads = 512;

// A block takes an example. Until the places are known, `assignment` says which tokens stay.
__global__ void __launch_bounds__(kAssignThreads)
    assign(const __grid_constant__ ChosenMatches matches, const __grid_constant__ Merges merges,
           const __grid_constant__ Tensor assignment) {
  const auto own = [](const Tensor& tensor) { return tensor.example<uint32_t>(blockIdx.x); };
  uint32_t *places = own(assignment), *kept = own(merges.kept);
  uint32_t *moved = own(merges.moved), *moved_to = own(merges.moved_to);
  const uint32_t length = assignment.size[0], k = merges.kept.size[0];

  const uint32_t* order = own(matches.order);
  const bool* mask = matches.mask ? matches.mask.example<bool>(blockIdx.x) : nullptr;
  uint32_t valid = 0;
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < length; i += kAssignThreads) {
    valid += places[i] = !mask || mask[i];
  }
  valid = scan_block<kAssignThreads>(valid).total;

  const auto position = [&](uint32_t turn) {
    return turn >= length ? length : matches.order ? order[turn] : turn;
  };
  for (uint32_t m = threadIdx.x; m < length - k; m += kAssignThreads) {
    const uint32_t match = own(matches.chosen)[m];
    const bool is_needed = k + m < valid && match < matches.targets.size[0];
    const uint32_t source = is_needed ? position(2 * match) : length;
    moved_to[m] = is_needed ? position(2 * own(matches.targets)[match] + 1) : length;
    moved[m] = source;
    if (source < length) places[source] = false;
  }
  __syncthreads();

  const uint32_t share = ceil_div(length, kAssignThreads);
  const uint32_t begin = threadIdx.x * share, end = min(begin + share, length);
  uint32_t staying = 0;
#pragma unroll 4
  for (uint32_t i = begin; i < end; ++i) staying += places[i];
  auto [place, used] = scan_block<kAssignThreads>(staying);
  for (uint32_t i = begin; i < end; ++i) {
    const bool stays = places[i] && place < k;
    places[i] = stays ? place : k;
    if (stays) kept[place++] = i;
  }
  for (uint32_t i = used + threadIdx.x; i < k; i += kAssignThreads) kept[i] = length;
  __syncthreads();

  // No token is both a source and a target.
  for (uint32_t m = threadIdx.x; m < length - k; m += kAssignThreads) {
    const uint32_t source = moved[m], target = moved_to[m];
    const uint32_t joined = target < length ? places[target] : k;
    moved_to[m] = joined;
    if (source < length) places[source] = joined;
  }
}

}  // namespace

void assign_tokens(const ChosenMatches& matches, const Merges& merges, const Tensor& assignment,
                   cudaStream_t stream) {
  launch(assign, {merges.examples, kAssignThreads}, stream, matches, merges, assignment);
}

}  // namespace jax_prune::cuda
