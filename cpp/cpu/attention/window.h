// The walk over one window of a pattern, in blocks. Every pass takes it.
#pragma once

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "cpu/attention/bitmap.h"
#include "cpu/attention/block.h"

namespace jax_prune::cpu {

// A pass over the pattern, or over its transpose.
struct Pass {
  // The tensors behind one kind of features. Owners may be absent, and sums may not be wanted.
  struct Operands {
    Tensor owners, partners, sums;
  };

  const Attention& attention;
  const Pattern& pattern;
  bool is_transposed;
  Groups groups;  // the examples that add to the same sums
  Operands scoring, mixing;

  uint32_t owners() const { return pattern.indptr.size[0] - 1; }

  uint32_t windows() const {
    return pattern.tile_ends ? pattern.windows() : ceil_div(owners(), kTileSide);
  }

  Span rows_of(uint32_t window) const {
    if (pattern.tile_ends) return pattern.rows_of(window);
    return Span::within(window * kTileSide, (window + 1) * kTileSide, owners());
  }
};

inline Tokens tokens_of(const Tensor& tensor, int64_t example) {
  if (!tensor) return {};
  const int dim = tensor.size[1];
  return {static_cast<char*>(tensor.data) + tensor.batch(example) * tensor.itemsize,
          tensor.stride[0] * tensor.itemsize, dim, dim * tensor.itemsize, tensor.dtype};
}

// One thread's memory, which serves one window after the other. Padded partners are left out, and
// the cells of padded owners are hidden, so NaN in them reaches nothing.
template <class S>
class Window {
 public:
  const BlockKernels<S> kernels =
      for_instruction_set([](auto set) { return block_kernels_for<S, set()>(); });
  Block<S> block = {};
  Span rows = {};
  // The token of each of the block's partners and, in a list, its entry of the pattern.
  uint32_t partners[kTileSide], entries[kTileSide];

  explicit Window(const Pass& pass) : pass_(pass) {
    block.scale = pass.attention.scale * kLog2E;
    for (Side& side : sides_) allocate(side);
  }

  // Begins a window, with sums of zero.
  void open(uint32_t window) {
    window_ = window;
    rows = pass_.rows_of(window);
    paired_ = 0;
    for (const Side& side : sides_) {
      if (side.features.sums) std::fill_n(side.features.sums, rows.size() * side.features.width, 0);
    }
  }

  // Calls `use()` for each block of the pairs that the masks allow in one example.
  template <class Use>
  void walk(int64_t example, Use use) {
    const Pattern& pattern = pass_.pattern;
    block.is_tile =
        pattern.tile_ends && pattern.takes_tiles(examples_, example, window_, tile_cost());
    for (Side& side : sides_) {
      side.partners = tokens_of(side.operands.partners, example);
      if (!side.operands.owners) continue;
      load(side.operands.owners, example, side.features.owners, side.features.width);
      if (block.is_tile) kernels.transpose(side.features, rows.size());
    }
    const auto flush = [&](int count) {
      complete_block(count);
      use();
    };
    pass_.is_transposed ? walk_pairs<true>(example, flush) : walk_pairs<false>(example, flush);
  }

  // The dot product of each owner of `mixing` with the same token of `others`.
  void dot_own_tokens(const Tensor& others, int64_t example, S* results) {
    Features<S>& features = block.mixing;
    load(pass_.mixing.owners, example, features.owners, features.width);
    load(others, example, features.copies, features.width);
    for (int i = 0; i < kTileSide; ++i) features.partners[i] = features.copies + i * features.width;
    block.is_tile = false;
    give_each_owner_a_lane();
    kernels.dots(block, features, block.weights);
    std::copy_n(block.weights, rows.size(), results);
  }

  // Writes an owner's sums. A tile's zero weights do not stop NaN, but without a pair it has zeros.
  void store(const Features<S>& features, int owner, S factor, const Tokens& to) const {
    S* sums = features.sums + owner * features.width;
    if (!(paired_ >> owner & 1)) std::fill_n(sums, features.width, 0);
    kernels.store(sums, factor, to, rows.begin + owner);
  }

 private:
  struct Side {
    const Pass::Operands& operands;
    Features<S>& features;
    Tokens partners = {};
    std::vector<S> memory = {};
  };

  static constexpr int kCacheLine = 64;

  // A tile's cost falls with its lanes.
  int tile_cost() const {
    return kernels.tile_cost * round_up(rows.size(), kLaneMultiple) / kTileSide;
  }

  void allocate(Side& side) {
    Features<S>& features = side.features;
    features.width = round_up(tokens_of(side.operands.partners, 0).dim, kernels.width_multiple);
    const int size = kTileSide * features.width;
    side.memory.resize(4 * size + kCacheLine / sizeof(S));
    const auto address = reinterpret_cast<uintptr_t>(side.memory.data());
    features.owners = side.memory.data() + -address % kCacheLine / sizeof(S);
    features.transposed = features.owners + size;
    features.copies = features.transposed + size;
    features.sums = side.operands.sums ? features.copies + size : nullptr;
    std::fill_n(features.partners, kTileSide, features.copies);  // unused lanes are read too
  }

