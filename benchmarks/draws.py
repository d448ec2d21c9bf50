"""Workloads that nobody tuned for. Each function draws one whose largest array, the peers'
temporaries included, holds up to about `most` elements."""

import dataclasses
from random import Random

import jax.numpy as jnp
import numpy as np

from benchmarks import patterns, rows
from benchmarks.attention import AttentionWeights, SparseAttention
from benchmarks.case import WithBackward, Workload
from benchmarks.merging import MergeTokens
from benchmarks.packing import Packing, RebuildPadding
from benchmarks.qk_scores import CacheScores, ScoresFromQK
from benchmarks.ranking import RankAttention, RankOffsets
from benchmarks.restoring import RestoreTokens
from benchmarks.selection import KthValue, Median, Quantile, TopK, TopKMask
from benchmarks.tokens import PruneByScores, TokenScores

_FLOATS = [jnp.bfloat16, jnp.bfloat16, jnp.float16, jnp.float32, jnp.float32]
_ORDERED = [*_FLOATS, jnp.float32, jnp.float32, jnp.int32, jnp.int16, jnp.uint8]
_HEAD_SIZES = [16, 32, 40, 64, 64, 64, 80, 96, 128, 128]


def _between(rng: Random, low: float, high: float) -> int:
    """Log-uniform. `high` gives way to `low`."""
    return round(np.exp(rng.uniform(np.log(low), np.log(max(low, high)))))


def _width(rng: Random, low: float, high: float) -> int:
    """Models mostly round their widths."""
    width = _between(rng, low, high)
    return width + -width % rng.choice([1, 8, 64])


def _either_way(rng: Random, workload: Workload, differentiated: int = 1) -> Workload:
    return WithBackward(workload, differentiated) if rng.random() < 0.3 else workload


