import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from tests import references
from tests.support import TF32_EPS, normal, wide
from tests.test_attention import assert_close_in, draw, every, natively, pattern_of


def check_weights(arrays, dense, allowed, given=None, **options):
    """As `check`, for the weights. The arrays are the query, the key and a dense cotangent."""
    query, key, d_weights = arrays
    weights = references.attention(query, key, key, allowed)[1][..., dense]
    gradients = references.attention_weights_gradients(query, key, allowed, d_weights)
    *inputs, cotangent = given or arrays
    pattern = pattern_of(dense)
    found, pull = jax.vjp(lambda *a: jp.sparse_attention_weights(*a, pattern, **options), *inputs)
    results = found, *pull(cotangent[..., dense])
    for actual, expected in zip(results, (weights, *gradients), strict=True):
        assert_close_in(options, actual, expected, 32)


@every
@pytest.mark.parametrize(
    ("dtype", "dim"),
    [(np.float16, 24), (jnp.bfloat16, 64), (jnp.bfloat16, 200), (np.float32, 8), (np.float32, 96)],
)
@pytest.mark.parametrize("has_masks", [False, True])
def test_weights_of_rows_that_span_many_tiles(rng, dtype, dim, has_masks, way):
    """The masks drop whole tiles, whose pairs still have their places."""
    dense = rng.random((150, 700)) < np.geomspace(1, 0.001, 150)[:, None]
    query, key = draw(rng, 150, 700, (12, 3), (dim, 1), dtype=dtype)[:2]
    allowed, options = dense, way
    if has_masks:
        key_mask = np.arange(700) // [[150], [40]] % 2 == 1
        allowed = dense & key_mask[:, None, None] & np.tri(150, 700, 400, bool)
        options = way | {"key_mask": key_mask, "is_causal": True, "query_offset": 400}
    weigh = lambda *a: jp.sparse_attention_weights(*a, pattern_of(dense), **options)
    weights, pull = jax.vjp(weigh, query, key)
    expected = references.attention(query, key, key, allowed)[1][..., dense]
    np.testing.assert_array_equal(wide(weights)[expected == 0], 0)
    eps = max(float(jnp.finfo(dtype).eps), 4 * TF32_EPS)
    np.testing.assert_allclose(wide(weights), expected, rtol=eps, atol=1e-7)
    d_weights = normal(rng, (2, 12, 150, 700), dtype)
    exact = references.attention_weights_gradients(query, key, allowed, d_weights)
    for actual, expected in zip(pull(d_weights[..., dense]), exact, strict=True):
        assert_close_in(way, actual, expected, 32)


@every
@pytest.mark.parametrize(
    ("dtype", "dim"), [(np.float16, 8), (jnp.bfloat16, 200), (np.float32, 20), (np.float64, 64)]
)
@pytest.mark.parametrize("full_rows", [0, 40])
def test_weights_and_their_gradients_with_hubs_and_padding(rng, dtype, dim, full_rows, way):
    """The full rows make a GPU take tiles, and the keys make its blocks share a window."""
    dense = rng.random((650, 1100)) < 0.01
    dense[128 : 128 + full_rows] = dense[[0, 400]] = dense[:, [3, 699]] = True
    dense[70, :200] = dense[:200, 70] = True
    dense[5] = False
    query_mask, key_mask = rng.random(650) < 0.95, rng.random(1100) < 0.95
    query_mask[[0, 70, 400]] = key_mask[[3, 70, 699]] = True
    allowed = dense & query_mask[:, None] & key_mask
    query, key = draw(rng, 650, 1100, dims=(dim, 1), batch=(), dtype=dtype)[:2]
    d_weights = normal(rng, (4, 650, 1100), dtype)
    poisoned = [
        np.where(mask[:, None, None], x, dtype(np.nan))
        for x, mask in ((query, query_mask), (key, key_mask))
    ]
    poisoned.append(np.where(allowed, d_weights, dtype(np.nan)))
    options = way | {"query_mask": query_mask, "key_mask": key_mask}
    check_weights((query, key, d_weights), dense, allowed, poisoned, **options)


@natively
@pytest.mark.parametrize("heads", [32, 64, 128])
def test_weights_of_many_short_rows(rng, heads, way):
    """With more rows, a GPU's softmax gives each fewer lanes: here 16, 8 and 4."""
    dense = rng.random((256, 530)) < 0.01
    dense[9] = dense[100, :300] = True
    query, key = draw(rng, 256, 530, (heads, heads), (8, 1), batch=())[:2]
    check_weights((query, key, normal(rng, (heads, 256, 530))), dense, dense, **way)
