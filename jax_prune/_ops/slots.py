"""Row copies between two arrays in which slots lie end to end, as packing and rebuilding make."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_prune._core.batch import Arrays, Call, Shape, sum_to
from jax_prune._core.kernel import Kernel
from jax_prune._core.operation import Operation
from jax_prune._ops.add_rows import add_rows, is_thinly_shared
from jax_prune._ops.elements import gather
from jax_prune._ops.take_rows import marker_attributes, marker_of, refuse_packed

# A count of rows that a negative length or an overflow has spoilt: int32's invalid marker.
LOST = np.uint32(2**31)
_COMPARED_SLOTS = 32
_SLOTS_OF_A_BLOCK = 2048  # what a block of the kernel sums for itself


def _are_few(slots: int) -> bool:
    return not jax.export.is_symbolic_dim(slots) and slots <= _COMPARED_SLOTS


def as_counts(lengths: Array) -> Array:
    return jnp.minimum(lengths.astype(np.uint32), LOST)


def running_sum(counts: Array) -> Array:
    """The sum before each count, and then the total. From the first that reaches LOST, all do."""
    slots = counts.shape[0]
    if _are_few(slots):  # one fusion instead of several
        earlier = jnp.where(np.tri(slots + 1, slots, -1, bool), counts[None], np.uint32(0))
        # Plain sums, as devices can exchange no others. The upper halves show a sum that wraps.
        sums, upper = (x.sum(1, np.uint32) for x in (earlier, earlier >> 16))
        return jnp.where(upper < LOST >> 16, jnp.minimum(sums, LOST), LOST)
    sums = jnp.cumsum(jnp.pad(counts, (1, 0)), dtype=np.uint32)
    place = jnp.arange(sums.shape[0], dtype=np.int32)
    return jnp.where(place < jnp.where(sums < LOST, sums.shape[0], place).min(), sums, LOST)


class Side(NamedTuple):
    """How the slots lie in one of the two arrays."""

    extent: Any  # the rows of each slot: counts, or one int for all
    skip: Any = np.uint32(0)  # the rows before its run

    @property
    def is_even(self) -> bool:
        return not isinstance(self.extent, Array)

    def starts(self, slots: int) -> Array:
        if self.is_even:
            return (jnp.arange(slots + 1, dtype=np.int32) * self.extent).astype(np.uint32)
        return running_sum(self.extent)


class Runs(NamedTuple):
    """Each slot copies one run of `copied` rows. A bad slot gives the invalid marker throughout."""

    source: Side
    result: Side
    copied: Array
    is_bad: Array

    def transposed(self) -> "Runs":
        return self._replace(source=self.result, result=self.source)

    def sources(self, length: int, size: int) -> Array:
        """take_rows' index for each of `size` result rows, if the source has `length`."""
        slots = self.copied.shape[0]
        if slots == 0 or (self.result.is_even and self.result.extent == 0):
            return jnp.full(size, length, np.int32)
        starts = self.result.starts(slots)
        row = jnp.arange(size, dtype=np.uint32)
        first = jnp.minimum(self.source.starts(slots)[:-1] + self.source.skip, LOST)
        table = [
            jnp.where(self.is_bad, starts[:-1], starts[:-1] + self.result.skip),
            jnp.where(self.is_bad, LOST, self.copied),
            jnp.where(self.is_bad, LOST, first),
        ]
        if self.result.is_even and size == slots * self.result.extent:
            begin, count, first = (jnp.repeat(column, self.result.extent) for column in table)
        else:  # one gather finds all that a row needs to know of its slot
            slot = _slot_of(row, starts[1:])
            begin, count, first = jnp.take(jnp.stack(table, 1), slot, 0, mode="clip").T
        step = row - begin
        is_copied = (step < count) & (row < starts[-1])
        return jnp.where(is_copied, within(first + step, length), length)


def within(rows: Array, length: int) -> Array:
    """Counts as take_rows' indices: one of `length` or more asks for the invalid marker."""
    rows = rows.astype(np.int32)
    return jnp.where(rows < length, rows, -1)


def _slot_of(rows: Array, ends: Array) -> Array:
    """How many of the rising `ends` each of the rows 0, 1, ... has reached."""
    slots = ends.shape[0]
    if jax.export.is_symbolic_dim(slots):  # a binary search would not know its depth
        numbers = jnp.arange(1, slots + 1, dtype=np.int32)
        places = jnp.minimum(ends, LOST - 1).astype(np.int32)
        return lax.cummax(jnp.zeros(rows.shape, np.int32).at[places].max(numbers, mode="drop"))
    method = "compare_all" if _are_few(slots) else "scan_unrolled"
    return jnp.searchsorted(ends, rows, side="right", method=method)


def copy_sources(x: Array, sources: Array, fill: Array | None = None, *, linear: bool) -> Array:
    """The rows at take_rows' indices. A `linear` copy has zeros in place of the marker."""
    zero = np.zeros((), x.dtype)
    # Without the barrier, XLA finds the row again for each of its elements.
    sources = lax.optimization_barrier(sources)
    return gather(x, sources, zero if fill is None else fill, marker_of(x.dtype, linear))


def bind_linear(
    operation: Operation, operands: Arrays, x: Array, call: Call, **options: Any
) -> Array:
    """The part of a copy that is linear in `x`: the fill and the marker become zeros."""
    operands = {name: value for name, value in operands.items() if name != "fill"} | {"x": x}
    return operation.bind(operands, call.with_options(linear=True, **options))["rows"]


def kernel(count_slots: Callable[..., int]) -> Kernel:
    """`count_slots` takes one example's operands by keyword."""

    def scratch(_module: Any, _examples: int, *, size: int, **operands: Any) -> int:
        slots = count_slots(**operands)
        if not jax.export.is_symbolic_dim(slots) and slots <= _SLOTS_OF_A_BLOCK:
            return 0
        return 4 * (2 * slots + size + 2)  # sums, starts and sources

    return Kernel(
        attributes=marker_attributes,
        scratch=scratch,
        takes_symbolic_sizes=True,
        refuses=refuse_packed,
    )


def transpose(
    operation: Operation,
    inverse: Operation,
    known: Arrays,
    shape: Shape,
    rows: Array,
    call: Call,
    **options: Any,
) -> Arrays:
    """The gradient for the `x` of `operation`. `inverse` with `options` copies its rows back."""
    axis = call.batch_ndim
    if not is_thinly_shared(shape, rows.shape, axis):
        copied = bind_linear(inverse, known, rows, call, size=shape[axis], **options)
        return {"x": sum_to(copied, shape)}
    numbers = jnp.expand_dims(jnp.arange(1, shape[axis] + 1, dtype=np.int32), range(axis))
    sources = bind_linear(operation, known, numbers, call) - 1
    return {"x": add_rows(rows, sources, shape, distinct=True)}
