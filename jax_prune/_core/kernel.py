"""The custom call behind an operation: its layouts, its scratch space and its attributes."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_prune._core import native, sharding
from jax_prune._core.batch import Arrays, Call, Shape, Shapes, shared_axes, sum_to, with_sizes


@dataclasses.dataclass(frozen=True)
class Kernel:
    """What the lowering must know about an operation's handlers."""

    # The operands and results that are laid out as `Call.inner_ndim` says.
    interleaved: tuple[str, ...] = ()
    # For a platform, the multiple to which the last axis of interleaved buffers is padded.
    row_multiples: Mapping[str, int] = dataclasses.field(default_factory=dict, hash=False)
    # The results that the handler itself sums over the examples that share them.
    sums: tuple[str, ...] = ()
    # (platform, **one example's operands, **options) -> the operands that the handler does not
    # read. They are left out of the call, so that XLA need not compute them.
    ignores: Callable[..., Collection[str]] | None = None
    # (**one example's operands, **options) -> further attributes for the handler.
    attributes: Callable[..., dict[str, Any]] | None = None
    # (module, examples, **one example's operands, **options) -> bytes for each example.
    scratch: Callable[..., int] | None = None
    # Whether `scratch` can compute with an example's symbolic sizes.
    takes_symbolic_sizes: bool = False
    # (platform, operands, call) -> whether XLA is faster. Never asked about symbolic shapes.
    loses_to_xla: Callable[[str, Arrays, Call], bool] | None = None
    # (**one example's operands, **options) -> why the handlers cannot take them, if so.
    refuses: Callable[..., str | None] | None = None
    # (operands, call) -> the results by way of more batch axes, or None to make the call as it is.
    on_many_devices: Callable[[Arrays, Call], Arrays | None] | None = None

    def refusal(self, operands: Arrays, call: Call) -> str | None:
        example = call.examples(operands)
        options = (value for _, value in call.options)
        if (
            self.scratch
            and not self.takes_symbolic_sizes
            and (_is_symbolic(*example.values()) or any(map(jax.export.is_symbolic_dim, options)))
        ):
            return "it needs to know the size of all but the batch axes"
        return self.refuses(**example, **dict(call.options)) if self.refuses else None

    def is_fastest(self, platform: str, operands: Arrays, call: Call) -> bool:
        if not self.loses_to_xla or _is_symbolic(*operands.values()):
            return True
        return not self.loses_to_xla(platform, operands, call)

    def _scratch_bytes(self, platform: str, batch: Shape, operands: Arrays, call: Call) -> int:
        module, examples = native.library(platform).module, math.prod(batch)
        if jax.export.is_symbolic_dim(examples):
            examples = 2**20  # plan for many
        arguments = call.examples(operands) | dict(call.options)
        return self.scratch(module, examples, **arguments) if self.scratch else 0

    def run(
        self,
        name: str,
        platform: str,
        devices: int,
        operands: Arrays,
        results: Shapes,
        call: Call,
    ) -> Arrays:
        """Traces the custom call that computes `results`."""
        batch = call.batch_shape(operands)
        if self.ignores:
            ignored = self.ignores(platform, **call.examples(operands), **dict(call.options))
            operands = {name: x for name, x in operands.items() if name not in ignored}
        if _is_symbolic(*operands.values(), *results.values()):
            devices = 1
        if devices > 1 and self.on_many_devices and (found := self.on_many_devices(operands, call)):
            return found

        def shared(axes: Sequence[int], is_sum: bool = False) -> Shape:
            return with_sizes(
                batch, axes, lambda size: sharding.copies_for(size, devices, is_sum=is_sum)
            )

        def own_shape(name: str, x: Any) -> Shape:
            shape = x.shape[call.batch_ndim :]
            if name not in self.interleaved or platform not in self.row_multiples:
                return shape
            return (*shape[:-1], shape[-1] + -shape[-1] % self.row_multiples[platform])

        operands = {n: _resized(x, own_shape(n, x)) for n, x in operands.items()}
        summed = [set(shared_axes(results[n].shape, batch)) for n in self.sums if n in results]
        buffers = {
            n: jax.core.ShapedArray(
                (shared(list(set.intersection(*summed)), True) if n in self.sums else batch)
                + own_shape(n, x),
                x.dtype,
            )
            for n, x in results.items()
        }
        if size := self._scratch_bytes(platform, batch, operands, call):
            buffers["scratch"] = jax.core.ShapedArray((*batch, size), np.uint8)
        arguments = [
            jnp.broadcast_to(x, shared(shared_axes(x.shape, batch)) + x.shape[call.batch_ndim :])
            for x in operands.values()
        ]
        if self.attributes:
            more = self.attributes(**call.examples(operands), **dict(call.options))
            call = dataclasses.replace(call, options=(*call.options, *more.items()))
        names = (*operands, *buffers)
        if devices > 1 and arguments[0].shape[:-1][: len(batch)] != batch:
            # The partitioner follows the first operand, if that has the whole batch and more axes.
            names, arguments = ("guide", *names), [jnp.zeros((*batch, 1), np.uint8), *arguments]
        shapes = [x.shape for x in arguments] + [y.shape for y in buffers.values()]
        orders = [
            _memory_order(shape, call, n in self.interleaved)
            for n, shape in zip(names, shapes, strict=True)
        ]
        # On a CPU, XLA copies a buffer that has a layout of its own. So we move the axes ourselves,
        # which cancels the caller's transpose, and keep the shape. No partitioner could split that.
        moves_axes = platform == "cpu" and devices == 1
        if moves_axes:
            arguments = [
                x.transpose(order).reshape(x.shape)
                for x, order in zip(arguments, orders, strict=False)
            ]
        outputs = _custom_call_p.bind(
            *arguments,
            target=native.target_name(name),
            names=names,
            buffers=tuple(buffers.values()),
            orders=tuple(orders),
            states_layouts=not moves_axes,
            partitioned=batch if devices > 1 else (),
            call=call,
        )
        if moves_axes:
            outputs = [
                y.reshape([y.shape[axis] for axis in order]).transpose(np.argsort(order))
                for y, order in zip(outputs, orders[len(arguments) :], strict=True)
            ]
        return {
            n: sum_to(_resized(y, x.shape[call.batch_ndim :]), x.shape)
            for (n, x), y in zip(results.items(), outputs, strict=False)
        }


