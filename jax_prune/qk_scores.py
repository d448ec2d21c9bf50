"""Scores tokens by the attention they receive, without the attention weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_prune import _arguments as args
from jax_prune import _attention_inputs as inputs
from jax_prune import _eager as eager
from jax_prune._core import sharding
from jax_prune._core.operation import Implementation
from jax_prune._ops.qk_scores import token_scores_from_qk_op


@eager.jit
def token_scores_from_qk(
    query: ArrayLike,
    key: ArrayLike,
    *,
    key_mask: ArrayLike | None = None,
    query_mask: ArrayLike | None = None,
    is_causal: bool = False,
    query_offset: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    per_head: bool = False,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """`token_scores` of `softmax(scale * query @ key.T)`, in memory linear in the sequence.

    Args:
      query: `[..., queries, heads, dim]`. Slice the queries to let only some of them vote.
      key: `[..., keys, key_heads, dim]`, where `key_heads` divides `heads`.
      key_mask: `[..., keys]`; zero for padded keys, which score 0.
      query_mask: `[..., queries]`; zero for padded queries.
      is_causal: query `i` sees key `j` only if `j <= i + query_offset`.
      query_offset: an int, or one for each example. Needed if queries and keys differ in number.
      scale: of the logits; `dim ** -0.5` by default.
      per_head: keep the key heads apart. Each gets the sum over its query heads.
      precision: the least precision of the products, as in `jnp.matmul`.
      implementation: "native", "xla", or None for the faster.

    Returns:
      `[..., keys]`, or `[..., keys, key_heads]` with `per_head`, in float32 (float64 for float64).
      A query that is padded or sees no key adds nothing.
    """
    arrays, batch = inputs.arrays({"query": query, "key": key})
    sizes = batch, arrays["query"].shape[-3], arrays["key"].shape[-3]
    masks = inputs.masks({"key_mask": key_mask, "query_mask": query_mask}, *sizes)
    offset = inputs.query_offset(query_offset, is_causal, *sizes)
    arrays, scale = inputs.static_scale(arrays, scale, masks.get("query_mask"))
    options = scale, bool(per_head), args.precision(precision), implementation
    return _token_scores_from_qk(arrays, masks, offset, *options)


def _heads_as_queries(query: Array, group: int) -> Array:
    """`[..., queries * group, key heads, dim]`"""
    *batch, queries, heads, dim = query.shape
    grouped = query.reshape(*batch, queries, heads // group, group, dim).swapaxes(-3, -2)
    return grouped.reshape(*batch, queries * group, heads // group, dim)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _token_scores_from_qk(
    arrays: dict[str, Array],
    masks: dict[str, Array],
    query_offset: Array | None,
    scale: float,
    per_head: bool,
    precision: str,
    implementation: Implementation,
) -> Array:
    key_heads = arrays["key"].shape[-2]
    arrays = inputs.with_keys_for_each_shard(arrays)
    query, key = arrays["query"], arrays["key"]
    repeats = max(query.shape[-2] // max(key.shape[-2], 1), 1)
    is_cut = key.shape[-2] == 1 and sharding.shards(query, -2) > 1
    if repeats > 1 and query.shape[-3] < key.shape[-3] and not is_cut:
        # Few queries fill no tile, and each head would read its keys again.
        arrays = {"query": _heads_as_queries(sharding.whole(query, -3, -1), repeats), "key": key}
        if "query_mask" in masks:
            voting = args.with_ndim(masks["query_mask"], max(masks["query_mask"].ndim, 1))
            voting = sharding.alike(voting, range(voting.ndim - 1))
            voting = voting if voting.shape[-1] == 1 else jnp.repeat(voting, repeats, -1)
            masks = masks | {"query_mask": voting}
    else:
        repeats = 1
    heads = inputs.Heads.of(arrays)
    scores = token_scores_from_qk_op(
        heads.operands(arrays, masks, query_offset),
        batch_ndim=heads.batch_ndim + 2,
        inner_ndim=2,
        implementation=implementation,
        scale=scale,
        precision=precision,
        repeats=repeats,
    )["scores"]
    if not per_head:
        return scores.sum((-3, -2))
    scores = scores.sum(-2)
    if scores.shape[-2] != key_heads:  # a sum over repeats, whose shards a reshape would gather
        groups = np.eye(key_heads, dtype=bool).repeat(scores.shape[-2] // key_heads, 1)
        members = args.with_ndim(jnp.asarray(groups[..., None]), scores.ndim + 1)
        scores = jnp.where(members, scores[..., None, :, :], 0).sum(-2)
    return scores.mT
