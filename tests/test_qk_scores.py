import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from tests import references
from tests.support import (
    FLOATS,
    TF32_EPS,
    assert_close,
    assert_same_bits,
    implementations,
    normal,
    wide,
)

every = implementations("token_scores_from_qk")
both_precisions = pytest.mark.parametrize("precision", ["default", "highest"])
# On a GPU, the first two take the tensor cores.
three_kinds = pytest.mark.parametrize(
    ("dtype", "precision"),
    [(jnp.bfloat16, "default"), (np.float32, "default"), (np.float32, "highest")],
)


def draw(rng, queries, keys, heads=(4, 2), dim=16, batch=(2,), dtype=np.float32):
    sizes = zip((queries, keys), heads, strict=True)
    return [normal(rng, (*batch, *size, dim), dtype) for size in sizes]


def allowed_by(queries, keys, key_mask=True, query_mask=True, query_offset=None, **options):
    """[..., 1, queries, keys]"""
    key_mask, query_mask = (np.atleast_1d(m) != 0 for m in (key_mask, query_mask))
    allowed = key_mask[..., None, None, :] & query_mask[..., None, :, None]
    if options.get("is_causal"):
        offset = np.asarray(0 if query_offset is None else query_offset, np.int64)
        distance = np.arange(keys) - np.arange(queries)[:, None]
        allowed = allowed & (distance <= offset[..., None, None, None])
    return allowed


def eps_of(dtype, precision):
    """Products of 16-bit floats are exact in float32, so only TF32 needs more room."""
    is_tf32 = dtype == np.float32 and precision == "default" and jax.default_backend() == "gpu"
    return TF32_EPS / 16 if is_tf32 else None


def check(query, key, given=None, roundings=64, **options):
    """Compares the scores of each key head. `given` replaces the arrays that we are given."""
    allowed = allowed_by(query.shape[-3], key.shape[-3], **options)
    expected = references.qk_scores(query, key, allowed, options.get("scale"))
    found = jp.token_scores_from_qk(*(given or (query, key)), per_head=True, **options)
    assert found.dtype == (np.float64 if query.dtype == np.float64 else np.float32)
    eps = eps_of(query.dtype, options.get("precision", "default"))
    assert_close(found, expected, roundings=roundings, eps=eps)
    return found


@every
@both_precisions
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("dim", [5, 32, 64, 72, 128, 192, 256])
def test_dtypes_and_head_sizes(rng, dtype, dim, precision, implementation):
    arrays = draw(rng, 59, 97, dim=dim, dtype=dtype)
    check(*arrays, precision=precision, implementation=implementation)


@every
@three_kinds
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("length", [1, 59, 197, 256, 257, 577, 1025])
def test_lengths(rng, length, is_causal, dtype, precision, implementation):
    arrays = draw(rng, length, length, (2, 2), 64, dtype=dtype)
    check(*arrays, is_causal=is_causal, precision=precision, implementation=implementation)


@every
@three_kinds
@pytest.mark.parametrize(("queries", "keys"), [(1, 4099), (7, 9001), (64, 20000), (3000, 3)])
def test_unequal_lengths(rng, queries, keys, dtype, precision, implementation):
    arrays = draw(rng, queries, keys, (4, 1), 128, (), dtype)
    options = {"precision": precision, "implementation": implementation}
    check(*arrays, **options)
    check(*arrays, is_causal=True, query_offset=keys - queries, **options)


@every
@pytest.mark.parametrize("heads", [(1, 1), (3, 3), (6, 2), (5, 1), (32, 2)])
@pytest.mark.parametrize("queries", [1, 21])
def test_heads_are_summed_by_group_or_all_together(rng, heads, queries, implementation):
    arrays = draw(rng, queries, 300, heads, dtype=jnp.bfloat16)
    per_head = check(*arrays, implementation=implementation)
    together = jp.token_scores_from_qk(*arrays, implementation=implementation)
    assert_close(together, wide(per_head).sum(-1))


