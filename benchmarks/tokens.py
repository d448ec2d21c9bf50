"""Workloads for token_scores and prune_tokens, together and apart."""

import dataclasses
import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

import jax_prune
import jax_prune.paddle
from benchmarks.case import (
    Case,
    Workload,
    describe_array,
    jax_peer,
    joined,
    random_array,
    random_padding,
    torch_peer,
)
from benchmarks.machine import floor_us, torch

# Sums taken in another order may swap two tokens whose scores are this close.
_SCORE_TOLERANCE = 1e-4


@dataclasses.dataclass(frozen=True)
class PruneTokens(Workload):
    """`shape` is (batch, heads, seq, channels).

    A mask is additive, as only `jax_prune.paddle` takes it, so masked rows go through that.
    """

    shape: tuple[int, int, int, int]
    k: int
    dtype: DTypeLike = jnp.bfloat16
    mask: Literal["full", "key"] | None = None

    @property
    def label(self) -> str:
        mask = f", {self.mask} float mask, through jax_prune.paddle" if self.mask else ""
        return f"keep {self.k} of {describe_array(self.shape, self.dtype)}{mask}"

    def build(self) -> Case:
        batch, heads, seq, channels = self.shape
        weights = _random_weights((batch, heads, seq, seq), self.dtype)
        x = random_array((batch, seq, channels), self.dtype, 1)
        masks = []
        if self.mask:
            shape = weights.shape if self.mask == "full" else (batch, 1, 1, seq)
            masks.append(random_array(shape, self.dtype, 2))
        inputs = [weights, x, *masks]
        peers = [jax_peer("XLA", self.in_jax, *inputs), torch_peer("torch", self.in_torch, *inputs)]
        moved = sum(a.nbytes for a in (weights, *masks)) + 2 * x.nbytes * self.k / seq
        return Case(
            inputs, self.ours, peers, floor_us(moved), _SCORE_TOLERANCE, _digest, same_ties=False
        )

    def ours(
        self, weights: Array, x: Array, mask: Array | None = None, *, implementation: Any
    ) -> Any:
        if mask is not None:
            return jax_prune.paddle.fused_token_prune(
                weights, x, mask, self.k, keep_order=True, implementation=implementation
            )
        scores = jax_prune.token_scores(weights, implementation=implementation)
        return jax_prune.prune_tokens(x, scores, self.k, implementation=implementation)[:2]

    def in_jax(self, weights: Array, x: Array, mask: Array | None = None) -> tuple[Array, Array]:
        return prune_in_jax(x, _scores(weights, mask), self.k)

    def in_torch(self, weights: Any, x: Any, mask: Any = None) -> tuple[Any, Any]:
        if mask is not None:
            weights = torch.where(mask >= 0, weights, 0)
        scores = weights.sum((1, 2), dtype=torch.float32)
        scores[:, 0] = math.inf
        indices = scores.topk(self.k, 1, sorted=False).indices.sort(1).values
        return x.gather(1, indices[..., None].expand(-1, -1, x.shape[2])), indices


@dataclasses.dataclass(frozen=True)
class TokenScores(Workload):
    """`shape` is (batch, heads, queries, keys)."""

    shape: tuple[int, int, int, int]
    dtype: DTypeLike = jnp.bfloat16
    mask: Literal["key", "query", "full"] | None = None
    per_head: bool = False

    @property
    def label(self) -> str:
        return joined(
            f"token_scores of {describe_array(self.shape, self.dtype)}",
            f"{self.mask} mask" * bool(self.mask),
            "per head" * self.per_head,
        )

    def build(self) -> Case:
        batch, _, queries, keys = self.shape
        inputs = [_random_weights(self.shape, self.dtype)]
        if self.mask:
            sizes = {"key": (1, keys), "query": (queries, 1), "full": (queries, keys)}[self.mask]
            inputs.append(random_padding((batch, 1, *sizes), 2 if self.mask == "query" else 3))
        peers = [jax_peer("XLA", self.in_jax, *inputs)]
        floor = floor_us(sum(a.nbytes for a in inputs))
        return Case(inputs, self.ours, peers, floor, _SCORE_TOLERANCE)

    def ours(self, weights: Array, mask: Any = None, **options: Any) -> Array:
        options |= {"query_mask": mask[:, 0, :, 0]} if self.mask == "query" else {"mask": mask}
        return jax_prune.token_scores(weights, per_head=self.per_head, **options)

    def in_jax(self, weights: Array, mask: Array | None = None) -> Array:
        counted = weights if mask is None else jnp.where(mask, weights, 0)
        scores = counted.sum(2 if self.per_head else (1, 2), dtype=jnp.float32)
        return scores.mT if self.per_head else scores


@dataclasses.dataclass(frozen=True)
class PruneByScores(Workload):
    """`shape` is (batch, seq, channels). Padding leaves at least `k` tokens."""

    shape: tuple[int, int, int]
    k: int
    dtype: DTypeLike = jnp.bfloat16
    padded: bool = False
    keep_order: bool = True

    @property
    def label(self) -> str:
        return joined(
            f"prune {describe_array(self.shape, self.dtype)} to {self.k}",
            "padded" * self.padded,
            "by score" * (not self.keep_order),
        )

    def build(self) -> Case:
        inputs = [random_array(self.shape, self.dtype), random_array(self.shape[:2], jnp.float32)]
        if self.padded:
            inputs.append(random_padding(self.shape[:2], least=self.k))
        moved = 2 * inputs[0].nbytes * self.k / self.shape[1] + inputs[1].nbytes
        return Case(inputs, self.ours, [jax_peer("XLA", self.in_jax, *inputs)], floor_us(moved))

    def ours(self, x: Array, scores: Array, mask: Array | None = None, **options: Any) -> Any:
        options |= {"mask": mask, "keep_order": self.keep_order}
        return jax_prune.prune_tokens(x, scores, self.k, **options)[:2]

    def in_jax(self, x: Array, scores: Array, mask: Array | None = None) -> tuple[Array, Array]:
        scores = scores if mask is None else jnp.where(mask, scores, -jnp.inf)
        return prune_in_jax(x, scores, self.k, self.keep_order)


def prune_in_jax(x: Array, scores: Array, k: int, keep_order: bool = True) -> tuple[Array, Array]:
    _, best = lax.top_k(scores.at[:, 0].set(jnp.inf), k)
    indices = jnp.sort(best, axis=1) if keep_order else best
    return jnp.take_along_axis(x, indices[..., None], 1), indices


@functools.partial(jax.jit, static_argnums=(0, 1))
def _random_weights(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return jax.nn.softmax(random_array(shape, dtype))


def _scores(weights: Array, mask: Array | None) -> Array:
    counted = weights if mask is None else jnp.where(mask >= 0, weights, 0)
    return counted.sum((1, 2), dtype=jnp.float32)


def _digest(
    results: list[Array], weights: Array, x: Array, mask: Array | None = None
) -> list[Array]:
    tokens, indices = results
    kept_scores = jnp.sort(jnp.take_along_axis(_scores(weights, mask), indices, 1))
    copied = tokens == jnp.take_along_axis(x, indices[..., None], 1)
    return [kept_scores, copied.all(-1), indices[:, 0], jnp.diff(indices) > 0]
