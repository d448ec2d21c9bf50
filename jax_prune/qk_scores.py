"""Scores tokens by the attention they receive, without the attention weights."""

import functools

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_prune import _arguments as args
from jax_prune import _attention_inputs as inputs
from jax_prune._core.operation import Implementation
from jax_prune._ops.qk_scores import token_scores_from_qk_op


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
    arrays["query"], scale = inputs.static_scale(arrays["query"], scale)
    options = scale, bool(per_head), args.precision(precision), implementation
    return _token_scores_from_qk(arrays, masks, offset, *options)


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
    heads = inputs.Heads.of(arrays)
    scores = token_scores_from_qk_op(
        heads.operands(arrays, masks, query_offset),
        batch_ndim=heads.batch_ndim + 2,
        inner_ndim=2,
        implementation=implementation,
        scale=scale,
        precision=precision,
    )["scores"]
    return scores.sum(-2).mT if per_head else scores.sum((-3, -2))
