// The walk over one window of a pattern, in blocks. Every pass takes it.
#pragma once

#include <algorithm>
#include <bit>
#include <memory>
#include <numeric>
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

// One thread's memory, which serves one window after the other. Padded partners are left out, and
// the cells of padded owners are hidden, so NaN in them reaches nothing.
template <class S>
class Window {
 public:
  const BlockKernels<S> kernels =
      for_instruction_set([](auto set) { return block_kernels_for<S, set()>(); });
  Block<S> block = {};
  Span rows = {};
  uint32_t partners[kTileSide];  // the token of each of the block's partners

  explicit Window(const Pass& pass) : pass_(pass) {
    block.scale = pass.attention.scale * kLog2E;
    for (Side& side : sides_) allocate(side);
  }

  // Begins a window, with sums of zero.
  void open(uint32_t window) {
    window_ = window;
    rows = pass_.rows_of(window);
    paired_ = in_tiles_ = 0;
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
      side.owners = tokens_of(side.operands.owners, example);
      side.partners = tokens_of(side.operands.partners, example);
    }
    block.runs = 0;
    indices_ = pattern.indices.example<uint32_t>(example);
    if (block.is_tile) {
      for (uint32_t row = rows.begin; row < rows.end; ++row) {
        unvisited_[row - rows.begin] = pattern.entries_of(example, {row, row + 1});
      }
      give_each_owner_a_run();
      for (Side& side : sides_) {
        if (!side.operands.owners) continue;
        find_owners(side);
        kernels.transpose(side.features, block.runs);
      }
    }
    const auto flush = [&](int count) {
      block.is_tile ? complete_tile(count) : complete_list(count);
      use();
      if (!block.is_tile) block.runs = 0;
    };
    pass_.is_transposed ? walk_pairs<true>(example, flush) : walk_pairs<false>(example, flush);
  }

  // Calls `visit_pair(entry of the pattern, cell)` for the block's pairs, and after those of a run
  // `visit_run(owner, the entries among which they lie)`. Every block of a walk needs it, or none.
  void for_each_pair(auto visit_pair, auto visit_run) {
    if (block.is_tile) {
      line_of_.resize(pass_.scoring.partners.size[0]);
      for (int line = 0; line < block.lines; ++line) line_of_[partners[line]] = line;
    }
    for (int run = 0; run < block.runs; ++run) {
      const Span entries =
          block.is_tile ? visit_lane(run, visit_pair) : visit_list(run, visit_pair);
      visit_run(block.owner_of_run[run], entries);
    }
  }

  // Adds the dot product of each owner of `mixing` with the same token of `others`.
  void add_own_dots(const Tensor& others, int64_t example, S* results) {
    Side& side = sides_[1];
    side.owners = tokens_of(side.operands.owners, example);
    side.partners = tokens_of(others, example);
    block.is_tile = false;
    give_each_owner_a_run();
    std::iota(partners, partners + kTileSide, rows.begin);
    find_owners(side);
    find_partners(side, rows.size());
    kernels.dots(block, side.features, block.weights);
    for (uint32_t i = 0; i < rows.size(); ++i) results[i] += block.weights[i];
  }

  // Writes the owners' sums times their factors. Zero weights in a tile do not stop NaN, so the
  // sums of an owner without pairs are cleared again.
  void store(const Features<S>& features, const S* factors, const Tokens& to) const {
    for (uint64_t rest = in_tiles_ & ~paired_; rest; rest &= rest - 1) {
      std::fill_n(features.sums + std::countr_zero(rest) * features.width, features.width, 0);
    }
    kernels.store(features.sums, features.width, factors, to, rows);
  }

  // Writes what `store` has lost by rounding.
  void store_remainders(const Features<S>& features, const S* factors, const Tokens& stored,
                        const Tokens& to) const {
    const S* sums = features.sums;
    for (uint32_t row = rows.begin; row < rows.end; ++row, ++factors, sums += features.width) {
      alignas(64) S rest[kMaxHeadSize];
      kernels.gather(stored, &row, 1, rest, features.width);
      for (int i = 0; i < features.width; ++i) rest[i] = sums[i] * *factors - rest[i];
      const S one = 1;
      kernels.store(rest, 0, &one, to, {row, row + 1});
    }
  }

  int used_lanes() const { return block.run_starts[block.runs]; }

  int owner_of(int lane) const { return block.owner_of_run[block.run_of_lane[lane]]; }

 private:
  struct Side {
    const Pass::Operands& operands;
    Features<S>& features;
    Tokens owners = {}, partners = {};
    std::unique_ptr<S[]> memory = {};
    S *owner_copies = nullptr, *partner_copies = nullptr;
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
    side.memory.reset(new S[4 * size + kCacheLine / sizeof(S)]);
    const auto address = reinterpret_cast<uintptr_t>(side.memory.get());
    side.owner_copies = side.memory.get() + -address % kCacheLine / sizeof(S);
    side.partner_copies = side.owner_copies + size;
    features.transposed = side.partner_copies + size;
    features.sums = side.operands.sums ? features.transposed + size : nullptr;
    // Unused lanes are read too.
    std::fill_n(features.owners, kTileSide, side.owner_copies);
    std::fill_n(features.partners, kTileSide, side.partner_copies);
  }

  // Points to the `chosen` tokens as rows of `width`, which are copies where they must be.
  void find(const Tokens& tokens, const uint32_t* chosen, int count, int width, bool must_copy,
            S* copies, const S** found) const {
    must_copy |= tokens.bytes != width * int{sizeof(S)};
    if (must_copy) kernels.gather(tokens, chosen, count, copies, width);
    for (int i = 0; i < count; ++i) {
      found[i] = must_copy ? copies + i * width
                           : reinterpret_cast<const S*>(tokens.data + chosen[i] * tokens.stride);
    }
  }

  void find_owners(Side& side) const {
    uint32_t chosen[kTileSide];
    for (int run = 0; run < block.runs; ++run) chosen[run] = rows.begin + block.owner_of_run[run];
    find(side.owners, chosen, block.runs, side.features.width, false, side.owner_copies,
         side.features.owners);
  }

  void find_partners(Side& side, int count) const {
    find(side.partners, partners, count, side.features.width, block.is_tile, side.partner_copies,
         side.features.partners);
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
      in_tiles_ = ~uint64_t{0} >> (kTileSide - rows.size());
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
      for (; present; present &= present - 1) {
        const uint32_t owner = std::countr_zero(present), row = rows.begin + owner;
        const Span own = pattern.entries_of(example, {row, row + 1});
        bool has_run = false;
        for (uint32_t entry = own.begin; entry < own.end; ++entry) {
          const uint32_t partner = indices_[entry];
          if (!exists(!kTransposed, partner) || !has_pair(row, partner)) continue;
          if (!std::exchange(has_run, true) || count == 0) begin_run(owner, count);
          block.run_of_lane[count] = block.runs - 1;
          entries_[count] = entry;
          add(partner);
        }
      }
    }
    if (count) flush(count);
  }

  Span visit_list(int run, auto visit) const {
    const int begin = block.run_starts[run], end = block.run_starts[run + 1];
    for (int lane = begin; lane < end; ++lane) visit(entries_[lane], lane);
    return {entries_[begin], entries_[end - 1] + 1};
  }

  // A partner that the masks drop has no line, so `line_of_` is out of date for it.
  Span visit_lane(int owner, auto visit) {
    const auto [begin, end] = unvisited_[owner];
    const uint32_t lines = block.lines, last = partners[lines - 1];
    uint32_t entry = begin;
    for (; entry < end && indices_[entry] <= last; ++entry) {
      const uint32_t line = line_of_[indices_[entry]];
      if (line < lines && partners[line] == indices_[entry] && block.visible[line] >> owner & 1) {
        visit(entry, line * kTileSide + owner);
      }
    }
    unvisited_[owner].begin = entry;
    return {begin, entry};
  }

  void begin_run(int owner, int lane) {
    block.owner_of_run[block.runs] = owner;
    block.run_starts[block.runs++] = lane;
    paired_ |= uint64_t{1} << owner;
  }

  void end_runs(int lanes) {
    block.run_starts[block.runs] = lanes;
    block.lanes = round_up(lanes, kLaneMultiple);
  }

  void give_each_owner_a_run() {
    for (int i = 0; i < kTileSide; ++i) {
      block.run_of_lane[i] = block.owner_of_run[i] = block.run_starts[i] = i;
    }
    block.runs = rows.size();
    end_runs(block.runs);
  }

  void complete_tile(int count) {
    block.lines = count;
    for (Side& side : sides_) find_partners(side, count);
  }

  void complete_list(int count) {
    end_runs(count);
    block.lines = 1;
    block.visible[0] = ~uint64_t{0} >> (kTileSide - count);
    for (Side& side : sides_) {
      if (side.operands.owners) find_owners(side);
      find_partners(side, count);
    }
  }

  const Pass& pass_;
  const Groups examples_ = Groups::singles(pass_.attention.examples);
  Side sides_[2] = {{pass_.scoring, block.scoring}, {pass_.mixing, block.mixing}};
  uint32_t window_ = 0;
  const uint32_t* indices_ = nullptr;
  uint32_t entries_[kTileSide];         // in a list, of each lane
  Span unvisited_[kTileSide];           // in tiles, each owner's entries that later blocks hold
  std::vector<uint8_t> line_of_;        // in a tile, of each partner
  uint64_t paired_ = 0, in_tiles_ = 0;  // the owners that have had a pair, and a lane in a tile
};

}  // namespace jax_prune::cpu
