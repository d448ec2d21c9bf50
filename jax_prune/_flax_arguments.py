"""Converts Flax's masks and dtypes into ours. Flax itself is not imported."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_prune import _arguments as args


def mask(value: ArrayLike) -> args.Input:
    """Flax's masks may have any dtype, and `make_attention_mask` gives floats."""
    value = args.read("mask", value)
    if args.on_host(value) and value.dtype.kind not in "biu" and (value < 0).any():
        raise ValueError("mask must be 0 where it drops; pass `mask >= 0` for an additive mask")
    return value.astype(bool)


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
