"""Finds and copies the rows of a serving step that go on to the vocabulary projection."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_prune._core.batch import Arrays, Call, Shapes
from jax_prune._core.define import define
from jax_prune._core.kernel import Kernel
from jax_prune._ops.take_rows import copy_rows, linear_rows, marker_attributes, refuse_packed

_INT32_MAX = np.iinfo(np.int32).max


def _shapes(*, x: ShapeDtypeStruct, size: int, **_: Any) -> Shapes:
    return {
        "rows": ShapeDtypeStruct((size, *x.shape[1:]), x.dtype),
        "sources": ShapeDtypeStruct((size,), np.int32),
        "count": ShapeDtypeStruct((), np.int32),
    }


def _add(a: Array, b: Array) -> Array:
    """The sum of two counts, held at the largest int32."""
    return a + jnp.minimum(b, _INT32_MAX - a)


def _running_sum(counts: Array) -> Array:
    """The sums before each count, and then the total, held at the largest int32."""
    sums = jnp.cumsum(jnp.pad(counts, (1, 0)), dtype=np.int32)
    return jnp.where(lax.cummin(sums) < 0, _INT32_MAX, sums)


def rows_per_slot(lengths: Any, encoder_lengths: Any) -> Any:
    """How many rows each slot yields in a speculative step. For NumPy or JAX arrays."""
    return lengths.__array_namespace__().where((encoder_lengths > 0) & (lengths > 0), 1, lengths)


class Slots(NamedTuple):
    """What the lengths say about each slot."""

    first: Array  # the first row that it yields
    idle: Array  # it yields zeros
    bad: Array  # it yields the invalid marker
    offsets: Array  # the running sum of its rows in a speculative step

    @classmethod
    def of(
        cls, lengths: Array, encoder_lengths: Array, decoder_lengths: Array, starts: Array | None
    ) -> "Slots":
        # After a negative length, nobody knows where a slot starts.
        bad = jnp.cumsum(lengths < 0) > 0 if starts is None else (lengths < 0)
        bad |= (encoder_lengths < 0) | (decoder_lengths < 0)
        bad |= (encoder_lengths > lengths) & (lengths > 0)
        idle = (lengths == 0) | ((encoder_lengths == 0) & (decoder_lengths == 0))
        lengths = jnp.maximum(lengths, 0)
        starts = _running_sum(lengths)[:-1] if starts is None else starts
        first = _add(jnp.maximum(starts, 0), jnp.maximum(encoder_lengths, 1) - 1)
        offsets = _running_sum(rows_per_slot(lengths, encoder_lengths))
        return cls(first, idle, bad | ((starts < 0) & ~idle), offsets)

    def sources(self, total: int, slot: Array, place: Array) -> Array:
        """take_rows' index for row `place` of `slot`. A slot that does not exist is bad."""
        slot = jnp.where(slot < 0, self.first.shape[0], slot)

        def of_slot(x: Array, missing: Any) -> Array:
            return jnp.pad(x, (0, 1), constant_values=missing).at[slot].get(mode="clip")

        rows = _add(of_slot(self.first, 0), place)
        rows = jnp.where(of_slot(self.idle, False), total, jnp.where(rows < total, rows, -1))
        return jnp.where(of_slot(self.bad, True), -1, rows)


def _portable(
    *,
    x: Array,
    lengths: Array,
    encoder_lengths: Array,
    decoder_lengths: Array,
    starts: Array | None = None,
    speculative: bool,
    size: int,
) -> Arrays:
    slots = Slots.of(lengths, encoder_lengths, decoder_lengths, starts)
    row = jnp.arange(size, dtype=np.int32)
    if speculative:
        count = slots.offsets[-1]
        slot = jnp.searchsorted(slots.offsets[1:], row, side="right", method="scan_unrolled")
        place = row - slots.offsets[slot]
        tail = jnp.where((lengths < 0).any(), -1, x.shape[0])  # the count may be in doubt
    else:
        count = jnp.asarray(lengths.shape[0], np.int32)
        slot, place, tail = row, jnp.zeros_like(row), jnp.asarray(x.shape[0])
    sources = jnp.where(row < count, slots.sources(x.shape[0], slot, place), tail.astype(np.int32))
    # Without the barrier, XLA finds the row again for each of its elements.
    sources = lax.optimization_barrier(sources)
    return {"rows": copy_rows(x, sources), "sources": sources, "count": count}


def _tangent(operands: Arrays, results: Arrays, tangents: Arrays, call: Call) -> Arrays:
    distinct = "starts" not in operands
    return {"rows": linear_rows(tangents["x"], results["sources"], call, distinct=distinct)}


# `starts` replaces the running sum of `lengths`. `sources` are the indices that take_rows would
# need to give `rows`.
rebuild_padding_op = define(
    "rebuild_padding",
    shapes=_shapes,
    portable=_portable,
    kernel=Kernel(attributes=marker_attributes, refuses=refuse_packed),
    tangent=_tangent,
)
