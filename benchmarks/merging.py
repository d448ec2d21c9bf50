"""Workloads for merge_tokens."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

import jax_prune
from benchmarks.agreement import product_tolerance
from benchmarks.case import Case, Workload, describe_array, jax_peer, random_array
from benchmarks.machine import floor_us

_METRIC_DIM = 64


@dataclasses.dataclass(frozen=True)
class MergeTokens(Workload):
    """`shape` is (batch, seq, channels)."""

    shape: tuple[int, int, int]
    k: int
    dtype: DTypeLike = jnp.bfloat16

    @property
    def label(self) -> str:
        return f"merge {describe_array(self.shape, self.dtype)} to {self.k}"

    def build(self) -> Case:
        x = random_array(self.shape, self.dtype)
        # Signs have exact cosines, so no rounding changes which tokens merge.
        signs = random_array((*self.shape[:2], _METRIC_DIM), self.dtype, 1)
        metric = jnp.where(signs < 0, -1, 1).astype(self.dtype)
        sizes = 1 + jnp.abs(random_array(self.shape[:2], jnp.float32, 2))
        inputs = [x, metric, sizes]
        peers = [jax_peer("XLA scatter-add", jax.vmap(self.in_jax), *inputs)]
        moved = metric.nbytes + x.nbytes * (1 + self.k / self.shape[1])
        return Case(inputs, self.ours, peers, floor_us(moved), product_tolerance(self.dtype))

    def ours(self, x: Array, metric: Array, sizes: Array, *, implementation: Any) -> Any:
        merged = jax_prune.merge_tokens(
            x, metric, self.k, sizes=sizes, implementation=implementation
        )
        return merged.tokens, merged.sizes

    def in_jax(self, x: Array, metric: Array, sizes: Array) -> tuple[Array, Array]:
        unit = metric / jnp.linalg.norm(metric, axis=1, keepdims=True)
        similarity = jnp.matmul(unit[2::2], unit[1::2].T, preferred_element_type=jnp.float32)
        chosen = lax.top_k(similarity.max(1), len(x) - self.k)[1]
        moved, targets = 2 * chosen + 2, 2 * similarity.argmax(1)[chosen] + 1
        stays = jnp.ones(len(x), bool).at[moved].set(False)
        kept, moved, places = lax.optimization_barrier(
            (jnp.flatnonzero(stays, size=self.k), moved, jnp.cumsum(stays)[targets] - 1)
        )
        totals = sizes[kept].at[places].add(sizes[moved])
        sums = (x[kept] * sizes[kept, None]).at[places].add(x[moved] * sizes[moved, None])
        return (sums / totals[:, None]).astype(x.dtype), totals
