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

// Calls `visit(position, keys, mask of the lanes in use)` for each vector.
template <class Key, class Visitor>
void for_each_vector(const Key* keys, int64_t count, Visitor visit) {
  using L = Lanes<Key>;
  int64_t at = 0;
  for (; at + L::kCount < count; at += L::kCount)
    visit(at, L::load(keys + at), L::first(L::kCount));
  visit(at, L::load(keys + at), L::first(count - at));
}

// Counts for each of a few keys how many are less, which takes no branch that depends on them.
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

// Quickselect. Keys equal to the pivot are counted and dropped, so ties only make it faster.
template <class Key>
RankedKey<Key> find_rank(const Key* keys, int64_t count, int64_t rank, Key* lower, Key* upper) {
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
    for_each_vector(keys, count, [&](int64_t, auto vector, unsigned used) {
      lower_end = L::append(lower_end, vector, L::less(vector, L::all(pivot)) & used);
      upper_end = L::append(upper_end, vector, L::less(L::all(pivot), vector) & used);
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
Key least_above(const Key* keys, int count, Key bound) {
  // Subtracting wraps the keys up to `bound` round to the top.
  using Unsigned = std::make_unsigned_t<Key>;
  const Unsigned origin = static_cast<Unsigned>(bound) + 1;
  Unsigned least = kGreatest<Key> - origin;
  for (int i = 0; i < count; ++i) least = keys[i] - origin < least ? keys[i] - origin : least;
  return bound == kGreatest<Key> ? bound : least + origin;
}

template <class Key>
Key* sift(const Key* keys, int64_t count, Key low, Key high, BracketCounts& counts, Key* inside) {
  using L = Lanes<Key>;
  BracketCounts sums = counts;
  for_each_vector(keys, count, [&](int64_t, auto vector, unsigned used) {
    const unsigned above_low = L::less(L::all(low), vector) & used;
    const unsigned below_high = L::less(vector, L::all(high)) & used;
    sums.below_low += L::count(L::less(vector, L::all(low)) & used);
    sums.up_to_low += L::count(used ^ above_low);
    sums.below_high += L::count(below_high);
    sums.up_to_high += L::count(~L::less(L::all(high), vector) & used);
    inside = L::append(inside, vector, above_low & below_high);
  });
  counts = sums;
  return inside;
}

template <class Key>
int positions(const Key* keys, int count, Key low, Key high, Key* found) {
  using L = Lanes<Key>;
  Key* end = found;
  for_each_vector(keys, count, [&](Key at, auto vector, unsigned used) {
    const unsigned outside = L::less(vector, L::all(low)) | L::less(L::all(high), vector);
    end = L::append(end, L::rising() + at, used & ~outside);
  });
  return end - found;
}

template <class Key>
constexpr KeyKernels<Key> kKernels = {to_keys<Key>,     find_rank<Key>, ranks<Key>,
                                      least_above<Key>, sift<Key>,      positions<Key>};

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