@every
@pytest.mark.parametrize(("of_query", "of_key"), [((2, 3), ()), ((), (3,)), ((2, 1), (1, 3))])
def test_batch_axes_broadcast(rng, of_query, of_key, implementation):
    query, key = draw(rng, 9, 70, batch=of_query)[0], draw(rng, 9, 70, batch=of_key)[1]
    check(query, key, implementation=implementation)


@every
def test_equals_the_scores_of_the_weights(rng, implementation):
    query, key = draw(rng, 13, 17, (3, 3))
    weights = references.attention(query, key, key, True)[1].astype(np.float32)
    found = jp.token_scores_from_qk(query, key, precision="highest", implementation=implementation)
    assert_close(found, wide(jp.token_scores(weights)))


def masks_named(rng, names, queries, keys):
    """Padding and causality empty some tiles, cut through others and leave the rest whole."""

    def padding(length):
        tokens = np.arange(length)
        rows = [tokens < length // 3, tokens >= 2 * length // 3, rng.integers(0, 3, length)]
        return np.stack([*rows, tokens < 0])

    offsets = np.array([keys - queries, -70, 5, 0])
    options = {
        "key_mask": {"key_mask": padding(keys)},
        "query_mask": {"query_mask": padding(queries)[[1, 0, 3, 2]]},
        "is_causal": {"is_causal": True, "query_offset": offsets},
    }
    return {k: v for name in options if names in (name, "all") for k, v in options[name].items()}


def poisoned(arrays, options):
    masks = (np.asarray(options.get(name, 1)) != 0 for name in ("query_mask", "key_mask"))
    return [
        np.where(mask[..., None, None], x, np.array(poison, x.dtype))
        for x, mask, poison in zip(arrays, masks, (np.inf, np.nan), strict=True)
    ]


@every
@three_kinds
@pytest.mark.parametrize("masks", ["key_mask", "query_mask", "is_causal", "all"])
@pytest.mark.parametrize("sizes", [(197, 197), (300, 577), (5, 2500)])
def test_masks_and_nan_in_padding(rng, sizes, masks, dtype, precision, implementation):
    arrays = draw(rng, *sizes, dim=64, batch=(4,), dtype=dtype)
    options = masks_named(rng, masks, *sizes)
    given = poisoned(arrays, options)
    found = check(*arrays, given, precision=precision, implementation=implementation, **options)
    unseen = ~allowed_by(*sizes, **options).any((1, 2))
    assert not np.asarray(found)[np.broadcast_to(unseen, found.shape[:2])].any()


@every
@pytest.mark.parametrize("shape", [(), (1,), (70,), (2, 1), (1, 70)])
def test_masks_broadcast(rng, shape, implementation):
    mask = (np.arange(np.prod(shape, dtype=int)) % 3 != 1).reshape(shape)
    check(*draw(rng, 70, 70), key_mask=mask, query_mask=mask, implementation=implementation)


@every
def test_a_query_that_sees_no_key_casts_no_vote(rng, implementation):
    offsets = jnp.array([-4, -(2**31), 2**31 - 1])
    arrays = draw(rng, 10, 12, batch=(3,))
    found = check(*arrays, is_causal=True, query_offset=offsets, implementation=implementation)
    np.testing.assert_allclose(found.sum((1, 2)), [4 * 6, 0, 4 * 10], rtol=1e-3)


@every
def test_nan_in_a_token_stays_in_its_example_and_key_head(rng, implementation):
    query, key = draw(rng, 20, 30)
    key[0, 3, 1, 0] = np.nan
    valid = np.arange(30) < 25
    found = jp.token_scores_from_qk(
        query, key, key_mask=valid, per_head=True, implementation=implementation
    )
    expected = np.zeros(found.shape, bool)
    expected[0, :25, 1] = True
    np.testing.assert_array_equal(np.isnan(found), expected)


@every
@three_kinds
@pytest.mark.parametrize("scale", [40.0, -40.0, 1e20])
@pytest.mark.parametrize("keys", [90, 1100])
def test_huge_logits(rng, keys, scale, dtype, precision, implementation):
    """Small integers have exact products, so rounding cannot change which keys win."""
    query, key = (np.rint(2 * x).astype(dtype) for x in draw(rng, 70, keys))
    check(query, key, scale=scale, precision=precision, implementation=implementation)


@every
@three_kinds
@pytest.mark.parametrize("scale", [0.0, -0.3])
@pytest.mark.parametrize("keys", [90, 1100])
def test_zero_and_negative_scale(rng, keys, scale, dtype, precision, implementation):
    arrays = draw(rng, 70, keys, batch=(4,), dtype=dtype)
    options = masks_named(rng, "all", 70, keys)
    check(*arrays, scale=scale, precision=precision, implementation=implementation, **options)


@every
def test_a_traced_scale_has_a_gradient(rng, implementation):
    query, key = draw(rng, 7, 9)
    options = {"precision": "highest", "implementation": implementation}
    first = lambda scale: jp.token_scores_from_qk(query, key, scale=scale, **options)[0, 0]
    exact = lambda scale: references.qk_scores(query, key, True, scale)[0, 0].sum()
    expected = exact(0.3), (exact(0.3 + 1e-6) - exact(0.3 - 1e-6)) / 2e-6
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(first))(0.3), expected, rtol=1e-4)


