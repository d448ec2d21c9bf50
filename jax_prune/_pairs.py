"""Lists the pairs of each kind of pattern, in any order and with repeats, for planning."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_prune import _arguments as args
from jax_prune._core import sharding
from jax_prune._ops.plan_pattern import csr_rows_op, join_pairs_op, mask_pairs_op


class Pairs(NamedTuple):
    """A pair outside the pattern's shape is padding. Leading axes broadcast."""

    rows: Array  # [..., capacity]
    columns: Array  # [..., capacity]
    invalid_rows: Array  # [..., queries]; they give NaN in attention
    where: Array | None = None  # [..., capacity]


def of_csr(indptr: Array, indices: Array) -> Pairs:
    indptr = args.to_int32(indptr)
    found = csr_rows_op({"indptr": indptr}, batch_ndim=indptr.ndim - 1, capacity=indices.shape[-1])
    return Pairs(found["rows"], args.to_int32(indices), found["invalid_rows"])


def of_broadcast_csr(indptr: Array, indices: Array, *leading: int) -> Pairs:
    return of_csr(jnp.broadcast_to(indptr, (*leading, indptr.shape[-1])), indices)


def of_edges(rows: Array, columns: Array, where: Array | None, queries: int) -> Pairs:
    where = None if where is None else where.astype(bool)
    return Pairs(args.to_int32(rows), args.to_int32(columns), jnp.zeros(queries, bool), where)


def of_blocks(mask: Array, size: int, block: tuple[int, int], queries: int) -> Pairs:
    """The pairs of the first `size` blocks that `mask` has."""
    found = mask_pairs_op({"mask": mask.astype(bool)}, batch_ndim=mask.ndim - 2, size=size)
    cells = jnp.indices(block, np.int32).reshape(2, -1)

    def expand(blocks: Array, axis: int) -> Array:
        tokens = blocks[..., None] * block[axis] + args.with_ndim(cells[axis], blocks.ndim + 1)
        return tokens.reshape(*blocks.shape[:-1], size * cells.shape[1])

    invalid_rows = jnp.repeat(found["invalid_rows"], block[0], -1)[..., :queries]
    return Pairs(expand(found["rows"], 0), expand(found["columns"], 1), invalid_rows)


def of_window(global_tokens: Array, length: int, left: int, right: int) -> Pairs:
    tokens = jnp.arange(length, dtype=np.int32)
    offsets = jnp.arange(-left, max(right + 1, -left), dtype=np.int32)
    chosen = args.to_int32(sharding.whole(global_tokens, 0))[:, None]
    parts = [
        jnp.broadcast_arrays(*part)
        for part in (
            (tokens[:, None], tokens[:, None] + offsets[None]),
            (chosen, tokens[None]),
            (tokens[None], chosen),
        )
    ]
    rows, columns = (jnp.concatenate([part[axis].ravel() for part in parts]) for axis in (0, 1))
    return Pairs(rows, columns, jnp.zeros(length, bool))


def of_trimmed(indptr: Array, indices: Array, invalid_rows: Array, capacity: int) -> Pairs:
    """From the arrays of a pattern, whose entries from `capacity` on are all padding."""
    return Pairs(*of_csr(indptr, indices[..., :capacity])[:2], invalid_rows)


def of_union(*csr: tuple[Array, Array, Array]) -> Pairs:
    """From the pointers, columns and invalid rows of patterns with as many leading axes."""
    ndim = max(indptr.ndim for indptr, _, _ in csr)
    listed = [Pairs(*of_csr(indptr, indices)[:2], invalid) for indptr, indices, invalid in csr]
    first, *others = jax.tree.map(lambda x: args.with_ndim(x, ndim), listed)
    for other in others:
        operands = first._asdict() | {f"more_{n}": x for n, x in other._asdict().items()}
        first = Pairs(**join_pairs_op(operands, batch_ndim=ndim - 1))
    return first
