"""Every workload, one a line: for a GPU, for a CPU, and tiny ones that only show that all runs."""

from collections.abc import Sequence
from typing import Literal

from jax.numpy import bfloat16, float16, float32, int32

from benchmarks import patterns
from benchmarks.attention import AttentionWeights, BuildPattern, SparseAttention
from benchmarks.case import WithBackward, Workload
from benchmarks.interfaces import Mapped, ThroughPaddle
from benchmarks.layers import PruningLayer, RankLayer, SparseLayer
from benchmarks.merging import MergeTokens
from benchmarks.packing import Packing, RebuildPadding
from benchmarks.patterns import BIGBIRD, FIXED, GRAPH, STRIDED, WINDOW, band, uniform
from benchmarks.qk_scores import CacheScores, ScoresFromQK
from benchmarks.ranking import RankAttention, RankOffsets
from benchmarks.restoring import RestoreTokens
from benchmarks.selection import KthValue, Median, Quantile, TopK, TopKMask
from benchmarks.tokens import PruneByScores, PruneTokens, TokenScores
from benchmarks.vit import PrunedViT
from examples.vit import TINY

type Scale = Literal["gpu", "cpu", "smoke"]

_DOCUMENTS = (4, 4096, 12, 64)
_CITATIONS = (1, 169_343, 8, 32)
# Padded shapes, and their valid tokens.
_SENTENCES = (64, 512, 768), 18_419
_PROMPTS = (32, 2048, 4096), 30_519
_QUERIES = (100_000, 16, 128), 800_000
_IDS = (100_000, 128), 6_400_000

_WEIGHTS = [
    AttentionWeights(band(50, 50), (6, 1500, 8, 64)),
    AttentionWeights(GRAPH, (1, 30_000, 4, 32), float32),
    AttentionWeights(GRAPH, (1, 700, 8, 16), float16),
    AttentionWeights(uniform(0.2), (1, 300, 2, 40), float32),
]

_CPU_WEIGHTS = [
    AttentionWeights(band(100, 100), (2, 500, 4, 64), float32),
    AttentionWeights(STRIDED, (8, 145, 4, 16), float32),
    AttentionWeights(GRAPH, (1, 5000, 4, 32), float32),
]

_TINY_CALLS = [
    *(kind((4, 30), 3) for kind in (KthValue, TopK, TopKMask, Median)),
    Quantile((4, 30), q=0.3),
    TokenScores((2, 2, 8, 8), float32),
    ScoresFromQK((2, 8, 2, 8), float32),
    *(kind((2, 12, 8), 8, float32) for kind in (PruneByScores, RestoreTokens, MergeTokens)),
    *(kind(band(1, 1), (1, 8, 1, 8), float32) for kind in (SparseAttention, AttentionWeights)),
    *(Packing(function, (4, 8, 8), 20, float32) for function in ("pack", "unpack", "last_tokens")),
    RebuildPadding(2, 8, dtype=float32),
    RankAttention(12, 8, 8, 3),
    RankOffsets(12, 3),
]

