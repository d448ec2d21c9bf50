"""Order statistics without a sort.

All functions use the order of NumPy's stable sort: every NaN is greater than +inf, -0.0 equals 0.0,
and among equals the lower index comes first, in both directions.
"""

import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_prune import _arguments as args
from jax_prune import _eager as eager
from jax_prune._core import sharding
from jax_prune._core.operation import Implementation, Operation
from jax_prune._ops.elements import order_keys
from jax_prune._ops.select import SAMPLE_MARGIN, kthvalue_op, top_k_op


class Selected(NamedTuple):
    """Values, copied bit for bit, and their int32 indices along the axis."""

    values: Array
    indices: Array


@eager.jit
def kthvalue(
    x: ArrayLike,
    k: ArrayLike,
    axis: int | None = -1,
    *,
    largest: bool = False,
    where: ArrayLike | None = None,
    keepdims: bool = False,
    implementation: Implementation = None,
) -> Selected:
    """The k-th smallest element along an axis, and its index.

    Args:
      x: floats or integers.
      k: the rank, from 1. An int, or integers that broadcast against `x` without `axis`.
      axis: None flattens `x`.
      largest: count from the largest element instead.
      where: a mask that broadcasts to `x`; only its nonzero places take part.
      keepdims: keep `axis`, with size 1.
      implementation: "native", "xla", or None for the faster.

    Returns:
      Values and indices. Where a row has no element of rank `k`, the value is the invalid marker
      and the index is the length of the axis.
    """
    x, where, axis = _read_rows(x, where, axis)
    k = args.integers("k", k)
    rows, length = _split_shape(x.shape, axis)
    args.check_range("k", k, 1, length)
    args.broadcast_shapes(x=rows, k=k.shape)
    return _kthvalue(x, *_split_rank(k), where, axis, bool(largest), bool(keepdims), implementation)


@eager.jit
def top_k(
    x: ArrayLike,
    k: int,
    axis: int = -1,
    *,
    largest: bool = True,
    where: ArrayLike | None = None,
    order: Literal["value", "index"] = "value",
    implementation: Implementation = None,
) -> Selected:
    """The k largest elements along an axis, and their indices.

    Args:
      x: floats or integers.
      k: a static int, from 0 to the length of the axis.
      axis: the axis to select along. It has size `k` in the results.
      largest: False selects the smallest.
      where: a mask that broadcasts to `x`; only its nonzero places take part.
      order: "value" lists the best first, "index" lists the winners by rising index.
      implementation: "native", "xla", or None for the faster.

    Returns:
      Values and indices. Places that `where` leaves unfilled come last. Their index is the length
      of the axis, and their value is -inf (+inf for the smallest; the extreme for integers).
    """
    x = args.ordered("x", x)
    x, where, _ = _read_rows(x, where, axis := args.axis("axis", axis, x.ndim))
    k = args.static_int("k", k, 0, x.shape[axis])
    if order not in ("value", "index"):
        raise ValueError(f"order must be 'value' or 'index', got {order!r}")
    return _top_k(x, where, k, axis, bool(largest), order == "index", implementation)


