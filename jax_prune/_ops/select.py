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


def _sorted_indices(x: Array, where: Array | None, largest: bool) -> Array:
    """The stable order of what `where` leaves, followed by unused indices."""
    keys = order_keys(x, largest)
    indices = jnp.arange(x.shape[0], dtype=np.int32)
    if where is None:
        return lax.sort_key_val(keys, indices)[1]
    # An excluded element gets the last key and the last index, so it loses every tie.
    keys = jnp.where(where, keys, ~keys.dtype.type(0))
    return lax.sort((keys, jnp.where(where, indices, x.shape[0])), num_keys=2, is_stable=False)[1]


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


def _is_nearly_a_full_sort(platform: str, operands: Arrays, call: Call) -> bool:
    """XLA's radix sort, which takes only single rows, beats merging a large share of one."""
    options = dict(call.options)
    k, x = options["k"], operands["x"]
    is_single = math.prod(call.batch_shape(operands)) == 1 and "where" not in operands
    # On an H100, a merged winner costs as much as sorting 20 bytes, and our launches as 2 MiB.
    # Narrow elements take it half the passes, so it also beats one block's longest sort.
    is_costly = k > (4096 if x.dtype.itemsize <= 2 else 8192)
    is_costly &= 20 * k + 2**21 > x.size * x.dtype.itemsize
    # Up to 4864 of those take it one block, while we compare all pairs.
    is_costly |= x.dtype.itemsize <= 2 and 3500 < x.size <= 4864 and k > 128
    return platform == "cuda" and is_single and is_costly and not options["by_index"]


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
        loses_to_xla=_is_nearly_a_full_sort,
    ),
    tangent=_tangent,
)
