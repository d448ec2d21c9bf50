import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from tests import references
from tests.support import FLOATS, assert_close, assert_same_bits, implementations, normal

every = implementations("sparse_attention")


def pattern_of(dense):
    return jp.SparsePattern.from_csr(*references.csr(dense), dense.shape[-2:])


def draw(rng, queries, keys, heads=(4, 2), dims=(16, 16), batch=(2,), dtype=np.float32):
    """Query, key, value and the output's cotangent."""
    sizes = [(queries, 0, 0), (keys, 1, 0), (keys, 1, 1), (queries, 0, 1)]
    return [normal(rng, (*batch, n, heads[h], dims[d]), dtype) for n, h, d in sizes]


def check(arrays, pattern, allowed, given=None, roundings=8, **options):
    """Compares the output and all gradients. `given` replaces the arrays that we are given."""
    out, _, gradients = references.attention(*arrays[:3], allowed, options.get("scale"), arrays[3])
    *inputs, d_out = given or arrays
    found, pull = jax.vjp(lambda *a: jp.sparse_attention(*a, pattern, **options), *inputs)
    assert found.dtype == arrays[0].dtype
    for actual, expected in zip((found, *pull(d_out)), (out, *gradients), strict=True):
        assert_close(actual, expected, roundings=roundings)


@every
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("dims", [(64, 64), (5, 19), (256, 1)])
def test_dtypes_and_head_sizes(rng, dtype, dims, implementation):
    dense = rng.random((59, 97)) < 0.15
    dense[3], dense[4], dense[:, 7] = False, True, False
    arrays = draw(rng, 59, 97, dims=dims, dtype=dtype)
    roundings = 2 if np.dtype(dtype).itemsize == 2 else 16
    check(arrays, pattern_of(dense), dense, roundings=roundings, implementation=implementation)


@every
@pytest.mark.parametrize("leading", [(1, 4), (2, 1), (2, 4)])
def test_patterns_may_differ_in_their_pairs(rng, leading, implementation):
    dense = rng.random((*leading, 21, 21)) < rng.random((*leading, 1, 1))
    check(draw(rng, 21, 21), pattern_of(dense), dense, scale=0.3, implementation=implementation)


@every
@pytest.mark.parametrize(("heads", "dims"), [((1, 1), (8, 8)), ((6, 3), (40, 24))])
def test_hubs_without_batch_axes(rng, heads, dims, implementation):
    dense = rng.random((1025, 1025)) < 0.004
    dense[[0, 1, 700]] = dense[:, [0, 1024]] = True
    arrays = draw(rng, 1025, 1025, heads, dims, batch=())
    check(arrays, pattern_of(dense), dense, roundings=32, implementation=implementation)


@every
@pytest.mark.parametrize("mask_shape", [(13, 17), (2, 1, 13, 17), (1, 4, 1, 17)])
def test_masks_and_nan_in_padding(rng, mask_shape, implementation):
    dense, mask = rng.random((13, 17)) < 0.6, rng.random(mask_shape) < 0.8
    key_mask, query_mask = rng.integers(0, 3, (2, 17)), rng.random((2, 13)) < 0.8
    offset = np.array([4, -2])
    causal = np.arange(17) <= np.arange(13)[:, None] + offset[:, None, None, None]
    allowed = dense & mask & causal & (key_mask != 0)[:, None, None] & query_mask[:, None, :, None]
    arrays = draw(rng, 13, 17)
    paddings = [query_mask, key_mask, key_mask, query_mask]
    poisoned = [
        np.where(m[..., None, None], x, np.nan) for x, m in zip(arrays, paddings, strict=True)
    ]
    options = {"key_mask": key_mask, "query_mask": query_mask, "mask": mask, "is_causal": True}
    options |= {"query_offset": offset, "implementation": implementation}
    check(arrays, pattern_of(dense), allowed, poisoned, **options)

    weights = jp.sparse_attention_weights(*poisoned[:2], pattern_of(dense), **options)
    assert_close(weights, references.attention(*arrays[:3], allowed)[1][..., dense])


@every
def test_huge_logits(rng, implementation):
    dense = rng.random((9, 9)) < 0.7
    arrays = draw(rng, 9, 9)
    attend = lambda v: jp.sparse_attention(
        *arrays[:2], v, pattern_of(dense), scale=1e7, implementation=implementation
    )
    out, _, gradients = references.attention(*arrays[:3], dense, 1e7, arrays[3])
    found, pull = jax.vjp(attend, arrays[2])
    assert_close(found, out)
    assert_close(pull(arrays[3])[0], gradients[2])


@every
def test_a_nan_logit_is_not_hidden(rng, implementation):
    query, key, value, _ = draw(rng, 3, 3, heads=(1, 1), batch=())
    key[1] = np.nan
    pattern = pattern_of(np.tri(3, dtype=bool))
    out = jp.sparse_attention(query, key, value, pattern, implementation=implementation)
    assert np.isnan(out).all((1, 2)).tolist() == [False, True, True]


