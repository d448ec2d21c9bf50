"""Quantiles by selection."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_prune import _arguments as args
from jax_prune import _eager as eager
from jax_prune._core import sharding
from jax_prune._core.batch import Arrays
from jax_prune._core.operation import Implementation
from jax_prune._ops.elements import spoilt, sum_dtype
from jax_prune._ops.quantile_position import exact_position_op, position
from jax_prune._ops.select import kthvalue_op
from jax_prune.selection import select

type Method = Literal["linear", "lower", "higher", "midpoint", "nearest"]
# (some form of q, the rows' counts, a dtype) -> the quantiles' `position`.
type Locate = Callable[[Any, Array, np.dtype], Arrays]


def quantile(
    x: ArrayLike,
    q: ArrayLike | Sequence[float],
    axis: int | Sequence[int] | None = None,
    *,
    method: Method = "linear",
    where: ArrayLike | None = None,
    keepdims: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Quantiles along axes, with the shapes and dtypes of `jnp.quantile`.

    Args:
      x: floats or integers.
      q: a number in [0, 1], or an array of them, whose axes lead the result.
      axis: the axis or axes to reduce; None means all.
      method: what to take between two elements. "nearest" rounds halves down.
      where: a mask that broadcasts to `x`; `~jnp.isnan(x)` gives `nanquantile`.
      keepdims: keep the reduced axes, with size 1.
      implementation: "native", "xla", or None for the faster.

    Returns:
      The quantiles; NaN for a row that is empty or holds a NaN.
    """
    x = args.array("x", x)
    x = args.ordered("x", x.astype(np.uint8) if x.dtype == np.bool_ else x)
    where = args.mask("where", where)
    args.check_broadcasts("where", where, x.shape, "the shape of x")
    if method not in get_args(Method.__value__):
        raise ValueError(f"method must be one of {get_args(Method.__value__)}, got {method!r}")

    listed = range(x.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    axes = tuple(sorted(args.axis("axis", a, x.ndim) for a in listed))
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis must name each axis once, got {axis}")
    args.check_axis_size(
        "x, with the reduced axes joined,", length := math.prod(x.shape[a] for a in axes)
    )

    count = length if where is None and not jax.export.is_symbolic_dim(length) else None
    locate, q_form, q_ndim = _read_q(q, count, x.dtype, not isinstance(x, jax.core.Tracer))
    return _quantile(x, q_form, where, locate, q_ndim, axes, method, bool(keepdims), implementation)


@eager.jit
def median(
    x: ArrayLike,
    axis: int | Sequence[int] | None = None,
    *,
    where: ArrayLike | None = None,
    keepdims: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The median along axes, as `jnp.median` gives it. The arguments are those of `quantile`."""
    return quantile(
        x,
        0.5,
        axis,
        method="midpoint",
        where=where,
        keepdims=keepdims,
        implementation=implementation,
    )


def _read_q(q: Any, count: int | None, dtype: np.dtype, is_eager: bool) -> tuple[Locate, Any, int]:
    """How to locate `q` in rows of `count` elements, if that is known; its form; and its ndim."""
    # Python's numbers are remembered here, because `eager.jit` would compile for each of them.
    if type(q) is float:
        return _remembered_q(q, count, dtype, is_eager)
    if isinstance(q, list | tuple) and set(map(type, q)) == {float}:
        return _remembered_q(tuple(q), count, dtype, is_eager)
    return _convert_q(q, count, dtype)


def _convert_q(q: Any, count: int | None, dtype: np.dtype) -> tuple[Locate, Any, int]:
    q = args.read("q", q)
    if jnp.issubdtype(q.dtype, jnp.complexfloating):
        raise TypeError(f"q must be real, got {q.dtype}")
    if not args.on_host(q):
        return _locate_number, q, q.ndim
    if not np.all((q >= 0) & (q <= 1)):
        raise ValueError(f"q must lie in [0, 1], got {q}")
    q = q.astype(np.float32 if q.dtype == np.float32 else np.float64)
    if count is not None:  # known ranks spare the device two launches
        place = position(q, np.int32(count), sum_dtype(_result_dtype(dtype)))
        return _already_located, place, q.ndim
    if q.dtype == np.float64:
        return _locate_bits, np.ascontiguousarray(q[..., None]).view(np.uint32), q.ndim
    return _locate_number, q, q.ndim


@functools.lru_cache
def _remembered_q(
    q: Any, count: int | None, dtype: np.dtype, is_eager: bool
) -> tuple[Locate, Any, int]:
    locate, form, ndim = _convert_q(q, count, dtype)
    # Copying it to a GPU for each call would take longer than the call.
    return locate, sharding.outside_traces(jax.device_put, form) if is_eager else form, ndim


def _result_dtype(dtype: np.dtype) -> np.dtype:
    if jnp.issubdtype(dtype, jnp.floating):
        return dtype
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def _already_located(place: Arrays, _count: Array, _dtype: np.dtype) -> Arrays:
    return place


def _locate_bits(q_bits: Array, count: Array, dtype: np.dtype) -> Arrays:
    return exact_position_op({"q_bits": q_bits, "count": count}, batch_ndim=count.ndim, dtype=dtype)


def _locate_number(q: Array, count: Array, dtype: np.dtype) -> Arrays:
    return position(q.astype(sum_dtype(q.dtype)), count, dtype)


def _join_axes(x: Array, axes: tuple[int, ...]) -> tuple[Array, int]:
    """Makes one axis of `axes`, where the last of them is. Adjacent axes need no copy."""
    first = axes[-1] + 1 - len(axes) if axes else 0
    end = first + len(axes)
    x = jnp.moveaxis(x, axes, range(first, end))
    return x.reshape(*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]), first


@jax.custom_jvp
def _interpolate(low: Array, high: Array, fraction: Array) -> Array:
    mixed = low * (1 - fraction) + high * fraction
    # XLA turns two halves into half a sum. Where that overflows, the difference cannot.
    mixed = jnp.where(jnp.isinf(mixed) & jnp.isfinite(low), low + (high - low) * fraction, mixed)
    return jnp.where(low == high, low, jnp.clip(mixed, low, high))  # which undoes rounding


_interpolate.defjvps(
    lambda tangent, _, low, high, fraction: tangent * (1 - fraction),
    lambda tangent, _, low, high, fraction: tangent * fraction,
    lambda tangent, _, low, high, fraction: tangent * jnp.where(low == high, 0, high - low),
)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6, 7, 8))
def _quantile(
    x: Array,
    q_form: Any,
    where: Array | None,
    locate: Locate,
    q_ndim: int,
    axes: tuple[int, ...],
    method: Method,
    keepdims: bool,
    implementation: Implementation,
) -> Array:
    x, where = sharding.whole((x, args.to_bool(where, x.ndim)), *axes)
    q_form = sharding.alike(q_form, ())
    rows, axis = _join_axes(x, axes)
    length = rows.shape[axis]
    count = jnp.asarray(length, np.int32)
    if where is not None:
        shape = [x.shape[a] if a in axes else size for a, size in enumerate(where.shape)]
        where = _join_axes(jnp.broadcast_to(where, shape), axes)[0]
        count = where.sum(axis, dtype=np.int32)

    dtype = _result_dtype(x.dtype)
    wide = sum_dtype(dtype)
    ndim = q_ndim + rows.ndim - 1  # the rows' axes lie behind q's
    q_form = jax.tree.map(lambda part: jnp.expand_dims(part, range(q_ndim, ndim)), q_form)
    place = locate(q_form, args.with_ndim(count, ndim), wide)
    ranks = place["ranks"]
    options = {"k": 0, "largest": False, "with_next": True}
    found, axis = select(kthvalue_op, rows, where, ranks, axis, implementation, **options)
    low, high = jnp.unstack(found.values.astype(dtype), axis=axis)
    has_low, has_high = jnp.unstack(found.indices < length, axis=axis)
    low = jnp.where(has_low, low, 0)  # a marker would reach the gradient for q
    fraction = jnp.broadcast_to(place["fraction"], low.shape)
    high = jnp.where(has_high & (fraction > 0), high, low)
    if method in ("linear", "midpoint"):
        fraction = fraction if method == "linear" else jnp.full_like(fraction, 0.5)
        result = _interpolate(low.astype(wide), high.astype(wide), fraction).astype(dtype)
    else:
        takes_high = place["past_half"] if method == "nearest" else method == "higher"
        result = jnp.where(takes_high, high, low)
    result = spoilt(result, ~has_low)
    return jnp.expand_dims(result, [q_ndim + a for a in axes]) if keepdims else result
