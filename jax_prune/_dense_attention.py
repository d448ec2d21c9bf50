"""Attention of all queries to the first keys of each example: by cuDNN, or in plain JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_prune import _arguments as args
from jax_prune._core.operation import Implementation
from jax_prune._ops.elements import sum_dtype


def dense_attention(
    query: Array,
    key: Array,
    value: Array,
    key_mask: Array | None,
    precision: jax.lax.PrecisionLike,
    implementation: Implementation,
) -> Array:
    """`key_mask [..., keys]` is true up to some length. Padding must hold finite numbers.

    An example of length 0 gives finite numbers of no meaning.
    """
    if implementation != "xla" and suits_cudnn(query):
        return _fused(query, key, value, key_mask)
    return _portable(query, key, value, key_mask, args.precision(precision))


def suits_cudnn(query: Array) -> bool:
    dim = query.shape[-1]
    fits = query.dtype.itemsize == 2 and dim % 8 == 0 and dim <= 128 and query.size != 0
    return fits and _has_fused_attention(_default_device())


def _default_device() -> Any:
    chosen = jax.default_device.value  # a device, a platform or None
    return jax.devices(chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def _has_fused_attention(device: Any) -> bool:
    """cuDNN has it from Ampere on."""
    return device.device_kind.startswith("NVIDIA") and float(device.compute_capability) >= 8


def _fused(query: Array, key: Array, value: Array, key_mask: Array | None) -> Array:
    """Passes lengths, since cuDNN would need a mask of queries x keys."""
    lengths = None
    if key_mask is not None:
        lengths = jnp.maximum(key_mask.sum(-1, dtype=jnp.int32), 1).reshape(-1)
    arrays = (x.reshape(-1, *x.shape[-3:]) for x in (query, key, value))
    return _trainable_cudnn(*arrays, lengths).reshape(query.shape)


def _cudnn(query: Array, key: Array, value: Array, lengths: Array | None) -> Array:
    options: dict[str, Any] = {"implementation": "cudnn"}
    if lengths is not None:
        options["query_seq_lengths"] = jnp.full(query.shape[0], query.shape[1], jnp.int32)
        options["key_value_seq_lengths"] = lengths
    return jax.nn.dot_product_attention(query, key, value, **options)


def _cudnn_for_gradient(query: Array, key: Array, value: Array, lengths: Array | None) -> Array:
    """JAX differentiates cuDNN's attention only for even numbers of queries and keys."""
    (batch, queries), keys = query.shape[:2], key.shape[1]
    if lengths is not None:  # cuDNN does not promise to write the gradients of padding
        valid = jnp.arange(keys, dtype=jnp.int32)[None] < lengths[:, None]
        key, value = (jnp.where(valid[..., None, None], x, 0) for x in (key, value))
    elif keys % 2:
        lengths = jnp.full(batch, keys, jnp.int32)
    query, key, value = (
        jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in (query, key, value)
    )
    return _cudnn(query, key, value, lengths)[:, :queries]


# Inference is spared the copies.
_trainable_cudnn = jax.custom_vjp(_cudnn)
_trainable_cudnn.defvjp(
    functools.partial(jax.vjp, _cudnn_for_gradient), lambda backward, d_out: backward(d_out)
)


@functools.partial(jax.jit, static_argnums=4)
def _portable(
    query: Array, key: Array, value: Array, key_mask: Array | None, precision: str
) -> Array:
    """JAX's own takes no precision, and rounds a float64 softmax to float32."""
    heads, (key_heads, dim) = query.shape[-2], key.shape[-2:]
    wide = sum_dtype(query.dtype)
    einsum = functools.partial(
        jnp.einsum, precision=jax.lax.Precision[precision], preferred_element_type=wide
    )
    grouped = query.reshape(*query.shape[:-2], key_heads, heads // key_heads, dim)
    logits = einsum("...qhgd,...khd->...hgqk", grouped, key) * dim**-0.5
    if key_mask is not None:
        logits = jnp.where(key_mask[..., None, None, None, :], logits, jnp.finfo(wide).min)
    out = einsum("...hgqk,...khd->...qhgd", jax.nn.softmax(logits).astype(value.dtype), value)
    return out.astype(query.dtype).reshape(query.shape)
