"""What an operation's handlers take: their padding, their scratch space and their attributes."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_prune._core import native, partitioning
from jax_prune._core.batch import Arrays, Call, Shape, Shapes, shared_axes, sum_to
from jax_prune._core.custom_call import custom_call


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
    # (module, examples, **one example's operands, **options) -> bytes for each example, on a GPU.
    # CPU handlers take theirs from the heap, as it depends on the number of threads.
    scratch: Callable[..., int] | None = None
    # Whether `scratch` can compute with an example's symbolic sizes.
    takes_symbolic_sizes: bool = False
    # (platform, operands, call) -> whether XLA is faster. Never asked about symbolic shapes.
    loses_to_xla: Callable[[str, Arrays, Call], bool] | None = None
    # (platform, **one example's operands, **options) -> False where the portable form is meant to
    # run, even if the call asks for "native".
    covers: Callable[..., bool] | None = None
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

    def is_meant_for(self, platform: str, operands: Arrays, call: Call) -> bool:
        arguments = call.examples(operands) | dict(call.options)
        return not self.covers or self.covers(platform, **arguments)

    def is_chosen(self, platform: str, operands: Arrays, call: Call) -> bool:
        is_forced = call.implementation == "native"
        if is_forced or not self.loses_to_xla or _is_symbolic(*operands.values()):
            return True
        return not self.loses_to_xla(platform, operands, call)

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

        operands = {
            n: _resized(x, self._own_shape(n, x, platform, call)) for n, x in operands.items()
        }
        buffers = self._result_buffers(results, platform, batch, devices, call)
        if size := self._scratch_bytes(platform, batch, operands, call):
            buffers["scratch"] = jax.ShapeDtypeStruct((*batch, size), np.uint8)
        outputs = custom_call(
            name,
            {n: _one_for_each_shard(x, batch, devices) for n, x in operands.items()},
            buffers,
            self._with_attributes(operands, call),
            interleaved=self.interleaved,
            partitioned=batch if devices > 1 else (),
            # On a CPU, XLA copies a buffer that has a layout of its own. Moving the axes ourselves
            # cancels the caller's transpose, but no partitioner could split the outcome.
            moves_axes=platform == "cpu" and devices == 1,
        )
        return {
            n: sum_to(_resized(outputs[n], y.shape[call.batch_ndim :]), y.shape)
            for n, y in results.items()
        }

    def _own_shape(self, name: str, x: Any, platform: str, call: Call) -> Shape:
        """A buffer's shape behind the batch axes, with its padding."""
        shape = x.shape[call.batch_ndim :]
        if name not in self.interleaved or platform not in self.row_multiples:
            return shape
        return (*shape[:-1], shape[-1] + -shape[-1] % self.row_multiples[platform])

    def _result_buffers(
        self, results: Shapes, platform: str, batch: Shape, devices: int, call: Call
    ) -> Shapes:
        """Each has the whole batch, less the axes over which the handler takes all of its sums."""
        summed = [set(shared_axes(results[n].shape, batch)) for n in self.sums if n in results]
        axes = set.intersection(*summed) if summed else ()
        of_sums = partitioning.shared_batch(batch, axes, devices, is_sum=True)
        return {
            n: jax.ShapeDtypeStruct(
                (of_sums if n in self.sums else batch) + self._own_shape(n, y, platform, call),
                y.dtype,
            )
            for n, y in results.items()
        }

    def _scratch_bytes(self, platform: str, batch: Shape, operands: Arrays, call: Call) -> int:
        if not self.scratch or platform == "cpu":
            return 0
        module, examples = native.library(platform).module, math.prod(batch)
        if jax.export.is_symbolic_dim(examples):
            examples = 2**20  # plan for many
        arguments = call.examples(operands) | dict(call.options)
        return self.scratch(module, examples, **arguments)

    def _with_attributes(self, operands: Arrays, call: Call) -> Call:
        if not self.attributes:
            return call
        return call.with_options(**self.attributes(**call.examples(operands), **dict(call.options)))


def _one_for_each_shard(x: Array, batch: Shape, devices: int) -> Array:
    """With copies along the batch axes whose examples share `x`."""
    copies = partitioning.shared_batch(batch, shared_axes(x.shape, batch), devices, is_sum=False)
    return jnp.broadcast_to(x, copies + x.shape[len(batch) :])


def _resized(x: Array, trailing: Shape) -> Array:
    """With its last axes padded with zeros, or cut, to `trailing`."""
    shape = x.shape[: x.ndim - len(trailing)] + trailing
    if shape == x.shape:
        return x
    changes = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    return jax.lax.pad(x, np.zeros((), x.dtype), changes)


def _is_symbolic(*arrays: Any) -> bool:
    return any(jax.export.is_symbolic_dim(size) for x in arrays for size in x.shape)
