"""The two selection primitives: the element of one rank, and the first k."""

import dataclasses
import functools
import math
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_prune._core.batch import Arrays, Call, Shapes
from jax_prune._core.define import define
from jax_prune._core.kernel import Kernel
from jax_prune._ops.elements import as_words, gather, invalid_marker, order_keys, worst_value
from jax_prune._ops.take_rows import linear_rows

# Kernels bracket the rank in a long row with a sample, by this many standard deviations.
SAMPLE_MARGIN = 4.0


def _shapes(x: ShapeDtypeStruct, width: int) -> Shapes:
    return {
        "values": ShapeDtypeStruct((width,), x.dtype),
        "indices": ShapeDtypeStruct((width,), np.int32),
    }


def _needs_two_keys(x: Array, where: Array | None) -> bool:
    """An excluded element gets the last key. No float has that, but an integer must win the tie."""
    return where is not None and not jnp.issubdtype(x.dtype, jnp.floating)


def _sorted_indices(x: Array, where: Array | None, largest: bool) -> Array:
    """The stable order of what `where` leaves, followed by unused indices."""
    keys = order_keys(x, largest)
    indices = jnp.arange(x.shape[0], dtype=np.int32)
    if where is not None:
        keys = jnp.where(where, keys, ~keys.dtype.type(0))
        indices = jnp.where(where, indices, x.shape[0])
    if _needs_two_keys(x, where):
        return lax.sort((keys, indices), num_keys=2, is_stable=False)[1]
    return lax.sort_key_val(keys, indices)[1]


def _portable_kthvalue(
    *,
    x: Array,
    where: Array | None = None,
    ranks: Array | None = None,
    k: int,
    largest: bool,
    with_next: bool,
    **_: Any,
) -> Arrays:
    length = x.shape[0]
    order = jnp.pad(_sorted_indices(x, where, largest), (0, 2), constant_values=length)
    rank = jnp.asarray(k, np.int32) if ranks is None else ranks
    usable = rank >= 1
    if with_next:
        usable &= ~jnp.any(jnp.isnan(x), where=where)
    place = jnp.where(usable, jnp.minimum(rank - 1, length), length)
    indices = order[place + jnp.arange(1 + with_next, dtype=np.int32)]
    marker = invalid_marker(x.dtype)
    return {"values": gather(x, indices, marker, marker), "indices": indices}


def _portable_top_k(
    *, x: Array, where: Array | None = None, k: int, largest: bool, by_index: bool, **_: Any
) -> Arrays:
    indices = _sorted_indices(x, where, largest)[:k]
    if by_index:
        indices = jnp.sort(indices)
    filler = worst_value(x.dtype, largest)
    return {"values": gather(x, indices, filler, filler), "indices": indices}


def _tangent(_operands: Arrays, results: Arrays, tangents: Arrays, call: Call) -> Arrays:
    call = dataclasses.replace(call, implementation="xla")  # single elements are no rows
    return {"values": linear_rows(tangents["x"], results["indices"], call, distinct=True)}


def _scratch(
    is_top_k: bool,
    module: ModuleType,
    rows: int,
    *,
    x: ShapeDtypeStruct,
    k: int,
    is_strided: bool = False,
    **_: Any,
) -> int:
    return module.select_scratch_bytes(rows, x.shape[0], x.dtype.itemsize, k, is_top_k, is_strided)


def _sorts_once_for_many_ranks(platform: str, operands: Arrays, call: Call) -> bool:
    """Kernels select once for each rank, where XLA sorts each row once for all of them."""
    rows = math.prod(operands["x"].shape[: call.batch_ndim])
    if "where" in operands:
        both = (operands[name].shape[: call.batch_ndim] for name in ("x", "where"))
        rows = math.prod(jnp.broadcast_shapes(*both))
    ranks_per_sort = 16 if platform == "cuda" else 6 + operands["x"].shape[-1] ** 0.4
    return math.prod(call.batch_shape(operands)) > rows * ranks_per_sort


def _loses_to_a_radix_sort(platform: str, operands: Arrays, call: Call) -> bool:
    """XLA has one for a single row with one key. It takes a pass for each byte of an element."""
    options, x = dict(call.options), operands["x"]
    is_single = math.prod(call.batch_shape(operands)) == 1
    has_one_key = not _needs_two_keys(x, operands.get("where"))
    if platform != "cuda" or not is_single or not has_one_key or options["by_index"]:
        return False
    k, itemsize = options["k"], x.dtype.itemsize
    if x.size <= 4864:  # it takes one block, while we compare all pairs
        return itemsize <= 2 and x.size > 3500 and k > 128
    if itemsize == 1 and 8192 < x.size < 2**20:
        return k > 128
    # On an H100, a winner costs as much as sorting 20 bytes, and our launches as 2 MiB.
    return k > (2560 if itemsize <= 2 else 8192) and 20 * k + 2**21 > x.size * itemsize


_INTERLEAVED = ("x", "where", "values", "indices")

# The element of rank `ranks` if that operand is given (k is 0 then), or else of rank `k`.
# `with_next` serves quantiles: it adds the following rank, and a NaN in the row spoils both.
kthvalue_op = define(
    "kthvalue",
    shapes=lambda *, x, with_next, **_: _shapes(x, 1 + with_next),
    portable=_portable_kthvalue,
    kernel=Kernel(
        _INTERLEAVED,
        attributes=lambda *, x, **_: {"filler": as_words(invalid_marker(x.dtype))[0]},
        scratch=functools.partial(_scratch, False),
        loses_to_xla=_sorts_once_for_many_ranks,
    ),
    tangent=_tangent,
)

top_k_op = define(
    "top_k",
    shapes=lambda *, x, k, **_: _shapes(x, k),
    portable=_portable_top_k,
    kernel=Kernel(
        _INTERLEAVED,
        attributes=lambda *, x, largest, **_: {
            "filler": as_words(worst_value(x.dtype, largest))[0]
        },
        scratch=functools.partial(_scratch, True),
        loses_to_xla=_loses_to_a_radix_sort,
    ),
    tangent=_tangent,
)
