// Compiled once for each INSTRUCTION_SET. It uses no template of the standard library, whose code
// the compilations would share.
#include "cpu/select/key_kernels.h"

#include <type_traits>

#include "cpu/select/lanes.h"

namespace jax_prune::cpu {
namespace {

template <class Key>
constexpr Key kGreatest = static_cast<std::make_unsigned_t<Key>>(-1) / 2;

// The compiler vectorises these loops.
template <class Signed, class Key>
void convert(const Signed* __restrict elements, int count, DType dtype, Key flip,
             Key* __restrict keys) {
  constexpr Key kMagnitude = kGreatest<Signed>;
  if (dtype == DType::kSigned || dtype == DType::kUnsigned) {
    const Signed sign_flip = dtype == DType::kUnsigned ? ~kGreatest<Signed> : 0;
    for (int i = 0; i < count; ++i) keys[i] = static_cast<Signed>(elements[i] ^ sign_flip) ^ flip;
    return;
  }
  const Key infinity = dtype == DType::kF16    ? 0x7c00
                       : dtype == DType::kBF16 ? 0x7f80
                       : dtype == DType::kF32  ? 0x7f800000
                                               : static_cast<Key>(0x7ff0000000000000);
  for (int i = 0; i < count; ++i) {
    const Key bits = elements[i], magnitude = bits & kMagnitude;
    const Key number = bits < 0 ? -magnitude : magnitude;
    keys[i] = (magnitude > infinity ? kGreatest<Key> : number) ^ flip;
  }
}

template <class Key>
void to_keys(const void* elements, int count, DType dtype, int itemsize, bool largest, Key* keys) {
  const Key flip = largest ? -1 : 0;
  if (itemsize == 1) return convert(static_cast<const int8_t*>(elements), count, dtype, flip, keys);
  if (itemsize == 2)
    return convert(static_cast<const int16_t*>(elements), count, dtype, flip, keys);
  convert(static_cast<const Key*>(elements), count, dtype, flip, keys);
}

// Calls `visit(vector)` for all keys. Returns how many lanes of the last one hold `padding`.
template <class Key, class Visitor>
int for_each_vector(const Key* keys, int64_t count, Key padding, Visitor visit) {
  using L = Lanes<Key>;
  for (; count > L::kCount; count -= L::kCount, keys += L::kCount) visit(L::load(keys));
  visit(L::rising() < L::all(count) ? L::load(keys) : L::all(padding));
  return L::kCount - count;
}

template <class Key>
Key* sift(const Key* keys, int64_t count, Key low, Key high, BracketCounts& counts, Key* inside) {
  using L = Lanes<Key>;
  typename L::Vector below_low = {}, above_low = {}, below_high = {}, above_high = {};
  const auto lows = L::all(low), highs = L::all(high);
  const int padding = for_each_vector(keys, count, high, [&](auto vector) {
    below_low = vector < lows ? below_low + 1 : below_low;
    above_low = lows < vector ? above_low + 1 : above_low;
    below_high = vector < highs ? below_high + 1 : below_high;
    above_high = highs < vector ? above_high + 1 : above_high;
    inside = L::append(inside, vector, L::between(lows, vector, highs));
  });
  counts.below_low += L::sum(below_low);
  counts.up_to_low += count - L::sum(above_low) + (low < high) * padding;
  counts.below_high += L::sum(below_high);
  counts.up_to_high += count - L::sum(above_high);
  return inside;
}

// Counts for each of a few keys how many are less, which takes no branch that depends on them.
// Unlike `ranks` it leaves ties unordered, and so is faster.
template <int kVectors, class Key>
RankedKey<Key> rank_by_counting(const Key* keys, int count, int64_t rank) {
  using L = Lanes<Key>;
  typename L::Vector own[kVectors], less[kVectors] = {};
  for (int v = 0; v < kVectors; ++v) own[v] = L::load(keys + v * L::kCount);
  for (int i = 0; i < count; ++i) {
    for (int v = 0; v < kVectors; ++v) less[v] = L::all(keys[i]) < own[v] ? less[v] + 1 : less[v];
  }
  for (;; --rank) {  // ties share the rank of the first
    uint64_t found = 0;
    for (int v = 0; v < kVectors; ++v) {
      const unsigned equal = L::less(less[v], L::all(rank + 1)) & ~L::less(less[v], L::all(rank));
      found |= uint64_t{equal} << v * L::kCount;
    }
    found &= (uint64_t{1} << count) - 1;
    if (found) return {keys[__builtin_ctzll(found)], rank};
  }
}

template <class Key>
void ranks(const Key* keys, int count, Key* found) {
  using L = Lanes<Key>;
  for (int first = 0; first < count; first += L::kCount) {
    const auto own = L::load(keys + first), position = L::rising() + first;
    const int end = first + L::kCount < count ? first + L::kCount : count;
    auto rank = L::all(first);  // a true comparison is -1
    for (int i = 0; i < first; ++i) rank += own < L::all(keys[i]);
    for (int i = first; i < end; ++i) {
      rank -= (L::all(keys[i]) < own) | ((L::all(keys[i]) == own) & (L::all(i) < position));
    }
    for (int i = end; i < count; ++i) rank -= L::all(keys[i]) < own;
    L::store(found + first, rank);
  }
}

template <class Key>
void ranks_in_columns(const Key (*keys)[kTableColumns], int rows, Key (*found)[kTableColumns]) {
  using L = Lanes<Key>;
  for (int column = 0; column < kTableColumns; column += L::kCount) {
    for (int row = 0; row < rows; ++row) {
      const auto own = L::load(keys[row] + column);
      auto rank = L::all(row);
      for (int i = 0; i < row; ++i) rank += own < L::load(keys[i] + column);
      for (int i = row + 1; i < rows; ++i) rank -= L::load(keys[i] + column) < own;
      L::store(found[row] + column, rank);
    }
  }
}

// Quickselect. Keys equal to the pivot are counted and dropped, so ties only make it faster.
template <class Key>
RankedKey<Key> quickselect(const Key* keys, int64_t count, int64_t rank, Key* lower, Key* upper) {
  using L = Lanes<Key>;
  constexpr int kFewVectors = L::kCount >= 16 ? 2 : 4;
  static_assert(kFewVectors * L::kCount <= kKeyPadding);
  int64_t skipped = 0;
  for (uint64_t random = 1; count > kFewVectors * L::kCount;) {
    random = random * 6364136223846793005u + 1442695040888963407u;
    const auto draw = [&](int shift) { return keys[(random >> shift & 0xfffff) * count >> 20]; };
    const Key a = draw(4), b = draw(24), c = draw(44);
    const Key least = a < b ? a : b, most = a < b ? b : a, capped = c < most ? c : most;
    const Key pivot = capped < least ? least : capped;

    // Writing over `keys` is safe, because neither side can overtake the reading.
    Key *lower_end = lower, *upper_end = upper;
    for_each_vector(keys, count, pivot, [&](auto vector) {
      lower_end = L::append(lower_end, vector, L::less(vector, L::all(pivot)));
      upper_end = L::append(upper_end, vector, L::less(L::all(pivot), vector));
    });
    const int64_t below = lower_end - lower, up_to = count - (upper_end - upper);
    if (static_cast<uint64_t>(rank - below) < static_cast<uint64_t>(up_to - below)) {
      return {pivot, skipped + below};
    }
    const int64_t goes_up = -int64_t{rank >= up_to};  // a mask, as a branch would be a coin toss
    const Key* const sides[] = {lower, upper};
    keys = sides[-goes_up];
    count = below + ((count - up_to - below) & goes_up);
    skipped += up_to & goes_up;
    rank -= up_to & goes_up;
  }
  const RankedKey<Key> found = rank_by_counting<kFewVectors>(keys, count, rank);
  return {found.key, skipped + found.less};
}

template <class Key>
struct Bracket {
  Key low, high;
};

// Two keys between which `rank` mostly lies, with about a third of all keys.
template <class Key>
Bracket<Key> guess_bracket(const Key* keys, int64_t count, int64_t rank) {
  constexpr int kSamples = 32, kReach = 5;
  Key samples[kSamples], places[kSamples], sorted[kSamples];
  const int64_t step = count / kSamples;
  for (uint32_t i = 0; i < kSamples; ++i) {
    samples[i] = keys[i * step + ((i + 1) * 0x9e3779b1u * step >> 32)];
  }
  ranks(samples, kSamples, places);
  for (int i = 0; i < kSamples; ++i) sorted[places[i]] = samples[i];
  const int middle = rank * kSamples / count;
  return {middle < kReach ? ~kGreatest<Key> : sorted[middle - kReach],
          middle + kReach < kSamples ? sorted[middle + kReach] : kGreatest<Key>};
}

// Sifting drops keys faster than quickselect does, while they are enough to repay a sample.
template <class Key>
RankedKey<Key> find_rank(const Key* keys, int64_t count, int64_t rank, Key* spare, Key* other) {
  constexpr int kMany = 768;
  int64_t skipped = 0;
  while (count >= kMany) {
    const auto [low, high] = guess_bracket(keys, count, rank - skipped);
    Key* const inside = keys == spare ? other : spare;
    BracketCounts counts{skipped, skipped, skipped, skipped};
    const int64_t kept = sift(keys, count, low, high, counts, inside) - inside;
    if (rank < counts.below_low || rank >= counts.up_to_high) break;
    if (rank < counts.up_to_low) return {low, counts.below_low};
    if (rank >= counts.below_high) return {high, counts.below_high};
    keys = inside, count = kept, skipped = counts.up_to_low;
  }
  const RankedKey<Key> found = quickselect(keys, count, rank - skipped, spare, other);
  return {found.key, skipped + found.less};
}

template <class Key>
Key least_above(const Key* keys, int count, Key bound) {
  // Subtracting wraps the keys up to `bound` round to the top.
  using Unsigned = std::make_unsigned_t<Key>;
  const Unsigned origin = static_cast<Unsigned>(bound) + 1;
  Unsigned least = kGreatest<Key> - origin;
  for (int i = 0; i < count; ++i) least = keys[i] - origin < least ? keys[i] - origin : least;
  return bound == kGreatest<Key> ? bound : least + origin;
}

template <class Key>
int positions(const Key* keys, int count, Key low, Key high, Key* found) {
  using L = Lanes<Key>;
  using Unsigned = std::make_unsigned_t<Key>;
  using Words = Vectors<Unsigned>;
  // Subtracting wraps the keys in the range round to the least, so one comparison finds them.
  const Unsigned origin = static_cast<Unsigned>(low) + kGreatest<Key> + 1;
  const auto last = L::all(high - origin);
  Key* end = found;
  const auto note = [&](int at, unsigned used) {
    const auto shifted = typename L::Vector(typename Words::Vector(L::load(keys + at)) - origin);
    end = L::append(end, L::rising() + at, used & ~L::less(last, shifted));
  };
  int at = 0;
  for (; at + L::kCount < count; at += L::kCount) note(at, L::first(L::kCount));
  note(at, L::first(count - at));
  return end - found;
}

template <class Key>
constexpr KeyKernels<Key> kKernels = {to_keys<Key>,          find_rank<Key>,   ranks<Key>,
                                      ranks_in_columns<Key>, least_above<Key>, sift<Key>,
                                      positions<Key>};

}  // namespace

template <>
KeyKernels<int32_t> key_kernels_for<int32_t, InstructionSet::INSTRUCTION_SET>() {
  return kKernels<int32_t>;
}

template <>
KeyKernels<int64_t> key_kernels_for<int64_t, InstructionSet::INSTRUCTION_SET>() {
  return kKernels<int64_t>;
}

}  // namespace jax_prune::cpu
