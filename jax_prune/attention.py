"""Attention over a sparse pattern."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_prune import _arguments as args
from jax_prune._core.batch import Shape
from jax_prune._core.operation import Implementation
from jax_prune._ops.elements import sum_dtype
from jax_prune._ops.sparse_attention import sparse_attention_op, sparse_attention_weights_op
from jax_prune.patterns import SparsePattern, operands_of

_MAX_DIM = 256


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
    arrays = {name: args.floats(name, x) for name, x in arrays.items()}
    batch = _check_arrays(arrays)
    queries, heads, dim = arrays["query"].shape[-3:]
    keys = arrays["key"].shape[-3]

    if not isinstance(pattern, SparsePattern):
        raise TypeError(f"pattern must be a SparsePattern, got {type(pattern).__name__}")
    if pattern.shape != (queries, keys):
        raise ValueError(f"pattern must have shape {(queries, keys)}, got {pattern.shape}")
    _check_leading_axes("pattern", pattern.leading_shape, (*batch, heads))

    masks = {name: args.mask(name, x) for name, x in masks.items() if x is not None}
    args.check_broadcasts("key_mask", masks.get("key_mask"), (*batch, keys), "[..., keys]")
    args.check_broadcasts(
        "query_mask", masks.get("query_mask"), (*batch, queries), "[..., queries]"
    )
    if "mask" in masks:
        mask = masks["mask"]
        args.check_ndim("mask", mask, "..., queries, keys")
        _check_leading_axes("mask", mask.shape[:-2], (*batch, heads))
        full = (*batch, heads, queries, keys)
        args.check_broadcasts("mask", mask, full, "[..., heads, queries, keys]")

    if is_causal:
        if query_offset is None and queries != keys:
            raise ValueError(
                f"is_causal with {queries} queries and {keys} keys needs query_offset: 0 aligns "
                f"the first query with the first key, {keys - queries} the last with the last"
            )
        query_offset = args.integers("query_offset", 0 if query_offset is None else query_offset)
        args.check_broadcasts("query_offset", query_offset, batch, "the batch axes")
    elif query_offset is not None:
        raise ValueError("query_offset needs is_causal=True")

    scale = args.read("scale", max(dim, 1) ** -0.5 if scale is None else scale)
    if scale.ndim:
        raise ValueError(f"scale must be a scalar, got shape {scale.shape}")
    if not args.on_host(scale):  # through the queries, it also gets its gradient
        arrays["query"], scale = _scaled(arrays["query"], scale), 1.0
    options = float(scale), args.precision(precision), heads_first, implementation
    return _attend(arrays, pattern, masks, query_offset, *options)


def _check_arrays(arrays: dict[str, args.Input]) -> Shape:
    """Returns the batch axes."""
    for name, x in arrays.items():
        args.check_ndim(name, x, "..., seq, heads, dim")
        if x.shape[-1] > _MAX_DIM:
            raise ValueError(
                f"{name} may have a head size of {_MAX_DIM} at most, got {x.shape[-1]}"
            )
    args.check_same_dtype(**arrays)
    query, key = arrays["query"], arrays["key"]
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key must have query's head size {query.shape[-1]}, got {key.shape[-1]}")
    if key.shape[-2] != query.shape[-2] and (not key.shape[-2] or query.shape[-2] % key.shape[-2]):
        raise ValueError(f"key's heads must divide query's {query.shape[-2]}, got {key.shape[-2]}")
    value: args.Input = arrays.get("value", key)
    if value.shape[-3:-1] != key.shape[-3:-1]:
        raise ValueError(
            f"value must have key's length and heads {key.shape[-3:-1]}, got {value.shape[-3:-1]}"
        )
    return args.broadcast_shapes(**{name: x.shape[:-3] for name, x in arrays.items()})


def _check_leading_axes(name: str, leading: Shape, full: Shape) -> None:
    """All or none, so that a batch axis is never taken for the heads."""
    sizes = zip(leading, full, strict=False)
    if leading and (len(leading) != len(full) or any(own not in (1, size) for own, size in sizes)):
        raise ValueError(
            f"{name} must have no leading axes, or one for each of (*batch, heads) = {full}, "
            f"of that size or 1; got {leading}"
        )


@jax.jit
def _scaled(query: Array, scale: Array) -> Array:
    wide = sum_dtype(query.dtype)
    return (query.astype(wide) * scale.astype(wide)).astype(query.dtype)


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def _attend(
    arrays: dict[str, Array],
    pattern: SparsePattern,
    masks: dict[str, Array],
    query_offset: Array | None,
    scale: float,
    precision: str,
    heads_first: bool,
    implementation: Implementation,
) -> Array:
    # An example is one head. The batch axes are (*batch, key heads, query heads of a key head).
    batch_ndim = max(x.ndim for x in arrays.values()) - 3
    heads, key_heads = arrays["query"].shape[-2], arrays["key"].shape[-2]
    groups = (key_heads, heads // key_heads if key_heads else 1)

    def split_heads(x: Array, own_ndim: int, axis: int = batch_ndim) -> Array:
        x = args.with_ndim(x, batch_ndim + 1 + own_ndim)
        count = x.shape[axis]
        split = groups if count == heads else (count, 1)
        return x.reshape(*x.shape[:axis], *split, *x.shape[axis + 1 :])

    def for_all_heads(x: Array, own_ndim: int) -> Array:
        x = args.with_ndim(x, batch_ndim + own_ndim)
        return jnp.expand_dims(x, (batch_ndim, batch_ndim + 1))

    def by_head(x: Array) -> Array:
        # Transposing comes last, so that the lowering can cancel it.
        return jnp.moveaxis(split_heads(x, 2, batch_ndim + 1), -4, -2)

    operands = {name: by_head(x) for name, x in arrays.items()}
    for name, x in operands_of(pattern).items():
        operands[name] = split_heads(x, x.ndim - len(pattern.leading_shape))
    for name, x in masks.items():
        x = x.astype(bool)
        operands[name] = split_heads(x, 2) if name == "mask" else for_all_heads(x, 1)
    if query_offset is not None:
        operands["query_offset"] = for_all_heads(args.to_int32(query_offset), 0)

    operation = sparse_attention_op if "value" in arrays else sparse_attention_weights_op
    results = operation(
        operands,
        batch_ndim=batch_ndim + 2,
        inner_ndim=0 if heads_first else 2,
        implementation=implementation,
        scale=scale,
        precision=precision,
    )
    if "value" not in arrays:
        weights = results["weights"]
        return weights.reshape(*weights.shape[:-3], heads, weights.shape[-1])
    out = jnp.moveaxis(results["out"], -2, -4)
    return out.reshape(*out.shape[:-3], heads, out.shape[-1])