@every
def test_keys_shared_by_the_batch_and_a_traced_scale(rng, implementation):
    dense = rng.random((7, 9)) < 0.5
    query, key, value, d_out = draw(rng, 7, 9)
    key, value = key[0], value[:1]
    attend = lambda q, k, v, scale: jp.sparse_attention(
        q, k, v, pattern_of(dense), scale=scale, implementation=implementation
    )
    gradients = jax.vjp(attend, query, key, value, jnp.float32(0.5))[1](d_out)
    d_query, d_key, d_value = references.attention(query, key, value, dense, 0.5, d_out)[2]
    assert_close(gradients[1], d_key.sum(0))
    assert_close(gradients[2], d_value.sum(0, keepdims=True))
    assert_close(gradients[3], np.array((d_query * query).sum() / 0.5), roundings=100)


@every
@pytest.mark.parametrize(("queries", "keys", "batch"), [(0, 3, 2), (3, 0, 2), (3, 3, 0), (3, 3, 2)])
def test_no_pairs_give_zeros(rng, queries, keys, batch, implementation):
    pattern = jp.SparsePattern.from_csr([0] * (queries + 1), [], (queries, keys))
    *inputs, d_out = draw(rng, queries, keys, batch=(batch,))
    attend = lambda *a: jp.sparse_attention(*a, pattern, implementation=implementation)
    out, pull = jax.vjp(attend, *inputs)
    for actual, like in zip((out, *pull(d_out)), (d_out, *inputs), strict=True):
        np.testing.assert_array_equal(actual, np.zeros_like(like), strict=True)


@every
def test_keys_shared_by_an_empty_batch(rng, implementation):
    query, _, _, d_out = draw(rng, 3, 3, batch=(0,))
    key = normal(rng, (3, 2, 16))
    pattern = pattern_of(np.ones((3, 3), bool))
    attend = lambda k: jp.sparse_attention(query, k, k, pattern, implementation=implementation)
    np.testing.assert_array_equal(jax.vjp(attend, key)[1](d_out)[0], np.zeros_like(key))


@every
def test_results_repeat_bit_for_bit(rng, implementation):
    if implementation == "xla" and jax.default_backend() == "gpu":
        pytest.skip("XLA's scatter-add takes atomics")
    pattern = pattern_of(rng.random((150, 150)) < 0.9)
    *inputs, d_out = draw(rng, 150, 150)
    attend = lambda *a: jp.sparse_attention(*a, pattern, implementation=implementation)
    first, second = (jax.vjp(attend, *inputs)[1](d_out) for _ in range(2))
    jax.tree.map(assert_same_bits, first, second)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": np.zeros((5, 8))}, ValueError, "query must have shape"),
        ({"key": np.zeros((2, 6, 2, 7))}, ValueError, "key must have query's head size 8"),
        ({"key": np.zeros((2, 6, 3, 8))}, ValueError, "heads must divide"),
        ({"value": np.zeros((2, 5, 2, 8))}, ValueError, "value must have key's length"),
        ({"value": np.zeros((2, 6, 2, 257))}, ValueError, "256 at most"),
        ({"value": np.zeros((3, 6, 2, 8))}, ValueError, "batch axes must broadcast"),
        ({"value": np.zeros((2, 6, 2, 8), np.float16)}, TypeError, "one dtype"),
        ({"pattern": np.ones((5, 6), bool)}, TypeError, "must be a SparsePattern"),
        ({"pattern": lambda: pattern_of(np.ones((6, 6), bool))}, ValueError, r"shape \(5, 6\)"),
        ({"pattern": lambda: pattern_of(np.ones((4, 5, 6), bool))}, ValueError, "no leading axes"),
        ({"mask": np.ones((4, 5, 6), bool)}, ValueError, "mask must have no leading axes"),
        ({"mask": np.zeros((5, 6))}, TypeError, "mask >= 0"),
        ({"key_mask": np.ones((2, 5), bool)}, ValueError, "key_mask must broadcast"),
        ({"is_causal": True}, ValueError, "needs query_offset"),
        ({"query_offset": 1}, ValueError, "needs is_causal"),
        ({"scale": [1.0, 2.0]}, ValueError, "scale must be a scalar"),
        ({"precision": "best"}, ValueError, "precision must be"),
    ],
)
def test_bad_input(rng, change, error, message):
    query, key, value, _ = draw(rng, 5, 6, dims=(8, 8))
    arguments = {
        "query": query,
        "key": key,
        "value": value,
        "pattern": pattern_of(np.ones((5, 6), bool)),
    }
    arguments |= {name: x() if callable(x) else x for name, x in change.items()}
    with pytest.raises(error, match=message):
        jp.sparse_attention(**arguments)