_GPU: dict[str, Sequence[Workload]] = {
    "kthvalue": [
        KthValue((1, 2**26), target_us=130),
        KthValue((64, 131072), target_us=32),
        KthValue((256, 151936), 50, bfloat16, largest=True, target_us=50),
        KthValue((4096, 4096), target_us=55),
        KthValue((4096, 4096), axis=0, target_us=90),
        KthValue((131072, 128), target_us=75),
        KthValue((2**20, 25), target_us=80),
        KthValue((32, 1000), 100, target_us=5),
    ],
    "top_k": [
        TopK((64, 131072), 50, target_us=28),
        TopK((64, 131072), 2048, target_us=45),
        TopK((1, 131072), 50, target_us=10),
        TopK((256, 151936), 50, bfloat16, target_us=55),
        TopK((4096, 4096), 64, target_us=45),
        TopK((65536, 256), 8, target_us=50),
        TopK((256, 32768), 8192, target_us=110),
    ],
    "median": [
        Median((1, 2**24)),
        Median((64, 131072)),
        Median((4096, 4096)),
        Median((131072, 128)),
    ],
    "top_k_mask": [
        TopKMask((1, 2**24), 2**23, bfloat16),
        TopKMask((256, 151936), 50, bfloat16),
        TopKMask((4096, 4096), 2048),
        TopKMask((65536, 256), 8),
    ],
    "prune_tokens": [
        PruneTokens((32, 12, 512, 768), 256, float32, "full", target_us=290),
        PruneTokens((32, 12, 512, 768), 256, mask="key", target_us=84),
        PruneTokens((256, 12, 197, 768), 138, target_us=128),
        PruneTokens((8, 16, 577, 1024), 288, target_us=42),
        PruneTokens((2, 16, 4096, 2048), 1024, target_us=375),
        PruneTokens((1, 12, 128, 768), 64, float32, "full", target_us=7),
    ],
    "token_scores_from_qk": [
        ScoresFromQK((256, 197, 12, 64), target_us=150),
        ScoresFromQK((32, 512, 12, 64), target_us=80),
        ScoresFromQK((2, 4096, 16, 128), target_us=520),
        ScoresFromQK((256, 197, 12, 64), attends=True, target_ratio=4.5),
        ScoresFromQK((32, 512, 12, 64), attends=True, target_ratio=6),
        ScoresFromQK((2, 4096, 16, 128), attends=True, target_ratio=4.8),
        WithBackward(ScoresFromQK((32, 512, 12, 64)), 2),
        CacheScores(1, 131072),
        CacheScores(64, 131072),
    ],
    "restore_tokens": [
        RestoreTokens((256, 197, 768), 138),
        RestoreTokens((2, 4096, 2048), 1024),
    ],
    "merge_tokens": [
        MergeTokens((256, 197, 768), 138),
        MergeTokens((8, 577, 1024), 400),
        MergeTokens((2, 4096, 320), 2560),
    ],
    "vit": [
        PrunedViT(256, "the unpruned model", target_ratio=1.4),
        PrunedViT(256, "pruning in plain JAX"),
        PrunedViT(256, "pruning in plain JAX", "the class token"),
    ],
    "sparse_attention": [
        SparseAttention(WINDOW, _DOCUMENTS, target_us=120),
        SparseAttention(WINDOW, _DOCUMENTS, backward=True, target_us=440),
        SparseAttention(BIGBIRD, _DOCUMENTS, target_us=80),
        SparseAttention(STRIDED, _DOCUMENTS, target_us=225),
        SparseAttention(FIXED, (1, 16384, 16, 128), target_us=330),
        SparseAttention(uniform(0.01), _DOCUMENTS, target_us=300),
        SparseAttention(uniform(0.01), _DOCUMENTS, backward=True, target_us=1200),
        SparseAttention(uniform(0.1), _DOCUMENTS, target_us=500),
        SparseAttention(uniform(0.1), (16, 512, 16, 64), float32, target_us=150),
        SparseAttention(GRAPH, _CITATIONS, float32, target_us=1800),
        SparseAttention(GRAPH, _CITATIONS, float32, backward=True, target_us=5800),
        SparseAttention(GRAPH, _CITATIONS, target_us=950),
        SparseAttention(WINDOW, _DOCUMENTS, per_head=True),
        SparseAttention(uniform(0.01), _DOCUMENTS, per_head=True),
        SparseAttention(WINDOW, _DOCUMENTS, padded=True),
        SparseAttention(WINDOW, (4, 4096, 12, 60)),
        # Building should take no longer than the fastest peer's attention.
        BuildPattern(WINDOW, 4096, target_us=248),
        BuildPattern(WINDOW, 4096, backward=True),
        BuildPattern(BIGBIRD, 4096, target_us=160),
        BuildPattern(STRIDED, 4096, target_us=455),
        BuildPattern(FIXED, 16384, target_us=3911),
        BuildPattern(uniform(0.01), 4096, target_us=755),
        BuildPattern(uniform(0.1), 4096, target_us=755),
        BuildPattern(uniform(0.1), 512, target_us=542),
        BuildPattern(GRAPH, 169_343, target_us=1749),
    ],
    "sparse_attention_weights": [
        *_WEIGHTS,
        *(WithBackward(forward, 2) for forward in _WEIGHTS),
    ],
    "other_patterns": [
        SparseAttention(band(1023, 0), (2, 8191, 8, 256)),
        SparseAttention(patterns.DOCUMENTS, (1, 8192, 16, 128), backward=True),
        SparseAttention(patterns.NEIGHBOURHOOD, (8, 3136, 4, 32), float16),
        SparseAttention(band(512, 512, 4), (2, 6000, 6, 96)),
        SparseAttention(patterns.SCATTERED_GLOBALS, (3, 3001, 12, 64), backward=True),
        SparseAttention(uniform(0.03), (8, 1025, 8, 40)),
        SparseAttention(patterns.POWERS_OF_TWO, (2, 8192, 8, 64), float32),
        SparseAttention(GRAPH, (1, 50_000, 4, 16), float32, backward=True),
        SparseAttention(patterns.SMALL_BLOCKS, (4, 2048, 16, 128), float16),
        SparseAttention(band(7, 7), (64, 197, 12, 64)),
    ],
    "long_windows": [
        SparseAttention(band(256, 256), (1, 2**log, 16, 128), backward=True) for log in (14, 17)
    ],
    "rebuild_padding": [
        RebuildPadding(8, 4096, target_us=2),
        RebuildPadding(256, 7168, target_us=3.5),
        RebuildPadding(256, 7168, speculative=True, target_us=10),
        RebuildPadding(2048, 8192, speculative=True, target_us=95),
    ],
    "pack": [
        Packing("pack", *_SENTENCES, target_us=21),
        Packing("pack", *_SENTENCES, gradient=True, target_us=29),
        Packing("unpack", *_SENTENCES, target_us=29),
        Packing("unpack", *_SENTENCES, gradient=True, target_us=21),
        Packing("pack", *_PROMPTS, target_us=180),
        Packing("pack", *_PROMPTS, gradient=True, target_us=280),
        Packing("unpack", *_PROMPTS, target_us=280),
        Packing("unpack", *_PROMPTS, gradient=True, target_us=180),
    ],
    "other_packing": [
        RebuildPadding(8, 4096, variant="through paddle"),
        RebuildPadding(256, 7168, variant="through paddle"),
        RebuildPadding(256, 7168, speculative=True, variant="through paddle"),
        RebuildPadding(256, 7168, speculative=True, variant="gradient"),
        RebuildPadding(100_000, 128, speculative=True),
        Packing("last_tokens", *_SENTENCES),
        Packing("pack", *_SENTENCES, mask=True),
        Packing("unpack", *_SENTENCES, mask=True),
        Packing("pack", *_SENTENCES, vmap=4),
        Packing("pack", (64, 512, 767), 18_419),
        Packing("pack", *_QUERIES),
        Packing("unpack", *_QUERIES),
        Packing("last_tokens", *_QUERIES),
        Packing("pack", *_IDS, int32, mask=True),
        Packing("unpack", *_IDS, int32),
        RebuildPadding(8, 4096, variant="then a norm"),
        RebuildPadding(256, 7168, variant="then a norm"),
        RebuildPadding(256, 7168, speculative=True, variant="then a norm"),
        *(
            Packing(f, *_SENTENCES, then=then)
            for then in ("a norm", "a projection", "a layer")
            for f in ("pack", "unpack")
        ),
        Packing("pack", *_PROMPTS, then="a layer"),
    ],
    "rank_attention": [
        RankAttention(2048, 128, 64, 3, target_us=6),
        RankAttention(2048, 128, 64, 3, backward=True, target_us=20),
        RankAttention(65536, 128, 128, 3, target_us=55),
        RankAttention(65536, 128, 128, 3, backward=True, target_us=190),
        RankAttention(16384, 512, 256, 3, bfloat16, target_us=40),
        RankAttention(16384, 512, 256, 3, bfloat16, backward=True, target_us=150),
        RankAttention(32768, 64, 64, 8, target_us=40),
        RankAttention(32768, 64, 64, 8, backward=True, target_us=140),
    ],
    "layers": [
        SparseLayer((4, 4096, 768), 12, WINDOW),
        SparseLayer((4, 4096, 768), 12, WINDOW, backward=True),
        PruningLayer((256, 197, 768), 12, 138),
        PruningLayer((8, 2048, 768), 12, 1024, backward=True),
        RankLayer((65536, 128), 128, 3, dtype=float32, backward=True),
    ],
    "interfaces": [
        Mapped(KthValue((7, 300), 20, axis=-1)),
        Mapped(TopK((190, 50257), 40, bfloat16, axis=-1)),
        Mapped(Median((3000, 777), axis=-1)),
        Mapped(TokenScores((40, 6, 333, 333))),
        Mapped(ScoresFromQK((40, 333, 6, 64)), (0, 1)),
        Mapped(PruneByScores((40, 333, 384), 200), (0, 1)),
        Mapped(RestoreTokens((40, 333, 384), 200), (0, 1)),
        Mapped(MergeTokens((40, 333, 384), 200), (0, 1, 2)),
        Mapped(SparseAttention(band(50, 50), (6, 1500, 8, 64), backward=True), (0, 1, 2)),
        Mapped(RankAttention(700, 96, 48, 4), (0, 2), copies=30),
        ThroughPaddle(KthValue((7, 300), 20)),
        ThroughPaddle(KthValue((3000, 777))),
        ThroughPaddle(SparseAttention(band(50, 50), (6, 1500, 8, 64))),
        ThroughPaddle(SparseAttention(uniform(0.1), (2, 200, 4, 32), float32)),
        ThroughPaddle(RankAttention(20_000, 96, 48, 4)),
    ],
    "overheads": _TINY_CALLS,
    "distributions": [
        KthValue((131072, 128)),
        KthValue((4096, 4096)),
        KthValue((4, 2**22)),
        Median((131072, 128)),
        Median((4096, 4096)),
        Median((4, 2**22)),
        TopK((131072, 128), 8),
        TopK((4096, 4096), 64),
        TopK((4, 2**22), 50),
    ],
}

