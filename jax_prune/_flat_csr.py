"""Paddle's flat CSR matrices as one block-diagonal pattern, whose blocks may differ in pairs."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_prune import _arguments as args
from jax_prune import _pairs, patterns
from jax_prune._core import sharding
from jax_prune._pattern_inputs import check_pointers
from jax_prune.patterns import SparsePattern


class FlatCsr(NamedTuple):
    crows: args.Input
    cols: args.Input


def read_flat_csr(crows: Any, cols: Any, matrices: int, seq: int) -> FlatCsr:
    crows, cols = args.integers("crows", crows), args.integers("cols", cols)
    args.check_ndim("cols", cols, "pairs")
    args.check_axis_size("query, with batch, heads and seq joined,", matrices * seq + 1)
    if crows.shape != (matrices * (seq + 1),):
        raise ValueError(
            f"crows must hold batch * heads * (seq + 1) = {matrices * (seq + 1)} pointers, "
            f"got shape {crows.shape}"
        )
    if not args.is_traced(crows):
        pointers = np.asarray(crows).reshape(matrices, seq + 1)
        check_pointers("crows", pointers, cols.shape[0])
        pairs = int(pointers[:, -1].sum(dtype=np.int64))
        if pairs > cols.shape[0]:
            raise ValueError(f"cols must hold the {pairs} pairs of crows, got {cols.shape[0]}")
        if not args.is_traced(cols):
            args.check_range("cols", np.asarray(cols)[:pairs], 0, seq - 1)
    return FlatCsr(crows, cols)


def plan_flat_csr(
    csr: FlatCsr, matrices: int, seq: int, mask: args.Input | None
) -> tuple[SparsePattern, Array]:
    """The pattern of the pairs that `mask [seq, seq]` leaves, and where they stood in `cols`."""
    return patterns.at_once_if_concrete(_plan, *csr, mask, matrices, seq)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _plan(
    crows: Array, cols: Array, mask: Array | None, matrices: int, seq: int
) -> tuple[SparsePattern, Array]:
    crows, cols, mask = sharding.alike((crows, cols, mask), ())
    pointers = args.to_int32(crows).reshape(matrices, seq + 1)
    pairs = pointers[:, -1]
    starts = jnp.cumsum(pairs, dtype=np.int32) - pairs
    indptr = jnp.pad((pointers[:, 1:] + starts[:, None]).ravel(), (1, 0))
    rows, cols, invalid_rows, _ = _pairs.of_csr(indptr, cols)
    # A matrix with bad pointers also leaves in doubt where the later ones begin.
    is_bad = (pointers[:, 0] != 0) | (pointers[:, 1:] < pointers[:, :-1]).any(1)
    invalid_rows |= jnp.repeat(jnp.cumsum(is_bad) > 0, seq)
    row_in_block = rows % max(seq, 1)
    allowed = (cols >= 0) & (cols < seq)
    if mask is not None and seq:
        allowed &= mask.astype(bool).at[row_in_block, cols].get(mode="clip")
    columns = rows - row_in_block + cols
    return patterns.pattern_of_pairs(
        _pairs.Pairs(rows, columns, invalid_rows, allowed), matrices * seq, max(matrices, 1)
    )
