"""Merges similar tokens by bipartite soft matching (Bolya et al., "Token Merging", 2023)."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_prune import _arguments as args
from jax_prune import _eager as eager
from jax_prune._core import sharding
from jax_prune._core.batch import Arrays
from jax_prune._core.operation import Implementation
from jax_prune._ops.elements import spoilt, sum_dtype
from jax_prune._ops.match_tokens import assign_tokens_op, deal_tokens_op, match_tokens_op
from jax_prune._ops.mean_tokens import mean_tokens_op
from jax_prune._token_trees import read_tokens
from jax_prune.selection import top_k


class Merged(NamedTuple):
    """The tokens, their sizes, which places are in use, and each input token's int32 place."""

    tokens: Any
    sizes: Array
    mask: Array
    assignment: Array


@eager.jit
def merge_tokens(
    x: Any,
    metric: ArrayLike,
    k: int,
    *,
    sizes: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    keep_first: bool = True,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> Merged:
    """Merges the most similar tokens of each row until at most `k` are left.

    Valid tokens go by turns to two sets. Each of the first finds its most similar in the second,
    and those with the best matches join theirs. Of equals, the earlier token wins.

    Args:
      x: floats, or a pytree of them, whose shapes begin with `[..., seq]`.
      metric: `[..., seq, dim]`, compared by cosine; the keys' mean over heads is usual.
      k: a static int, above `seq / 2` and at most `seq`.
      sizes: broadcasts to `[..., seq]`; the tokens' weights in a mean, 1 by default. Pass on those
        of the merge before.
      mask: broadcasts to `[..., seq]`; zero for padding.
      keep_first: leave each row's first valid token as it is.
      precision: of the cosines, as in `jnp.matmul`; None is TF32 for float32 on a GPU.
      implementation: "native", "xla", or None for the faster.

    Returns:
      Tokens listed by position, and their summed sizes in float32 (float64 for a float64 `metric`).
      Unused places come last; they hold zeros and False. Padding is assigned to `k`. Gradients
      reach `x` and `sizes`.
    """
    metric = args.floats("metric", metric)
    args.check_ndim("metric", metric, "..., seq, dim")
    shape, length = metric.shape[:-1], metric.shape[-2]
    k = args.static_int("k", k, 0, length)
    if k != length and 2 * k <= length:
        raise ValueError(f"k must be above half of the {length} tokens, got {k}; merge in steps")
    x = read_tokens("x", x, shape, "metric's [..., seq]", args.floats)
    mask = args.mask("mask", mask)
    args.check_broadcasts("mask", mask, shape, "[..., seq]")
    sizes = args.ordered("sizes", np.float32(1) if sizes is None else sizes)
    args.check_broadcasts("sizes", sizes, shape, "[..., seq]")
    if args.on_host(sizes) and (mask is None or args.on_host(mask)):
        used = sizes if mask is None else np.where(mask, sizes, 0)
        if (used < 0).any():
            raise ValueError(f"sizes must not be negative, got {used[used < 0][0]}")
    options = bool(keep_first), args.precision(precision), implementation
    return _merge_tokens(x, metric, sizes, mask, k, *options)


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def _merge_tokens(
    x: Any,
    metric: Array,
    sizes: Array,
    mask: Array | None,
    k: int,
    keep_first: bool,
    precision: str,
    implementation: Implementation,
) -> Merged:
    axis, length = metric.ndim - 2, metric.shape[-2]
    sizes, mask = args.with_ndim(sizes, axis + 1), args.to_bool(mask, axis + 1)
    x, metric, sizes, mask = sharding.alike((x, metric, sizes, mask), range(axis))
    plan = _plan(lax.stop_gradient(metric), mask, k, keep_first, precision, implementation)

    sizes = sizes.astype(sum_dtype(metric.dtype))
    sizes = jnp.broadcast_to(spoilt(sizes, sizes < 0), (*sizes.shape[:-1], length))

    def merge(leaf: Array) -> Arrays:
        operands = {"x": leaf, "sizes": sizes.astype(sum_dtype(leaf.dtype))}
        return mean_tokens_op(operands | plan, batch_ndim=axis, implementation=implementation)

    leaves, tree = jax.tree.flatten(x)
    merged = [merge(leaf) for leaf in leaves]
    totals = [m["totals"] for m in merged if m["totals"].dtype == sizes.dtype]
    return Merged(
        jax.tree.unflatten(tree, [m["means"] for m in merged]),
        totals[0] if totals else merge(sizes)["totals"],
        plan["kept"] < length,
        plan["assignment"],
    )


def _plan(
    metric: Array,
    mask: Array | None,
    k: int,
    keep_first: bool,
    precision: str,
    implementation: Implementation,
) -> Arrays:
    axis, length = metric.ndim - 2, metric.shape[-2]
    options: dict[str, Any] = {"batch_ndim": axis, "implementation": implementation}
    if mask is not None:
        mask = jnp.broadcast_to(mask, (*mask.shape[:-1], length))
    dealt = deal_tokens_op({"metric": metric, "mask": mask}, **options)
    compared = {name: dealt[name] for name in ("metric", "norms")}
    with jax.debug_nans(False):  # a norm of 0 gives NaN
        matches = match_tokens_op(compared, precision=precision, **options)
        similarity = jnp.where(dealt["norms"][..., ::2] == 0, -np.inf, matches["similarity"])
    turns = args.with_ndim(jnp.arange(0, length, 2, np.int32), axis + 1)
    may_move = turns >= int(keep_first)
    if mask is not None:
        may_move &= turns < mask.sum(-1, np.int32, keepdims=True)
    best = top_k(similarity, length - k, where=may_move, implementation=implementation)
    operands = {"chosen": best.indices, "targets": matches["targets"], "mask": mask}
    return assign_tokens_op(operands | {"order": dealt.get("order")}, length=length, **options)