_CPU: dict[str, Sequence[Workload]] = {
    "kthvalue": [
        KthValue((1, 2**22), target_ratio=5),
        KthValue((1024, 4096), target_ratio=5),
        KthValue((32768, 128), target_ratio=5),
        KthValue((32, 131072), 50, largest=True),
    ],
    "top_k": [TopK((32, 131072), 50, target_ratio=2)],
    "median": [
        Median((1, 2**22)),
        Median((1024, 4096)),
        Median((32768, 128)),
    ],
    "top_k_mask": [
        TopKMask((1, 2**20), 2**19),
        TopKMask((32, 131072), 50),
    ],
    "prune_tokens": [
        PruneTokens((2, 12, 512, 768), 256, float32, "full"),
        PruneTokens((16, 12, 197, 768), 138, float32),
    ],
    "token_scores_from_qk": [
        ScoresFromQK((4, 197, 12, 64), float32),
        CacheScores(64, 4096, dtype=float32),
    ],
    "restore_tokens": [RestoreTokens((16, 197, 768), 138, float32)],
    "merge_tokens": [MergeTokens((16, 197, 768), 138, float32)],
    "vit": [PrunedViT(2, "the unpruned model", dtype=float32)],
    "sparse_attention": [
        SparseAttention(WINDOW, (1, 2048, 2, 64), float32, target_ratio=2),
        SparseAttention(WINDOW, (1, 2048, 2, 64), float32, backward=True, target_ratio=2),
        SparseAttention(GRAPH, (1, 20_000, 8, 32), float32, target_ratio=2),
        SparseAttention(GRAPH, (1, 20_000, 8, 32), float32, backward=True, target_ratio=2),
        SparseAttention(uniform(0.01), (1, 2048, 2, 64), float32, backward=True),
    ],
    "sparse_attention_weights": [
        *_CPU_WEIGHTS,
        *(WithBackward(forward, 2) for forward in _CPU_WEIGHTS),
    ],
    "rebuild_padding": [
        RebuildPadding(64, 4096),
        RebuildPadding(64, 4096, speculative=True),
    ],
    "pack": [
        Packing(function, (16, 256, 768), 2048, float32, mask, gradient)
        for function in ("pack", "unpack")
        for mask, gradient in ((False, False), (True, False), (False, True))
    ],
    "rank_attention": [
        RankAttention(2048, 128, 64, 3),
        RankAttention(2048, 128, 64, 3, backward=True),
    ],
    "overheads": _TINY_CALLS,
    "distributions": [
        KthValue((8192, 128)),
        KthValue((256, 4096)),
        KthValue((1, 2**20)),
        Median((8192, 128)),
        Median((256, 4096)),
        Median((1, 2**20)),
        TopK((8192, 128), 8),
        TopK((256, 4096), 64),
        TopK((1, 2**20), 50),
    ],
}

