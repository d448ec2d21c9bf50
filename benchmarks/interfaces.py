"""The same work through `vmap` and `jax_prune.paddle`. The peer is the direct batched call."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.attention import SparseAttention
from benchmarks.case import Case, Function, Workload, jax_peer, mapped
from benchmarks.ranking import RankAttention
from benchmarks.selection import KthValue
from jax_prune import paddle


def _against(direct: Case, ours: Function, inputs: Any = None, finish: Any = None) -> Case:
    call = functools.partial(direct.ours, implementation=None)
    peer = dataclasses.replace(jax_peer("direct call", call, *direct.inputs), finish=finish)
    inputs = inputs or direct.inputs
    return Case(inputs, ours, [peer], 0, direct.tolerance)


@dataclasses.dataclass(frozen=True)
class Mapped(Workload):
    """`vmap` of the inputs numbered `mapped`. `copies` gives a batch to those that have none."""

    direct: Workload
    mapped: tuple[int, ...] = (0,)
    copies: int = 0

    @property
    def label(self) -> str:
        return f"vmap of {self.direct.label}" + f", {self.copies} times" * bool(self.copies)

    def build(self) -> Case:
        case = self.direct.build()
        axes = tuple(0 if i in self.mapped else None for i in range(len(case.inputs)))
        if self.copies:
            pairs = zip(case.inputs, axes, strict=True)
            inputs = [x if axis is None else jnp.stack([x] * self.copies) for x, axis in pairs]
            case = dataclasses.replace(case, inputs=inputs)
        return _against(case, mapped(case.ours, axes))


@dataclasses.dataclass(frozen=True)
class ThroughPaddle(Workload):
    """Both sides multiply in full precision, as the adapters do."""

    direct: KthValue | SparseAttention | RankAttention

    @property
    def label(self) -> str:
        return f"paddle, {self.direct.label}"

    def build(self) -> Case:
        direct, case = self.direct, self.direct.build()
        if isinstance(direct, KthValue):
            return _against(
                case, functools.partial(paddle.kthvalue, k=direct.rank, axis=direct.axis)
            )
        case = dataclasses.replace(case, ours=functools.partial(case.ours, precision="highest"))
        if isinstance(direct, RankAttention):
            return _against(case, _rank_attention)
        *arrays, pattern = case.inputs
        batch, _, heads, _ = direct.shape
        pattern = jax.tree.map(lambda x: jnp.broadcast_to(x, (batch, heads, *x.shape)), pattern)
        case = dataclasses.replace(case, inputs=[*arrays, pattern])
        inputs = [*map(_heads_first, arrays), pattern]
        return _against(case, paddle.sparse_attention, inputs, _heads_first)


def _heads_first(x: Array) -> Array:
    return x.swapaxes(1, 2)


def _rank_attention(x: Array, kernel: Array, table: Array, **options: Any) -> Array:
    weights = kernel.reshape(-1, kernel.shape[-1])
    return paddle.rank_attention(x, table, weights, len(kernel), **options)[1]
