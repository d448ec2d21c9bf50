"""Attention over a sparse pattern."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_prune import _arguments as args
from jax_prune import _attention_inputs as inputs
from jax_prune import _eager as eager
from jax_prune._core import sharding
from jax_prune._core.batch import Shape
from jax_prune._core.operation import Implementation
from jax_prune._ops.elements import spoilt
from jax_prune._ops.sparse_attention import sparse_attention_op, sparse_attention_weights_op
from jax_prune.patterns import SparsePattern, operands_of


@eager.jit
def sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    pattern: SparsePattern,
    *,
    key_mask: ArrayLike | None = None,
    query_mask: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    is_causal: bool = False,
    query_offset: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """Softmax attention in which each query sees only its keys in `pattern`.

    `pattern` and `mask` have no leading axes, or as many as `(*batch, heads)`.

    Args:
      query: `[..., queries, heads, dim]`.
      key: `[..., keys, key_heads, dim]`, where `key_heads` divides `heads`.
      value: `[..., keys, key_heads, value_dim]`.
      pattern: the pairs, with shape `(queries, keys)`.
      key_mask: `[..., keys]`; zero for padded keys.
      query_mask: `[..., queries]`; zero for padded queries.
      mask: `[..., heads, queries, keys]`; zero drops a pair. It is never expanded.
      is_causal: query `i` sees key `j` only if `j <= i + query_offset`.
      query_offset: an int, or one for each example. Needed if queries and keys differ in number.
      scale: of the logits; `dim ** -0.5` by default.
      precision: the least precision of the products, as in `jnp.matmul`.
      implementation: "native", "xla", or None for the faster.

    Returns:
      `[..., queries, heads, value_dim]`, with zeros for a query that is padded or sees no key.
    """
    masks = {"key_mask": key_mask, "query_mask": query_mask, "mask": mask}
    arrays = {"query": query, "key": key, "value": value}
    options = is_causal, query_offset, scale, precision, implementation
    return attend(arrays, pattern, masks, *options)


@eager.jit
def sparse_attention_weights(
    query: ArrayLike,
    key: ArrayLike,
    pattern: SparsePattern,
    *,
    key_mask: ArrayLike | None = None,
    query_mask: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    is_causal: bool = False,
    query_offset: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """The probabilities behind `sparse_attention`, whose arguments it takes.

    Returns:
      `[..., heads, capacity]` in the order of `pattern.indices`; 0 where masked or padding.
    """
    masks = {"key_mask": key_mask, "query_mask": query_mask, "mask": mask}
    arrays = {"query": query, "key": key}
    options = is_causal, query_offset, scale, precision, implementation
    return attend(arrays, pattern, masks, *options)


def attend(
    arrays: dict[str, Any],
    pattern: SparsePattern,
    masks: dict[str, Any],
    is_causal: bool,
    query_offset: Any,
    scale: Any,
    precision: jax.lax.PrecisionLike,
    implementation: Implementation,
    heads_first: bool = False,
) -> Array:
    """Checks the arguments, and returns the output, or the probabilities if there is no value.

    With `heads_first`, the arrays lie in memory with their heads before their sequence.
    """
    arrays, batch = inputs.arrays(arrays)
    queries, heads = arrays["query"].shape[-3:-1]
    keys = arrays["key"].shape[-3]

    if not isinstance(pattern, SparsePattern):
        raise TypeError(f"pattern must be a SparsePattern, got {type(pattern).__name__}")
    if pattern.shape != (queries, keys):
        raise ValueError(f"pattern must have shape {(queries, keys)}, got {pattern.shape}")
    _check_leading_axes("pattern", pattern.leading_shape, (*batch, heads))

    masks = inputs.masks(masks, batch, queries, keys)
    if "mask" in masks:
        mask = masks["mask"]
        args.check_ndim("mask", mask, "..., queries, keys")
        _check_leading_axes("mask", mask.shape[:-2], (*batch, heads))
        full = (*batch, heads, queries, keys)
        args.check_broadcasts("mask", mask, full, "[..., heads, queries, keys]")

    query_offset = inputs.query_offset(query_offset, is_causal, batch, queries, keys)
    dtype = arrays["query"].dtype
    arrays, scale = inputs.static_scale(arrays, scale, masks.get("query_mask"))
    options = dtype, scale, args.precision(precision), heads_first, implementation
    return _attend(arrays, pattern, masks, query_offset, *options)


def _check_leading_axes(name: str, leading: Shape, full: Shape) -> None:
    """All or none, so that a batch axis is never taken for the heads."""
    sizes = zip(leading, full, strict=False)
    if leading and (len(leading) != len(full) or any(own not in (1, size) for own, size in sizes)):
        raise ValueError(
            f"{name} must have no leading axes, or one for each of (*batch, heads) = {full}, "
            f"of that size or 1; got {leading}"
        )


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7, 8))
def _attend(
    arrays: dict[str, Array],
    pattern: SparsePattern,
    masks: dict[str, Array],
    query_offset: Array | None,
    dtype: np.dtype,
    scale: float,
    precision: str,
    heads_first: bool,
    implementation: Implementation,
) -> Array:
    arrays = inputs.with_keys_for_each_shard(arrays)
    heads = inputs.Heads.of(arrays, heads_first)
    operands = heads.operands(arrays, masks, query_offset)
    for name, x in operands_of(pattern).items():
        operands[name] = heads.split(x, x.ndim - len(pattern.leading_shape))

    operation = sparse_attention_op if "value" in arrays else sparse_attention_weights_op
    results = operation(
        operands,
        batch_ndim=heads.batch_ndim + 2,
        inner_ndim=0 if heads_first else 2,
        implementation=implementation,
        scale=scale,
        precision=precision,
    )
    if "value" in arrays:
        return heads.join(results["out"]).astype(dtype)
    weights = results["weights"].astype(dtype)
    weights = mark_lost_rows(weights, operands["invalid_rows"], operands.get("query_mask"))
    return weights.reshape(*weights.shape[:-3], heads.query_heads, weights.shape[-1])


def mark_lost_rows(weights: Array, invalid: Array, query_mask: Array | None = None) -> Array:
    """An invalid row has no entries that could hold its marker, so its whole matrix gets it."""
    weights, invalid, query_mask = sharding.whole((weights, invalid, query_mask), -1)
    invalid = invalid if query_mask is None else invalid & query_mask
    return spoilt(weights, invalid.any(-1, keepdims=True))