_SMOKE: dict[str, Sequence[Workload]] = {
    "kthvalue": [KthValue((5, 301), 7, bfloat16, largest=True)],
    "top_k": [TopK((301, 5), 7, axis=0)],
    "median": [Median((5, 300))],
    "top_k_mask": [TopKMask((5, 301), 40, bfloat16)],
    "prune_tokens": [PruneTokens((2, 3, 37, 8), 11, float32, "full")],
    "token_scores_from_qk": [
        ScoresFromQK((2, 37, 3, 16)),
        ScoresFromQK((2, 37, 3, 16), float32, attends=True),
        CacheScores(3, 301, 4, 2, 16),
    ],
    "restore_tokens": [RestoreTokens((2, 37, 8), 11)],
    "merge_tokens": [MergeTokens((2, 37, 8), 21)],
    "vit": [
        PrunedViT(2, "the unpruned model", config=TINY, dtype=float32),
        PrunedViT(2, "pruning in plain JAX", config=TINY, dtype=float32),
    ],
    "sparse_attention": [SparseAttention(uniform(0.1), (2, 128, 2, 16), float32, backward=True)],
    "rebuild_padding": [RebuildPadding(16, 24, speculative=True)],
    "pack": [Packing("pack", (5, 9, 3), 20, gradient=True)],
    "rank_attention": [RankAttention(50, 8, 4, 3, backward=True)],
    "layers": [PruningLayer((2, 38, 32), 2, 12, dtype=float32, backward=True)],
    "interfaces": [
        Mapped(RankAttention(50, 8, 4, 3), (0, 2), copies=2),
        ThroughPaddle(KthValue((5, 301), 7)),
        ThroughPaddle(SparseAttention(uniform(0.1), (2, 40, 2, 16), float32)),
        ThroughPaddle(RankAttention(50, 8, 4, 3)),
    ],
    "overheads": _TINY_CALLS[:1],
    "distributions": [TopK((5, 301), 7)],
}

WORKLOADS: dict[Scale, dict[str, Sequence[Workload]]] = {"gpu": _GPU, "cpu": _CPU, "smoke": _SMOKE}
EXTRAS = [
    "distributions",
    "sparse_attention_weights",
    "other_patterns",
    "long_windows",
    "other_packing",
    "layers",
    "interfaces",
    "overheads",
    "vit",
]
OPERATORS = [name for name in _GPU if name not in EXTRAS]
