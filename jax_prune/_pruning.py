"""Chooses tokens and copies them: by selection and row copies, or on a GPU in one kernel."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_prune._core import sharding
from jax_prune._core.batch import Arrays, Call, Shapes
from jax_prune._core.define import define
from jax_prune._core.kernel import Kernel
from jax_prune._core.operation import Implementation
from jax_prune._ops.elements import order_keys
from jax_prune._ops.take_rows import (
    linear_rows,
    marker_attributes,
    place_rows,
    refuse_packed,
    take_rows_op,
)
from jax_prune.selection import top_k, top_k_mask

# What a block of the kernel can choose among.
_MAX_LENGTH = 4096


def take_tokens(x: Array, indices: Array, axis: int, implementation: Implementation) -> Array:
    last = indices.ndim - 1
    results = take_rows_op(
        {"x": jnp.moveaxis(x, axis, last), "indices": jnp.moveaxis(indices, axis, last)},
        batch_ndim=last,
        inner_ndim=last - axis,
        implementation=implementation,
        distinct=True,
    )
    return jnp.moveaxis(results["rows"], last, axis)


def prune(
    operands: dict[str, Any], axis: int, implementation: Implementation, **options: Any
) -> Arrays:
    """The `rows`, `indices` and `in_use` for `x`, `scores`, `mask`, `keep` and `num_keep`.

    The masks have as many axes as the scores, and `num_keep` one fewer.
    """
    scores, k = operands["scores"], options["k"]
    sizes = scores.shape[axis], k
    fits_a_block = not any(map(jax.export.is_symbolic_dim, sizes)) and sizes[0] <= _MAX_LENGTH
    if implementation == "xla" or scores.dtype != np.float32 or not fits_a_block:
        return _in_steps(axis=axis, implementation=implementation, **options, **operands)
    last = scores.ndim - 1
    results = _prune_tokens_op(
        {n: x if n == "num_keep" else jnp.moveaxis(x, axis, last) for n, x in operands.items()},
        batch_ndim=last,
        inner_ndim=last - axis,
        implementation=implementation,
        is_native=implementation == "native",
        **options,
    )
    return {name: jnp.moveaxis(x, last, axis) for name, x in results.items()}


def _priorities(
    scores: Array, mask: Array | None, k: int, axis: int, implementation: Implementation
) -> Array:
    """Unsigned integers that put the best `k` scores in order. The greatest stays free."""
    if jnp.issubdtype(scores.dtype, jnp.floating):
        return order_keys(scores)
    if scores.dtype.itemsize < 4:
        return order_keys(scores).astype(np.uint32)
    # These may use every key. Their places among the best cannot.
    best = top_k(scores, k, axis, where=mask, implementation=implementation).indices
    best, last = jnp.moveaxis(best, axis, -1), scores.ndim - 1
    call = Call(last, last - axis, implementation, ())
    places = place_rows(best, best, scores.shape[axis], call, checks=False)["places"]
    return ~jnp.moveaxis(places, last, axis).astype(np.uint32) - 1


def _in_steps(
    *,
    x: Array,
    scores: Array,
    mask: Array | None = None,
    keep: Array | None = None,
    num_keep: Array | None = None,
    k: int,
    keep_first: bool,
    keep_order: bool,
    axis: int,
    implementation: Implementation,
) -> Arrays:
    scores, mask, keep = sharding.whole((scores, mask, keep), axis)
    length = scores.shape[axis]
    if keep_first and length != 0:
        position = jnp.arange(length, dtype=np.int32)
        position = jnp.expand_dims(position, [a for a in range(scores.ndim) if a != axis])
        first = 0 if mask is None else jnp.where(mask, position, length).min(axis, keepdims=True)
        keep = position == first if keep is None else keep | (position == first)
    if keep is not None:
        scores = _priorities(scores, mask, k, axis, implementation)
        scores = jnp.where(keep, ~scores.dtype.type(0), scores)
    if num_keep is not None:
        count = jnp.minimum(num_keep, k)
        mask = top_k_mask(scores, count, axis, where=mask, implementation=implementation)
    order: Any = "index" if keep_order else "value"
    indices = top_k(scores, k, axis, where=mask, order=order, implementation=implementation).indices
    rows = take_tokens(x, indices, axis, implementation)
    return {"rows": rows, "indices": indices, "in_use": indices < length}


def _portable(*, is_native: bool, **arguments: Any) -> Arrays:
    return _in_steps(axis=0, implementation="native" if is_native else None, **arguments)


def _shapes(*, x: ShapeDtypeStruct, k: int, **_: Any) -> Shapes:
    return {
        "rows": ShapeDtypeStruct((k, *x.shape[1:]), x.dtype),
        "indices": ShapeDtypeStruct((k,), np.int32),
        "in_use": ShapeDtypeStruct((k,), np.bool_),
    }


def _has_many_tiny_examples(_platform: str, operands: Arrays, call: Call) -> bool:
    """Each takes a block of the kernel for about 4 us, and an H100 holds some 500 at a time."""
    x = call.examples(operands)["x"]
    is_tiny = x.shape[0] <= 256 and x.size * x.dtype.itemsize <= 2**15
    return is_tiny and math.prod(call.batch_shape(operands)) > 1200


def _tangent(_operands: Arrays, results: Arrays, tangents: Arrays, call: Call) -> Arrays:
    return {"rows": linear_rows(tangents["x"], results["indices"], call, distinct=True)}


# x [length, ...] and float32 scores [length], which must have no tangent.
_prune_tokens_op = define(
    "prune_tokens",
    shapes=_shapes,
    portable=_portable,
    kernel=Kernel(
        ("x", "scores", "mask", "keep", "rows", "indices", "in_use"),
        attributes=marker_attributes,
        covers=lambda platform, **_: platform == "cuda",  # elsewhere, the steps take their own
        refuses=refuse_packed,
        loses_to_xla=_has_many_tiny_examples,
    ),
    tangent=_tangent,
)
