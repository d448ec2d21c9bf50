"""Compares two results without copying them from the device."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from benchmarks.case import Function
from benchmarks.machine import on_gpu, torch


def product_tolerance(dtype: DTypeLike) -> float:
    """For results of matrix products, which a GPU takes in TF32 for float32."""
    if jnp.dtype(dtype).itemsize == 2:
        return 4e-2
    return 1e-2 if on_gpu() else 1e-4


def as_arrays(result: Any) -> list[Array]:
    """The arrays in a result of any library, as a flat list of JAX arrays."""
    if isinstance(result, tuple | list):
        return [x for part in result for x in as_arrays(part)]
    if isinstance(result, Array | np.ndarray | np.generic):
        return [jnp.asarray(result)]
    tensor = result.detach()
    if tensor.dtype == torch.int64:
        tensor = tensor.int()
    # A view may have strides or an alignment that JAX refuses.
    return [jnp.from_dlpack(tensor.clone(memory_format=torch.contiguous_format))]


def error_between(
    ours: list[Array],
    theirs: list[Array],
    digest: Function | None = None,
    inputs: Sequence[Any] = (),
) -> float:
    """The largest difference, as a share of the largest magnitude in its array.

    It is infinite if shapes, integers, booleans or the places of NaN differ.
    """
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return math.inf
    return float(_error(ours, theirs, digest, inputs if digest else ()))


@functools.partial(jax.jit, static_argnums=2)
def _error(
    ours: list[Array], theirs: list[Array], digest: Function | None, inputs: Sequence[Any]
) -> Array:
    if digest:
        ours, theirs = digest(ours, *inputs), digest(theirs, *inputs)
    return jnp.stack([_array_error(a, b) for a, b in zip(ours, theirs, strict=True)]).max()


def _array_error(ours: Array, theirs: Array) -> Array:
    if not jnp.issubdtype(ours.dtype, jnp.floating):
        return jnp.where(jnp.all(ours == theirs), 0.0, jnp.inf)
    ours, theirs = ours.astype(jnp.float32), theirs.astype(jnp.float32)
    same = (ours == theirs) | (jnp.isnan(ours) & jnp.isnan(theirs))
    gaps = jnp.nan_to_num(jnp.abs(ours - theirs), nan=jnp.inf, posinf=jnp.inf)
    magnitude = jnp.where(jnp.isfinite(theirs), jnp.abs(theirs), 0).max()
    return jnp.where(same.all(), 0.0, jnp.where(same, 0, gaps).max() / magnitude)
