#pragma once

#include "common/selection.h"
#include "cpu/common/workers.h"

namespace jax_prune::cpu {

void select(const Selection& selection, const Workers& workers);

}  // namespace jax_prune::cpu
