"""Workloads for token_scores followed by prune_tokens."""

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
from benchmarks.case import Case, Workload, describe_array, jax_peer, random_array, torch_peer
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


def prune_in_jax(x: Array, scores: Array, k: int) -> tuple[Array, Array]:
    _, best = lax.top_k(scores.at[:, 0].set(jnp.inf), k)
    indices = jnp.sort(best, axis=1)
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
