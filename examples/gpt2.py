"""GPT-2 in plain JAX. The caller says where each token stands and what it sees."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

# The checkpoint's weights by name, and under `layers` those of its blocks, stacked.
type Params = dict[str, Any]


class Config(NamedTuple):
    """The fields of `config.json` that shape the model."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    layer_norm_epsilon: float


SIZES = {
    "tiny": Config(256, 1024, 32, 2, 2, 1e-5),
    "distilgpt2": Config(50257, 1024, 768, 12, 6, 1e-5),
}


def forward(
    params: Params,
    ids: Array,
    positions: Array,
    visible: Array,
    config: Config,
    cache: Array | None = None,
) -> tuple[Array, Array]:
    """Runs `ids [..., seq]`. `visible [seq, cached + seq]` says which tokens each one sees.

    Returns:
      Their final states, and their keys and values as a cache `[layers, ..., seq, 2 * width]`.
    """

    def layer(x: Array, inputs: tuple[Params, Array | None]) -> tuple[Array, Array]:
        weights, past = inputs
        projected = _dense(_norm(x, weights, "ln_1", config), weights, "attn.c_attn")
        query, new = jnp.split(projected, [config.n_embd], -1)
        seen = new if past is None else jnp.concatenate([past, new], -2)
        heads = (
            y.reshape(*y.shape[:-1], config.n_head, -1) for y in (query, *jnp.split(seen, 2, -1))
        )
        attended = jax.nn.dot_product_attention(*heads, mask=visible)
        x += _dense(attended.reshape(x.shape), weights, "attn.c_proj")
        hidden = _dense(_norm(x, weights, "ln_2", config), weights, "mlp.c_fc")
        return x + _dense(jax.nn.gelu(hidden), weights, "mlp.c_proj"), new

    x = params["wte.weight"][ids] + params["wpe.weight"][positions]
    x, new = jax.lax.scan(layer, x, (params["layers"], cache))
    return _norm(x, params, "ln_f", config), new


def logits(params: Params, states: Array) -> Array:
    return jnp.matmul(states, params["wte.weight"].T, preferred_element_type=jnp.float32)


def _dense(x: Array, weights: Params, name: str) -> Array:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _norm(x: Array, weights: Params, name: str, config: Config) -> Array:
    normed = jax.nn.standardize(x.astype(jnp.float32), epsilon=config.layer_norm_epsilon)
    return normed.astype(x.dtype) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _shapes(config: Config) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
    """Of the weights outside the blocks, and of those in each block."""
    width = config.n_embd
    outer = {
        "wte.weight": (config.vocab_size, width),
        "wpe.weight": (config.n_positions, width),
        "ln_f.weight": (width,),
        "ln_f.bias": (width,),
    }
    modules = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    inner = {f"{name}.weight": shape for name, shape in modules.items()}
    return outer, inner | {f"{name}.bias": shape[-1:] for name, shape in modules.items()}


def from_checkpoint(settings: dict[str, Any], tensors: dict[str, Array]) -> tuple[Config, Params]:
    """From the contents of `config.json` and `model.safetensors`."""
    needed = {"model_type": "gpt2", "activation_function": "gelu_new"}
    if any(settings.get(name) != value for name, value in needed.items()):
        raise ValueError(f"this example needs a model whose config.json has {needed}")
    config = Config(*(settings[field] for field in Config._fields))
    tensors = {name.removeprefix("transformer."): x for name, x in tensors.items()}
    outer, inner = _shapes(config)
    numbers = range(config.n_layer)
    layers = {name: jnp.stack([tensors[f"h.{i}.{name}"] for i in numbers]) for name in inner}
    return config, {name: tensors[name] for name in outer} | {"layers": layers}


def random_params(config: Config, dtype: DTypeLike) -> Params:
    rng = np.random.default_rng(0)

    def draw(name: str, *shape: int) -> Array:
        is_scale = name.startswith("ln_") and name.endswith("weight")
        noise = rng.standard_normal(shape, np.float32) * config.n_embd**-0.5
        return jnp.asarray(is_scale + noise, dtype)

    outer, inner = _shapes(config)
    layers = {name: draw(name, config.n_layer, *shape) for name, shape in inner.items()}
    return {name: draw(name, *shape) for name, shape in outer.items()} | {"layers": layers}
