"""A BERT sentence encoder in Flax that can prune tokens, and the code that loads MiniLM into it.

Needs flax, huggingface_hub, safetensors and tokenizers.
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import common
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jax_prune

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_FILES = ["config.json", "tokenizer.json", "model.safetensors"]
_MAX_TOKENS = 256  # where the published model truncates

# Our module names, and the checkpoint's.
_EMBEDDINGS = {
    "words": "word_embeddings",
    "positions": "position_embeddings",
    "token_types": "token_type_embeddings",
}
_DENSE_LAYERS = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attention_out": "attention.output.dense",
    "mlp_in": "intermediate.dense",
    "mlp_out": "output.dense",
}
_NORMS = {"attention_norm": "attention.output.LayerNorm", "mlp_norm": "output.LayerNorm"}

type Params = dict[str, Any]


class Config(NamedTuple):
    """The fields of `config.json` that shape the model."""

    vocab_size: int
    max_position_embeddings: int
    type_vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_hidden_layers: int
    layer_norm_eps: float


class Layer(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: Array, mask: Array) -> tuple[Array, Array]:
        """Returns the new tokens, and the attention weights `[batch, heads, queries, keys]`."""
        config, width = self.config, self.config.hidden_size
        query, key, value = (
            nn.Dense(width, name=name)(x).reshape(*mask.shape, config.num_attention_heads, -1)
            for name in ("query", "key", "value")
        )
        weights = nn.dot_product_attention_weights(query, key, mask=mask[:, None, None, :])
        attended = jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(x.shape)
        x += nn.Dense(width, name="attention_out")(attended)
        x = nn.LayerNorm(config.layer_norm_eps, name="attention_norm")(x)
        hidden = nn.gelu(nn.Dense(config.intermediate_size, name="mlp_in")(x), approximate=False)
        x += nn.Dense(width, name="mlp_out")(hidden)
        return nn.LayerNorm(config.layer_norm_eps, name="mlp_norm")(x), weights


class Encoder(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, ids: Array, mask: Array, keep: float = 1.0) -> tuple[Array, Array]:
        """Embeds padded passages. Between layers, each keeps the share `keep` of its tokens.

        Returns:
          Unit embeddings `[batch, width]`, and a mask like `mask` of the tokens that were pooled.
        """
        config, width = self.config, self.config.hidden_size
        batch, seq = ids.shape
        positions = jnp.broadcast_to(jnp.arange(seq), ids.shape)
        x = nn.Embed(config.vocab_size, width, name="words")(ids)
        x += nn.Embed(config.max_position_embeddings, width, name="positions")(positions)
        x += nn.Embed(config.type_vocab_size, width, name="token_types")(jnp.zeros_like(ids))
        x = nn.LayerNorm(config.layer_norm_eps, name="norm")(x)

        for number in range(config.num_hidden_layers):
            x, weights = Layer(config, name=f"layer_{number}")(x, mask)
            if keep < 1 and number < config.num_hidden_layers - 1:
                # Padding neither votes nor is kept, and a short passage loses the same share as
                # a long one. The positions travel with the tokens.
                (x, positions), _, mask = jax_prune.prune_tokens(
                    (x, positions),
                    jax_prune.token_scores(weights, query_mask=mask),
                    math.ceil(keep * x.shape[1]),
                    mask=mask,
                    num_keep=jnp.ceil(keep * mask.sum(-1)).astype(jnp.int32),
                )

        mean = jnp.mean(x, axis=1, dtype=jnp.float32, where=mask[..., None])
        pooled = jnp.zeros(ids.shape, bool).at[jnp.arange(batch)[:, None], positions].max(mask)
        return mean / jnp.linalg.norm(mean, axis=-1, keepdims=True), pooled


class Model(NamedTuple):
    encoder: Encoder
    params: Params
    tokenizer: Any

    def tokenize(self, texts: Sequence[str]) -> tuple[Array, Array]:
        """Token ids and the mask of real tokens, padded to the longest text."""
        encodings = self.tokenizer.encode_batch(list(texts))
        ids = np.array([encoding.ids for encoding in encodings], np.int32)
        mask = np.array([encoding.attention_mask for encoding in encodings], bool)
        return jnp.asarray(ids), jnp.asarray(mask)


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    common.add_model_argument(parser, DEFAULT_MODEL, _FILES)


def load(name_or_folder: str = DEFAULT_MODEL, dtype: DTypeLike = jnp.float32) -> Model:
    folder = common.model_folder(name_or_folder, _FILES)
    settings = common.read_json(folder / "config.json")
    config = Config(*(settings[field] for field in Config._fields))

    tokenizer = _load_tokenizer(folder / "tokenizer.json")
    return Model(Encoder(config), _rename(common.load_tensors(folder, dtype), config), tokenizer)


def _load_tokenizer(path: Path) -> Any:
    """Sets its options in the file's format, since tokenizers 1.0 changed the methods for them."""
    settings = common.read_json(path)
    settings["truncation"] = {"max_length": _MAX_TOKENS, "strategy": "LongestFirst", "stride": 0}
    settings["padding"] = {
        "strategy": "BatchLongest",
        "pad_to_multiple_of": 8,
        "direction": "Right",
        "pad_token": "[PAD]",
        "pad_id": settings["model"]["vocab"]["[PAD]"],
        "pad_type_id": 0,
    }
    return common.make_tokenizer(settings)


def _rename(tensors: dict[str, Array], config: Config) -> Params:
    def norm(name: str) -> Params:
        return {"scale": tensors[f"{name}.weight"], "bias": tensors[f"{name}.bias"]}

    def dense(name: str) -> Params:
        return {"kernel": tensors[f"{name}.weight"].T, "bias": tensors[f"{name}.bias"]}

    params = {"norm": norm("embeddings.LayerNorm")}
    for ours, theirs in _EMBEDDINGS.items():
        params[ours] = {"embedding": tensors[f"embeddings.{theirs}.weight"]}
    for number in range(config.num_hidden_layers):
        prefix = f"encoder.layer.{number}"
        params[f"layer_{number}"] = {
            **{ours: dense(f"{prefix}.{theirs}") for ours, theirs in _DENSE_LAYERS.items()},
            **{ours: norm(f"{prefix}.{theirs}") for ours, theirs in _NORMS.items()},
        }
    return {"params": params}
