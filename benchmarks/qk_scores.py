"""Workloads for token_scores_from_qk."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jax_prune
from benchmarks.agreement import product_tolerance
from benchmarks.case import Case, Workload, describe_array, jax_peer, random_array, random_padding
from benchmarks.machine import floor_us
from examples.vit import fused_attention


def attention_weights(query: Array, key: Array, key_mask: Array | None = None) -> Array:
    logits = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32)
    if key_mask is not None:
        logits = jnp.where(key_mask[:, None, None], logits, -jnp.inf)
    return jax.nn.softmax(logits * query.shape[-1] ** -0.5)


def stored_attention(query: Array, key: Array, value: Array, _sizes: None = None) -> Array:
    """Attention whose weights XLA shares with `scores_in_jax` of the same queries and keys."""
    return jnp.einsum("bhqk,bkhd->bqhd", attention_weights(query, key).astype(value.dtype), value)


def scores_in_jax(query: Array, key: Array, key_mask: Array | None = None) -> Array:
    return attention_weights(query, key, key_mask).sum((1, 2))


@dataclasses.dataclass(frozen=True)
class ScoresFromQK(Workload):
    """`shape` is (batch, seq, heads, dim). `attends` adds attention's output on all sides.

    `padded` gives the scores alone a key mask.
    """

    shape: tuple[int, int, int, int]
    dtype: DTypeLike = jnp.bfloat16
    attends: bool = False
    padded: bool = False

    @property
    def label(self) -> str:
        what = "attention and scores" if self.attends else "scores"
        return f"{what} of {describe_array(self.shape, self.dtype)}" + ", padded" * self.padded

    def build(self) -> Case:
        inputs = [random_array(self.shape, self.dtype, seed) for seed in range(2 + self.attends)]
        if self.padded:
            inputs.append(random_padding(self.shape[:2]))
        peers = [jax_peer("XLA scores", scores_in_jax, *inputs)]
        if self.attends:
            peers = [
                jax_peer(name, lambda *x, f=attend: (f(*x), scores_in_jax(*x[:2])), *inputs)
                for name, attend in (
                    ("XLA attention with scores", stored_attention),
                    ("fused attention and XLA scores", fused_attention),
                )
            ]
        arrays, products = (4, 2) if self.attends else (2, 1)
        flop = products * 2 * inputs[0].size * self.shape[1]
        floor = floor_us(arrays * inputs[0].nbytes, flop, self.dtype)
        tolerance = product_tolerance(self.dtype if self.attends else jnp.float32)
        return Case(inputs, self.ours, peers, floor, tolerance)

    def ours(self, *arrays: Array, implementation: Any) -> Any:
        options = {
            "key_mask": arrays[-1] if self.padded else None,
            "implementation": implementation,
        }
        scores = jax_prune.token_scores_from_qk(*arrays[:2], **options)
        return (fused_attention(*arrays), scores) if self.attends else scores


@dataclasses.dataclass(frozen=True)
class CacheScores(Workload):
    """The last `queries` of a causal sequence score each key head of its cache."""

    queries: int
    keys: int
    heads: int = 32
    key_heads: int = 8
    dim: int = 128
    dtype: DTypeLike = jnp.bfloat16

    @property
    def label(self) -> str:
        cache = describe_array((self.keys, self.key_heads, self.dim), self.dtype)
        return f"cache of {cache}, by the last {self.queries} x {self.heads} heads"

    def build(self) -> Case:
        query = random_array((self.queries, self.heads, self.dim), self.dtype)
        key = random_array((self.keys, self.key_heads, self.dim), self.dtype, 1)
        floor = floor_us(key.nbytes, 2 * query.size * self.keys, self.dtype)
        peers = [jax_peer("XLA scores", self.in_jax, query, key)]
        return Case([query, key], self.ours, peers, floor, product_tolerance(jnp.float32))

    def ours(self, query: Array, key: Array, *, implementation: Any) -> Array:
        causal = {"is_causal": True, "query_offset": self.keys - self.queries}
        return jax_prune.token_scores_from_qk(
            query, key, per_head=True, implementation=implementation, **causal
        )

    def in_jax(self, query: Array, key: Array) -> Array:
        grouped = query.reshape(self.queries, self.key_heads, -1, self.dim)
        logits = jnp.einsum("qhgd,khd->hgqk", grouped, key, preferred_element_type=jnp.float32)
        visible = jnp.tri(self.queries, self.keys, self.keys - self.queries, bool)
        return jax.nn.softmax(jnp.where(visible, logits * self.dim**-0.5, -jnp.inf)).sum((1, 2)).T
