"""Adds rows into zeros by index. An index outside the result is dropped."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_prune._core import sharding
from jax_prune._core.batch import Arrays, Shape, shared_axes, sum_to
from jax_prune._core.define import define
from jax_prune._ops.elements import scatter

# Sorting an element costs about as much as writing and summing so many zeros.
_ZEROS_PER_SORTED = 32


def add_rows(rows: Array, indices: Array, shape: Shape, *, distinct: bool) -> Array:
    """`rows [..., count, ...]` into `shape`, whose batch axes of size 1 get the sum over theirs.

    `distinct` promises that no index of `[..., count]` stands twice in one example.
    """
    batch_ndim = indices.ndim - 1
    operands = {"rows": rows, "indices": indices}
    if distinct and rows.ndim == indices.ndim and _is_thinly_shared(shape, rows.shape):
        operands = _sum_repeats_op(_join_sharers(operands, shape), batch_ndim=batch_ndim)
    options = {"length": shape[batch_ndim], "distinct": distinct}
    return sum_to(_add_rows_op(operands, batch_ndim=batch_ndim, **options)["sums"], shape)


def _is_thinly_shared(shape: Shape, given: Shape) -> bool:
    """Whether examples add to one long result, so that one for each would be mostly zeros."""
    sharers = math.prod(given[:-1][axis] for axis in shared_axes(shape, given[:-1]))
    if any(map(jax.export.is_symbolic_dim, (sharers, shape[-1], given[-1]))):
        return False
    return sharers > 1 and shape[-1] > _ZEROS_PER_SORTED * given[-1] > 0


def _join_sharers(operands: Arrays, shape: Shape) -> Arrays:
    """Makes one example of those that add to one result."""
    given = operands["rows"].shape
    last = len(given) - 1
    axes = [last + axis for axis in shared_axes(shape, given[:-1])]
    first = last - len(axes)

    def join(x: Array) -> Array:
        x = jnp.broadcast_to(x, [given[a] if a in axes else n for a, n in enumerate(x.shape)])
        return jnp.expand_dims(lax.collapse(jnp.moveaxis(x, axes, range(first, last)), first), axes)

    return jax.tree.map(join, sharding.whole(operands, *axes, last))


def _widened(x: Array) -> Array:
    return x.astype(np.float32) if x.dtype.itemsize < 4 else x


def _sum_repeats(*, rows: Array, indices: Array) -> Arrays:
    """Leaves each index once, with its sum. A GPU's scatter would add in any order."""

    def add(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        return later[0], later[1] + jnp.where(earlier[0] == later[0], earlier[1], 0)

    indices, sums = lax.associative_scan(add, lax.sort_key_val(indices, _widened(rows)))
    is_last = indices != jnp.pad(indices[1:], (0, 1), constant_values=-1)
    return {"rows": sums.astype(rows.dtype), "indices": jnp.where(is_last, indices, -1)}


def _add_rows(*, rows: Array, indices: Array, length: int, distinct: bool) -> Arrays:
    terms = rows if distinct else _widened(rows)
    return {"sums": scatter(terms, indices, length, 0).add(terms, mode="drop").astype(rows.dtype)}


_sum_repeats_op = define("sum_repeats", shapes=lambda **operands: operands, portable=_sum_repeats)

_add_rows_op = define(
    "add_rows",
    shapes=lambda *, rows, length, **_: {
        "sums": ShapeDtypeStruct((length, *rows.shape[1:]), rows.dtype)
    },
    portable=_add_rows,
)
