"""Workloads for attention over a pattern that is built beforehand, and for building it."""

import dataclasses
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jax_prune
from benchmarks import attention_peers as plain
from benchmarks.agreement import product_tolerance
from benchmarks.case import (
    Case,
    Function,
    Peer,
    Workload,
    describe_array,
    jax_peer,
    jitted,
    joined,
    random_array,
    random_padding,
    with_backward,
)
from benchmarks.machine import floor_us, on_gpu
from benchmarks.patterns import Pattern
from jax_prune.patterns import operands_of

# Beyond these, a peer's temporaries take many gigabytes and it is far from the fastest.
_MOST_DENSE_LOGITS = 2**30
_MOST_GATHERED_ELEMENTS = 2**30


def _pointers(rows: np.ndarray, length: int) -> np.ndarray:
    return np.searchsorted(rows, np.arange(length + 1)).astype(np.int32)


def _from_pairs(rows: np.ndarray, columns: np.ndarray, length: int) -> jax_prune.SparsePattern:
    return jax_prune.SparsePattern.from_csr(_pointers(rows, length), columns, (length, length))


def _attend(*inputs: Any, **options: Any) -> Array:
    key_mask = inputs[4] if len(inputs) > 4 else None
    return jax_prune.sparse_attention(*inputs[:4], key_mask=key_mask, **options)


@dataclasses.dataclass(frozen=True)
class BuildPattern(Workload):
    """`from_csr` on sorted pairs under `jit`. XLA drops what only a gradient would read."""

    pattern: Pattern
    length: int
    backward: bool = False

    @property
    def label(self) -> str:
        return (
            f"build {self.pattern.name}, {self.length} tokens" + ", with backward" * self.backward
        )

    def build(self) -> Case:
        def plan(indptr: Array, indices: Array, **_: object) -> list[Array]:
            pattern = jax_prune.SparsePattern.from_csr(indptr, indices, (self.length,) * 2)
            leaves = operands_of(pattern).items()
            return [x for name, x in leaves if self.backward or not name.startswith("column")]

        rows, columns = self.pattern.pairs(self.length)
        inputs = [jnp.asarray(x) for x in (_pointers(rows, self.length), columns)]
        return Case(inputs, plan, [], floor_us(2 * columns.nbytes))


@dataclasses.dataclass(frozen=True)
class SparseAttention(Workload):
    """`shape` is (batch, seq, heads, dim). With `per_head`, each head has a copy of the pattern.

    `padded` adds a key mask. Only JAX peers take it, and they have no zeros for an empty row.
    """

    pattern: Pattern
    shape: tuple[int, int, int, int]
    dtype: DTypeLike = jnp.bfloat16
    backward: bool = False
    per_head: bool = False
    padded: bool = False

    @property
    def label(self) -> str:
        return joined(
            self.pattern.name + " for each head" * self.per_head,
            describe_array(self.shape, self.dtype),
            "with backward" * self.backward,
            "padded" * self.padded,
        )

    def build(self) -> Case:
        batch, seq, heads, _ = self.shape
        rows, columns = self.pattern.pairs(seq)
        pattern = _from_pairs(rows, columns, seq)
        if self.per_head:
            pattern = jax.tree.map(lambda x: jnp.broadcast_to(x, (1, heads, *x.shape)), pattern)
        arrays = [random_array(self.shape, self.dtype, seed) for seed in range(3)]
        masks = [random_padding((batch, seq))] if self.padded else []
        return Case(
            [*arrays, pattern, *masks],
            self._timed(_attend),
            list(self._peers(arrays, masks, rows, columns)),
            self._floor_us(arrays[0].nbytes, len(rows)),
            product_tolerance(self.dtype),
        )

    def _timed(self, function: Function) -> Function:
        return with_backward(function, 3) if self.backward else function

    def _peers(
        self, arrays: list[Array], masks: list[Array], rows: np.ndarray, columns: np.ndarray
    ) -> Iterator[Peer]:
        batch, seq, heads, dim = self.shape

        @cache
        def mask() -> np.ndarray:
            allowed = np.zeros((seq, seq), bool)
            allowed[rows, columns] = True
            return allowed

        def in_jax(name: str, function: Function, tables: Function) -> Peer:
            def prepare() -> Function:
                return jitted(self._timed(function), *arrays, *map(jnp.asarray, tables()), *masks)

            return Peer(name, "jax", prepare, same_result=not self.padded)

        # The gradient of a gather adds up in the arrays' dtype, and 16 bits lose too much.
        accurate = not self.backward or self.dtype == jnp.float32
        fits = self.pattern.is_graph or batch * heads * dim * len(rows) <= _MOST_GATHERED_ELEMENTS
        if accurate and fits:
            yield in_jax("XLA segment sums", plain.per_edge, lambda: [rows, columns])
        if self.pattern.is_graph or seq * seq > _MOST_DENSE_LOGITS:
            return
        if batch * heads * seq * seq <= _MOST_DENSE_LOGITS:
            yield in_jax("XLA dense", partial(plain.dense, backend="xla"), lambda: [mask()])
        if on_gpu() and self.dtype != jnp.float32:
            yield in_jax("masked cuDNN", partial(plain.dense, backend="cudnn"), lambda: [mask()])
        if self.padded:
            return
        yield Peer("masked SDPA", "torch", lambda: plain.masked_sdpa(arrays, mask(), self.backward))
        if on_gpu():
            flex = partial(plain.flex, backward=self.backward, pattern=self.pattern)
            yield Peer("FlexAttention", "torch", lambda: flex(arrays, mask()))
        elif side := self.pattern.block:
            yield in_jax("XLA blocked", plain.blocked, lambda: plain.occupied_blocks(mask(), side))

    def _floor_us(self, array_bytes: int, pairs: int) -> float:
        batch, seq, heads, dim = self.shape
        if self.pattern.is_graph:
            # No cache holds a graph: each pass reads two rows an edge, and streams whole arrays.
            passes, streamed = (3, 10) if self.backward else (1, 2)
            return floor_us(array_bytes * (streamed + passes * 2 * pairs / seq))
        forward = floor_us(4 * array_bytes, 4 * batch * heads * pairs * dim, self.dtype)
        return 3.5 * forward if self.backward else forward  # seven products in place of two


@dataclasses.dataclass(frozen=True)
class AttentionWeights(Workload):
    """`shape` is (batch, seq, heads, dim)."""

    pattern: Pattern
    shape: tuple[int, int, int, int]
    dtype: DTypeLike = jnp.bfloat16

    @property
    def label(self) -> str:
        return f"weights of {self.pattern.name}, {describe_array(self.shape, self.dtype)}"

    def build(self) -> Case:
        batch, seq, heads, dim = self.shape
        rows, columns = self.pattern.pairs(seq)
        arrays = [random_array(self.shape, self.dtype, seed) for seed in range(2)]
        forms = {}
        if batch * heads * dim * len(rows) <= _MOST_GATHERED_ELEMENTS:
            forms["XLA segment sums"] = plain.weights_per_edge
        if batch * heads * seq * seq <= _MOST_DENSE_LOGITS:
            forms["XLA dense"] = plain.dense_weights
        pairs = jnp.asarray(rows), jnp.asarray(columns)
        peers = [jax_peer(name, form, *arrays, *pairs) for name, form in forms.items()]
        moved = 2 * arrays[0].nbytes + batch * heads * len(rows) * arrays[0].itemsize
        inputs, ours = (
            [*arrays, _from_pairs(rows, columns, seq)],
            jax_prune.sparse_attention_weights,
        )
        return Case(inputs, ours, peers, floor_us(moved), product_tolerance(self.dtype))
