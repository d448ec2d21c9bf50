// Reads the row copies, for the handlers of every platform.
#pragma once

#include "common/rows.h"
#include "ffi/call.h"

namespace jax_prune {

inline RowCopy read_row_copy(const Call& call) {
  RowCopy copy{call.examples()};
  copy.marker[0] = call.option<int64_t>("marker_low");
  copy.marker[1] = call.option<int64_t>("marker_high");
  copy.x = call.tensor("x", Element::any(), {Size(), Size()});
  copy.rows = call.tensor("rows", Element::of(copy.x), {Size(), copy.x.size[1]});
  copy.fill = call.optional("fill", Element::of(copy.x), {});
  return copy;
}

inline Packing read_packing(const Call& call, const Tensor& padded) {
  Packing p;
  p.lengths = call.optional("lengths", Element::int32(), {Size()});
  if (!p.lengths) p.mask = call.tensor("mask", Element::boolean(), {Size(), Size()});
  p.batch = (p.lengths ? p.lengths : p.mask).size[0];
  p.seq = p.lengths ? padded.size[0] / std::max<int64_t>(p.batch, 1) : p.mask.size[1];
  require(p.batch * p.seq == padded.size[0], "the padded rows must fill the batch");
  p.scratch = call.scratch();
  return p;
}

inline ServingStep read_serving_step(const Call& call) {
  const Tensor lengths = call.tensor("lengths", Element::int32(), {Size()});
  return {lengths, call.tensor("encoder_lengths", Element::int32(), {lengths.size[0]}),
          call.tensor("decoder_lengths", Element::int32(), {lengths.size[0]})};
}

inline Placing read_placing(const Call& call, const RowCopy& copy) {
  Placing p{call.option<bool>("checks")};
  p.indices = call.tensor("indices", Element::int32(), {copy.x.size[0]});
  p.places = call.tensor("places", Element::int32(), {copy.rows.size[0]});
  if (p.checks) p.targets = call.tensor("targets", Element::int32(), {copy.x.size[0]});
  p.scratch = call.scratch();
  return p;
}

inline Packing read_labelled_packing(const Call& call, const RowCopy& copy) {
  Packing p = read_packing(call, copy.x);
  p.offsets = call.optional("offsets", Element::int32(), {p.batch + 1});
  if (p.offsets) {
    p.segment_ids = call.tensor("segment_ids", Element::int32(), {copy.rows.size[0]});
    p.positions = call.tensor("positions", Element::int32(), {copy.rows.size[0]});
  }
  return p;
}

inline Rebuilding read_rebuilding(const Call& call) {
  Rebuilding p{call.option<bool>("speculative"), call.option<bool>("transposed")};
  p.step = read_serving_step(call);
  p.count = call.tensor("count", Element::int32(), {});
  p.scratch = call.scratch();
  return p;
}

}  // namespace jax_prune
