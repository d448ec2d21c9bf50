"""Row copies and their gradients, from the source of each row."""

import jax
import numpy as np

ZEROS, INVALID = -1, -2  # sources that are no row


def with_gradient(copy, x):
    """The cotangent is the result, so that a NaN in it must be dropped with its invalid row."""
    rows, pull, others = jax.vjp(copy, x, has_aux=True)
    return {"rows": rows, "gradient": pull(rows)[0], **others}


def draw_rows(rng, *shape):
    """Whole numbers, whose sums are exact in any order, and no zero."""
    return rng.integers(1, 2**12, shape).astype(np.float32)


def expect(x, sources):
    """`with_gradient` for `x [rows, width]`. A source beyond `x` is invalid."""
    sources = np.asarray(sources)
    is_copied = (sources >= 0) & (sources < len(x))
    rows = np.full((*sources.shape, x.shape[1]), np.nan, x.dtype)
    rows[sources == ZEROS], rows[is_copied] = 0, x[sources[is_copied]]
    gradient = np.zeros_like(x)
    np.add.at(gradient, sources[is_copied], rows[is_copied])
    return {"rows": rows, "gradient": gradient}
