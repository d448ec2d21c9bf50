"""Paddle's rebuild_padding: tables say how far slots and rows lie from their padded places."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_prune._core.batch import Arrays, Call, Shapes
from jax_prune._core.define import define
from jax_prune._core.kernel import Kernel
from jax_prune._ops import slots
from jax_prune._ops.rebuild_padding import step_runs
from jax_prune._ops.take_rows import linear_rows, marker_attributes, refuse_packed


def _shapes(*, x: Any, slot_offsets: Any, row_offsets: Any = None, **_: Any) -> Shapes:
    (size,) = (slot_offsets if row_offsets is None else row_offsets).shape
    return {
        "rows": ShapeDtypeStruct((size, *x.shape[1:]), x.dtype),
        "sources": ShapeDtypeStruct((size,), np.int32),
    }


def _portable(
    *,
    x: Array,
    slot_offsets: Array,
    row_offsets: Array | None = None,
    max_length: int,
    **step: Array,
) -> Arrays:
    total, batch = x.shape[0], slot_offsets.shape[0]
    runs = step_runs(**step, speculative=row_offsets is not None)
    starts = slots.as_counts(jnp.arange(batch, dtype=np.int32) * max_length - slot_offsets)
    first = jnp.where(runs.is_bad, slots.LOST, jnp.minimum(starts + runs.source.skip, slots.LOST))
    is_idle = (runs.copied == 0) & ~runs.is_bad
    if row_offsets is None:
        sources = jnp.where(is_idle, total, slots.within(first, total))
    else:
        row = jnp.arange(row_offsets.shape[0], dtype=np.int32)
        slot, place = jnp.divmod(row + row_offsets, max_length)
        slot = jnp.where(slot < 0, batch, slot)  # one more slot, a bad one, stands for all others
        first = jnp.take(jnp.append(first, slots.LOST), slot, mode="clip")
        is_idle = jnp.take(jnp.append(is_idle, False), slot, mode="clip")
        count = runs.result.starts(batch)[-1].astype(np.int32)
        sources = slots.within(first + place.astype(np.uint32), total)
        sources = jnp.where(count < 0, -1, jnp.where(is_idle | (row >= count), total, sources))
    return {"rows": slots.copy_sources(x, sources, linear=False), "sources": sources}


def _tangent(_operands: Arrays, results: Arrays, tangents: Arrays, call: Call) -> Arrays:
    # The tables may name a row twice.
    return {"rows": linear_rows(tangents["x"], results["sources"], call, distinct=False)}


# `sources` are the indices that take_rows would need to give `rows`.
rebuild_by_offsets_op = define(
    "rebuild_by_offsets",
    shapes=_shapes,
    portable=_portable,
    kernel=Kernel(attributes=marker_attributes, refuses=refuse_packed),
    tangent=_tangent,
)
