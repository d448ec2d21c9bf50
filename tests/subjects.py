"""One small use of each public function, for the tests that put them all through the same steps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse

import jax_prune as jp
from jax_prune import SparsePattern, paddle
from tests import references
from tests.support import example, normal

BATCH = 8  # more than there are devices, so that the examples of a shard share operands
SEQ = 6  # sizes are even, so that two devices can share any axis

# The arguments that a function takes with a batch axis, in the manner of vmap's `in_axes`.
BOTH, ONLY_X, ONLY_OTHER = (0, 0), (0, None), (None, 0)


@dataclasses.dataclass(eq=False)
class Subject:
    """`function(x, other, implementation)` takes one example. Any `x` suits any `other`."""

    function: Callable
    x: Any  # a pytree of functions (rng) -> a batch. Floats here get a gradient.
    other: Any
    kernels: tuple = ()  # the handlers that it calls on a GPU
    direct: tuple = ()  # the batches that it takes without vmap
    is_adapter: bool = False  # so thin that one implementation will do

    @functools.cached_property
    def batches(self):
        rng = np.random.default_rng(0)
        return jax.tree.map(lambda draw: draw(rng), (self.x, self.other))

    def arguments(self, axes=(None, None)):
        """The first example stands in for a batch whose axis is None."""
        pairs = zip(self.batches, axes, strict=True)
        return tuple(example(batch, 0) if axis is None else batch for batch, axis in pairs)

    def bound(self, implementation):
        return lambda x, other: self.function(x, other, implementation)


def floats(*shape):
    return lambda rng: normal(rng, (BATCH, *shape))


def mask(*shape, share=0.8):
    return lambda rng: rng.random((BATCH, *shape)) < share


def integers(low, high, *shape):
    return lambda rng: rng.integers(low, high, (BATCH, *shape), np.int32)


def distinct(high, count):
    return lambda rng: rng.random((BATCH, high)).argsort()[:, :count].astype(np.int32)


def pointers(matrices):
    """Those of CSR matrices with up to two entries in a row, end to end."""

    def draw(rng):
        counts = np.pad(integers(0, 3, matrices, SEQ)(rng), [(0, 0), (0, 0), (1, 0)])
        return counts.cumsum(-1, np.int32).reshape(BATCH, -1)

    return draw


def patterns(heads):
    """Two heads' patterns, or the one that `heads=0` takes from them."""

    def draw(rng):
        pattern = SparsePattern.from_mask(mask(2, SEQ, SEQ, share=0.6)(rng), size=SEQ * SEQ)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[:, heads], pattern)

    return draw


# Four query heads share two key heads.
QKV = floats(SEQ, 4, 4), floats(SEQ, 2, 4), floats(SEQ, 2, 4)
TWO_HEADS = (floats(SEQ, 2, 4),) * 2
PADDLE_QKV = (floats(2, SEQ, 4),) * 3
TABLE = integers(0, 3, SEQ, 5)
SLOTS = integers(0, 4, 4)
EXACT = {"precision": "highest"}


def _prune(x, other, how):
    scores, valid, num_keep = other
    return jp.prune_tokens(x, scores, 4, mask=valid, num_keep=num_keep, implementation=how)


def _score(x, other, how):
    options = {"key_mask": other[0], "query_mask": other[1], "per_head": True, **EXACT}
    return jp.token_scores_from_qk(
        *x, is_causal=True, query_offset=4, implementation=how, **options
    )


def _merge(x, other, how):
    return jp.merge_tokens(x, other[0], 6, mask=other[1], implementation=how, **EXACT)


def _attend_with_constant(x, query, how):
    pattern = SparsePattern.from_csr(*references.csr(np.tri(4, SEQ, 2, bool)), (4, SEQ))
    return jp.sparse_attention(query, *x, pattern, implementation=how, **EXACT)


def _attend_as_flax(x, other, _how):
    return jp.make_attention_fn(other[0])(*x, mask=other[1], is_causal=True, **EXACT)


def _attend_by_mask(x, pairs, how):
    pattern = SparsePattern.from_mask(pairs, size=SEQ * SEQ)
    return jp.sparse_attention(*x, x[1], pattern, implementation=how, **EXACT)


def _listed(pattern):
    """In one capacity, which concrete input may otherwise shrink."""
    widths = [(0, 0)] * len(pattern.leading_shape) + [(0, 64 - pattern.indices.shape[-1])]
    return pattern.indptr, jnp.pad(pattern.indices, widths, constant_values=SEQ)


def _from_sparse(indices, data, _how):
    matrix = sparse.BCOO((data, indices), shape=(*data.shape[:-1], SEQ, SEQ))
    return _listed(SparsePattern.from_sparse(matrix))


def _window(_unused, tokens, _how):
    return _listed(SparsePattern.window(SEQ, 1, 0, global_tokens=tokens))


def _reshape(_unused, pattern, _how):
    return pattern.reshape(*pattern.leading_shape[:-1], 1, -1).indices


def _step(lengths):
    """Slots of two rows are in prefill, and those of three have stopped."""
    return jnp.where(lengths == 2, 2, 0), jnp.where(lengths == 3, 0, 1)


