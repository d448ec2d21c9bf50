// The row copies on a CPU. `cuda/rows/rows.h` says what each does.
#pragma once

#include "common/rows.h"
#include "cpu/common/workers.h"

namespace jax_prune::cpu {

void take_rows(const RowCopy& copy, const Tensor& indices, const Workers& workers);
void place_rows(const RowCopy& copy, const Placing& placing, const Workers& workers);
void pack(const RowCopy& copy, const Packing& packing, const Workers& workers);
void unpack(const RowCopy& copy, const Packing& packing, const Workers& workers);
void rebuild_padding(const RowCopy& copy, const Rebuilding& rebuilding, const Workers& workers);

}  // namespace jax_prune::cpu
