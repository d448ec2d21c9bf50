"""Where a quantile lies among the sorted elements of a row."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_prune._core.batch import Arrays
from jax_prune._core.define import define


def position(q: Array, count: Array, dtype: np.dtype) -> Arrays:
    """The place below the quantile, from 0, and how far the quantile lies towards the next."""
    last = jnp.maximum(count, 1) - 1
    exact = q * last.astype(q.dtype)
    below = jnp.floor(exact)
    fraction = exact - below
    return {
        "below": jnp.minimum(below.astype(np.int32), last),
        "fraction": fraction.astype(dtype),
        "past_half": fraction > 0.5,
    }


def _portable(*, q_bits: Array, count: Array, dtype: np.dtype) -> Arrays:
    with jax.enable_x64(True):
        return position(lax.bitcast_convert_type(q_bits, np.float64), count, dtype)


# `position` in float64, whatever JAX's x64 mode. As a primitive it hides that dtype from
# transformations, which would narrow it. `q_bits` is a float64 as two uint32.
exact_position_op = define(
    "quantile_position",
    shapes=lambda *, dtype, **_: {
        "below": ShapeDtypeStruct((), np.int32),
        "fraction": ShapeDtypeStruct((), dtype),
        "past_half": ShapeDtypeStruct((), np.bool_),
    },
    portable=_portable,
)