def selection(rng: Random, most: float) -> Workload:
    elements = _between(rng, 1000, most)
    ndim = rng.choice([1, 2, 2, 2, 3, 3])
    length = elements if ndim == 1 else _between(rng, 4, elements)
    sizes = [elements // length] if ndim > 1 else []
    if ndim == 3:
        outer = _between(rng, 1, sizes[0])
        sizes = [outer, sizes[0] // outer]
    axis = rng.choice([ndim - 1, rng.randrange(ndim)])
    shape = (*sizes[:axis], length, *sizes[axis:])

    dtype = rng.choice(_ORDERED)
    small_k, any_k = _between(rng, 1, length), rng.randint(1, length)
    k = rng.choice([small_k, any_k])
    workload = rng.choice(
        [
            KthValue(shape, k, dtype, axis, largest=rng.random() < 0.5),
            TopK(shape, small_k, dtype, axis),
            TopKMask(shape, k, dtype, axis),
            Median(shape, None, dtype, axis),
            Quantile(shape, None, dtype, axis, q=round(rng.random(), 3)),
        ]
    )
    if dtype not in (jnp.float32, jnp.bfloat16):
        return workload
    # The peers disagree about NaN.
    kind = rng.choice(["random", rng.choice([k for k in rows.KINDS if k != "NaN-laden"])])
    workload = dataclasses.replace(workload, kind=kind, padded=rng.random() < 0.25)
    return workload if isinstance(workload, TopKMask) else _either_way(rng, workload)


def _tokens(rng: Random, most: float, longest: int) -> tuple[int, int, int]:
    channels = _width(rng, 1, min(4096, most / 64))
    seq = _between(rng, 16, min(longest, most / channels))
    return _between(rng, 1, min(4096, most / channels / seq)), seq, channels


def pruning(rng: Random, most: float) -> Workload:
    shape, dtype = _tokens(rng, most, 131072), rng.choice(_FLOATS)
    k = max(round(shape[1] * rng.uniform(0.05, 0.9)), 1)
    prune = PruneByScores(shape, k, dtype, padded=rng.random() < 0.4, keep_order=rng.random() < 0.7)
    return _either_way(rng, rng.choice([prune, prune, RestoreTokens(shape, k, dtype)]))


def merging(rng: Random, most: float) -> Workload:
    batch, seq, channels = _tokens(rng, most, min(16384, most**0.5))
    batch = max(min(batch, int(most / seq / max(seq / 4, 64))), 1)
    k = rng.randint(seq // 2 + 1, seq - 1)
    return _either_way(rng, MergeTokens((batch, seq, channels), k, rng.choice(_FLOATS)))


def scores(rng: Random, most: float) -> Workload:
    heads, dim, dtype = _between(rng, 1, 32), rng.choice(_HEAD_SIZES), rng.choice(_FLOATS)
    seq = _between(rng, 16, (most / heads) ** 0.5)
    batch = _between(rng, 1, min(1024, most / heads / seq / max(seq, dim)))
    which = rng.random()
    if which < 0.4:
        queries = rng.choice([seq, seq, _between(rng, 1, seq)])
        mask = rng.choice([None, None, "key", "query", "full"])
        workload = TokenScores((batch, heads, queries, seq), dtype, mask, rng.random() < 0.3)
        return _either_way(rng, workload)
    if which < 0.8:
        shape = batch, seq, heads, dim
        return _either_way(rng, ScoresFromQK(shape, dtype, padded=rng.random() < 0.4), 2)
    key_heads, group, queries = _between(rng, 1, 8), _between(rng, 1, 8), _between(rng, 1, 128)
    keys = _between(rng, 128, most / key_heads / max(dim, group * queries))
    return CacheScores(queries, keys, key_heads * group, key_heads, dim, dtype)


def attention(rng: Random, most: float) -> Workload:
    heads, dim, dtype = _between(rng, 1, 16), rng.choice(_HEAD_SIZES), rng.choice(_FLOATS)
    seq = _between(rng, 64, min(8192, (most / heads) ** 0.5))
    batch = _between(rng, 1, min(256, most / heads / seq / max(seq, dim)))
    reach = _between(rng, 2, seq / 4)
    pattern = rng.choice(
        [
            patterns.band(reach, reach),
            patterns.band(reach, 0, rng.choice([1, 1, 2, 3])),
            patterns.uniform(_between(rng, 1, 20) / 100),
            rng.choice([patterns.STRIDED, patterns.NEIGHBOURHOOD, patterns.SCATTERED_GLOBALS]),
            patterns.GRAPH,
        ]
    )
    if pattern.is_graph:  # about 14 pairs for each node
        batch, seq = 1, _between(rng, 64, min(1e6, most / heads / dim / 14))
    shape = batch, seq, heads, dim
    if rng.random() < 0.15:
        return _either_way(rng, AttentionWeights(pattern, shape, dtype), 2)
    return SparseAttention(pattern, shape, dtype, rng.random() < 0.4, padded=rng.random() < 0.25)


def packing(rng: Random, most: float) -> Workload:
    width, dtype = _width(rng, 1, min(8192, most / 100)), rng.choice(_FLOATS)
    places, gradient = max(most / width, 8), rng.random() < 0.3
    function = rng.choice(["pack", "pack", "unpack", "unpack", "last_tokens", "rebuild_padding"])
    if function == "rebuild_padding":
        slots = _between(rng, 1, min(100_000, places / 32))
        return RebuildPadding(slots, width, rng.random() < 0.5, dtype, "gradient" * gradient)
    batch = _between(rng, 1, min(100_000, places / 4))
    seq = _between(rng, 4, min(32768, places / batch))
    tokens = max(round(batch * seq * rng.uniform(0.1, 0.9)), 1)
    mask = function != "last_tokens" and rng.random() < 0.5
    return Packing(function, (batch, seq, width), tokens, dtype, mask, gradient)


def ranking(rng: Random, most: float) -> Workload:
    features, out = (_width(rng, 8, min(768, most**0.5)) for _ in range(2))
    ranks = _between(rng, 2, 16)
    items = _between(rng, 64, min(4e6, most / ranks / max(features, out)))
    return RankAttention(items, features, out, ranks, rng.choice(_FLOATS), rng.random() < 0.5)


def rank_tables(rng: Random, most: float) -> Workload:
    ranks = _between(rng, 2, 16)
    return RankOffsets(_between(rng, 64, min(4e6, most / ranks / 2)), ranks)
