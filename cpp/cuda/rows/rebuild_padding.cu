#include <cub/block/block_scan.cuh>

#include "cuda/rows/copy.cuh"

namespace jax_prune::cuda {
namespace {

// Running sums over slots. They are held at the largest int32, and a negative length leaves the
// highest bit of `tokens` set: after it, nobody knows where a slot starts.
struct Totals {
  static constexpr uint32_t kLost = 1u << 31, kMax = kLost - 1;

  uint32_t tokens, rows;

  __device__ Totals operator+(const Totals& other) const {
    const uint32_t sum = min((tokens & kMax) + (other.tokens & kMax), uint32_t{kMax});
    return {sum | ((tokens | other.tokens) & kLost), min(rows + other.rows, uint32_t{kMax})};
  }
};

struct Slot {
  int32_t length = 0, encoder_length = 0, decoder_length = 0;

  __device__ Totals totals(bool speculative) const {
    const uint32_t tokens = max(length, 0);
    const uint32_t rows = !speculative ? 1 : encoder_length > 0 ? min(tokens, 1u) : tokens;
    return {length < 0 ? Totals::kLost : tokens, rows};
  }

  // The source of the slot's row `place`, if the slot begins at `start` among `total` tokens.
  __device__ int32_t source(int64_t start, bool is_lost, int64_t place, int64_t total) const {
    if (is_lost || length < 0 || encoder_length < 0 || decoder_length < 0) return -1;
    if (length > 0 && encoder_length > length) return -1;
    if (length == 0 || (encoder_length == 0 && decoder_length == 0)) return total;
    const int64_t row = start + max(encoder_length, 1) - 1 + place;
    return start >= 0 && row < total ? row : -1;
  }
};

// Every block sums the lengths up to its own rows again, which spares a launch.
struct ByLengths {
  static constexpr int kSlotsPerThread = 4;

  int64_t total;  // tokens
  ServingStep step;

  __device__ void find(int64_t example, int64_t first, int count, bool leads,
                       int32_t* sources) const {
    using Scan = cub::BlockScan<Totals, kCopyThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage storage;
    const int32_t* lengths = step.lengths.example<int32_t>(example);
    const int32_t* encoder_lengths = step.encoder_lengths.example<int32_t>(example);
    const int32_t* decoder_lengths = step.decoder_lengths.example<int32_t>(example);
    const int32_t* starts = step.starts ? step.starts.example<int32_t>(example) : nullptr;
    const int64_t batch = step.lengths.size[0], end = first + count;
    const bool reports_count = leads && end == step.sources.size[0];

    Totals done = {0, 0};
    for (int64_t base = 0; base < batch && (done.rows < end || reports_count);
         base += kCopyThreads * kSlotsPerThread) {
      const int64_t own = base + threadIdx.x * kSlotsPerThread;
      Slot slots[kSlotsPerThread];
      Totals sum = {0, 0}, before, chunk;
#pragma unroll
      for (int i = 0; i < kSlotsPerThread; ++i) {
        const int64_t at = own + i;
        if (at < batch) slots[i] = {lengths[at], encoder_lengths[at], decoder_lengths[at]};
      }
#pragma unroll
      for (int i = 0; i < kSlotsPerThread; ++i) {
        if (own + i < batch) sum = sum + slots[i].totals(step.speculative);
      }
      if (base > 0) __syncthreads();
      Scan(storage).ExclusiveScan(
          sum, before, Totals{0, 0}, [](Totals a, Totals b) { return a + b; }, chunk);
      before = done + before;
      done = done + chunk;
#pragma unroll
      for (int i = 0; i < kSlotsPerThread; ++i) {
        if (own + i >= batch) break;
        const Totals after = before + slots[i].totals(step.speculative);
        const bool is_lost = !starts && before.tokens & Totals::kLost;
        for (int64_t row = max(first, int64_t{before.rows}); row < min(end, int64_t{after.rows});
             ++row) {
          const int64_t start = starts ? starts[own + i] : int64_t{before.tokens & Totals::kMax};
          sources[row - first] = slots[i].source(start, is_lost, row - before.rows, total);
        }
        before = after;
      }
    }

    // The tail holds zeros, unless the count is in doubt.
    const int32_t tail = step.speculative && done.tokens & Totals::kLost ? -1 : total;
    for (int64_t row = max(first, int64_t{done.rows}) + threadIdx.x; row < end;
         row += kCopyThreads) {
      sources[row - first] = tail;
    }
    if (!leads) return;
    if (reports_count && threadIdx.x == 0) *step.count.example<int32_t>(example) = done.rows;
    __syncthreads();
    int32_t* found = step.sources.example<int32_t>(example) + first;
    for (int i = threadIdx.x; i < count; i += kCopyThreads) found[i] = sources[i];
  }
};

}  // namespace

void rebuild_padding(const RowCopy& copy, const ServingStep& step, cudaStream_t stream) {
  // A block copies at least twice what it reads to find its rows.
  const int64_t find_bytes = 3 * sizeof(int32_t) * step.lengths.size[0];
  launch_copy(copy, ByLengths{copy.x.size[0], step}, 2 * find_bytes, stream);
}

}  // namespace jax_prune::cuda
