"""Converts Flax's masks, dtypes and precisions into ours. Flax itself is not imported."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_prune import _arguments as args


def mask(value: ArrayLike) -> args.Input:
    """Flax's masks may have any dtype, and `make_attention_mask` gives floats."""
    return args.read("mask", value).astype(bool)


def is_padding(keeps: args.Input, ndim: int) -> bool:
    """Whether a mask is `[..., 1, 1, keys]`, for attention weights of `ndim` axes."""
    return keeps.ndim == ndim and keeps.shape[-3:-1] == (1, 1)


def promote_dtype(arrays: tuple[Array, ...], *, dtype: DTypeLike | None) -> tuple[Array, ...]:
    """Flax's default: `dtype`, or else the arrays' common one, with float32 for integers."""
    wanted = getattr(arrays[0], "dtype", None) if dtype is None else np.dtype(dtype)
    if all(isinstance(x, Array) and x.dtype == wanted for x in arrays) and wanted in args.FLOATS:
        return arrays  # an eager call would spend longer on finding that out than on attention
    if dtype is None:
        common = jnp.result_type(*arrays)
        dtype = common if jnp.issubdtype(common, jnp.inexact) else jnp.float32
    return tuple(jnp.asarray(x, dtype) for x in arrays)


def precision(value: Any) -> Any:
    """Of one precision for each factor, the higher."""
    if isinstance(value, tuple):
        return max(map(lax.Precision, value), key=lambda level: level.value)
    return value
