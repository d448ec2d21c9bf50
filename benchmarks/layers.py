"""Workloads for the Flax layers, projections included. Linen stands for both APIs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jax_prune
from benchmarks import ranking
from benchmarks.agreement import product_tolerance
from benchmarks.case import (
    Case,
    Function,
    Workload,
    describe_array,
    jax_peer,
    random_array,
    with_backward,
)
from benchmarks.machine import on_gpu
from benchmarks.patterns import Pattern
from benchmarks.qk_scores import scores_in_jax, stored_attention
from benchmarks.tokens import prune_in_jax
from examples.vit import fused_attention


def _linen() -> tuple[Any, Any]:
    """Flax's layers and ours. The other suites run without Flax."""
    import flax.linen

    import jax_prune.linen

    return flax.linen, jax_prune.linen


@dataclasses.dataclass(frozen=True)
class _Layer(Workload):
    """`shape` is that of the input. `backward` adds the input's and the parameters' gradients."""

    shape: tuple[int, ...]
    _: dataclasses.KW_ONLY
    dtype: DTypeLike = jnp.bfloat16
    backward: bool = False

    def describe(self, what: str) -> str:
        backward = ", with backward" * self.backward
        return f"{what}, {describe_array(self.shape, self.dtype)}{backward}"

    def timed(self, layer: Function) -> Function:
        """The output and the input's gradient are compared, and the parameters' only timed."""
        if not self.backward:
            return layer

        def step(*inputs: Any, **options: Any) -> tuple[Array, ...]:
            out, d_params, d_x = with_backward(layer, 2)(*inputs, **options)
            # Some are only rounding, such as that for the keys' bias.
            finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(d_params)]
            return out, d_x, *finite

        return step

    def attention_inputs(self, heads: int) -> list[Any]:
        """Flax's own parameters, and tokens."""
        x = random_array(self.shape, self.dtype)
        layer = _linen()[0].MultiHeadAttention(heads, param_dtype=self.dtype)
        return [jax.jit(layer.init)(jax.random.key(0), x[:1, :1]), x]


@dataclasses.dataclass(frozen=True)
class SparseLayer(_Layer):
    heads: int
    pattern: Pattern

    @property
    def label(self) -> str:
        return self.describe(f"SparseAttention, {self.heads} heads, {self.pattern.name}")

    def build(self) -> Case:
        nn, linen = _linen()
        mask = np.zeros((self.shape[1],) * 2, bool)
        mask[self.pattern.pairs(len(mask))] = True
        inputs = self.attention_inputs(self.heads)

        def ours(params: Any, x: Array, pattern: Any, *, implementation: Any) -> Array:
            layer = linen.SparseAttention(self.heads, implementation=implementation)
            return layer.apply(params, x, pattern=pattern)

        def flax(attention_fn: Function) -> Function:
            layer = nn.MultiHeadAttention(self.heads, attention_fn=attention_fn)
            return self.timed(lambda params, x, mask: layer.apply(params, x, mask=mask))

        def cudnn(query: Array, key: Array, value: Array, mask: Array) -> Array:
            return jax.nn.dot_product_attention(
                query, key, value, mask=mask, implementation="cudnn"
            )

        attentions = {"Flax, masked": nn.dot_product_attention}
        if on_gpu() and self.dtype != jnp.float32:
            attentions["Flax on masked cuDNN"] = cudnn
        dense = [*inputs, jnp.asarray(mask[None, None])]
        peers = [jax_peer(name, flax(attend), *dense) for name, attend in attentions.items()]
        inputs.append(jax_prune.SparsePattern.from_mask(mask))
        return Case(inputs, self.timed(ours), peers, 0, product_tolerance(self.dtype))


@dataclasses.dataclass(frozen=True)
class PruningLayer(_Layer):
    """The peers also attend for the kept queries only, unless they store the weights anyway."""

    heads: int
    k: int

    @property
    def label(self) -> str:
        return self.describe(f"PruningAttention, {self.heads} heads, keep {self.k}")

    def build(self) -> Case:
        nn, linen = _linen()
        inputs = self.attention_inputs(self.heads)

        def ours(params: Any, x: Array, *, implementation: Any) -> Any:
            layer = linen.PruningAttention(self.heads, k=self.k, implementation=implementation)
            kept, attended = layer.apply(params, x).tokens
            return kept + attended

        def in_jax(stores_weights: bool) -> Function:
            def layer(params: Any, x: Array) -> Array:
                kept = []

                def attend(query: Array, key: Array, value: Array) -> Array:
                    rows, indices = prune_in_jax(x, scores_in_jax(query, key), self.k)
                    kept.append(rows)
                    indices = indices[..., None, None]
                    if stores_weights:
                        return jnp.take_along_axis(stored_attention(query, key, value), indices, 1)
                    return fused_attention(jnp.take_along_axis(query, indices, 1), key, value)

                attended = nn.MultiHeadAttention(self.heads, attention_fn=attend).apply(params, x)
                return kept[0] + attended

            return layer

        peers = [
            jax_peer("XLA attention with scores", self.timed(in_jax(True)), *inputs),
            jax_peer("fused attention and XLA scores", self.timed(in_jax(False)), *inputs),
        ]
        tolerance = product_tolerance(self.dtype)
        return Case(inputs, self.timed(ours), peers, 0, tolerance, _digest, same_ties=False)


def _digest(results: list[Array], *_: Any) -> list[Array]:
    """Rounding swaps tokens whose scores nearly tie. That spares the first row, and the norms."""
    norms = [jnp.linalg.norm(x.astype(jnp.float32), axis=(1, 2)) if x.ndim else x for x in results]
    return [results[0][:, 0], *norms]


@dataclasses.dataclass(frozen=True)
class RankLayer(_Layer):
    out: int
    ranks: int

    @property
    def label(self) -> str:
        return self.describe(f"RankAttention to {self.out}, {self.ranks} ranks")

    def build(self) -> Case:
        linen = _linen()[1]
        sizes = *self.shape, self.out, self.ranks
        case = ranking.RankAttention(*sizes, self.dtype, self.backward).build()

        def ours(x: Array, kernel: Array, table: Array, *, implementation: Any) -> Array:
            layer = linen.RankAttention(self.out, self.ranks, implementation=implementation)
            return layer.apply({"params": {"kernel": kernel}}, x, table)

        timed = with_backward(ours, 2, takes_cotangent=True) if self.backward else ours
        return dataclasses.replace(case, ours=timed)
