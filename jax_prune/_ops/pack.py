"""Copies between a padded batch and its tokens. Each direction is the transpose of the other."""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_prune._core.batch import Arrays, Call, Shapes
from jax_prune._core.define import define
from jax_prune._core.derivatives import Derivative
from jax_prune._core.operation import Operation
from jax_prune._ops import slots
from jax_prune._ops.elements import invalid_marker
from jax_prune._ops.take_rows import invert_indices

_PLACES_PER_SLOT = 16  # of a mask, in the kernel


def _count_slots(*, lengths: Any = None, mask: Any = None, **_: Any) -> int:
    return lengths.shape[0] if mask is None else -(-math.prod(mask.shape) // _PLACES_PER_SLOT)


def _is_mostly_search(_platform: str, operands: Arrays, call: Call) -> bool:
    """Whether packing finds so many rows in a mask, and such narrow ones, that XLA is as fast."""
    x = call.examples(operands)["x"]
    return (
        "mask" in operands and x.shape[0] >= 2**23 and x.size * x.dtype.itemsize <= 4 * x.shape[0]
    )


def _shapes(
    *, x: Any, lengths: Any = None, mask: Any = None, size: int, linear: bool, packs: bool, **_: Any
) -> Shapes:
    shapes = {"rows": ShapeDtypeStruct((size, *x.shape[1:]), x.dtype)}
    if packs and not linear:
        batch = (lengths if mask is None else mask).shape[0]
        labels = {"segment_ids": size, "positions": size, "offsets": batch + 1}
        shapes |= {name: ShapeDtypeStruct((n,), np.int32) for name, n in labels.items()}
    return shapes


def _runs(lengths: Array, seq: int) -> slots.Runs:
    counts = slots.as_counts(lengths)
    return slots.Runs(slots.Side(seq), slots.Side(counts), counts, (lengths < 0) | (lengths > seq))


def _packed_rows(mask: Array) -> Array:
    """The row of each place of the flat mask that holds a token."""
    return jnp.cumsum(mask.ravel(), dtype=np.int32) - 1


def _pack(x: Array, lengths: Any, mask: Any, size: int, seq: int) -> Arrays:
    places = x.shape[0]
    if mask is None:
        runs = _runs(lengths, seq)
        sources = runs.sources(places, size)
        offsets = runs.result.starts(lengths.shape[0]).astype(np.int32)
    else:
        sources = invert_indices(jnp.where(mask.ravel(), _packed_rows(mask), size), size)
        offsets = jnp.cumsum(jnp.pad(mask.sum(1, np.int32), (1, 0)), dtype=np.int32)
    segment_ids = sources // jnp.maximum(seq, 1).astype(np.int32)
    positions = jnp.arange(size, dtype=np.int32) - jnp.take(offsets, segment_ids, mode="clip")
    is_token = (sources >= 0) & (sources < places)
    other = jnp.where(sources < 0, invalid_marker(np.int32), -1)
    return {
        "sources": sources,
        "segment_ids": jnp.where(is_token, segment_ids, other),
        "positions": jnp.where(is_token, positions, other),
        "offsets": offsets,
    }


def _unpack(x: Array, lengths: Any, mask: Any, size: int, seq: int) -> Arrays:
    total = x.shape[0]
    if mask is None:
        return {"sources": _runs(lengths, seq).transposed().sources(total, size)}
    return {"sources": jnp.where(mask.ravel(), slots.within(_packed_rows(mask), total), total)}


def _portable(
    *,
    x: Array,
    lengths: Any = None,
    mask: Any = None,
    fill: Array | None = None,
    size: int,
    seq: int,
    linear: bool,
    packs: bool,
) -> Arrays:
    found = (_pack if packs else _unpack)(x, lengths, mask, size, seq)
    return found | {"rows": slots.copy_sources(x, found["sources"], fill, linear=linear)}


def _define(packs: bool) -> Operation:
    def tangent(operands: Arrays, results: Arrays, tangents: Arrays, call: Call) -> Arrays:
        parts = []
        if "x" in tangents:
            parts.append(slots.bind_linear(operation, operands, tangents["x"], call))
        if "fill" in tangents:
            # Copying a zero for each row shows which rows are filled.
            x, rows, axis = operands["x"], results["rows"], call.batch_ndim
            probe = {"x": jnp.zeros((1,) * axis + (x.shape[axis],), bool)}
            probe["fill"] = jnp.ones((1,) * axis, bool)
            copied = operation.bind(operands | probe, call.with_options(linear=True))
            is_filled = jnp.expand_dims(copied["rows"], range(axis + 1, rows.ndim))
            d_fill = jnp.expand_dims(tangents["fill"], range(axis, rows.ndim))
            parts.append(jnp.broadcast_to(jnp.where(is_filled, d_fill, 0), rows.shape))
        return {"rows": jnp.broadcast_to(functools.reduce(jnp.add, parts), results["rows"].shape)}

    def transpose(known: Arrays, linear: Shapes, cotangents: Arrays, call: Call) -> Arrays:
        if "fill" in linear:  # only in `jax.linear_transpose`, since `tangent` takes the fill apart
            return portable_derivative.transpose(known, linear, cotangents, call)
        shape, inverse = linear["x"].shape, unpack_op if packs else pack_op
        return slots.transpose(operation, inverse, known, shape, cotangents["rows"], call)

    operation = define(
        "pack" if packs else "unpack",
        shapes=functools.partial(_shapes, packs=packs),
        portable=functools.partial(_portable, packs=packs),
        kernel=dataclasses.replace(
            slots.kernel(_count_slots), loses_to_xla=_is_mostly_search if packs else None
        ),
        tangent=tangent,
        transpose=transpose,
    )
    portable_derivative = Derivative(operation)
    return operation


# Both take `lengths [batch]` or `mask [batch, seq]`, and give `size` rows. The padded side is flat:
# [batch * seq, ...].
pack_op = _define(packs=True)
unpack_op = _define(packs=False)
