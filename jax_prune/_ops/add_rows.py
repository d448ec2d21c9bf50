"""Adds rows into zeros by index. An index outside the result is dropped."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_prune._core import sharding
from jax_prune._core.batch import Arrays, Shape, shared_axes, sum_to
from jax_prune._core.define import define
from jax_prune._ops.elements import scatter, widened

# Sorting a row costs about as much as writing and summing so many rows of zeros.
_ZEROS_PER_SORTED = 8


def add_rows(rows: Array, indices: Array, shape: Shape, *, distinct: bool) -> Array:
    """`rows [..., count, ...]` into `shape`, whose batch axes of size 1 get the sum over theirs.

    `distinct` promises that no index of `[..., count]` stands twice in one example.
    """
    axis = indices.ndim - 1
    operands = {"rows": rows, "indices": indices}
    if distinct and is_thinly_shared(shape, rows.shape, axis):
        operands = _sum_repeats_op(_join_sharers(operands, shape, axis), batch_ndim=axis)
    added = _add_rows_op(operands, batch_ndim=axis, length=shape[axis], distinct=distinct)
    return sum_to(added["sums"], shape)


def is_thinly_shared(shape: Shape, given: Shape, axis: int) -> bool:
    """Whether examples add to one long result, so that one for each would be mostly zeros."""
    sharers = math.prod(given[axis + a] for a in shared_axes(shape, given[:axis]))
    if any(map(jax.export.is_symbolic_dim, (sharers, shape[axis], given[axis]))):
        return False
    return sharers > 1 and shape[axis] > _ZEROS_PER_SORTED * given[axis] > 0


def _join_sharers(operands: Arrays, shape: Shape, axis: int) -> Arrays:
    """Makes one example of those that add to one result."""
    given = operands["rows"].shape
    axes = [axis + a for a in shared_axes(shape, given[:axis])]
    first = axis - len(axes)

    def join(x: Array) -> Array:
        x = jnp.broadcast_to(x, [given[a] if a in axes else n for a, n in enumerate(x.shape)])
        x = lax.collapse(jnp.moveaxis(x, axes, range(first, axis)), first, axis + 1)
        return jnp.expand_dims(x, axes)

    return jax.tree.map(join, sharding.alike(operands, [a for a in range(axis) if a not in axes]))


def _sum_repeats(*, rows: Array, indices: Array) -> Arrays:
    """Leaves each index once, with its sum. A GPU's scatter would add in any order."""

    def add(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        is_same = jnp.expand_dims(earlier[0] == later[0], range(1, rows.ndim))
        return later[0], later[1] + jnp.where(is_same, earlier[1], 0)

    indices, order = lax.sort_key_val(indices, jnp.arange(len(indices), dtype=np.int32))
    sums = lax.associative_scan(add, (indices, widened(rows)[order]))[1]
    is_last = indices != jnp.pad(indices[1:], (0, 1), constant_values=-1)
    return {"rows": sums.astype(rows.dtype), "indices": jnp.where(is_last, indices, -1)}


def _add_rows(*, rows: Array, indices: Array, length: int, distinct: bool) -> Arrays:
    terms = rows if distinct else widened(rows)
    return {"sums": scatter(terms, indices, length, 0).add(terms, mode="drop").astype(rows.dtype)}


_sum_repeats_op = define("sum_repeats", shapes=lambda **operands: operands, portable=_sum_repeats)

_add_rows_op = define(
    "add_rows",
    shapes=lambda *, rows, length, **_: {
        "sums": ShapeDtypeStruct((length, *rows.shape[1:]), rows.dtype)
    },
    portable=_add_rows,
)
