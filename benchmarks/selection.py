"""Workloads for kthvalue, top_k, top_k_mask, median and quantile."""

import abc
import dataclasses
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jax_prune
from benchmarks import machine, rows
from benchmarks import selection_peers as plain
from benchmarks.case import (
    Case,
    Function,
    Peer,
    Shape,
    Workload,
    describe_array,
    jax_peer,
    joined,
    numpy_peer,
    random_array,
    random_padding,
    rewrapped,
    torch_peer,
)

_LONGEST_GPU_TOP_K = 2048  # beyond, lax.top_k is no faster than the sort that is a peer already
_LONGEST_JNP_MEDIAN = 2**24  # beyond, jnp.median rounds the rank and picks a neighbour


@dataclasses.dataclass(frozen=True)
class Selection(Workload):
    """A selection along one axis. Without `k`, the rank is that of the lower median.

    `kind` names the data. With `padded`, a mask hides the end of each row.
    """

    shape: Shape
    k: int | None = None
    dtype: DTypeLike = jnp.float32
    axis: int = 1
    kind: str = dataclasses.field(default="random", kw_only=True)
    padded: bool = dataclasses.field(default=False, kw_only=True)

    @property
    def length(self) -> int:
        return self.shape[self.axis]

    @property
    def rank(self) -> int:
        return (self.length + 1) // 2 if self.k is None else self.k

    @property
    def label(self) -> str:
        return joined(
            f"{self.task} of {describe_array(self.shape, self.dtype)}",
            f"axis {self.axis}" * (self.axis not in (-1, len(self.shape) - 1)),
            self.kind * (self.kind != "random"),
            "padded" * self.padded,
        )

    @property
    def tolerance(self) -> float:
        return 0.0

    @property
    @abc.abstractmethod
    def task(self) -> str: ...

    @abc.abstractmethod
    def ours(self, x: Array, where: Array | None = None, **options: Any) -> Any: ...

    @abc.abstractmethod
    def by_sort(self, x: Array) -> Any:
        """Our very result, ties included, from XLA's sort."""

    @abc.abstractmethod
    def other_peers(self, x: Array) -> Iterator[Peer]: ...

    @abc.abstractmethod
    def digest(self, results: list[Array], x: Array) -> list[Array]: ...

    def build(self) -> Case:
        x = rows.of_kind(self.kind, random_array(self.shape, self.dtype), self.axis)
        arrays = [x, *jax.tree.leaves(jax.eval_shape(self.by_sort, x))]
        floor_us = machine.floor_us(sum(math.prod(a.shape) * a.dtype.itemsize for a in arrays))
        peers = [jax_peer("XLA sort", self.by_sort, x, same_ties=True), *self.other_peers(x)]
        if not self.padded:
            return Case([x], self.ours, peers, floor_us, self.tolerance, self.digest)

        def digest(results: list[Array], x: Array, _where: Array) -> list[Array]:
            return self.digest(results, x)

        where = random_padding(self.shape, self.axis, self.rank)
        peers = self.padded_peers(peers, x, where)
        return Case([x, where], self.ours, peers, floor_us, self.tolerance, digest)

    def padded_peers(self, peers: list[Peer], x: Array, where: Array) -> list[Peer]:
        """They fill the padding with what loses."""
        loser = -np.inf if getattr(self, "largest", True) else np.inf

        def filling(function: Function) -> Function:
            return lambda x, where: function(jnp.where(where, x, loser))

        return [rewrapped(peer, filling, where) for peer in peers if peer.library == "jax"]


@dataclasses.dataclass(frozen=True)
class KthValue(Selection):
    largest: bool = False

    @property
    def task(self) -> str:
        if self.k is None:
            return "kthvalue, median"
        return f"kthvalue, {'largest' if self.largest else 'smallest'} no. {self.k}"

    def ours(self, x: Array, where: Array | None = None, **options: Any) -> Any:
        options |= {"largest": self.largest, "where": where}
        return jax_prune.kthvalue(x, self.rank, self.axis, **options)

    def by_sort(self, x: Array) -> plain.Pair:
        return plain.last_of(plain.top_by_sort(x, self.rank, self.axis, self.largest), self.axis)

    def other_peers(self, x: Array) -> Iterator[Peer]:
        axis = self.axis
        rising = self.length + 1 - self.rank if self.largest else self.rank
        # A top-k reaches the rank soonest from the nearer end.
        depth, from_top = min((rising, False), (self.length + 1 - rising, True))

        def by_top_k(x: Array, top_k: plain.TopK) -> plain.Pair:
            return plain.last_of(plain.top_by_lax(x, depth, axis, from_top, top_k), axis)

        if depth <= _LONGEST_GPU_TOP_K or not machine.on_gpu():
            for name, top_k in plain.LAX_TOP_K.items():
                yield jax_peer(name, partial(by_top_k, top_k=top_k), x)
        yield torch_peer("torch.kthvalue", lambda t: t.kthvalue(rising, axis), x)
        yield torch_peer(
            "torch.sort", lambda t: [a.select(axis, rising - 1) for a in t.sort(dim=axis)], x
        )
        # The peer is spared the time of finding the last among its winners.
        last = partial(plain.last_of_unsorted, axis=axis, largest=from_top)
        yield torch_peer(
            "torch.topk unsorted", lambda t: t.topk(depth, axis, from_top, False), x, finish=last
        )
        yield numpy_peer("np.argpartition", lambda a: plain.numpy_kth(a, rising, axis), x)

    def digest(self, results: list[Array], x: Array) -> list[Array]:
        values, indices = results
        return [values, jnp.take_along_axis(x, jnp.expand_dims(indices, self.axis), self.axis)]


