"""Scores tokens by the attention they receive, and keeps the best."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_prune import _arguments as args
from jax_prune._core.operation import Implementation
from jax_prune._ops.elements import order_keys
from jax_prune._ops.token_scores import token_scores_op
from jax_prune._token_rows import read_tokens, take_tokens
from jax_prune.selection import top_k, top_k_mask


class Pruned(NamedTuple):
    """The kept tokens, their int32 positions in the input, and which places are in use."""

    tokens: Any
    indices: Array
    mask: Array


def token_scores(
    weights: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    query_mask: ArrayLike | None = None,
    per_head: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The attention that each key receives, summed over heads and queries.

    Args:
      weights: `[..., heads, queries, keys]`. Slice the queries to let only some of them vote.
      mask: broadcasts to `weights`; a weight counts where it is nonzero.
      query_mask: `[..., queries]`; zero for padded queries.
      per_head: keep the heads apart.
      implementation: "native", "xla", or None for the faster.

    Returns:
      `[..., keys]`, or `[..., keys, heads]` with `per_head`, in float32 (float64 for float64).
    """
    weights = args.floats("weights", weights)
    args.check_ndim("weights", weights, "..., heads, queries, keys")
    mask, query_mask = args.mask("mask", mask), args.mask("query_mask", query_mask)
    args.check_broadcasts("mask", mask, weights.shape, "the shape of weights")
    queries = (*weights.shape[:-3], weights.shape[-2])
    args.check_broadcasts("query_mask", query_mask, queries, "[..., queries]")
    return _token_scores(weights, mask, query_mask, bool(per_head), implementation)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _token_scores(
    weights: Array,
    mask: Array | None,
    query_mask: Array | None,
    per_head: bool,
    implementation: Implementation,
) -> Array:
    operands = {
        "weights": weights,
        "mask": args.to_bool(mask, weights.ndim),
        "query_mask": args.to_bool(query_mask, weights.ndim - 2),
    }
    batch_ndim = weights.ndim - 3
    if per_head:  # each head becomes an example with one head
        axes = {"weights": -3, "mask": -3, "query_mask": -2}
        operands = {n: jnp.expand_dims(x, axes[n]) for n, x in operands.items() if x is not None}
        batch_ndim += 1
    results = token_scores_op(operands, batch_ndim=batch_ndim, implementation=implementation)
    return results["scores"].mT if per_head else results["scores"]


def prune_tokens(
    x: Any,
    scores: ArrayLike,
    k: int,
    *,
    axis: int = -1,
    mask: ArrayLike | None = None,
    keep: ArrayLike | None = None,
    keep_first: bool = True,
    keep_order: bool = True,
    num_keep: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Pruned:
    """Keeps `k` tokens of each row: the forced ones, then those with the best scores.

    Args:
      x: an array, or a pytree of arrays, whose shapes begin with that of `scores`.
      scores: higher is better, and NaN is highest. Of equals, the earlier token wins.
      k: a static int, from 0 to the number of tokens.
      axis: the token axis of `scores`; -2 for scores per head.
      mask: broadcasts to `scores`; tokens where it is zero are never kept.
      keep: broadcasts to `scores`; forces tokens. If more than `k` are forced, the earliest stay.
      keep_first: force each row's first token that `mask` allows.
      keep_order: list the kept tokens by position. Otherwise the forced ones come first, and then
        the rest by falling score.
      num_keep: lowers `k` for a row. It may be traced, and is clipped to `0..k`.
      implementation: "native", "xla", or None for the faster.

    Returns:
      The tokens, their indices and a mask. Unused places come last; they hold zeros, the length of
      the axis and False. Gradients reach `x` only.
    """
    scores = args.ordered("scores", scores)
    axis = args.axis("axis", axis, scores.ndim)
    k = args.static_int("k", k, 0, scores.shape[axis])
    mask, keep = args.mask("mask", mask), args.mask("keep", keep)
    args.check_broadcasts("mask", mask, scores.shape, "the shape of scores")
    args.check_broadcasts("keep", keep, scores.shape, "the shape of scores")
    if num_keep is not None:
        num_keep = args.integers("num_keep", num_keep)
        rows = scores.shape[:axis] + scores.shape[axis + 1 :]
        args.check_broadcasts("num_keep", num_keep, rows, "the shape of scores without axis")
    x = read_tokens("x", x, scores.shape, "the shape of scores")
    return _prune_tokens(
        x, scores, mask, keep, num_keep, k, axis, bool(keep_first), bool(keep_order), implementation
    )


def _priorities(scores: Array, forced: Array, axis: int) -> Array:
    """Integers in the order of the scores, with one above them all for the forced tokens."""
    keys = order_keys(scores)
    if not jnp.issubdtype(scores.dtype, jnp.floating):
        # Integer scores may use every key. Their places in the sorted row cannot.
        keys = ~jnp.argsort(jnp.argsort(~keys, axis), axis).astype(np.uint32) - 1
    return jnp.where(forced, ~keys.dtype.type(0), keys)


@functools.partial(jax.jit, static_argnums=(5, 6, 7, 8, 9))
def _prune_tokens(
    x: Any,
    scores: Array,
    mask: Array | None,
    keep: Array | None,
    num_keep: Array | None,
    k: int,
    axis: int,
    keep_first: bool,
    keep_order: bool,
    implementation: Implementation,
) -> Pruned:
    scores = jax.lax.stop_gradient(scores)
    length = scores.shape[axis]
    mask, forced = args.to_bool(mask, scores.ndim), args.to_bool(keep, scores.ndim)
    if keep_first and length != 0:
        position = jnp.arange(length, dtype=np.int32)
        position = jnp.expand_dims(position, [a for a in range(scores.ndim) if a != axis])
        first = 0 if mask is None else jnp.where(mask, position, length).min(axis, keepdims=True)
        forced = position == first if forced is None else forced | (position == first)
    if forced is not None:
        scores = _priorities(scores, forced, axis)
    if num_keep is not None:
        count = jnp.minimum(args.to_int32(num_keep), k)
        mask = top_k_mask(scores, count, axis, where=mask, implementation=implementation)
    indices = top_k(
        scores,
        k,
        axis,
        where=mask,
        order="index" if keep_order else "value",
        implementation=implementation,
    ).indices
    tokens = jax.tree.map(lambda leaf: take_tokens(leaf, indices, axis, implementation), x)
    return Pruned(tokens, indices, indices < length)
