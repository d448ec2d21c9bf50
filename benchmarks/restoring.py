"""Workloads for restore_tokens."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

import jax_prune
from benchmarks.case import Case, Workload, describe_array, jax_peer, random_array
from benchmarks.machine import floor_us


@dataclasses.dataclass(frozen=True)
class RestoreTokens(Workload):
    """`shape` is the result's: (batch, seq, channels)."""

    shape: tuple[int, int, int]
    k: int
    dtype: DTypeLike = jnp.bfloat16

    @property
    def label(self) -> str:
        return f"restore {self.k} to {describe_array(self.shape, self.dtype)}"

    def build(self) -> Case:
        batch, seq, channels = self.shape
        tokens = random_array((batch, self.k, channels), self.dtype)
        indices = jnp.sort(lax.top_k(random_array((batch, seq), jnp.float32), self.k)[1])
        peers = [
            jax_peer("XLA scatter", jax.vmap(self.by_scatter), tokens, indices),
            jax_peer("XLA gather", jax.vmap(self.by_gather), tokens, indices),
        ]
        moved = tokens.nbytes * (1 + seq / self.k)
        return Case([tokens, indices], self.ours, peers, floor_us(moved))

    def ours(self, tokens: Array, indices: Array, *, implementation: Any) -> Array:
        length = self.shape[1]
        return jax_prune.restore_tokens(tokens, indices, length, implementation=implementation)

    def by_scatter(self, tokens: Array, indices: Array) -> Array:
        return jnp.zeros(self.shape[1:], self.dtype).at[indices].set(tokens, unique_indices=True)

    def by_gather(self, tokens: Array, indices: Array) -> Array:
        places = jnp.full(self.shape[1], self.k).at[indices].set(jnp.arange(self.k))
        return tokens.at[lax.optimization_barrier(places)].get(mode="fill", fill_value=0)
