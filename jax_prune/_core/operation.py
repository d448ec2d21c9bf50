"""Turns a shape rule and a portable form into a JAX primitive that every transformation accepts."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

from jax_prune._core import native, partitioning, sharding
from jax_prune._core.batch import Arrays, Call, Shape, Shapes, with_sizes
from jax_prune._core.kernel import Kernel

type Implementation = Literal["native", "xla"] | None


class Operation:
    """A primitive over named operands and results that begin with batch axes.

    Args:
      name: of the primitive, and of its handlers.
      shapes: the results of one example, given its operands.
      portable: the XLA form, on the whole batch.
      kernel: present if some platform has a handler.
      summed: for a result, the batch axes over which it is a sum, and so has size 1.
      on_many_devices: a form to take in place of `portable` where the partitioner may split it.
    """

    def __init__(
        self,
        name: str,
        shapes: Callable[[Shapes, Call], Shapes],
        portable: Callable[[Arrays, Call], Arrays],
        kernel: Kernel | None = None,
        summed: Mapping[str, tuple[int, ...]] | None = None,
        on_many_devices: Callable[[Arrays, Call], Arrays] | None = None,
    ) -> None:
        self.name = name
        self.shapes = shapes
        self.portable = portable
        self.kernel = kernel
        self.summed = summed or {}
        self.on_many_devices = on_many_devices

        self.primitive = Primitive(native.target_name(name))
        self.primitive.multiple_results = True
        self.primitive.def_impl(functools.partial(xla.apply_primitive, self.primitive))
        self.primitive.def_abstract_eval(self._abstract_eval)
        batching.fancy_primitive_batchers[self.primitive] = self._batch
        mlir.register_lowering(self.primitive, functools.partial(self._lower, "this platform"))
        for platform in native.LOADED:
            lower = functools.partial(self._lower, platform)
            mlir.register_lowering(self.primitive, lower, platform=platform)

    def __call__(
        self,
        operands: Mapping[str, Array | None],
        *,
        batch_ndim: int,
        inner_ndim: int = 0,
        implementation: Implementation = None,
        **options: Any,
    ) -> Arrays:
        """Binds the primitive. An operand that is None is left out."""
        call = Call(batch_ndim, inner_ndim, implementation, tuple(options.items()))
        return self.bind({name: x for name, x in operands.items() if x is not None}, call)

    def bind(self, operands: Arrays, call: Call) -> Arrays:
        arguments = sharding.align(list(operands.values()), call.batch_ndim)
        outputs = self.primitive.bind(*arguments, names=tuple(operands), call=call)
        return dict(zip(self.results(operands, call), outputs, strict=True))

    def results(self, operands: Mapping[str, Any], call: Call) -> Shapes:
        batch = call.batch_shape(operands)
        return {
            name: jax.ShapeDtypeStruct(self.result_batch(name, batch) + x.shape, x.dtype)
            for name, x in self.shapes(call.examples(operands), call).items()
        }

    def result_batch(self, name: str, batch: Shape) -> Shape:
        return with_sizes(batch, self.summed.get(name, ()), lambda _: 1)

    def _abstract_eval(self, *avals: Any, names: tuple[str, ...], call: Call) -> list[Any]:
        results = self.results(dict(zip(names, avals, strict=True)), call).values()
        return [sharding.result_aval(avals, call.batch_ndim, x.shape, x.dtype) for x in results]

    def _batch(
        self,
        _axis: Any,
        arguments: Sequence[Array],
        axes: Sequence[int | None],
        *,
        names: tuple[str, ...],
        call: Call,
    ) -> tuple[list[Array], list[int | None]]:
        mapped = any(axis is not None for axis in axes)
        if mapped:
            call = dataclasses.replace(call, batch_ndim=call.batch_ndim + 1)
            arguments = [
                jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0)
                for x, axis in zip(arguments, axes, strict=True)
            ]
        results = self.bind(dict(zip(names, arguments, strict=True)), call)
        return list(results.values()), [0 if mapped else None] * len(results)

    def _lower(
        self,
        platform: str,
        ctx: Any,
        *values: Any,
        names: tuple[str, ...],
        call: Call,
    ) -> Any:
        def form(*arguments: Array) -> list[Array]:
            operands = dict(zip(names, arguments, strict=True))
            shapes = self.results(operands, call)
            if 0 in call.batch_shape(operands):  # only the gradient of a shared operand is left
                results = {name: jnp.zeros(x.shape, x.dtype) for name, x in shapes.items()}
            elif self._takes_kernel(platform, operands, call):
                assert self.kernel
                devices = partitioning.partitioned_devices(ctx)
                results = self.kernel.run(self.name, platform, devices, operands, shapes, call)
            elif self.on_many_devices and partitioning.partitioned_devices(ctx) > 1:
                results = self.on_many_devices(operands, call)
            else:
                results = self.portable(operands, call)
            return [results[name] for name in shapes]

        # The primitive's types have settled the sharding. Tracing without them spares every
        # portable form the rules of explicit meshes and of shard_map.
        plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
        with sharding.without_mesh():
            return mlir.lower_fun(form)(ctx.replace(avals_in=plain), *values)

    def _takes_kernel(self, platform: str, operands: Arrays, call: Call) -> bool:
        if self.kernel is None or call.implementation == "xla":
            return False
        library = native.library(platform)
        problem = self.kernel.refusal(operands, call)
        if not problem and not self.kernel.is_meant_for(platform, operands, call):
            return False
        if self.name not in library.operations:
            problem = library.problem or f"there is none for {platform}"
        if not problem:
            return self.kernel.is_chosen(platform, operands, call)
        if call.implementation == "native":
            raise ValueError(f"implementation='native' needs a {self.name} kernel, but {problem}")
        native.warn_once_if_unusable(platform)
        return False