@every
@pytest.mark.parametrize(
    "sizes", [{"queries": 0}, {"keys": 0}, {"batch": (0,)}, {"dim": 0}, {"heads": (0, 0)}], ids=str
)
def test_empty_sizes(rng, sizes, implementation):
    query, key = draw(rng, **({"queries": 3, "keys": 5} | sizes))
    scores = lambda *arrays: jp.token_scores_from_qk(*arrays, implementation=implementation)
    found, pull = jax.vjp(scores, query, key)
    votes = query.shape[1] * query.shape[2] / 5
    assert_close(found, np.full(key.shape[:2], votes))
    for gradient, x in zip(pull(found), (query, key), strict=True):
        assert_close(gradient, np.zeros(x.shape))


def check_gradients(rng, arrays, masks, size=1.0, **ways):
    lengths = [x.shape[-3] for x in arrays]
    options = masks_named(rng, masks, *lengths)
    scores = lambda *arrays: jp.token_scores_from_qk(*arrays, per_head=True, **ways, **options)
    found, pull = jax.vjp(scores, *poisoned(arrays, options))
    d_scores = normal(rng, found.shape, found.dtype) * found.dtype.type(size)
    expected = references.qk_scores_gradients(*arrays, allowed_by(*lengths, **options), d_scores)
    is_tf32 = eps_of(arrays[0].dtype, ways["precision"])
    for gradient, exact in zip(pull(d_scores), expected, strict=True):
        assert gradient.dtype == arrays[0].dtype
        roundings = 1 if gradient.dtype.itemsize == 2 else 4 if is_tf32 else 32
        assert_close(gradient, exact, roundings=roundings, eps=is_tf32 and TF32_EPS)


@every
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("masks", ["none", "all"])
def test_gradients(rng, dtype, masks, implementation):
    arrays = draw(rng, 300, 197, batch=(4,), dtype=dtype)
    check_gradients(rng, arrays, masks, precision="highest", implementation=implementation)


@every
@pytest.mark.parametrize(
    ("dtype", "dim"),
    [(np.float32, 5), (np.float32, 64), (np.float32, 72), (jnp.bfloat16, 128), (np.float16, 200)],
)
@pytest.mark.parametrize(("queries", "keys"), [(130, 129), (21, 333)])
@pytest.mark.parametrize("masks", ["none", "all"])
def test_gradients_on_tensor_cores(rng, dtype, dim, queries, keys, masks, implementation):
    arrays = draw(rng, queries, keys, (6, 2), dim, (4,), dtype)
    check_gradients(rng, arrays, masks, precision="default", implementation=implementation)


