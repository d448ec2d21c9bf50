"""Batch axes. Every operand begins with the same number of them, each of full size or of size 1."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

type Arrays = dict[str, Array]
type Shapes = dict[str, jax.ShapeDtypeStruct]
type Shape = tuple[Any, ...]  # sizes are symbolic under jax.export


@dataclasses.dataclass(frozen=True)
class Call:
    """The static part of one use of an operation."""

    batch_ndim: int
    # So many trailing batch axes lie behind the first own axis in memory, as heads lie behind the
    # sequence. Kernels read them there, which turns the caller's moveaxis into a bitcast.
    inner_ndim: int
    implementation: str | None
    options: tuple[tuple[str, Any], ...]

    def __post_init__(self) -> None:
        if self.implementation not in (None, "native", "xla"):
            raise ValueError(
                f"implementation must be None, 'native' or 'xla', got {self.implementation!r}"
            )

    def with_options(self, **options: Any) -> Self:
        return dataclasses.replace(self, options=tuple((dict(self.options) | options).items()))

    def batch_shape(self, operands: Mapping[str, Any]) -> Shape:
        return jnp.broadcast_shapes(*(x.shape[: self.batch_ndim] for x in operands.values()))

    def examples(self, operands: Mapping[str, Any]) -> Shapes:
        """The shapes of one example's operands."""
        return {
            name: jax.ShapeDtypeStruct(x.shape[self.batch_ndim :], x.dtype)
            for name, x in operands.items()
        }


def shared_axes(shape: Shape, batch: Shape) -> tuple[int, ...]:
    """The batch axes along which `shape` broadcasts, counted from the last one.

    They are negative, so that they still hold after `vmap` puts an axis in front.
    """
    return tuple(a - len(batch) for a, size in enumerate(batch) if shape[a] == 1 and size != 1)


def with_sizes(batch: Shape, axes: Iterable[int], size: Callable[[Any], Any]) -> Shape:
    """`batch` with `size(old size)` on each of `axes`."""
    changed = list(batch)
    for axis in axes:
        changed[axis] = size(batch[axis])
    return tuple(changed)


def sum_to(x: Array, shape: Shape) -> Array:
    """Undoes a broadcast from `shape`."""
    axes = tuple(a for a, size in enumerate(shape) if size != x.shape[a])
    return x.sum(axes, keepdims=True) if axes else x


def map_examples(function: Callable[[Arrays], Arrays], operands: Arrays, batch: Shape) -> Arrays:
    """Applies `function` to each example. What examples share is not broadcast."""
    if not batch:
        return function(operands)
    axes = {name: 0 if x.shape[0] == batch[0] else None for name, x in operands.items()}
    operands = {name: x if axes[name] == 0 else x[0] for name, x in operands.items()}
    return jax.vmap(lambda xs: map_examples(function, xs, batch[1:]), (axes,))(operands)
