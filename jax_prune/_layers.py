"""What the layers of `nnx` and `linen` compute. They own the parameters; Flax is not imported."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_prune import _arguments as args
from jax_prune import _attention_inputs as inputs
from jax_prune import _flax_arguments as from_flax
from jax_prune._core.batch import Shape
from jax_prune._core.operation import Implementation
from jax_prune._dense_attention import dense_attention
from jax_prune.attention import sparse_attention
from jax_prune.patterns import SparsePattern
from jax_prune.qk_scores import token_scores_from_qk
from jax_prune.ranking import rank_attention
from jax_prune.tokens import Pruned, prune_tokens

type Projection = Callable[[Array], Array]

# An item sums over its neighbours' ranks, so they count towards the fan-in. Its own rank does not.
rank_kernel_init = jax.nn.initializers.lecun_normal(in_axis=(1, 2), batch_axis=0)


class Attention(NamedTuple):
    """A multi-head attention layer with its parameters bound."""

    query: Projection
    key: Projection
    value: Projection
    out: Projection
    precision: Any
    implementation: Implementation

    def project(self, inputs_q: Array, inputs_k: Array, inputs_v: Array) -> tuple[Array, ...]:
        projected = self.query(inputs_q), self.key(inputs_k), self.value(inputs_v)
        return from_flax.promote_dtype(projected, dtype=None)

    @property
    def options(self) -> dict[str, Any]:
        return {"precision": self.precision, "implementation": self.implementation}


def head_dim(qkv_features: int, num_heads: int) -> int:
    num_heads = args.static_int("num_heads", num_heads, 1)
    if qkv_features % num_heads:
        raise ValueError(f"num_heads must divide the {qkv_features} qkv_features, got {num_heads}")
    return qkv_features // num_heads


def read_tokens(name: str, x: ArrayLike) -> args.Input:
    x = args.array(name, x)
    args.check_ndim(name, x, "..., seq, features")
    return x


def attend_over_pattern(
    layer: Attention,
    inputs_q: Array,
    inputs_k: ArrayLike | None,
    inputs_v: ArrayLike | None,
    pattern: SparsePattern,
    *,
    key_mask: ArrayLike | None,
    query_mask: ArrayLike | None,
    mask: ArrayLike | None,
    is_causal: bool,
    query_offset: ArrayLike | None,
) -> Array:
    if inputs_k is None and inputs_v is not None:
        raise ValueError("inputs_v needs inputs_k; to use one array for both, pass it as inputs_k")
    x_k = inputs_q if inputs_k is None else read_tokens("inputs_k", inputs_k)
    x_v = x_k if inputs_v is None else read_tokens("inputs_v", inputs_v)
    queries, keys = inputs_q.shape[-2], x_k.shape[-2]
    if x_v.shape[-2] != keys:
        raise ValueError(f"inputs_v must have the {keys} tokens of inputs_k, got {x_v.shape[-2]}")
    batch = args.broadcast_shapes(
        inputs_q=inputs_q.shape[:-2], inputs_k=x_k.shape[:-2], inputs_v=x_v.shape[:-2]
    )
    masks = _masks({"key_mask": key_mask, "query_mask": query_mask}, mask, batch, queries, keys)

    query, key, value = layer.project(
        inputs.zero_padding(inputs_q, masks.get("query_mask")),
        inputs.zero_padding(x_k, masks.get("key_mask")),
        inputs.zero_padding(x_v, masks.get("key_mask")),
    )
    causal: dict[str, Any] = {"is_causal": is_causal, "query_offset": query_offset}
    attended = sparse_attention(query, key, value, pattern, **masks, **causal, **layer.options)
    return inputs.zero_padding(layer.out(attended), masks.get("query_mask"))


def _masks(
    padding: dict[str, Any], mask: ArrayLike | None, batch: Shape, queries: int, keys: int
) -> dict[str, args.Input]:
    """Those that are given. A mask of Flax's that only marks padding joins `key_mask`."""
    masks = inputs.masks(padding, batch, queries, keys)
    if mask is None:
        return masks
    keeps = from_flax.mask(mask)
    if not from_flax.is_padding(keeps, len(batch) + 3):
        return masks | {"mask": keeps}
    args.check_broadcasts("mask", keeps, (*batch, 1, 1, keys), "[..., 1, 1, keys]")
    keeps = keeps[..., 0, 0, :]
    if "key_mask" in masks:
        keeps = keeps & args.to_bool(masks["key_mask"], keeps.ndim)
    return masks | {"key_mask": keeps}


def attend_and_prune(
    layer: Attention,
    x: Array,
    k: int,
    *,
    mask: ArrayLike | None,
    num_keep: ArrayLike | None,
    keep_first: bool,
    keep_order: bool,
) -> Pruned:
    """Prunes first, so that attention and the output projection run for `k` queries only."""
    seq = x.shape[-2]
    positions = valid = None
    if mask is not None:
        # Valid tokens move to the front, where a length describes them, and padding becomes zeros.
        valid = _token_mask(mask, x)
        x, positions, valid = prune_tokens(
            x, valid.astype(jnp.float32), seq, mask=valid, implementation=layer.implementation
        )

    query, key, value = layer.project(x, x, x)
    scores = token_scores_from_qk(
        *jax.lax.stop_gradient((query, key)), key_mask=valid, query_mask=valid, **layer.options
    )
    (x, query), indices, in_use = prune_tokens(
        (x, query),
        scores,
        k,
        mask=valid,
        num_keep=num_keep,
        keep_first=keep_first,
        keep_order=keep_order,
        implementation=layer.implementation,
    )
    out = layer.out(dense_attention(query, key, value, valid, **layer.options))
    if mask is not None or num_keep is not None:
        out = inputs.zero_padding(out, in_use)
    if positions is not None:
        indices = jnp.take_along_axis(positions, indices, -1, mode="fill", fill_value=seq)
    return Pruned((x, out), indices, in_use)


def _token_mask(mask: ArrayLike, x: Array) -> Array:
    keeps = from_flax.mask(mask)
    if from_flax.is_padding(keeps, x.ndim + 1):
        keeps = keeps[..., 0, 0, :]
    args.check_broadcasts("mask", keeps, x.shape[:-1], "[..., seq]")
    return jnp.broadcast_to(keeps, x.shape[:-1])


def rank_kernel_shape(max_rank: int, in_features: int, out_features: int) -> Shape:
    max_rank = args.static_int("max_rank", max_rank, 1)
    return max_rank, max_rank, in_features, out_features


def mix_ranks(
    x: Array,
    rank_offset: ArrayLike,
    kernel: Array,
    dtype: DTypeLike | None,
    precision: Any,
    implementation: Implementation,
) -> Array:
    x, kernel = from_flax.promote_dtype((x, kernel), dtype=dtype)
    return rank_attention(
        x, rank_offset, kernel, precision=precision, implementation=implementation
    )
