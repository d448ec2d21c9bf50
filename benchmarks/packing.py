"""Workloads for rebuild_padding."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

import jax_prune
from benchmarks.case import Case, Workload, describe_array, jax_peer, random_array
from benchmarks.machine import floor_us

_DRAFT_TOKENS = 4
_SHARE_IN_PREFILL = 0.1


@dataclasses.dataclass(frozen=True)
class RebuildPadding(Workload):
    """A serving step: a few slots read a prompt of 100 to 500 tokens, and the rest decode."""

    slots: int
    width: int
    speculative: bool = False
    dtype: DTypeLike = jnp.bfloat16

    @property
    def label(self) -> str:
        mode = f"speculative, {_DRAFT_TOKENS} tokens" if self.speculative else "plain"
        return f"{mode}, {describe_array((self.slots, self.width), self.dtype)}"

    @property
    def size(self) -> int:
        return self.slots * (_DRAFT_TOKENS if self.speculative else 1)

    def build(self) -> Case:
        rng = np.random.default_rng(0)
        in_prefill = rng.random(self.slots) < _SHARE_IN_PREFILL
        prompts = rng.integers(100, 500, self.slots, np.int32)
        lengths = np.where(in_prefill, prompts, _DRAFT_TOKENS)
        tokens = random_array((int(lengths.sum()), self.width), self.dtype)
        inputs = [tokens, *map(jnp.asarray, (lengths, prompts * in_prefill, prompts * ~in_prefill))]
        gather = self.speculative_gather if self.speculative else self.plain_gather
        moved = 2 * self.size * self.width * tokens.dtype.itemsize
        return Case(inputs, self.ours, [jax_peer("XLA gather", gather, *inputs)], floor_us(moved))

    def ours(
        self, tokens: Array, lengths: Array, encoder: Array, decoder: Array, implementation: Any
    ) -> Array:
        return jax_prune.rebuild_padding(
            tokens,
            lengths,
            encoder_lengths=encoder,
            decoder_lengths=decoder,
            speculative=self.speculative,
            size=self.size,
            implementation=implementation,
        ).tokens

    def plain_gather(self, tokens: Array, lengths: Array, encoder: Array, decoder: Array) -> Array:
        return _take_rows(tokens, *_first_rows(lengths, encoder, decoder))

    def speculative_gather(
        self, tokens: Array, lengths: Array, encoder: Array, decoder: Array
    ) -> Array:
        first, active = _first_rows(lengths, encoder, decoder)
        counts = jnp.where(encoder > 0, jnp.minimum(lengths, 1), lengths)
        ends, places = jnp.cumsum(counts), jnp.arange(self.size)
        slot = jnp.searchsorted(ends, places, side="right", method="compare_all")
        slot = jnp.minimum(slot, self.slots - 1)
        rows = (first - ends + counts)[slot] + places
        return _take_rows(tokens, rows, active[slot] & (places < ends[-1]))


def _first_rows(lengths: Array, encoder: Array, decoder: Array) -> tuple[Array, Array]:
    """The first row that each slot yields, and whether it yields other than zeros."""
    first = jnp.cumsum(lengths) - lengths + jnp.maximum(encoder - 1, 0)
    return first, (lengths > 0) & ((encoder > 0) | (decoder > 0))


def _take_rows(tokens: Array, rows: Array, valid: Array) -> Array:
    # Without the barrier, XLA works out the row again for every element.
    rows = lax.optimization_barrier(jnp.where(valid, rows, len(tokens)))
    return tokens.at[rows].get(mode="fill", fill_value=0)