@every
@pytest.mark.parametrize("size", [2.0**-8, 2.0**15])
def test_float16_gradients_of_cotangents_outside_its_range(rng, size, implementation):
    """Each weight times its cotangent is subnormal, or a cotangent overflows. No gradient does."""
    arrays = draw(rng, 1500, 1500, (1, 1), 16, (), np.float16)
    check_gradients(rng, arrays, "none", size, precision="default", implementation=implementation)


@every
def test_the_gradient_of_queries_or_keys_alone(rng, implementation):
    arrays = draw(rng, 70, 90, dtype=jnp.bfloat16)
    loss = lambda *arrays: jp.token_scores_from_qk(*arrays, implementation=implementation).std()
    both = jax.grad(loss, (0, 1))(*arrays)
    for which in (0, 1):
        assert_close(jax.grad(loss, which)(*arrays), wide(both[which]), roundings=1)


@every
@pytest.mark.parametrize("sizes", [(197, 197), (1025, 1025), (64, 9001)])
def test_repeats_bit_for_bit(rng, sizes, implementation):
    arrays = [jnp.asarray(x) for x in draw(rng, *sizes, dim=64, dtype=jnp.bfloat16)]
    first, *others = (
        jp.token_scores_from_qk(*arrays, implementation=implementation) for _ in range(4)
    )
    for other in others:
        assert_same_bits(other, first)


@every
@pytest.mark.parametrize("queries", [1, 64, 131072])
def test_memory_is_linear_and_keys_are_not_copied_for_a_group(queries, implementation):
    query, key = (
        jax.ShapeDtypeStruct((length, heads, 128), np.float32)
        for length, heads in ((queries, 16), (131072, 1))
    )
    loss = lambda *a: (jp.token_scores_from_qk(*a, implementation=implementation) ** 2).sum()
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(query, key).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 12 * 4 * (query.size + key.size)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": np.zeros((3, 8))}, ValueError, r"query must have shape \[..., seq, heads"),
        ({"query": np.zeros((2, 3, 4, 8), int)}, TypeError, "query must be float16"),
        ({"key": np.zeros((2, 5, 2, 8), np.float16)}, TypeError, "one dtype"),
        ({"key": np.zeros((2, 5, 3, 8))}, ValueError, "key's heads must divide"),
        ({"key": np.zeros((2, 5, 2, 7))}, ValueError, "query's head size 8"),
        ({"key": np.zeros((2, 5, 2, 257))}, ValueError, "256 at most"),
        ({"key": np.zeros((3, 5, 2, 8))}, ValueError, "batch axes must broadcast"),
        ({"key_mask": np.ones(5)}, TypeError, "key_mask >= 0"),
        ({"key_mask": np.ones(3, bool)}, ValueError, "key_mask must broadcast"),
        ({"query_mask": np.ones(5, bool)}, ValueError, "query_mask must broadcast"),
        ({"is_causal": True}, ValueError, "needs query_offset"),
        ({"query_offset": 2}, ValueError, "needs is_causal"),
        ({"is_causal": True, "query_offset": [1, 2, 3]}, ValueError, "query_offset must broad"),
        ({"is_causal": True, "query_offset": 0.5}, TypeError, "query_offset must hold integers"),
        ({"scale": [1.0, 2.0]}, ValueError, "scale must be a scalar"),
        ({"precision": "best"}, ValueError, "precision must be"),
        ({"implementation": "cuda"}, ValueError, "implementation must be"),
    ],
)
def test_bad_input(change, error, message):
    arguments = {"query": np.zeros((2, 3, 4, 8)), "key": np.zeros((2, 5, 2, 8))}
    with pytest.raises(error, match=message):
        jp.token_scores_from_qk(**(arguments | change))