class TopK(Selection):
    @property
    def task(self) -> str:
        return f"top_k {self.rank}"

    def ours(self, x: Array, where: Array | None = None, **options: Any) -> Any:
        return jax_prune.top_k(x, self.rank, self.axis, where=where, **options)

    def by_sort(self, x: Array) -> plain.Pair:
        return plain.top_by_sort(x, self.rank, self.axis, largest=True)

    def other_peers(self, x: Array) -> Iterator[Peer]:
        k, axis = self.rank, self.axis
        for name, top_k in plain.LAX_TOP_K.items():
            function = partial(plain.top_by_lax, k=k, axis=axis, largest=True, top_k=top_k)
            yield jax_peer(name, function, x)
        yield torch_peer("torch.topk", lambda t: t.topk(k, axis), x)
        yield numpy_peer("np.argpartition", partial(plain.numpy_top, k=k, axis=axis), x)

    def digest(self, results: list[Array], x: Array) -> list[Array]:
        values, indices = results
        repeats = jnp.diff(jnp.sort(indices, self.axis), axis=self.axis) == 0
        return [values, jnp.take_along_axis(x, indices, self.axis), repeats.any()]


class TopKMask(Selection):
    @property
    def task(self) -> str:
        return f"top_k_mask {self.rank}"

    def ours(self, x: Array, where: Array | None = None, **options: Any) -> Any:
        return jax_prune.top_k_mask(x, self.rank, self.axis, where=where, **options)

    def by_sort(self, x: Array) -> Array:
        return plain.mask_by_threshold(x, self.rank, self.axis)

    def other_peers(self, x: Array) -> Iterator[Peer]:
        for name, top_k in plain.LAX_TOP_K.items():
            function = partial(plain.mask_by_scatter, k=self.rank, axis=self.axis, top_k=top_k)
            yield jax_peer(f"{name} and scatter", function, x)

    def digest(self, results: list[Array], x: Array) -> list[Array]:
        (kept,) = results
        least_kept = jnp.where(kept, x, x.max()).min(self.axis)
        greatest_dropped = jnp.where(kept, x.min(), x).max(self.axis)
        return [kept.sum(self.axis), least_kept, greatest_dropped]


@dataclasses.dataclass(frozen=True)
class Quantile(Selection):
    q: float = 0.5

    @property
    def task(self) -> str:
        return f"quantile {self.q}"

    @property
    def tolerance(self) -> float:
        """The value between two neighbours may be rounded in another way."""
        floating = jnp.issubdtype(self.dtype, jnp.floating)
        return 2 * float(jnp.finfo(self.dtype if floating else jnp.float32).eps)

    def ours(self, x: Array, where: Array | None = None, **options: Any) -> Any:
        return jax_prune.quantile(x, self.q, self.axis, where=where, **options)

    def by_sort(self, x: Array) -> Array:
        return plain.quantile_by_sort(x, self.q, self.axis)

    def other_peers(self, x: Array) -> Iterator[Peer]:
        yield self.in_jnp(partial(jnp.quantile, q=self.q, axis=self.axis), x)

    def padded_peers(self, peers: list[Peer], x: Array, where: Array) -> list[Peer]:
        def ignoring(x: Array, where: Array) -> Array:
            return jnp.nanquantile(jnp.where(where, x, np.nan), self.q, self.axis)

        return [self.in_jnp(ignoring, x, where)]

    def in_jnp(self, function: Function, *inputs: Array) -> Peer:
        """It rounds the rank, and so may take a neighbour."""
        return dataclasses.replace(jax_peer("jnp.quantile", function, *inputs), same_result=False)

    def digest(self, results: list[Array], x: Array) -> list[Array]:
        return results


class Median(Quantile):
    @property
    def task(self) -> str:
        return "median"

    def ours(self, x: Array, where: Array | None = None, **options: Any) -> Any:
        return jax_prune.median(x, self.axis, where=where, **options)

    def other_peers(self, x: Array) -> Iterator[Peer]:
        if self.length <= _LONGEST_JNP_MEDIAN:
            yield jax_peer("jnp.median", partial(jnp.median, axis=self.axis), x)
        yield numpy_peer("np.median", partial(np.median, axis=self.axis), x)
