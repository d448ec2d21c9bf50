"""Workloads for rank_attention."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jax_prune
from benchmarks.agreement import product_tolerance
from benchmarks.case import (
    Case,
    Workload,
    describe_array,
    jax_peer,
    random_array,
    with_backward,
)
from benchmarks.machine import floor_us


@dataclasses.dataclass(frozen=True)
class RankAttention(Workload):
    items: int
    features: int
    out: int
    ranks: int
    dtype: DTypeLike = jnp.float32
    backward: bool = False

    @property
    def label(self) -> str:
        x = describe_array((self.items, self.features), self.dtype)
        return f"{x} to {self.out}, {self.ranks} ranks{', with backward' if self.backward else ''}"

    def build(self) -> Case:
        table = _random_pages(self.items, self.ranks)
        x = random_array((self.items, self.features), self.dtype)
        kernel = random_array((self.ranks, self.ranks, self.features, self.out), self.dtype, 1)
        inputs, functions = [x, kernel, jnp.asarray(table)], [_ours, _every_own_rank]

        moved = sum(a.nbytes for a in inputs) + self.items * self.out * x.dtype.itemsize
        flop = 2 * np.count_nonzero(table[:, 1::2] > 0) * self.features * self.out
        if self.backward:
            inputs.append(random_array((self.items, self.out), self.dtype, 2))
            functions = [with_backward(f, 2, takes_cotangent=True) for f in functions]
        floor = floor_us(moved, flop, self.dtype) * (3 if self.backward else 1)
        ours, peer = functions
        peers = [jax_peer("XLA gather and product", peer, *inputs)]
        return Case(inputs, ours, peers, floor, product_tolerance(self.dtype))


@dataclasses.dataclass(frozen=True)
class RankOffsets(Workload):
    """The table for shuffled items."""

    items: int
    ranks: int

    @property
    def label(self) -> str:
        return f"rank_offsets, {self.items} items, {self.ranks} ranks"

    def build(self) -> Case:
        table = np.random.default_rng(0).permutation(_random_pages(self.items, self.ranks))
        inputs = [
            jnp.asarray(table[:, 2]),
            jnp.asarray(table[:, 0]),
        ]  # a page's first item names it
        peers = [jax_peer("jnp.unique and scatter", self.in_jax, *inputs)]
        return Case(inputs, self.ours, peers, floor_us(table.nbytes + 8 * self.items))

    def ours(self, page_ids: Array, ranks: Array, **options: Any) -> Array:
        return jax_prune.rank_offsets(page_ids, ranks, max_rank=self.ranks, **options)

    def in_jax(self, page_ids: Array, ranks: Array) -> Array:
        pages = jnp.unique(page_ids, return_inverse=True, size=self.items)[1]
        pairs = jnp.stack([ranks, jnp.arange(self.items)], 1)
        by_page = jnp.full((self.items, self.ranks, 2), -1).at[pages, ranks - 1].set(pairs)
        return jnp.column_stack([ranks, by_page[pages].reshape(self.items, -1)])


def _random_pages(items: int, ranks: int) -> np.ndarray:
    """The table for pages of 1 to `ranks` adjacent items, each page in a random order."""
    rng = np.random.default_rng(0)
    page = np.repeat(np.arange(items), rng.integers(1, ranks + 1, items))[:items]
    own = np.empty(items, np.int32)
    own[np.lexsort((rng.random(items), page))] = np.arange(items) - np.searchsorted(page, page)
    pairs = np.full((items, ranks, 2), -1, np.int32)
    pairs[page, own] = np.column_stack([own + 1, np.arange(items)])
    return np.column_stack([own + 1, pairs[page].reshape(items, -1)])


def _ours(x: Array, kernel: Array, table: Array, **options: Any) -> Array:
    return jax_prune.rank_attention(x, table, kernel, **options)


def _every_own_rank(x: Array, kernel: Array, table: Array) -> Array:
    """Multiplies for every own rank and selects one, which beats `lax.ragged_dot`."""
    ranks = jnp.arange(1, len(kernel) + 1)
    own, other, rows = table[:, :1], table[:, 1::2], table[:, 2::2]
    by_slot = jnp.where(((own > 0) & (other > 0))[..., None], x[rows], 0)
    by_rank = jnp.where((other[..., None] == ranks)[..., None], by_slot[:, :, None], 0).sum(1)
    weights = kernel.reshape(len(kernel), -1, kernel.shape[-1])
    products = jnp.einsum("nk,rkc->nrc", by_rank.reshape(len(x), -1), weights)
    return jnp.where((own == ranks)[..., None], products, 0).sum(1)
