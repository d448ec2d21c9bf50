"""Scores tokens by the attention they receive, and keeps the best."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_prune import _arguments as args
from jax_prune import _eager as eager
from jax_prune._core.operation import Implementation
from jax_prune._ops.take_rows import through_key_data
from jax_prune._ops.token_scores import column_sums, sums_by_head
from jax_prune._pruning import prune, take_tokens
from jax_prune._token_trees import read_tokens


class Pruned(NamedTuple):
    """The kept tokens, their int32 positions in the input, and which places are in use."""

    tokens: Any
    indices: Array
    mask: Array


@eager.jit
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
    given = {name: x for name, x in operands.items() if x is not None}
    if per_head:
        return sums_by_head(given, weights.ndim - 3, implementation).mT
    return column_sums(given, weights.ndim - 3, implementation)


@eager.jit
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
    leaves, tree = jax.tree.flatten(x)
    unwrapped = [through_key_data(leaf) for leaf in leaves]
    arrays = [array for array, _ in unwrapped] or [jnp.zeros((*scores.shape, 0))]
    operands = {
        "x": arrays[0],
        "scores": jax.lax.stop_gradient(scores),
        "mask": args.to_bool(mask, scores.ndim),
        "keep": args.to_bool(keep, scores.ndim),
    }
    if num_keep is not None:
        operands["num_keep"] = args.with_ndim(args.to_int32(num_keep), scores.ndim - 1)
    given = {name: operand for name, operand in operands.items() if operand is not None}
    kept = prune(given, axis, implementation, k=k, keep_first=keep_first, keep_order=keep_order)
    others = [take_tokens(leaf, kept["indices"], axis, implementation) for leaf in arrays[1:]]
    tokens = [wrap(y) for (_, wrap), y in zip(unwrapped, (kept["rows"], *others), strict=False)]
    return Pruned(jax.tree.unflatten(tree, tokens), kept["indices"], kept["in_use"])
