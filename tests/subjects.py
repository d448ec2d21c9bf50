"""One small use of each operator, for the tests that put them all through the same steps."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
import pytest

import jax_prune as jp
from tests import references
from tests.support import available, normal

BATCH = 4


@dataclasses.dataclass
class Subject:
    """`function(x, other, implementation)` takes one example, and is differentiable in `x`."""

    function: Callable
    shape: tuple  # of x
    draw_other: Callable  # (rng) -> the batch of `other`
    kernels: tuple  # the handlers that it calls

    def draw(self, rng):
        return normal(rng, (BATCH, *self.shape)), self.draw_other(rng)

    def bound(self, implementation):
        return lambda x, other: self.function(x, other, implementation)


def _prune(x, weights, implementation):
    scores = jp.token_scores(weights, implementation=implementation)
    return jp.prune_tokens(x, scores, 3, implementation=implementation).tokens


def _score(x, key_mask, implementation):
    options = {"key_mask": key_mask, "is_causal": True, "precision": "highest"}
    return jp.token_scores_from_qk(x, x[:, :1], implementation=implementation, **options)


def _restore(x, indices, implementation):
    return jp.restore_tokens(x, indices, 5, fill_value=2, implementation=implementation)


def _merge(x, other, implementation):
    metric, mask = other
    return jp.merge_tokens(x, metric, 5, mask=mask, implementation=implementation).tokens


def _attend(x, pattern, implementation):
    return jp.sparse_attention(
        x, x[:, :1], x[:, 1:], pattern, precision="highest", implementation=implementation
    )


def _attend_to(x, query, implementation):
    pattern = jp.SparsePattern.from_csr([0, 2, 3, 6], [0, 4, 1, 2, 3, 4], (3, 5))
    return jp.sparse_attention(
        query, x, x, pattern, precision="highest", implementation=implementation
    )


def _rebuild(x, lengths, implementation):
    step = {
        "encoder_lengths": lengths * (lengths == 2).astype(np.int32),
        "decoder_lengths": lengths,
    }
    options = {"speculative": True, "size": 7, "implementation": implementation}
    return jp.rebuild_padding(x, lengths, **step, **options).tokens


def _rank(kernel, page, implementation):
    return jp.rank_attention(*page, kernel, precision="highest", implementation=implementation)


def _draw_patterns(rng):
    return jp.SparsePattern.from_csr(*references.csr(rng.random((BATCH, 5, 5)) < 0.6), (5, 5))


SUBJECTS = {
    "kthvalue": Subject(
        lambda x, k, how: jp.kthvalue(x, k, 0, implementation=how).values,
        (9, 3),
        lambda rng: rng.integers(1, 10, BATCH, np.int32),
        ("kthvalue",),
    ),
    "top_k": Subject(
        lambda x, where, how: jp.top_k(x, 2, where=where, implementation=how).values,
        (2, 40),
        lambda rng: rng.random((BATCH, 40)) < 0.8,
        ("top_k",),
    ),
    "top_k_mask": Subject(
        lambda x, k, how: x * jp.top_k_mask(x, k, implementation=how).astype(x.dtype),
        (2, 11),
        lambda rng: rng.integers(0, 12, (BATCH, 2), np.int32),
        ("kthvalue",),
    ),
    "quantile": Subject(
        lambda x, where, how: jp.quantile(x, [0.3, 0.5], 1, where=where, implementation=how),
        (2, 12),
        lambda rng: rng.random((BATCH, 12)) < 0.8,
        ("kthvalue",),
    ),
    "prune_tokens": Subject(
        _prune,
        (6, 4),
        lambda rng: normal(rng, (BATCH, 2, 6, 6)),
        ("token_scores", "prune_tokens"),
    ),
    "token_scores": Subject(
        lambda x, mask, how: jp.token_scores(x, mask=mask, implementation=how),
        (2, 3, 5),
        lambda rng: rng.random((BATCH, 3, 5)) < 0.7,
        ("token_scores",),
    ),
    "token_scores_from_qk": Subject(
        _score, (5, 2, 4), lambda rng: rng.random((BATCH, 5)) < 0.8, ("token_scores_from_qk",)
    ),
    "restore_tokens": Subject(
        _restore,
        (3, 4),
        lambda rng: rng.random((BATCH, 6)).argsort()[:, :3].astype(np.int32),
        ("take_rows",),
    ),
    "merge_tokens": Subject(
        _merge,
        (9, 4),
        lambda rng: (normal(rng, (BATCH, 9, 3)), rng.random((BATCH, 9)) < 0.8),
        ("top_k", *["take_rows"] * 4),
    ),
    "attention_by_pattern": Subject(_attend, (5, 2, 4), _draw_patterns, ("sparse_attention",)),
    "attention_by_query": Subject(
        _attend_to, (5, 1, 4), lambda rng: normal(rng, (BATCH, 3, 2, 4)), ("sparse_attention",)
    ),
    "rebuild_padding": Subject(
        _rebuild, (9, 2), lambda rng: rng.integers(0, 4, (BATCH, 3), np.int32), ("rebuild_padding",)
    ),
    "pack": Subject(
        lambda x, mask, how: jp.pack(x, mask, size=9, fill_value=2, implementation=how).tokens,
        (3, 5, 2),
        lambda rng: rng.random((BATCH, 3, 5)) < 0.5,
        ("pack",),
    ),
    "unpack": Subject(
        lambda x, lengths, how: jp.unpack(x, lengths, 3, implementation=how),
        (9, 2),
        lambda rng: rng.integers(0, 4, (BATCH, 3), np.int32),
        ("unpack",),
    ),
    "rank_attention": Subject(
        _rank,
        (2, 2, 3, 4),
        lambda rng: (normal(rng, (BATCH, 6, 3)), rng.integers(0, 3, (BATCH, 6, 5), np.int32)),
        ("rank_attention",),
    ),
}


def example(batch, number):
    return jax.tree.map(lambda leaf: leaf[number], batch)


def with_gradient(function):
    """The result, and the gradient of a loss that weighs its elements differently."""

    def both(x, other):
        result, pull = jax.vjp(lambda x: function(x, other), x)
        return result, pull(jax.numpy.cos(result))[0]

    return both


def every_subject(platform=None):
    """Parameters `subject` and `implementation`, for all that the platform can run."""
    return pytest.mark.parametrize(
        ("subject", "implementation"),
        [
            pytest.param(subject, implementation, id=f"{name}-{implementation}")
            for name, subject in SUBJECTS.items()
            for implementation in available(subject.kernels, platform)
        ],
    )
