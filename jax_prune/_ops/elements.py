"""What the portable forms need to know about single elements: bits, order and markers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike


def sum_dtype(dtype: Any) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def widened(x: Array) -> Array:
    """Floats in the dtype of their sums, and anything else as it is."""
    return x.astype(sum_dtype(x.dtype)) if jnp.issubdtype(x.dtype, jnp.floating) else x


def invalid_marker(dtype: Any) -> np.ndarray:
    """What stands in for a result that bad input on the device has spoilt."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.array(np.nan, dtype)
    if dtype == np.bool_:
        return np.array(False)
    limits = jnp.iinfo(dtype)
    return np.array(limits.min or limits.max, dtype)


def worst_value(dtype: Any, largest: bool) -> np.ndarray:
    """The value that loses to every other but NaN."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.array(-np.inf if largest else np.inf, dtype)
    limits = jnp.iinfo(dtype)
    return np.array(limits.min if largest else limits.max, dtype)


def as_words(value: np.ndarray) -> list[int]:
    """A scalar repeated over 16 bytes, for kernels that write it without knowing its dtype."""
    return np.repeat(value, 16 // value.itemsize).view(np.int64).tolist()


def _unsigned(dtype: Any) -> np.dtype:
    return np.dtype(f"uint{8 * np.dtype(dtype).itemsize}")


def order_keys(x: Array, largest: bool = False) -> Array:
    """Unsigned integers that rise in the order of NumPy's sort, or fall if `largest`.

    XLA's own float comparison flushes subnormals on a CPU, and tells -NaN from NaN in `top_k`.
    """
    unsigned = _unsigned(x.dtype)
    keys = lax.bitcast_convert_type(x, unsigned)
    sign = unsigned.type(1 << (8 * unsigned.itemsize - 1))
    if jnp.issubdtype(x.dtype, jnp.floating):
        magnitude = keys & ~sign
        keys = jnp.where(keys >= sign, sign - magnitude, sign + magnitude)
        infinity = np.array(np.inf, x.dtype).view(unsigned)
        keys = jnp.where(magnitude > infinity, sign + infinity + unsigned.type(1), keys)
    elif jnp.issubdtype(x.dtype, jnp.signedinteger):
        keys ^= sign
    return ~keys if largest else keys


def gather(x: Array, indices: Array, beyond: np.ndarray | Array, negative: np.ndarray) -> Array:
    """`x[indices]` bit for bit, with a constant for each kind of index outside `x`."""
    if jnp.issubdtype(x.dtype, jnp.floating) and jnp.finfo(x.dtype).bits >= 8:
        return _gather_bits(x, indices, jnp.asarray(beyond), jnp.asarray(negative))
    return _gather(x, indices, beyond, negative)


def _gather(x: Array, indices: Array, beyond: ArrayLike, negative: ArrayLike) -> Array:
    shape = indices.shape + x.shape[1:]
    rows = jnp.zeros(shape, x.dtype) if x.shape[0] == 0 else jnp.take(x, indices, 0, mode="clip")
    indices = jnp.expand_dims(indices, range(indices.ndim, len(shape)))
    return jnp.where(indices < 0, negative, jnp.where(indices < x.shape[0], rows, beyond))


@jax.custom_jvp
def _gather_bits(x: Array, indices: Array, beyond: Array, negative: Array) -> Array:
    """XLA may widen small floats on their way, which changes the payload of a NaN."""
    bits, *constants = (y.view(_unsigned(x.dtype)) for y in (x, beyond, negative))
    return _gather(bits, indices, *constants).view(x.dtype)


@_gather_bits.defjvp
def _gather_bits_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Bits have no derivative, which would silently be zero."""
    x, beyond, negative = (widened(tangents[i]) for i in (0, 2, 3))
    found = _gather_bits(*primals)
    return found, _gather(x, primals[1], beyond, negative).astype(found.dtype)


def scatter(rows: Array, indices: Array, length: int, fill: int) -> Any:
    """`.at[indices]` of `length` rows of `fill`, in which a negative index does not wrap round."""
    base = jnp.full((length, *rows.shape[1:]), fill, rows.dtype)
    return base.at[jnp.where(indices < 0, length, indices)]


def spoilt(x: Array, where: Array) -> Array:
    """`x` with the invalid marker at `where`."""
    with jax.debug_nans(False):  # which would raise at the marker itself, if `jit` is disabled
        return jnp.where(where, invalid_marker(x.dtype), x)
