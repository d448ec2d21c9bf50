"""Selection written in plain JAX and NumPy."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

type Pair = tuple[Array, Array]
type TopK = Callable[[Array, int], Pair]

LAX_TOP_K: dict[str, TopK] = {
    "lax.top_k": lax.top_k,
    "lax.top_k unstable": functools.partial(lax.top_k, is_stable=False),
}


def top_by_sort(x: Array, k: int, axis: int, largest: bool) -> Pair:
    """The first `k` values and indices of a stable sort."""
    pair = (x, lax.broadcasted_iota(jnp.int32, x.shape, axis % x.ndim))
    # A descending sort that is stable: reverse, sort, and reverse again.
    orient = functools.partial(jnp.flip, axis=axis) if largest else lambda a: a
    values, indices = map(orient, lax.sort_key_val(*map(orient, pair), dimension=axis))
    return lax.slice_in_dim(values, 0, k, axis=axis), lax.slice_in_dim(indices, 0, k, axis=axis)


def top_by_lax(x: Array, k: int, axis: int, largest: bool, top_k: TopK) -> Pair:
    def orient(a: Array) -> Array:
        if largest:
            return a
        return -a if jnp.issubdtype(a.dtype, jnp.floating) else ~a

    values, indices = top_k(jnp.moveaxis(orient(x), axis, -1), k)
    return jnp.moveaxis(orient(values), -1, axis), jnp.moveaxis(indices, -1, axis)


def last_of(pair: Pair, axis: int) -> Pair:
    values, indices = (lax.index_in_dim(a, -1, axis, keepdims=False) for a in pair)
    return values, indices


@functools.partial(jax.jit, static_argnames=("axis", "largest"))
def last_of_unsorted(values: Array, indices: Array, axis: int, largest: bool) -> Pair:
    place = (jnp.argmin if largest else jnp.argmax)(values, axis, keepdims=True)
    pair = jnp.take_along_axis(values, place, axis), jnp.take_along_axis(indices, place, axis)
    return last_of(pair, axis)


def quantile_by_sort(x: Array, q: float, axis: int) -> Array:
    rank = q * (x.shape[axis] - 1)
    ordered = jnp.sort(x, axis, stable=False)
    low, high, last = (
        lax.index_in_dim(ordered, place, axis, keepdims=False).astype(jnp.float32)
        for place in (math.floor(rank), math.ceil(rank), -1)
    )
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.float32
    between = (1 - rank % 1) * low + rank % 1 * high
    return jnp.where(jnp.isnan(last), jnp.nan, between).astype(dtype)


def mask_by_threshold(x: Array, k: int, axis: int) -> Array:
    """All above the k-th largest, and the earliest of those that tie with it."""
    threshold = lax.index_in_dim(jnp.sort(x, axis, stable=False), -k, axis)
    above, ties = x > threshold, x == threshold
    return above | (ties & (jnp.cumsum(ties, axis) <= k - above.sum(axis, keepdims=True)))


def mask_by_scatter(x: Array, k: int, axis: int, top_k: TopK) -> Array:
    _, indices = top_by_lax(x, k, axis, True, top_k)
    return jnp.put_along_axis(jnp.zeros(x.shape, bool), indices, True, axis, inplace=False)


def numpy_kth(x: np.ndarray, rising_rank: int, axis: int) -> tuple[np.ndarray, np.ndarray]:
    indices = np.argpartition(x, rising_rank - 1, axis).take([rising_rank - 1], axis)
    return np.take_along_axis(x, indices, axis).squeeze(axis), indices.squeeze(axis)


def numpy_top(x: np.ndarray, k: int, axis: int) -> tuple[np.ndarray, np.ndarray]:
    indices = np.argpartition(x, -k, axis).take(np.arange(-k, 0), axis)
    order = np.flip(np.take_along_axis(x, indices, axis).argsort(axis), axis)
    indices = np.take_along_axis(indices, order, axis)
    return np.take_along_axis(x, indices, axis), indices
