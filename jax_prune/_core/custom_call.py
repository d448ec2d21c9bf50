"""Calls a handler: the order and the layouts of its buffers, and the attributes that name them."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_prune._core import native, partitioning
from jax_prune._core.batch import Arrays, Call, Shape, Shapes


def custom_call(
    operation: str,
    operands: Arrays,
    results: Shapes,
    call: Call,
    *,
    interleaved: Collection[str],
    partitioned: Shape,
    moves_axes: bool,
) -> Arrays:
    """Traces one call of an operation's handler.

    Args:
      operation: its name.
      operands: as the handler reads them.
      results: as the handler writes them.
      call: its options become attributes.
      interleaved: the buffers that are laid out as `call.inner_ndim` says.
      partitioned: the batch, if XLA may spread it over devices, and else ().
      moves_axes: transpose the interleaved buffers and keep their shapes, in place of a layout.
    """
    first = next(iter(operands.values()))
    if first.shape[:-1][: len(partitioned)] != partitioned:
        # The partitioner follows the first operand, if that has the whole batch and more axes.
        operands = {"guide": jnp.zeros((*partitioned, 1), np.uint8), **operands}
    buffers: list[tuple[str, Any]] = [*operands.items(), *results.items()]
    orders = tuple(_memory_order(x.shape, call, name in interleaved) for name, x in buffers)
    arguments = list(operands.values())
    if moves_axes:
        arguments = [
            x.transpose(order).reshape(x.shape) for x, order in zip(arguments, orders, strict=False)
        ]
    outputs = _custom_call_p.bind(
        *arguments,
        target=native.target_name(operation),
        names=(*operands, *results),
        buffers=tuple(jax.core.ShapedArray(y.shape, y.dtype) for y in results.values()),
        orders=orders,
        states_layouts=not moves_axes,
        partitioned=partitioned,
        call=call,
    )
    if moves_axes:
        outputs = [
            y.reshape([y.shape[axis] for axis in order]).transpose(np.argsort(order))
            for y, order in zip(outputs, orders[len(arguments) :], strict=True)
        ]
    return dict(zip(results, outputs, strict=True))


def _memory_order(shape: Shape, call: Call, is_interleaved: bool) -> tuple[int, ...]:
    """A buffer's axes, from the slowest to the fastest."""
    axes = list(range(len(shape)))
    # XLA's compiler divides by zero on an empty buffer with a layout of its own.
    if is_interleaved and call.inner_ndim and 0 not in shape:
        axes.insert(call.batch_ndim - call.inner_ndim, axes.pop(call.batch_ndim))
    return tuple(axes)


def _lower_custom_call(
    ctx: Any,
    *arguments: Any,
    target: str,
    names: tuple[str, ...],
    buffers: tuple[Any, ...],
    orders: tuple[tuple[int, ...], ...],
    states_layouts: bool,
    partitioned: Shape,
    call: Call,
) -> Any:
    # Each buffer's attribute tells the handler its position and its number of inner axes.
    attributes: dict[str, Any] = {"batch_ndim": np.int64(call.batch_ndim)}
    for position, (name, order) in enumerate(zip(names, orders, strict=True)):
        inner_ndim = 0 if list(order) == sorted(order) else call.inner_ndim
        attributes[name] = np.array([position, inner_ndim], np.int64)
    layouts = [(order if states_layouts else sorted(order))[::-1] for order in orders]
    for name, value in call.options:
        if not jax.export.is_symbolic_dim(value):  # handlers take sizes from their buffers
            attributes[name] = value
    lowering = jax.ffi.ffi_lowering(
        target,
        operand_layouts=layouts[: len(arguments)],
        result_layouts=layouts[len(arguments) :],
        extra_attributes=partitioning.partitioning_attributes(partitioned, ctx.avals_in, buffers),
    )
    return lowering(ctx, *arguments, **attributes)


# Bound only while lowering, so it needs no other rule.
_custom_call_p = Primitive("jax_prune_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_abstract_eval(lambda *_, buffers, **__: buffers)
mlir.register_lowering(_custom_call_p, _lower_custom_call)