def _resized(x: Array, trailing: Shape) -> Array:
    """With its last axes padded with zeros, or cut, to `trailing`."""
    shape = x.shape[: x.ndim - len(trailing)] + trailing
    if shape == x.shape:
        return x
    changes = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    return jax.lax.pad(x, np.zeros((), x.dtype), changes)


def _memory_order(shape: Shape, call: Call, is_interleaved: bool) -> tuple[int, ...]:
    """A buffer's axes, from the slowest to the fastest."""
    axes = list(range(len(shape)))
    # XLA's compiler divides by zero on an empty buffer with a layout of its own.
    if is_interleaved and call.inner_ndim and 0 not in shape:
        axes.insert(call.batch_ndim - call.inner_ndim, axes.pop(call.batch_ndim))
    return tuple(axes)


def _is_symbolic(*arrays: Any) -> bool:
    return any(jax.export.is_symbolic_dim(size) for x in arrays for size in x.shape)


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
        extra_attributes=sharding.partitioning_attributes(partitioned, ctx.avals_in, buffers),
    )
    return lowering(ctx, *arguments, **attributes)


# Bound only while lowering, so it needs no other rule.
_custom_call_p = Primitive("jax_prune_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_abstract_eval(lambda *_, buffers, **__: buffers)
mlir.register_lowering(_custom_call_p, _lower_custom_call)
