"""Adds rows into zeros by index. An index outside the result is dropped."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_prune._core.batch import Arrays, Call, Shape, map_examples, shared_axes, sum_to
from jax_prune._core.define import define
from jax_prune._core.derivatives import Derivative
from jax_prune._core.operation import Operation
from jax_prune._ops.elements import scatter, widened

# Sorting a row costs about as much as writing and summing so many rows of zeros.
_ZEROS_PER_SORTED = 8


def add_rows(rows: Array, indices: Array, shape: Shape, *, distinct: bool) -> Array:
    """`rows [..., count, ...]` into `shape`, whose batch axes of size 1 get the sum over theirs.

    `distinct` promises that no index of `[..., count]` stands twice in one example.
    """
    axis, operation = indices.ndim - 1, _add_rows_op
    if distinct and is_thinly_shared(shape, rows.shape, axis):
        operation = _add_shared_rows_op(shared_axes(shape, rows.shape[:axis]))
    operands = {"rows": rows, "indices": indices}
    added = operation(operands, batch_ndim=axis, length=shape[axis], distinct=distinct)
    return sum_to(added["sums"], shape)


def is_thinly_shared(shape: Shape, given: Shape, axis: int) -> bool:
    """Whether examples add to one long result, so that one for each would be mostly zeros."""
    sharers = math.prod(given[axis + a] for a in shared_axes(shape, given[:axis]))
    if any(map(jax.export.is_symbolic_dim, (sharers, shape[axis], given[axis]))):
        return False
    return sharers > 1 and shape[axis] > _ZEROS_PER_SORTED * given[axis] > 0


def _add_rows(*, rows: Array, indices: Array, length: int, distinct: bool) -> Arrays:
    terms = rows if distinct else widened(rows)
    return {"sums": scatter(terms, indices, length, 0).add(terms, mode="drop").astype(rows.dtype)}


_add_rows_op = define(
    "add_rows",
    shapes=lambda *, rows, length, **_: {
        "sums": ShapeDtypeStruct((length, *rows.shape[1:]), rows.dtype)
    },
    portable=_add_rows,
)


def _sum_repeats(operands: Arrays) -> Arrays:
    """Leaves each index once, with its sum. A GPU's scatter would add in any order."""
    rows, indices = operands["rows"], operands["indices"]

    def add(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        is_same = jnp.expand_dims(earlier[0] == later[0], range(1, rows.ndim))
        return later[0], later[1] + jnp.where(is_same, earlier[1], 0)

    indices, order = lax.sort_key_val(indices, jnp.arange(len(indices), dtype=np.int32))
    sums = lax.associative_scan(add, (indices, widened(rows)[order]))[1]
    is_last = indices != jnp.pad(indices[1:], (0, 1), constant_values=-1)
    return {"rows": sums.astype(rows.dtype), "indices": jnp.where(is_last, indices, -1)}


@functools.cache
def _add_shared_rows_op(summed: tuple[int, ...]) -> Operation:
    """`_add_rows_op` with the sum over some batch axes, which are counted from the last."""

    def as_one_example(operands: Arrays, call: Call) -> Arrays:
        batch, end = call.batch_shape(operands), call.batch_ndim
        axes, first = [end + a for a in summed], end - len(summed)

        def join(x: Array) -> Array:
            sizes = [batch[a] if a in axes else size for a, size in enumerate(x.shape)]
            x = jnp.moveaxis(jnp.broadcast_to(x, sizes), axes, range(first, end))
            return jnp.expand_dims(lax.collapse(x, first, end + 1), axes)

        joined = jax.tree.map(join, operands)
        joined = map_examples(_sum_repeats, joined, call.batch_shape(joined))
        return _add_rows_op.portable(joined, call)

    def example_by_example(operands: Arrays, call: Call) -> Arrays:
        """A sort would move rows between devices, where this needs only an all-reduce."""
        sums = _add_rows_op.portable(operands, call)["sums"]
        return {"sums": sums.sum([call.batch_ndim + a for a in summed], keepdims=True)}

    operation = Operation(
        "add_shared_rows",
        _add_rows_op.shapes,
        as_one_example,
        summed={"sums": summed},
        on_many_devices=example_by_example,
    )
    Derivative(operation).register()
    return operation
