"""Where a quantile lies among the sorted elements of a row."""

from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_prune._core.batch import Arrays
from jax_prune._core.define import define


def position(q: Any, count: Any, dtype: np.dtype) -> Arrays:
    """The rank at or below the quantile, and how far the quantile lies towards the next.

    It takes NumPy arrays as well as JAX's. A `q` outside [0, 1] gets the invalid rank 0.
    """
    xp = q.__array_namespace__()
    last = xp.maximum(count, 1) - 1
    exact = q * last.astype(q.dtype)
    below = xp.floor(exact)
    # float32 rounds a long row's last place either way.
    place = xp.where(q == 1, last, xp.minimum(below.astype(np.int32), last))
    return {
        "ranks": xp.where((q >= 0) & (q <= 1), place + 1, 0),
        "fraction": (exact - below).astype(dtype),
        "past_half": exact - below > 0.5,
    }


def _portable(*, q_bits: Array, count: Array, dtype: np.dtype) -> Arrays:
    with jax.enable_x64(True):
        return position(lax.bitcast_convert_type(q_bits, np.float64), count, dtype)


# `position` in float64, whatever JAX's x64 mode. As a primitive it hides that dtype from
# transformations, which would narrow it. `q_bits` is a float64 as two uint32.
exact_position_op = define(
    "quantile_position",
    shapes=lambda *, dtype, **_: {
        "ranks": ShapeDtypeStruct((), np.int32),
        "fraction": ShapeDtypeStruct((), dtype),
        "past_half": ShapeDtypeStruct((), np.bool_),
    },
    portable=_portable,
)
