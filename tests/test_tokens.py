import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from tests import references
from tests.rows import hard_rows
from tests.support import FLOATS, assert_close, assert_same_bits, implementations, normal, wide

scoring = implementations("token_scores")
pruning = implementations("take_rows")


@scoring
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "shape",
    [(2, 3, 59, 197), (4, 40, 264), (2, 1, 1, 1, 5), (3, 9, 577), (2, 1501, 3), (1, 2, 1100, 577)],
)
def test_scores(rng, dtype, shape, implementation):
    weights = rng.random(shape).astype(dtype)
    scores = jp.token_scores(weights, implementation=implementation)
    assert scores.dtype == (np.float64 if dtype == np.float64 else np.float32)
    assert_close(scores, wide(weights).sum((-3, -2)), roundings=32)


@scoring
@pytest.mark.parametrize("keys", [33, 48])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
@pytest.mark.parametrize("mask_shape", ["bhqk", "b11k", "qk", "bhq1", "k"])
@pytest.mark.parametrize("per_head", [False, True])
def test_masked_weights_reach_nothing(rng, dtype, keys, mask_shape, per_head, implementation):
    sizes = {"b": 2, "h": 3, "q": 41, "k": keys, "1": 1}
    mask = rng.integers(0, 3, [sizes[axis] for axis in mask_shape])
    query_mask = rng.random((2, 41)) < 0.7
    counts = (mask != 0) & query_mask[:, None, :, None] & np.ones((2, 3, 41, keys), bool)
    weights = np.where(counts, rng.random(counts.shape), np.nan).astype(dtype)
    options = {"mask": mask, "query_mask": query_mask, "implementation": implementation}
    scores, pull = jax.vjp(lambda w: jp.token_scores(w, per_head=per_head, **options), weights)
    by_head = np.nansum(wide(weights), 2).swapaxes(1, 2)
    assert_close(scores, by_head if per_head else by_head.sum(2))
    assert_same_bits(pull(jnp.ones_like(scores))[0], counts.astype(dtype))


@scoring
@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)])
def test_scores_of_nothing(shape, implementation):
    scores = jp.token_scores(np.ones(shape, np.float32), implementation=implementation)
    assert_same_bits(scores, np.zeros((shape[0], shape[3]), np.float32))


@pruning
@pytest.mark.parametrize(
    ("dtype", "seq", "k"),
    [
        (jnp.bfloat16, 59, 20),
        *((dtype, 59, 20) for dtype in (np.uint8, np.int16, np.int32, np.uint64)),
        # One kernel takes up to 4096 tokens, and orders up to 512 by score.
        *(
            (np.float32, *sizes)
            for sizes in [(59, 20), (197, 197), (1024, 97), (1025, 512), (4096, 1500), (4097, 9)]
        ),
    ],
)
@pytest.mark.parametrize("keep_order", [False, True])
@pytest.mark.parametrize("keep_first", [False, True])
def test_pruning(rng, dtype, seq, k, keep_order, keep_first, implementation):
    scores = hard_rows(rng, seq, dtype)
    batch = len(scores)
    x = normal(rng, (batch, seq, 3))
    mask = rng.random((batch, seq)) < np.linspace(0, 1.2, batch)[:, None]
    keep = rng.random((batch, seq)) < rng.random((batch, 1)) ** 3
    for num_keep in (None, rng.integers(-2, k + 5, batch)):
        options = {"keep_first": keep_first, "keep_order": keep_order}
        pruned = jp.prune_tokens(
            x,
            scores,
            k,
            mask=mask,
            keep=keep,
            num_keep=num_keep,
            implementation=implementation,
            **options,
        )
        for b in range(batch):
            count = k if num_keep is None else np.clip(num_keep[b], 0, k)
            kept = references.kept_tokens(scores[b], count, mask[b], keep[b], **options)
            unused = k - len(kept)
            assert pruned.indices[b].tolist() == kept + [seq] * unused
            assert pruned.mask[b].tolist() == [True] * len(kept) + [False] * unused
            assert_same_bits(pruned.tokens[b], references.rows_at(x[b], kept + [None] * unused))


@pruning
def test_a_cache_is_pruned_per_head(rng, implementation):
    scores = normal(rng, (2, 300, 3))
    cache = {
        "key": normal(rng, (2, 300, 3, 8), jnp.bfloat16),
        "position": rng.integers(0, 99, (2, 300, 3)),
    }
    pruned = jp.prune_tokens(
        cache, scores, 70, axis=-2, keep_first=False, implementation=implementation
    )
    indices = np.sort(np.argsort(-scores, 1)[:, :70], 1)
    np.testing.assert_array_equal(pruned.indices, indices)
    assert_same_bits(pruned.tokens["key"], np.take_along_axis(cache["key"], indices[..., None], 1))
    np.testing.assert_array_equal(
        pruned.tokens["position"], np.take_along_axis(cache["position"], indices, 1)
    )


