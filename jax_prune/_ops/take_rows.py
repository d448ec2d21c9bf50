"""Copies rows by index: zeros for an index past the end, the invalid marker for a negative one."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_prune._core.batch import Arrays, Call, Shapes, sum_to
from jax_prune._core.define import define
from jax_prune._core.kernel import Kernel
from jax_prune._ops.add_rows import add_rows, is_thinly_shared
from jax_prune._ops.elements import as_words, gather, invalid_marker, scatter


def refuse_packed(*, x: ShapeDtypeStruct, **_: Any) -> str | None:
    is_packed = x.dtype != np.bool_ and jax.dtypes.itemsize_bits(x.dtype) < 8
    return f"XLA packs several {x.dtype} into a byte" if is_packed else None


def marker_of(dtype: np.dtype, linear: bool) -> np.ndarray:
    return np.zeros((), dtype) if linear else invalid_marker(dtype)


def marker_attributes(*, x: ShapeDtypeStruct, linear: bool = False, **_: Any) -> dict[str, int]:
    words = as_words(marker_of(x.dtype, linear))
    return dict(zip(("marker_low", "marker_high"), words, strict=True))


def through_key_data(x: Array) -> tuple[Array, Callable[[Array], Array]]:
    """The array whose rows are to be copied, and how to make a copy look like `x`."""
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        wrap = functools.partial(jax.random.wrap_key_data, impl=jax.random.key_impl(x))
        return jax.random.key_data(x), wrap
    return x, lambda rows: rows


def copy_rows(x: Array, indices: Array, linear: bool = False) -> Array:
    return gather(x, indices, np.zeros((), x.dtype), marker_of(x.dtype, linear))


def linear_rows(x: Array, indices: Array, call: Call, *, distinct: bool) -> Array:
    """The part of a row copy that is linear in `x`: markers become zeros."""
    call = dataclasses.replace(call, options=(("distinct", distinct), ("linear", True)))
    return take_rows_op.bind({"x": x, "indices": indices}, call)["rows"]


def place_rows(x: Array, indices: Array, length: int, call: Call, *, checks: bool) -> Arrays:
    """The inverse of a copy by distinct `indices`: the `rows`, and their `places` in `x`.

    With `checks`, a negative or repeated index gives the invalid marker throughout.
    """
    call = dataclasses.replace(call, options=(("length", length), ("checks", checks)))
    return _place_rows_op.bind({"x": x, "indices": indices}, call)


def _is_small_copy(platform: str, operands: Arrays, call: Call) -> bool:
    """On a GPU, XLA's gather starts a microsecond sooner, and may fuse with what follows."""
    x, indices = (call.examples(operands)[name] for name in ("x", "indices"))
    elements = math.prod((*call.batch_shape(operands), *indices.shape, *x.shape[1:]))
    return platform == "cuda" and elements * x.dtype.itemsize <= 2**22


def _tangent(operands: Arrays, _results: Arrays, tangents: Arrays, call: Call) -> Arrays:
    distinct = dict(call.options)["distinct"]
    return {"rows": linear_rows(tangents["x"], operands["indices"], call, distinct=distinct)}


def _transpose(known: Arrays, linear: Shapes, cotangents: Arrays, call: Call) -> Arrays:
    shape, indices, rows = linear["x"].shape, known["indices"], cotangents["rows"]
    axis, distinct = call.batch_ndim, dict(call.options)["distinct"]
    is_wide = math.prod(shape[axis + 1 :]) != 1
    if not (distinct and is_wide) or is_thinly_shared(shape, rows.shape, axis):
        return {"x": add_rows(rows, indices, shape, distinct=distinct)}
    # Each row has at most one source, so the transpose is a row copy too.
    return {"x": sum_to(place_rows(rows, indices, shape[axis], call, checks=False)["rows"], shape)}


def invert_indices(indices: Array, length: int) -> Array:
    """Where each of `0..length - 1` stands in `indices`, or `len(indices)` if it is absent."""
    places = jnp.arange(indices.shape[0], dtype=np.int32)
    return scatter(places, indices, length, indices.shape[0]).set(places, mode="drop")


def _place_rows(*, x: Array, indices: Array, length: int, checks: bool) -> Arrays:
    found = {"places": invert_indices(indices, length)}
    if checks:  # a negative or repeated index fills no place of its own
        is_lost = (found["places"] < indices.shape[0]).sum() != (indices < length).sum()
        found = {n: jnp.where(is_lost, -1, a) for n, a in (found | {"targets": indices}).items()}
    return {"rows": copy_rows(x, found["places"])} | found


def _placed_shapes(*, x: Any, indices: ShapeDtypeStruct, length: int, checks: bool) -> Shapes:
    shapes = {
        "rows": ShapeDtypeStruct((length, *x.shape[1:]), x.dtype),
        "places": ShapeDtypeStruct((length,), np.int32),
    }
    return shapes | {"targets": indices} if checks else shapes


def _placed_tangent(operands: Arrays, results: Arrays, tangents: Arrays, call: Call) -> Arrays:
    targets, length = results.get("targets", operands["indices"]), dict(call.options)["length"]
    return {"rows": place_rows(tangents["x"], targets, length, call, checks=False)["rows"]}


def _placed_transpose(known: Arrays, linear: Shapes, cotangents: Arrays, call: Call) -> Arrays:
    gradient = linear_rows(cotangents["rows"], known["indices"], call, distinct=True)
    return {"x": sum_to(gradient, linear["x"].shape)}


# With `checks`, `targets` are the indices, or -1 throughout if any is bad.
_place_rows_op = define(
    "place_rows",
    shapes=_placed_shapes,
    portable=_place_rows,
    kernel=Kernel(
        ("x", "indices", "rows", "places", "targets"),
        attributes=marker_attributes,
        scratch=lambda *_, **__: 1,
        takes_symbolic_sizes=True,
        refuses=refuse_packed,
    ),
    tangent=_placed_tangent,
    transpose=_placed_transpose,
)

# x [length, ...] and indices [count] give rows [count, ...]. `distinct` promises that no row of x
# is taken twice. A `linear` copy has zeros in place of the marker.
take_rows_op = define(
    "take_rows",
    shapes=lambda *, x, indices, **_: {
        "rows": ShapeDtypeStruct(indices.shape + x.shape[1:], x.dtype)
    },
    portable=lambda *, x, indices, linear=False, **_: {"rows": copy_rows(x, indices, linear)},
    kernel=Kernel(
        ("x", "indices", "rows"),
        attributes=marker_attributes,
        refuses=refuse_packed,
        loses_to_xla=_is_small_copy,
    ),
    tangent=_tangent,
    transpose=_transpose,
)
