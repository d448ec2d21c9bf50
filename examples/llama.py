"""A Llama-style language model in plain JAX, for one sequence, with its cache in the open."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

# `embedding`, `norm`, and under `layers` the checkpoint's weights, stacked.
type Params = dict[str, Any]


class Config(NamedTuple):
    """The fields of `config.json` that shape the model."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    num_hidden_layers: int
    rms_norm_eps: float
    rope_theta: float

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


TINY = Config(256, 64, 96, 4, 2, 2, 1e-5, 1e4)


class Cache(NamedTuple):
    """Keys hold their positions in their rotation, so each head may keep other tokens."""

    keys: Array  # [layers, seq, key_heads, dim]
    values: Array


def forward(
    params: Params, ids: Array, config: Config, cache: Cache | None = None, start: int = 0
) -> tuple[Array, Array, Cache]:
    """Runs `ids` from position `start` on. They see the whole cache.

    Returns:
      Their final states, their queries `[layers, seq, heads, dim]`, and their keys and values.
    """
    count = len(ids)
    cached = 0 if cache is None else cache.keys.shape[1]
    visible = jnp.tri(count, cached + count, cached, bool)
    positions = start + jnp.arange(count)

    def layer(x: Array, inputs: tuple[Params, Cache | None]) -> tuple[Array, tuple[Array, Cache]]:
        weights, past = inputs
        normed = _rms_norm(x, weights["input_layernorm"], config)
        query, key, value = (
            (normed @ weights[f"self_attn.{part}_proj"].T).reshape(count, -1, config.head_size)
            for part in "qkv"
        )
        query, new = (
            _rotate(query, positions, config),
            Cache(_rotate(key, positions, config), value),
        )
        seen = new if past is None else map(jnp.concatenate, zip(past, new, strict=True))
        attended = jax.nn.dot_product_attention(query, *seen, mask=visible)
        x += attended.reshape(x.shape) @ weights["self_attn.o_proj"].T
        normed = _rms_norm(x, weights["post_attention_layernorm"], config)
        gate, up = (normed @ weights[f"mlp.{part}_proj"].T for part in ("gate", "up"))
        return x + (jax.nn.silu(gate) * up) @ weights["mlp.down_proj"].T, (query, new)

    x, (queries, new) = jax.lax.scan(layer, params["embedding"][ids], (params["layers"], cache))
    return _rms_norm(x, params["norm"], config), queries, new


def logits(params: Params, states: Array) -> Array:
    return (states @ params["embedding"].T).astype(jnp.float32)


def _rms_norm(x: Array, weight: Array, config: Config) -> Array:
    mean_square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    return (x * jax.lax.rsqrt(mean_square + config.rms_norm_eps)).astype(x.dtype) * weight


def _rotate(x: Array, positions: Array, config: Config) -> Array:
    half = config.head_size // 2
    angles = positions[:, None, None] * config.rope_theta ** (-jnp.arange(half) / half)
    cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return rotated.astype(x.dtype)


def _layer_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    width, hidden = config.hidden_size, config.intermediate_size
    key_width = config.num_key_value_heads * config.head_size
    return {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (key_width, width),
        "self_attn.v_proj": (key_width, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }


def from_checkpoint(settings: dict[str, Any], tensors: dict[str, Array]) -> tuple[Config, Params]:
    """From the contents of `config.json` and `model.safetensors`."""
    needed = {"model_type": "llama", "tie_word_embeddings": True, "rope_scaling": None}
    if any(settings.get(name) != value for name, value in needed.items()):
        raise ValueError(f"this example needs a model whose config.json has {needed}")
    config = Config(*(settings[field] for field in Config._fields))
    numbers = range(config.num_hidden_layers)
    layers = {
        name: jnp.stack([tensors[f"model.layers.{number}.{name}.weight"] for number in numbers])
        for name in _layer_shapes(config)
    }
    embedding, norm = (tensors[f"model.{name}.weight"] for name in ("embed_tokens", "norm"))
    return config, {"embedding": embedding, "norm": norm, "layers": layers}


def random_params(config: Config, dtype: DTypeLike) -> Params:
    rng = np.random.default_rng(0)

    def draw(*shape: int) -> Array:
        return jnp.asarray(rng.standard_normal(shape) * shape[-1] ** -0.5, dtype)

    shapes = _layer_shapes(config)
    return {
        "embedding": draw(config.vocab_size, config.hidden_size),
        "norm": jnp.ones(config.hidden_size, dtype),
        "layers": {name: draw(config.num_hidden_layers, *shapes[name]) for name in shapes},
    }