@pruning
@pytest.mark.parametrize(
    ("dtype", "row"),
    [
        (np.bool_, (3,)),
        (np.int8, (7, 3)),
        (jnp.float8_e4m3fn, (2,)),
        (np.float16, (5,)),
        (np.float32, ()),
        (np.float32, (0,)),
        (np.float32, (5000,)),
        (np.complex64, (3,)),
        (np.float64, (6,)),
    ],
)
def test_rows_of_any_dtype_and_width(rng, dtype, row, implementation):
    x = rng.integers(0, 9, (2, 9, *row)).astype(dtype)
    pruned = jp.prune_tokens(x, np.tile(np.arange(9.0), (2, 1)), 3, implementation=implementation)
    assert_same_bits(pruned.tokens, x[:, [0, 7, 8]])


def test_rows_that_have_no_address():
    keys = jax.random.split(jax.random.key(0), 4)
    x = (keys, jnp.array([1, 2, 3, 4], jnp.int4), [5, 6, 7, 8])
    kept_keys, nibbles, listed = jp.prune_tokens(x, [0, 1, 9, 2], 2).tokens
    assert_same_bits(jax.random.key_data(kept_keys), jax.random.key_data(keys)[::2])
    assert (nibbles.tolist(), listed.tolist()) == ([1, 3], [5, 7])


@pruning
@pytest.mark.parametrize("seq", [0, 5])
def test_keeping_nothing(seq, implementation):
    x, scores = np.ones((2, seq, 3), np.float32), np.ones((2, seq), np.float32)
    prune = lambda x: jp.prune_tokens(x, scores, 0, implementation=implementation).tokens
    assert prune(x).shape == (2, 0, 3)
    assert_same_bits(jax.grad(lambda x: prune(x).sum())(x), np.zeros_like(x))


@pruning
def test_gradients_reach_the_kept_tokens_only(rng, implementation):
    mask = np.array([[0, 0, 1, 1, 1, 1], [0, 1, 0, 0, 1, 0]])
    x = np.where(mask[..., None], normal(rng, (2, 6, 4)), np.nan)
    scores = np.where(mask, np.arange(6), np.nan).astype(np.float32)
    prune = lambda *a: jp.prune_tokens(*a, 3, mask=mask, implementation=implementation).tokens
    d_out = normal(rng, (2, 3, 4))
    d_x, d_scores = jax.vjp(prune, x, scores)[1](d_out)
    expected = np.zeros_like(x)
    expected[0, [2, 4, 5]], expected[1, [1, 4]] = d_out[0], d_out[1, :2]
    assert_same_bits(d_x, expected)
    assert_same_bits(d_scores, np.zeros_like(scores))


@pytest.mark.gpu
@pytest.mark.huge
def test_scores_of_more_elements_than_int32_counts():
    shape = (3, 4, 2**14, 2**14)
    weights = jax.jit(lambda: jax.lax.broadcasted_iota(jnp.bfloat16, shape, 0))()
    expected = np.broadcast_to(np.arange(3.0)[:, None] * 2**16, (3, 2**14))
    np.testing.assert_array_equal(jp.token_scores(weights, implementation="native"), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: jp.token_scores(w[0, 0]), ValueError, "weights must have shape"),
        (lambda w: jp.token_scores(w.astype(int)), TypeError, "weights must be float"),
        (lambda w: jp.token_scores(w, mask=w), TypeError, "mask >= 0.*mask != 0"),
        (
            lambda w: jp.token_scores(w, mask=np.ones((2, 5), bool)),
            ValueError,
            "mask must broadcast",
        ),
        (lambda w: jp.token_scores(w, query_mask=[1] * 5), ValueError, "query_mask must broadcast"),
        (lambda w: jp.prune_tokens(w, w[..., 0], 5), ValueError, r"k must lie in 0\.\.4"),
        (lambda w: jp.prune_tokens({"a": w}, w[0], 1), ValueError, r"x\['a'\] must begin with"),
        (lambda w: jp.prune_tokens(w, w, 1, axis=4), ValueError, "axis must lie"),
        (lambda w: jp.prune_tokens(w, w, 1, keep=[1, 0]), ValueError, "keep must broadcast"),
        (
            lambda w: jp.prune_tokens(w, w, 1, num_keep=0.5),
            TypeError,
            "num_keep must hold integers",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(np.zeros((2, 3, 4, 5), np.float32))
