"""Puts pruned tokens back in their places."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_prune import _arguments as args
from jax_prune import _eager as eager
from jax_prune._core import sharding
from jax_prune._core.batch import Call
from jax_prune._core.operation import Implementation
from jax_prune._ops.elements import widened
from jax_prune._ops.take_rows import place_rows, through_key_data
from jax_prune._token_trees import read_tokens


@eager.jit
def restore_tokens(
    tokens: Any,
    indices: ArrayLike,
    length: int,
    *,
    axis: int = -1,
    fill_value: ArrayLike = 0,
    implementation: Implementation = None,
) -> Any:
    """The inverse of `prune_tokens`: each token goes to its index on an axis of `length`.

    Args:
      tokens: an array, or a pytree of arrays, whose shapes begin with that of `indices`.
      indices: distinct along `axis`. One of `length` or more marks an unused place. On the device,
        a negative or repeated index gives the invalid marker in all places along its axis.
      length: a static int.
      axis: the token axis of `indices`; -2 for indices per head.
      fill_value: a scalar, for the places that no token goes to.
      implementation: "native", "xla", or None for the faster.

    Returns:
      Arrays like `tokens`, with `length` on the token axis.
    """
    indices = args.integers("indices", indices)
    axis = args.axis("axis", axis, indices.ndim)
    length = args.static_int("length", length, 0)
    _check_indices(indices, length, axis)
    tokens = read_tokens("tokens", tokens, indices.shape, "the shape of indices")

    # The row copy writes zeros by itself. Any other value costs a second pass.
    fills = [args.fill_value(fill_value, leaf) for leaf in jax.tree.leaves(tokens)]
    return _restore_tokens(tokens, indices, fills, length, axis, implementation)


def _check_indices(indices: args.Input, length: int, axis: int) -> None:
    args.check_range("indices", indices, 0, args.INT32_MAX)
    if args.on_host(indices) and not jax.export.is_symbolic_dim(length):
        rising = np.sort(np.moveaxis(indices, axis, -1))
        repeated = rising[..., 1:][(np.diff(rising) == 0) & (rising[..., 1:] < length)]
        if repeated.size:
            raise ValueError(f"indices must be distinct along axis {axis}, got {repeated[0]} twice")


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _restore_tokens(
    tokens: Any,
    indices: Array,
    fills: list[Array | None],
    length: int,
    axis: int,
    implementation: Implementation,
) -> Any:
    count = indices.shape[axis]
    indices = jnp.moveaxis(args.to_int32(indices), axis, -1)
    last = indices.ndim - 1
    call = Call(last, last - axis, implementation, ())

    def restore(leaf: Array, fill: Array | None) -> Array:
        leaf, wrap = through_key_data(leaf)
        placed = place_rows(jnp.moveaxis(leaf, axis, last), indices, length, call, checks=True)
        rows, places = (jnp.moveaxis(placed[name], last, axis) for name in ("rows", "places"))
        if fill is not None:
            is_empty = jnp.expand_dims(places == count, range(places.ndim, rows.ndim))
            rows, is_empty = sharding.alike((rows, is_empty), range(places.ndim))
            filled = jnp.broadcast_to(widened(fill), rows.shape)  # whose gradient is a long sum
            rows = jnp.where(is_empty, filled.astype(rows.dtype), rows)
        return wrap(rows)

    leaves, structure = jax.tree.flatten(tokens)
    return jax.tree.unflatten(structure, map(restore, leaves, fills))
