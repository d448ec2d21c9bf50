"""Finds and copies the rows of a serving step that go on to the vocabulary projection."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_prune._core.batch import Arrays, Call, Shapes
from jax_prune._core.define import define
from jax_prune._ops import slots
from jax_prune._ops.take_rows import invert_indices


def rows_per_slot(lengths: Any, encoder_lengths: Any) -> Any:
    """How many rows each slot yields in a speculative step. For NumPy or JAX arrays."""
    return lengths.__array_namespace__().where((encoder_lengths > 0) & (lengths > 0), 1, lengths)


def step_runs(
    lengths: Array, encoder_lengths: Array, decoder_lengths: Array, speculative: bool
) -> slots.Runs:
    is_bad = (lengths | encoder_lengths | decoder_lengths) < 0
    is_bad |= (encoder_lengths > lengths) & (lengths > 0)
    is_idle = (lengths == 0) | ((encoder_lengths | decoder_lengths) == 0)
    skip = (jnp.maximum(encoder_lengths, 1) - 1).astype(np.uint32)
    rows = slots.as_counts(rows_per_slot(lengths, encoder_lengths)) if speculative else 1
    count = jnp.where(is_idle, np.uint32(0), rows)
    return slots.Runs(slots.Side(slots.as_counts(lengths), skip), slots.Side(rows), count, is_bad)


def _shapes(*, x: ShapeDtypeStruct, size: int, **_: Any) -> Shapes:
    return {
        "rows": ShapeDtypeStruct((size, *x.shape[1:]), x.dtype),
        "count": ShapeDtypeStruct((), np.int32),
    }


def _portable(
    *, x: Array, speculative: bool, size: int, transposed: bool, linear: bool, **step: Array
) -> Arrays:
    batch = step["lengths"].shape[0]
    runs = step_runs(**step, speculative=speculative)
    if transposed:  # a step has far fewer rows than tokens, so it is the rows that search
        sources = invert_indices(runs.sources(size, x.shape[0]), size)
    else:
        sources = runs.sources(x.shape[0], size)
    return {
        "rows": slots.copy_sources(x, sources, linear=linear),
        "count": runs.result.starts(batch)[-1].astype(np.int32),
    }


def _tangent(operands: Arrays, _results: Arrays, tangents: Arrays, call: Call) -> Arrays:
    return {"rows": slots.bind_linear(rebuild_padding_op, operands, tangents["x"], call)}


def _transpose(known: Arrays, linear: Shapes, cotangents: Arrays, call: Call) -> Arrays:
    shape, rows, both = linear["x"].shape, cotangents["rows"], rebuild_padding_op
    transposed = not dict(call.options)["transposed"]
    return slots.transpose(both, both, known, shape, rows, call, transposed=transposed)


# `transposed` puts the rows back among `size` tokens.
rebuild_padding_op = define(
    "rebuild_padding",
    shapes=_shapes,
    portable=_portable,
    kernel=slots.kernel(lambda *, lengths, **_: lengths.shape[0]),
    tangent=_tangent,
    transpose=_transpose,
)
