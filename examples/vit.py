"""A vision transformer in plain JAX, whose tokens can be reduced between attention and the MLP."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

REDUCING_BLOCKS = (3, 6, 9)  # counted from 0
_PREFIX = "vit.encoder.layer"

# The tensors of a Hugging Face checkpoint, under its names.
type Params = dict[str, Array]
type Attend = Callable[..., Array]  # as `fused_attention`


class Config(NamedTuple):
    """The fields of `config.json` that shape the model. The defaults are ViT-B/16."""

    image_size: int = 224
    patch_size: int = 16
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_attention_heads: int = 12
    num_hidden_layers: int = 12
    layer_norm_eps: float = 1e-12

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size


TINY = Config(64, 8, 32, 64, 2, 10)


class Block(NamedTuple):
    """What a reduction may look at."""

    number: int
    x: Array  # [batch, seq, width], after attention
    query: Array  # [batch, seq, heads, dim]
    key: Array
    value: Array
    state: Any  # these two come from the reduction before, if any
    sizes: Array | None


class Reduced(NamedTuple):
    """The tokens that go on. Attention counts each as `sizes [batch, seq]` tokens, if given."""

    x: Array
    state: Any = None
    sizes: Array | None = None


type Reduce = Callable[[Block, int], Reduced]  # (block, k)


def fused_attention(query: Array, key: Array, value: Array, sizes: Array | None = None) -> Array:
    """On cuDNN where it can run, which never shows the weights."""
    has_cudnn = jax.default_backend() == "gpu" and query.dtype.itemsize == 2
    implementation = "cudnn" if has_cudnn else "xla"
    bias = None
    if sizes is not None:  # cuDNN wants a row for each query
        bias = jnp.log(sizes).astype(query.dtype)[:, None, None].repeat(query.shape[1], 2)
    return jax.nn.dot_product_attention(query, key, value, bias, implementation=implementation)


def classify(
    params: Params,
    images: Array,
    config: Config,
    reduce: Reduce | None = None,
    keep: float = 1.0,
    attend_in_reducing_blocks: Attend = fused_attention,
) -> tuple[Array, list[Any]]:
    """The logits of `images [batch, size, size, 3]` in -1..1, and each reduction's state.

    Each reduction passes on the class token and the share `keep` of the others.
    """
    dense = functools.partial(_dense, params)
    norm = functools.partial(_layer_norm, params, config.layer_norm_eps)
    x, state, sizes, states = _embed(params, images, config), None, None, []
    for number in range(config.num_hidden_layers):
        name = f"{_PREFIX}.{number}"
        reduces = reduce is not None and number in REDUCING_BLOCKS
        normed = norm(f"{name}.layernorm_before", x)
        by_head = (*x.shape[:2], config.num_attention_heads, -1)
        qkv = [
            dense(f"{name}.attention.attention.{part}", normed).reshape(by_head)
            for part in ("query", "key", "value")
        ]
        attended = (attend_in_reducing_blocks if reduces else fused_attention)(*qkv, sizes)
        x += dense(f"{name}.attention.output.dense", attended.reshape(x.shape))
        if reduces:
            block = Block(number, x, *qkv, state, sizes)
            x, state, sizes = reduce(block, 1 + math.ceil(keep * (x.shape[1] - 1)))
            states.append(state)
        hidden = dense(f"{name}.intermediate.dense", norm(f"{name}.layernorm_after", x))
        x += dense(f"{name}.output.dense", jax.nn.gelu(hidden, approximate=False))
    return dense("classifier", norm("vit.layernorm", x[:, 0])).astype(jnp.float32), states


def _embed(params: Params, images: Array, config: Config) -> Array:
    batch, grid, size = len(images), config.grid, config.patch_size
    first = params["vit.embeddings.cls_token"]
    patches = images.astype(first.dtype).reshape(batch, grid, size, grid, size, 3)
    patches = patches.transpose(0, 1, 3, 5, 2, 4).reshape(batch, grid * grid, -1)
    x = _dense(params, "vit.embeddings.patch_embeddings.projection", patches)
    x = jnp.concatenate([first.repeat(batch, 0), x], 1)
    return x + params["vit.embeddings.position_embeddings"]


def _dense(params: Params, name: str, x: Array) -> Array:
    return x @ params[f"{name}.weight"].reshape(-1, x.shape[-1]).T + params[f"{name}.bias"]


def _layer_norm(params: Params, eps: float, name: str, x: Array) -> Array:
    normed = jax.nn.standardize(x.astype(jnp.float32), epsilon=eps).astype(x.dtype)
    return normed * params[f"{name}.weight"] + params[f"{name}.bias"]


def random_params(config: Config, dtype: DTypeLike, classes: int = 1000) -> Params:
    """Weights that keep activations of unit size. They do for timing."""
    rng, width, hidden = np.random.default_rng(0), config.hidden_size, config.intermediate_size
    layers = {
        "vit.embeddings.patch_embeddings.projection": (width, 3 * config.patch_size**2),
        "vit.layernorm": (width,),
        "classifier": (classes, width),
    }
    block = {
        **{f"attention.attention.{part}": (width, width) for part in ("query", "key", "value")},
        "attention.output.dense": (width, width),
        "intermediate.dense": (hidden, width),
        "output.dense": (width, hidden),
        "layernorm_before": (width,),
        "layernorm_after": (width,),
    }
    for number in range(config.num_hidden_layers):
        layers |= {f"{_PREFIX}.{number}.{name}": shape for name, shape in block.items()}

    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    params = {
        "vit.embeddings.cls_token": normal((1, 1, width)),
        "vit.embeddings.position_embeddings": normal((1, 1 + config.grid**2, width)),
    }
    for name, shape in layers.items():
        is_norm = len(shape) == 1
        params[f"{name}.weight"] = np.ones(shape) if is_norm else normal(shape) * shape[1] ** -0.5
        params[f"{name}.bias"] = np.zeros(shape[0])
    return {name: jax.device_put(x.astype(jnp.dtype(dtype))) for name, x in params.items()}
