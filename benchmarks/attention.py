"""Workloads for sparse_attention, with one pattern for all heads that is built beforehand."""

import dataclasses
from collections.abc import Iterator
from functools import cache, partial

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
    jitted,
    random_array,
    with_backward,
)
from benchmarks.machine import floor_us, on_gpu
from benchmarks.patterns import Pattern

# Beyond these, a peer's temporaries take many gigabytes and it is far from the fastest.
_MOST_DENSE_LOGITS = 2**30
_MOST_GATHERED_ELEMENTS = 2**30


@dataclasses.dataclass(frozen=True)
class SparseAttention(Workload):
    """`shape` is (batch, seq, heads, dim)."""

    pattern: Pattern
    shape: tuple[int, int, int, int]
    dtype: DTypeLike = jnp.bfloat16
    backward: bool = False

    @property
    def label(self) -> str:
        backward = ", with backward" if self.backward else ""
        return f"{self.pattern.name}, {describe_array(self.shape, self.dtype)}{backward}"

    def build(self) -> Case:
        seq = self.shape[1]
        rows, columns = self.pattern.pairs(seq)
        indptr = np.searchsorted(rows, np.arange(seq + 1)).astype(np.int32)
        pattern = jax_prune.SparsePattern.from_csr(indptr, columns, (seq, seq))
        arrays = [random_array(self.shape, self.dtype, seed) for seed in range(3)]
        return Case(
            [*arrays, pattern],
            self._timed(jax_prune.sparse_attention),
            list(self._peers(arrays, rows, columns)),
            self._floor_us(arrays[0].nbytes, len(rows)),
            product_tolerance(self.dtype),
        )

    def _timed(self, function: Function) -> Function:
        return with_backward(function, 3) if self.backward else function

    def _peers(self, arrays: list[Array], rows: np.ndarray, columns: np.ndarray) -> Iterator[Peer]:
        batch, seq, heads, dim = self.shape

        @cache
        def mask() -> np.ndarray:
            allowed = np.zeros((seq, seq), bool)
            allowed[rows, columns] = True
            return allowed

        def in_jax(name: str, function: Function, tables: Function) -> Peer:
            timed = self._timed(function)
            return Peer(name, "jax", lambda: jitted(timed, *arrays, *map(jnp.asarray, tables())))

        # The gradient of a gather adds up in the arrays' dtype, and 16 bits lose too much.
        accurate = not self.backward or self.dtype == jnp.float32
        fits = self.pattern.is_graph or batch * heads * dim * len(rows) <= _MOST_GATHERED_ELEMENTS
        if accurate and fits:
            yield in_jax("XLA segment sums", plain.per_edge, lambda: [rows, columns])
        if self.pattern.is_graph:
            return
        if batch * heads * seq * seq <= _MOST_DENSE_LOGITS:
            yield in_jax("XLA dense", partial(plain.dense, backend="xla"), lambda: [mask()])
        yield Peer("masked SDPA", "torch", lambda: plain.masked_sdpa(arrays, mask(), self.backward))
        if on_gpu():
            if self.dtype != jnp.float32:
                cudnn = partial(plain.dense, backend="cudnn")
                yield in_jax("masked cuDNN", cudnn, lambda: [mask()])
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