  void load(const Tensor& tensor, int64_t example, S* to, int width) const {
    uint32_t own[kTileSide];
    for (int i = 0; i < kTileSide; ++i) own[i] = rows.begin + i;
    kernels.gather(tokens_of(tensor, example), own, rows.size(), to, width);
  }

  static void prefetch(const Tokens& tokens, uint32_t token) {
    const char* first = tokens.data + token * tokens.stride;
    for (int byte = 0; byte < tokens.bytes; byte += kCacheLine) __builtin_prefetch(first + byte);
  }

  template <bool kTransposed, class Flush>
  void walk_pairs(int64_t example, Flush flush) {
    const Pattern& pattern = pass_.pattern;
    const Masks masks(pass_.attention, example);
    const auto exists = [&](bool is_key, uint32_t token) {
      return is_key ? masks.has_key(token) : masks.has_query(token);
    };
    const auto reaches = [&](uint32_t row, uint32_t partner) {
      return kTransposed ? masks.reaches(partner, row) : masks.reaches(row, partner);
    };
    const auto has_pair = [&](uint32_t row, uint32_t partner) {
      return kTransposed ? masks.has_pair(partner, row) : masks.has_pair(row, partner);
    };
    int count = 0;
    const auto add = [&](uint32_t partner) {
      for (const Side& side : sides_) prefetch(side.partners, partner);
      partners[count++] = partner;
      if (count == kTileSide) flush(std::exchange(count, 0));
    };
    uint64_t present = 0;
    for (uint32_t owner = 0; owner < rows.size(); ++owner) {
      present |= uint64_t{exists(kTransposed, rows.begin + owner)} << owner;
    }

    if (block.is_tile) {
      const Span tiles = pattern.tiles_of(example, window_);
      for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
        const uint32_t* tokens = pattern.tile_indices.example<uint32_t>(example) + tile * kTileSide;
        const auto columns =
            columns_of(pattern.tile_bitmaps.example<uint32_t>(example) + tile * kBitmapWords);
        for (int column = 0; column < kTileSide; ++column) {
          const uint32_t partner = tokens[column];
          if (!exists(!kTransposed, partner)) continue;
          const int ends_reached = reaches(rows.begin, partner) + reaches(rows.end - 1, partner);
          uint64_t visible = ends_reached ? columns[column] & present : 0;
          if (ends_reached == 1 || pass_.attention.mask) {
            for (uint64_t rest = visible; rest; rest &= rest - 1) {
              const int owner = std::countr_zero(rest);
              visible ^= uint64_t{!has_pair(rows.begin + owner, partner)} << owner;
            }
          }
          if (!visible) continue;
          paired_ |= block.visible[count] = visible;
          add(partner);
        }
      }
    } else {
      const uint32_t* indices = pattern.indices.example<uint32_t>(example);
      for (; present; present &= present - 1) {
        const uint32_t owner = std::countr_zero(present), row = rows.begin + owner;
        const Span own = pattern.entries_of(example, {row, row + 1});
        for (uint32_t entry = own.begin; entry < own.end; ++entry) {
          const uint32_t partner = indices[entry];
          if (!exists(!kTransposed, partner) || !has_pair(row, partner)) continue;
          block.owner_of[count] = owner;
          entries[count] = entry;
          add(partner);
        }
      }
    }
    if (count) flush(count);
  }

  void give_each_owner_a_lane() {
    for (int lane = 0; lane < kTileSide; ++lane)
      block.owner_of[lane] = block.run_starts[lane] = lane;
    block.runs = block.run_starts[rows.size()] = rows.size();
  }

  void find_runs(int pairs) {
    int runs = 0;
    for (int lane = 0, last = -1; lane < pairs; ++lane) {
      block.run_starts[runs] = lane;
      runs += std::exchange(last, block.owner_of[lane]) != block.owner_of[lane];
    }
    block.run_starts[block.runs = runs] = pairs;
    for (int run = 0; run < runs; ++run)
      paired_ |= uint64_t{1} << block.owner_of[block.run_starts[run]];
  }

  void complete_block(int count) {
    if (block.is_tile) {
      give_each_owner_a_lane();
    } else {
      find_runs(count);
      block.visible[0] = ~uint64_t{0} >> (kTileSide - count);
    }
    block.lines = block.is_tile ? count : 1;
    block.lanes = round_up(block.run_starts[block.runs], kLaneMultiple);
    for (const Side& side : sides_) {
      Features<S>& features = side.features;
      const Tokens tokens = side.partners;
      // A tile reads its partners many times, and in a buffer they may share few sets of the cache.
      const bool in_place = !block.is_tile && tokens.bytes == features.width * int{sizeof(S)};
      if (!in_place) kernels.gather(tokens, partners, count, features.copies, features.width);
      for (int i = 0; i < count; ++i) {
        features.partners[i] =
            in_place ? reinterpret_cast<const S*>(tokens.data + partners[i] * tokens.stride)
                     : features.copies + i * features.width;
      }
    }
  }

  const Pass& pass_;
  const Groups examples_ = Groups::singles(pass_.attention.examples);
  Side sides_[2] = {{pass_.scoring, block.scoring}, {pass_.mixing, block.mixing}};
  uint32_t window_ = 0;
  uint64_t paired_ = 0;  // the owners that have had a pair
};

}  // namespace jax_prune::cpu
