// How each copy finds its sources.
#include "cpu/rows/rows.h"

#include <utility>

#include "common/slots.h"
#include "cpu/rows/copy.h"

namespace jax_prune::cpu {
namespace {

using Sources = std::span<int32_t>;

// One example's indices, which may have those of other examples between them.
auto indices_of(const Tensor& tensor, int64_t example) {
  return [first = tensor.example<int32_t>(example),
          stride = tensor.stride[0]](int64_t i) -> int32_t& { return first[i * stride]; };
}

// Lists the sources of `slots` that lie end to end, and calls `report(slot, rows before it)` for
// each and for the end.
template <class RunOf, class Report>
void list_runs(int64_t slots, RunOf run_of, uint32_t length, Sources sources, Report report) {
  Rows start = {};
  for (int64_t slot = 0; slot < slots; ++slot) {
    report(slot, start.to);
    const Run run = run_of(slot);
    const Rows next = start + run.extent;
    for (uint32_t row = start.to, end = std::min<uint64_t>(next.to, sources.size()); row < end;
         ++row) {
      sources[row] = run.source(row - start.to, start.from, length);
    }
    start = next;
  }
  report(slots, start.to);
  std::ranges::fill(sources.subspan(std::min<uint64_t>(start.to, sources.size())), kFilled);
}

Run run_of_sequence(const Packing& p, const int32_t* lengths, int64_t slot) {
  return Sequence{lengths[slot], static_cast<uint32_t>(p.seq)}.run();
}

template <class Report>
void list_masked(const Packing& p, const uint8_t* mask, Sources sources, Report report) {
  uint64_t row = 0;
  for (int64_t sequence = 0, place = 0; sequence < p.batch; ++sequence) {
    report(sequence, row);
    for (const int64_t end = place + p.seq; place < end; ++place) {
      if (row < sources.size()) sources[row] = place;  // until a token takes the row
      row += mask[place];
    }
  }
  report(p.batch, row);
  std::ranges::fill(sources.subspan(std::min<uint64_t>(row, sources.size())), kFilled);
}

void label(const Packing& p, int64_t example, Sources sources) {
  const uint32_t* offsets = p.offsets.example<uint32_t>(example);
  int32_t* segments = p.segment_ids.example<int32_t>(example);
  int32_t* positions = p.positions.example<int32_t>(example);
  const Divisor by_seq(p.seq);
  for (uint32_t row = 0; row < sources.size(); ++row) {
    const int32_t source = sources[row];
    const bool is_token = source >= 0 && source != kFilled;
    segments[row] = is_token ? source / by_seq : label_without_token(source);
    positions[row] = is_token ? row - offsets[segments[row]] : segments[row];
  }
}

}  // namespace

void take_rows(const RowCopy& copy, const Tensor& indices, const Workers& workers) {
  copy_rows(copy, workers, [&](int64_t example, Sources sources) {
    const auto index = indices_of(indices, example);
    for (size_t row = 0; row < sources.size(); ++row) sources[row] = index(row);
  });
}

void place_rows(const RowCopy& copy, const Placing& p, const Workers& workers) {
  const int32_t count = p.indices.size[0];
  copy_rows(copy, workers, [&](int64_t example, Sources sources) {
    const auto index = indices_of(p.indices, example), place = indices_of(p.places, example);
    std::ranges::fill(sources, count);
    bool is_bad = false;
    for (int32_t source = 0; source < count; ++source) {
      const uint32_t row = index(source);
      is_bad |=
          row < sources.size() ? std::exchange(sources[row], source) != count : row > INT32_MAX;
    }
    if (is_bad && p.checks) std::ranges::fill(sources, kInvalid);
    for (size_t row = 0; row < sources.size(); ++row) place(row) = sources[row];
    if (!p.checks) return;
    const auto target = indices_of(p.targets, example);
    for (int32_t source = 0; source < count; ++source)
      target(source) = is_bad ? kInvalid : index(source);
  });
}

void pack(const RowCopy& copy, const Packing& p, const Workers& workers) {
  copy_rows(copy, workers, [&](int64_t example, Sources sources) {
    const auto report = [offsets = p.offsets.example<uint32_t>(example)](int64_t sequence,
                                                                         uint32_t rows) {
      if (offsets) offsets[sequence] = rows;
    };
    if (p.mask) {
      list_masked(p, p.mask.example<uint8_t>(example), sources, report);
    } else {
      const int32_t* lengths = p.lengths.example<int32_t>(example);
      const auto run_of = [&](int64_t slot) { return run_of_sequence(p, lengths, slot); };
      list_runs(p.batch, run_of, copy.x.size[0], sources, report);
    }
    if (p.offsets) label(p, example, sources);
  });
}

void unpack(const RowCopy& copy, const Packing& p, const Workers& workers) {
  const uint32_t length = copy.x.size[0];
  copy_rows(copy, workers, [&](int64_t example, Sources sources) {
    if (p.mask) {
      const uint8_t* mask = p.mask.example<uint8_t>(example);
      for (uint32_t place = 0, row = 0; place < sources.size(); row += mask[place++]) {
        sources[place] = mask[place] ? within(row, length) : kFilled;
      }
    } else {
      const int32_t* lengths = p.lengths.example<int32_t>(example);
      const auto run_of = [&](int64_t slot) {
        return run_of_sequence(p, lengths, slot).transposed();
      };
      list_runs(p.batch, run_of, length, sources, [](int64_t, uint32_t) {});
    }
  });
}

void rebuild_padding(const RowCopy& copy, const Rebuilding& p, const Workers& workers) {
  copy_rows(copy, workers, [&](int64_t example, Sources sources) {
    const StepSlots slot_at(p.step, example, p.speculative);
    const auto run_of = [&](int64_t slot) {
      return p.transposed ? slot_at(slot).run().transposed() : slot_at(slot).run();
    };
    uint32_t& count = *p.count.example<uint32_t>(example);
    list_runs(p.step.lengths.size[0], run_of, copy.x.size[0], sources,
              [&](int64_t, uint32_t rows) { count = rows; });
  });
}

}  // namespace jax_prune::cpu