@eager.jit
def top_k_mask(
    x: ArrayLike,
    k: ArrayLike,
    axis: int | None = -1,
    *,
    largest: bool = True,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """True at the k largest elements along an axis: at exactly k, however many tie.

    Args:
      x: floats or integers.
      k: an int, from 0 to the length of the axis. Or integers, one for each row, which may be
        traced and are clipped to that range.
      axis: None selects from the whole array.
      largest: False selects the smallest.
      where: a mask that broadcasts to `x`; only its nonzero places can be true.
      implementation: "native", "xla", or None for the faster.
    """
    x, where, axis = _read_rows(x, where, axis)
    k = args.integers("k", k)
    rows, length = _split_shape(x.shape, axis)
    if k.ndim == 0:
        args.check_range("k", k, 0, length)
    args.check_broadcasts("k", k, rows, "the shape of x without axis")
    return _top_k_mask(x, *_split_rank(k), where, axis, bool(largest), implementation)


def _read_rows(x: Any, where: Any, axis: int | None) -> tuple[args.Input, args.Input, int | None]:
    x = args.ordered("x", x)
    where = args.mask("where", where)
    args.check_broadcasts("where", where, x.shape, "the shape of x")
    if axis is None or (x.ndim == 0 and axis in (0, -1)):
        args.check_axis_size("the flattened x", math.prod(x.shape))
        return x, where, None
    return x, where, args.axis("axis", axis, x.ndim)


def _split_shape(shape: tuple[int, ...], axis: int | None) -> tuple[tuple[int, ...], int]:
    """The shape without `axis`, and the length of a row."""
    if axis is None:
        return (), math.prod(shape)
    return shape[:axis] + shape[axis + 1 :], shape[axis]


def _split_rank(k: args.Input) -> tuple[args.Input | None, int]:
    """An array of ranks or a static one, for which kernels can plan."""
    return (None, int(k)) if args.on_host(k) and k.ndim == 0 else (k, 0)


def _flatten(x: Array, where: Array | None, axis: int | None) -> tuple[Array, Array | None, int]:
    if axis is not None:
        return x, where, axis
    x, where = sharding.alike((x, where), ())
    return x.ravel(), None if where is None else jnp.broadcast_to(where, x.shape).ravel(), 0


def select(
    operation: Operation,
    x: Array,
    where: Array | None,
    ranks: Array | None,
    axis: int,
    implementation: Implementation,
    **options: Any,
) -> tuple[Selected, int]:
    """Runs a selection primitive along `axis`.

    `ranks` may add leading axes, so the axis of the results is returned with them.
    """
    inner_ndim = x.ndim - 1 - axis
    ndim = max(x.ndim, 0 if ranks is None else ranks.ndim + 1)
    axis = ndim - 1 - inner_ndim
    where = args.to_bool(where, ndim)
    results = operation(
        {
            "x": jnp.moveaxis(args.with_ndim(x, ndim), axis, -1),
            "where": None if where is None else jnp.moveaxis(where, axis, -1),
            "ranks": None if ranks is None else args.with_ndim(args.to_int32(ranks), ndim - 1),
        },
        batch_ndim=ndim - 1,
        inner_ndim=inner_ndim,
        implementation=implementation,
        sample_margin=SAMPLE_MARGIN,
        is_strided=any(size != 1 for size in x.shape[x.ndim - inner_ndim :]),
        **options,
    )
    return Selected(*(jnp.moveaxis(results[name], -1, axis) for name in Selected._fields)), axis


@functools.partial(jax.jit, static_argnums=(2, 4, 5, 6, 7))
def _kthvalue(
    x: Array,
    ranks: Array | None,
    k: int,
    where: Array | None,
    axis: int | None,
    largest: bool,
    keepdims: bool,
    implementation: Implementation,
) -> Selected:
    rows, where, row_axis = _flatten(x, where, axis)
    options = {"k": k, "largest": largest, "with_next": False}
    found, row_axis = select(kthvalue_op, rows, where, ranks, row_axis, implementation, **options)
    if keepdims and axis is not None:
        return found
    ones = (1,) * x.ndim if keepdims else ()
    squeezed = (y.squeeze(row_axis) for y in found)
    return Selected(*(y.reshape(y.shape + ones) for y in squeezed))


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _top_k(
    x: Array,
    where: Array | None,
    k: int,
    axis: int,
    largest: bool,
    by_index: bool,
    implementation: Implementation,
) -> Selected:
    options = {"k": k, "largest": largest, "by_index": by_index}
    return select(top_k_op, x, where, None, axis, implementation, **options)[0]


@functools.partial(jax.jit, static_argnums=(2, 4, 5, 6))
def _top_k_mask(
    x: Array,
    ranks: Array | None,
    k: int,
    where: Array | None,
    axis: int | None,
    largest: bool,
    implementation: Implementation,
) -> Array:
    """Compares with the last winner, in XLA, which fuses that into whatever uses the mask."""
    rows, where, axis = _flatten(jax.lax.stop_gradient(x), where, axis)
    options = {"k": k, "largest": largest, "with_next": False}
    last, _ = select(kthvalue_op, rows, where, ranks, axis, implementation, **options)
    # A row without a k-th element wants none of its elements, or more than it has.
    wants_any = args.with_ndim(jnp.asarray(k if ranks is None else ranks) > 0, rows.ndim - 1)
    parts = last, rows, args.to_bool(where, rows.ndim), jnp.expand_dims(wants_any, axis)
    last, rows, where, wants_any = sharding.whole(parts, axis)
    keys, last_key = order_keys(rows, largest), order_keys(last.values, largest)
    index = jnp.arange(rows.shape[axis], dtype=np.int32)
    index = jnp.expand_dims(index, [a for a in range(rows.ndim) if a != axis])
    wins = (keys < last_key) | ((keys == last_key) & (index <= last.indices))
    wins = jnp.where(last.indices < rows.shape[axis], wins, wants_any)
    return (wins if where is None else wins & where).reshape(x.shape)