def _rebuild(x, lengths, how, **options):
    step = dict(zip(("encoder_lengths", "decoder_lengths"), _step(lengths), strict=True))
    return jp.rebuild_padding(x, lengths, **step, implementation=how, **options)


def _batch_is_optional(function):
    """Paddle's operators insist on a batch axis. `x` begins with an array of three more."""

    def call(x, other, how):
        if x[0].ndim == 4:
            return function(x, other, how)
        return example(function(*jax.tree.map(lambda leaf: leaf[None], (x, other)), how), 0)

    return call


def _paddle_prune(x, additive, how):
    return paddle.fused_token_prune(*x, additive, 4, implementation=how)


def _paddle_attend(x, other, how):
    return paddle.sparse_attention(*x, *other, return_softmax=True, implementation=how)


def _paddle_attend_flat(x, other, how):
    crows, cols, key_mask, attn_mask = other
    return _paddle_attend([leaf[None] for leaf in x], ((crows, cols), key_mask, attn_mask), how)


def _paddle_rebuild(x, other, how):
    lengths, offsets = other
    encoder, decoder = _step(lengths)
    return paddle.rebuild_padding(
        x, offsets, lengths, decoder, encoder, None, 3, implementation=how
    )


# A name is that of the public function, and after a hyphen, what sets the subject apart.
SUBJECTS = {
    "kthvalue": Subject(
        lambda x, k, how: jp.kthvalue(x, k, -2, implementation=how),
        floats(10, 2),
        integers(1, 11, 2),
        ("kthvalue",),
        (BOTH, ONLY_OTHER),
    ),
    "top_k": Subject(
        lambda x, where, how: jp.top_k(x, 2, where=where, implementation=how),
        floats(2, 40),
        mask(1, 40),
        ("top_k",),
        (ONLY_X,),
    ),
    "top_k_mask": Subject(
        lambda x, k, how: (jp.top_k_mask(x, k, implementation=how), jnp.sin(x)),
        floats(2, 12),
        integers(0, 14, 2),
        ("kthvalue",),
        (BOTH,),
    ),
    "quantile": Subject(
        lambda x, where, how: jp.quantile(x, [0.3, 0.5], -1, where=where, implementation=how),
        floats(12),
        mask(12),
        ("kthvalue",),
    ),
    "median": Subject(
        lambda x, where, how: jp.median(x, (-3, -1), where=where, implementation=how),
        floats(4, 2, 4),
        mask(4, 1, 4),
        ("kthvalue",),
        (BOTH,),
        is_adapter=True,
    ),
    "token_scores": Subject(
        lambda x, m, how: jp.token_scores(x, mask=m[0], query_mask=m[1], implementation=how),
        floats(2, 4, SEQ),
        (mask(1, 4, SEQ), mask(4)),
        ("token_scores",),
        (BOTH,),
    ),
    "token_scores_from_qk": Subject(
        _score, (floats(2, 4, 4), QKV[1]), (mask(SEQ), mask(2)), ("token_scores_from_qk",), (BOTH,)
    ),
    "prune_tokens": Subject(
        _prune,
        (floats(SEQ, 4), floats(SEQ, 2)),
        (floats(SEQ), mask(SEQ), integers(2, 5)),
        ("prune_tokens", "take_rows"),
        (BOTH,),
    ),
    "restore_tokens": Subject(
        lambda x, places, how: jp.restore_tokens(x, places, SEQ, fill_value=2, implementation=how),
        floats(4, 2),
        distinct(SEQ + 1, 4),
        ("place_rows",),
        (BOTH,),
    ),
    "merge_tokens": Subject(
        _merge,
        floats(10, 2, 2),
        (floats(10, 4), mask(10)),
        ("match_tokens", "top_k", "assign_tokens", "mean_tokens"),
        (BOTH,),
    ),
    "sparse_attention-pattern": Subject(
        lambda x, pattern, how: jp.sparse_attention(*x, pattern, implementation=how, **EXACT),
        QKV,
        patterns(0),
        ("sparse_attention",),
        (ONLY_X,),
    ),
    "sparse_attention-query": Subject(
        _attend_with_constant,
        (floats(SEQ, 1, 4),) * 2,
        floats(4, 2, 4),
        ("sparse_attention",),
        (ONLY_OTHER,),
    ),
    "sparse_attention_weights": Subject(
        lambda x, p, how: jp.sparse_attention_weights(*x, p, implementation=how, **EXACT),
        TWO_HEADS,
        patterns(slice(2)),
        ("sparse_attention_weights",),
        (BOTH,),
        is_adapter=True,
    ),
    "make_attention_fn": Subject(
        _attend_as_flax,
        (floats(SEQ, 2, 8),) * 3,
        (patterns(slice(2)), mask(2, SEQ, SEQ)),
        ("sparse_attention",),
        (BOTH,),
        is_adapter=True,
    ),
    "SparsePattern.from_mask": Subject(
        _attend_by_mask,
        TWO_HEADS,
        mask(1, SEQ, SEQ, share=0.6),
        ("sparse_attention",),
        (BOTH,),
        is_adapter=True,
    ),
    "SparsePattern.from_csr": Subject(
        lambda indptr, indices, _: _listed(SparsePattern.from_csr(indptr, indices, (SEQ, SEQ))),
        pointers(1),
        integers(0, SEQ, 2 * SEQ),
        direct=(ONLY_X,),
    ),
    "SparsePattern.from_edges": Subject(
        lambda ends, where, _: _listed(SparsePattern.from_edges(*ends, (SEQ, SEQ), where=where)),
        (integers(0, SEQ, 10),) * 2,
        mask(10),
        direct=(BOTH,),
    ),
    "SparsePattern.from_blocks": Subject(
        lambda _unused, blocks, _: _listed(SparsePattern.from_blocks(blocks, 3, size=4)),
        integers(0, 2),
        mask(2, 2, share=0.6),
        direct=(BOTH,),
    ),
    "SparsePattern.from_sparse": Subject(
        _from_sparse, integers(0, SEQ + 1, 10, 2), floats(10), direct=(BOTH,)
    ),
    "SparsePattern.window": Subject(_window, integers(0, 2), distinct(SEQ, 2)),
    "SparsePattern.__or__": Subject(
        lambda a, b, _: (a | b).indptr, patterns(0), patterns(0), direct=(ONLY_X,)
    ),
    "SparsePattern.reshape": Subject(_reshape, integers(0, 2), patterns(slice(2)), direct=(BOTH,)),
    "pack": Subject(
        lambda x, valid, how: jp.pack(x, valid, size=16, fill_value=2, implementation=how),
        floats(4, 4, 2),
        mask(4, 4, share=0.5),
        ("pack",),
    ),
    "unpack": Subject(
        lambda x, lengths, how: jp.unpack(x, lengths, 3, implementation=how),
        floats(12, 2),
        SLOTS,
        ("unpack",),
    ),
    "last_tokens": Subject(
        lambda x, lengths, how: jp.last_tokens(x, lengths, implementation=how),
        floats(12, 2),
        SLOTS,
        ("rebuild_padding",),
        is_adapter=True,
    ),
    "rebuild_padding-plain": Subject(
        _rebuild, floats(12, 2), SLOTS, ("rebuild_padding",), is_adapter=True
    ),
    "rebuild_padding-speculative": Subject(
        functools.partial(_rebuild, speculative=True, size=12),
        floats(12, 2),
        SLOTS,
        ("rebuild_padding",),
    ),
    "rank_attention-kernel": Subject(
        lambda kernel, page, how: jp.rank_attention(*page, kernel, implementation=how, **EXACT),
        floats(2, 2, 6, 4),
        (floats(SEQ, 6), TABLE),
        ("rank_attention",),
        (ONLY_OTHER,),
    ),
    "rank_attention-x": Subject(
        lambda x, other, how: jp.rank_attention(x, *other, implementation=how, **EXACT),
        floats(SEQ, 6),
        (TABLE, floats(2, 2, 6, 4)),
        ("rank_attention",),
        (ONLY_X,),
    ),
    "rank_offsets": Subject(
        lambda pages, ranks, how: jp.rank_offsets(pages, ranks, max_rank=2, implementation=how),
        integers(0, 3, SEQ),
        integers(0, 4, SEQ),
        ("rank_offsets",),
        (BOTH,),
    ),
    "paddle.fused_token_prune": Subject(
        _batch_is_optional(_paddle_prune),
        (floats(2, SEQ, SEQ), floats(SEQ, 4)),
        floats(2, SEQ, SEQ),
        ("token_scores", "prune_tokens"),
        (BOTH,),
        is_adapter=True,
    ),
    "paddle.sparse_attention-pattern": Subject(
        _batch_is_optional(_paddle_attend),
        PADDLE_QKV,
        (patterns(slice(2)), mask(SEQ)),
        ("sparse_attention", "sparse_attention_weights"),
        (BOTH,),
        is_adapter=True,
    ),
    "paddle.sparse_attention-flat": Subject(
        _paddle_attend_flat,
        PADDLE_QKV,
        (pointers(2), integers(0, SEQ, 4 * SEQ), mask(1, SEQ), mask(SEQ, SEQ)),
        ("sparse_attention", "sparse_attention_weights"),
        is_adapter=True,
    ),
    "paddle.kthvalue": Subject(
        lambda x, k, how: paddle.kthvalue(x, k, keepdim=True, implementation=how),
        floats(10),
        integers(1, 11),
        ("kthvalue",),
        (BOTH,),
        is_adapter=True,
    ),
    "paddle.rebuild_padding": Subject(
        _paddle_rebuild,
        floats(12, 2),
        (SLOTS, lambda rng: integers(0, 2, 4)(rng) * np.arange(4, dtype=np.int32)),
        ("rebuild_by_offsets",),
        is_adapter=True,
    ),
    "paddle.rank_attention": Subject(
        lambda x, table, how: paddle.rank_attention(x[0], table, x[1], 2, 8, implementation=how),
        (floats(SEQ, 6), floats(24, 4)),
        TABLE,
        ("rank_attention", "take_rows"),
        is_adapter=True,
    ),
}
