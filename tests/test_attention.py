import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from jax_prune._ops import plan_tiles
from tests import references
from tests.support import FLOATS, TF32_EPS, assert_close, assert_same_bits, normal, wide

# On a GPU, full float32 takes the row kernels, and the default precision the tensor cores.
WAYS = {
    "xla": {"implementation": "xla", "precision": "highest"},
    "native-highest": {"implementation": "native", "precision": "highest"},
    "native-default": {"implementation": "native", "precision": "default"},
}
every = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
natively = pytest.mark.parametrize("way", list(WAYS.values())[1:], ids=list(WAYS)[1:])


def assert_close_in(way, actual, expected, roundings=8):
    is_tf32 = way["precision"] == "default" and actual.dtype == np.float32
    if is_tf32 or actual.dtype.itemsize == 2:  # rounding the factors outweighs that of long sums
        roundings = min(roundings, 2)
    assert_close(actual, expected, roundings=roundings, eps=TF32_EPS if is_tf32 else None)


def pattern_of(dense):
    return jp.SparsePattern.from_csr(*references.csr(dense), dense.shape[-2:])


def draw(rng, queries, keys, heads=(4, 2), dims=(16, 16), batch=(2,), dtype=np.float32):
    """Query, key, value and the output's cotangent."""
    sizes = [(queries, 0, 0), (keys, 1, 0), (keys, 1, 1), (queries, 0, 1)]
    return [normal(rng, (*batch, n, heads[h], dims[d]), dtype) for n, h, d in sizes]


def check(arrays, pattern, allowed, given=None, roundings=8, copies=(), **options):
    """Compares the output and all gradients. `given` replaces the arrays that we are given.

    `copies` are further batch axes, along which they repeat.
    """
    repeated = lambda x: np.broadcast_to(x, copies + x.shape)
    out, _, gradients = references.attention(*arrays[:3], allowed, options.get("scale"), arrays[3])
    *inputs, d_out = map(repeated, given or arrays)
    found, pull = jax.vjp(lambda *a: jp.sparse_attention(*a, pattern, **options), *inputs)
    assert found.dtype == arrays[0].dtype
    for actual, expected in zip((found, *pull(d_out)), (out, *gradients), strict=True):
        assert_close_in(options, actual, repeated(expected), roundings)


@every
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("dims", [(64, 64), (5, 19), (128, 72), (256, 1), (192, 136)])
def test_dtypes_and_head_sizes(rng, dtype, dims, way):
    dense = rng.random((59, 97)) < 0.15
    dense[3], dense[4], dense[:, 7] = False, True, False
    arrays = draw(rng, 59, 97, dims=dims, dtype=dtype)
    check(arrays, pattern_of(dense), dense, roundings=16, **way)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float32])
@pytest.mark.parametrize(("dim", "density"), [(64, 0.3), (8, 0.01)], ids=["tiles", "rows"])
def test_an_offset_of_keys_and_values_cancels_in_the_query_gradient(
    rng, monkeypatch, dtype, dim, density
):
    """A mean that is rounded otherwise than the products would leave 30 roundings or more."""
    monkeypatch.setattr(plan_tiles, "_TILES_FOR_ANY_PATTERN", 0)  # so sparse windows take rows
    dense = rng.random((59, 1500)) < density
    query, key, value, d_out = draw(rng, 59, 1500, dims=(dim, dim), batch=(), dtype=dtype)
    arrays = [x.astype(np.float16).astype(dtype) for x in (query, key + 10, value + 10)]
    expected = references.attention(*arrays, dense, None, d_out)[2][0]
    attend = lambda *a: jp.sparse_attention(*a, pattern_of(dense), implementation="native")
    error = wide(jax.vjp(attend, *arrays)[1](d_out)[0]) - expected
    eps = max(float(jnp.finfo(dtype).eps), TF32_EPS)
    assert np.linalg.norm(error) < 5 * eps * np.linalg.norm(expected)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [500, 1000])
def test_a_gradient_with_more_examples_finds_the_forward_logits(rng, length):
    """Large logits show whether both passes round alike: each row's weights must add up to 1."""
    query, key, value, d_out = draw(rng, length, length, (4, 4), (128, 128), batch=())
    pattern = jp.SparsePattern.window(length, 1, 1)
    pull = jax.vjp(lambda v: jp.sparse_attention(100 * query, key, v, pattern), value)[1]
    (d_value,) = jax.vmap(pull)(np.ones((20, *d_out.shape), np.float32))
    np.testing.assert_allclose(wide(d_value).sum(1), length, rtol=1e-3)


@every
@pytest.mark.parametrize("leading", [(1, 4), (2, 1), (2, 4)])
def test_patterns_may_differ_in_their_pairs(rng, leading, way):
    dense = rng.random((*leading, 21, 21)) < rng.random((*leading, 1, 1))
    check(draw(rng, 21, 21), pattern_of(dense), dense, scale=0.3, **way)


@every
@pytest.mark.parametrize(("heads", "dims"), [((1, 1), (8, 8)), ((6, 3), (40, 24))])
def test_hubs_without_batch_axes(rng, heads, dims, way):
    dense = rng.random((1025, 1025)) < 0.004
    dense[[0, 1, 700]] = dense[:, [0, 1024]] = True
    arrays = draw(rng, 1025, 1025, heads, dims, batch=())
    check(arrays, pattern_of(dense), dense, roundings=32, **way)


@every
@pytest.mark.parametrize("mask_shape", [(13, 17), (2, 1, 13, 17), (1, 4, 1, 17)])
def test_masks_and_nan_in_padding(rng, mask_shape, way):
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
    options |= {"query_offset": offset, **way}
    check(arrays, pattern_of(dense), allowed, poisoned, **options)

    weights = jp.sparse_attention_weights(*poisoned[:2], pattern_of(dense), **options)
    assert_close_in(way, weights, references.attention(*arrays[:3], allowed)[1][..., dense])


def band(length, reach):
    i, j = np.ogrid[:length, :length]
    return abs(i - j) <= reach


@natively
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
@pytest.mark.parametrize("masks", ["key_mask", "query_mask", "is_causal", "mask", "all"])
def test_masks_across_tiles(rng, dtype, masks, way):
    """Padding and causality empty some tiles, cut through others and leave the rest whole."""
    dense, tokens = band(197, 150), np.arange(197)
    given = {
        "key_mask": np.stack([tokens < 70, tokens >= 133]),
        "query_mask": np.stack([tokens >= 64, tokens % 3 > 0]),
        "mask": rng.random((1, 2, 197, 197)) < 0.5,
        "is_causal": True,
    }
    given = given if masks == "all" else {masks: given[masks]}
    keys, queries = (given.get(n, np.ones((2, 197), bool)) for n in ("key_mask", "query_mask"))
    allowed = dense & keys[:, None, None] & queries[:, None, :, None] & given.get("mask", True)
    if "is_causal" in given:
        given["query_offset"] = np.array([0, -70])
        allowed &= tokens <= tokens[:, None] + given["query_offset"][:, None, None, None]
    arrays = draw(rng, 197, 197, heads=(2, 1), dtype=dtype)
    sees_keys = allowed.any(-1).swapaxes(1, 2)[..., None]
    kept = [queries[..., None, None], *[keys[..., None, None]] * 2, sees_keys]
    poisoned = [np.where(m, x, dtype(np.nan)) for x, m in zip(arrays, kept, strict=True)]
    check(arrays, pattern_of(dense), allowed, poisoned, roundings=32, **given, **way)


@natively
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "dim"),
    [(3, 5000, 1, 16), (5000, 3, 1, 16), (130, 300, 7, 64), (1100, 3, 1, 256)],
)
def test_long_windows_are_shared_by_blocks(rng, dtype, queries, keys, heads, dim, way):
    dense = rng.random((1, heads, queries, keys)) < np.linspace(0.9, 0, heads)[:, None, None]
    arrays = draw(rng, queries, keys, (heads, 1), (dim, dim), batch=(1,), dtype=dtype)
    check(arrays, pattern_of(dense), dense, roundings=64, **way)


@natively
def test_windows_that_find_no_room_for_tiles(rng, monkeypatch, way):
    monkeypatch.setattr(plan_tiles, "_TILES_FOR_ANY_PATTERN", 0)
    dense = rng.random((331, 2003)) < 0.008
    dense[64:128, :64] = True
    pattern = pattern_of(dense)
    for ends in (pattern._tile_ends, pattern._column_tile_ends):
        assert ends.max() > 0
    assert (np.diff(pattern._tile_ends) == 0).any()
    check(draw(rng, 331, 2003, (2, 1), (64, 64), ()), pattern, dense, roundings=32, **way)


@natively
@pytest.mark.parametrize("spoilt", ["indptr", "indices", "tile_ends", "tile_bitmaps"])
def test_garbage_in_a_pattern_reaches_no_other_memory(rng, monkeypatch, spoilt, way):
    """Sanitizers see the accesses. Without them, a neighbour with a sound pattern must be right."""
    monkeypatch.setattr(plan_tiles, "_TILES_FOR_ANY_PATTERN", 0)  # so each window picks its kernel

    def garbage(x):
        near, far = rng.integers(-9, 2 * int(x.max()) + 9, x.shape), rng.integers(0, 2**32, x.shape)
        return np.where(rng.random(x.shape) < 0.8, near, far).astype(x.dtype)

    dense = rng.random((2, 1, 1100, 1100)) < 0.002
    dense[..., :70, :200] = dense[..., 3, :] = True
    pattern = pattern_of(dense)
    leaves = {name: x for name, x in vars(pattern).items() if name.endswith(spoilt)}
    leaves = {name: np.stack([garbage(np.asarray(x[0])), x[1]]) for name, x in leaves.items()}
    pattern = dataclasses.replace(pattern, **leaves)
    *inputs, d_out = draw(rng, 1100, 1100, (1, 1))
    options = {"mask": np.ones((1100, 1100), bool), **way}
    found, pull = jax.vjp(lambda *a: jp.sparse_attention(*a, pattern, **options), *inputs)
    weigh = lambda *a: jp.sparse_attention_weights(*a, pattern, **options)
    weights, pull_weights = jax.vjp(weigh, *inputs[:2])
    out, exact, gradients = references.attention(*inputs, dense, None, d_out)
    for actual, expected in zip((found, *pull(d_out)), (out, *gradients), strict=True):
        assert_close_in(way, actual[1], expected[1], 64)
    assert_close(weights[1, 0, : dense[1].sum()], exact[1][dense[1]], roundings=64)
    squares = references.attention_weights_gradients(inputs[0][1], inputs[1][1], dense[1], exact[1])
    for actual, expected in zip(pull_weights(weights), squares, strict=True):
        assert_close_in(way, actual[1], expected, 64)


@natively
@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_any_scale(rng, scale, way):
    check(draw(rng, 70, 70), pattern_of(band(70, 9)), band(70, 9), scale=scale, roundings=32, **way)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float32])
@pytest.mark.parametrize(("length", "dim"), [(59, 32), (197, 128), (1025, 64)])
def test_native_error_is_at_most_twice_that_of_dense_attention(rng, dtype, length, dim):
    dense = band(length, length // 4) | (rng.random((length, length)) < 0.05)
    *inputs, d_out = arrays = draw(rng, length, length, (2, 1), (dim, dim), (1,), dtype)
    out, _, gradients = references.attention(*inputs, dense, None, d_out)

    def errors(attend):
        found, pull = jax.vjp(attend, *arrays[:3])
        pairs = zip((found, *pull(d_out)), (out, *gradients), strict=True)
        return np.array([np.linalg.norm(wide(a) - b) for a, b in pairs])

    if dtype == np.float16 and jax.default_backend() == "cpu":
        pytest.skip("XLA has no float16 attention on a CPU")
    ours = errors(lambda *a: jp.sparse_attention(*a, pattern_of(dense), implementation="native"))
    with jax.numpy_dtype_promotion("standard"):
        plain = errors(lambda *a: jax.nn.dot_product_attention(*a, mask=dense[None, None]))
    np.testing.assert_array_less(ours, 2 * plain)


@every
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("length", [9, 150])
def test_huge_logits(rng, dtype, length, way):
    dense = rng.random((length, length)) < 0.7
    # TF32 holds float16 exactly, so rounding cannot change which logit is the greatest.
    arrays = [x.astype(dtype) for x in draw(rng, length, length, dtype=np.float16)]
    attend = lambda v: jp.sparse_attention(*arrays[:2], v, pattern_of(dense), scale=1e7, **way)
    out, _, gradients = references.attention(*arrays[:3], dense, 1e7, arrays[3])
    found, pull = jax.vjp(attend, arrays[2])
    assert_close_in(way, found, out)
    assert_close_in(way, pull(arrays[3])[0], gradients[2])


def test_the_portable_form_sums_its_gradients_in_float32():
    zeros = jnp.zeros((4096, 1, 1), jnp.bfloat16)
    pattern = jp.SparsePattern.window(4096, 4096, 4096)
    attend = lambda value: jp.sparse_attention(zeros, zeros, value, pattern, implementation="xla")
    assert (jax.vjp(attend, zeros)[1](zeros + 1)[0] == 1).all()


def test_the_portable_softmax_of_logits_beyond_the_digits_of_float32(rng):
    dense = rng.random((64, 64)) < 0.1  # one chunk, so that XLA can fuse the scale with the rest
    query, key, value, _ = draw(rng, 64, 64, dims=(32, 8))
    arrays = 1e5 * query, 1e5 * key, value
    found = jp.sparse_attention(*arrays, pattern_of(dense), implementation="xla")
    assert_close(found, references.attention(*arrays, dense)[0])


@every
@pytest.mark.parametrize("length", [3, 100])
def test_a_nan_logit_shows_and_stays_in_its_head(rng, length, way):
    query, key, value, _ = draw(rng, length, length, heads=(2, 2), batch=())
    key[1, 0] = np.nan
    out = jp.sparse_attention(query, key, value, pattern_of(np.tri(length, dtype=bool)), **way)
    assert np.isnan(out[1:, 0]).all()
    assert np.isfinite(out[:, 1]).all()


@natively
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float32])
@pytest.mark.parametrize("slope", [-3, 0.2, 3])
def test_logits_that_rise_or_fall_along_a_row(rng, dtype, slope, way):
    """The running softmax must move its peak, from wherever the first tile left it."""
    query, key, value, _ = draw(rng, 5, 250, heads=(1, 1), batch=(), dtype=dtype)
    query[:], key[:] = 0, 0
    query[:, 0, 0], key[:, 0, 0] = [4, 2, 1, 0.5, -1], np.round(slope * (np.arange(250) - 20))
    dense = rng.random((5, 250)) < 0.8
    dense[2, :130] = False
    out = jp.sparse_attention(query, key, value, pattern_of(dense), **way)
    assert_close_in(way, out, references.attention(query, key, value, dense)[0], roundings=256)


@natively
def test_rows_tiles_and_a_hub_in_one_pattern(rng, way):
    dense = rng.random((900, 4000)) < 0.0005
    dense[5] = dense[:, 77] = dense[128:192, :300] = True
    arrays = draw(rng, 900, 4000, (2, 1), (8, 8), ())
    # Fewer examples would take tiles for all windows.
    check(arrays, pattern_of(dense), dense, roundings=64, copies=(8,), **way)


@every
def test_keys_shared_by_the_batch_and_a_traced_scale(rng, way):
    dense = rng.random((7, 9)) < 0.5
    query, key, value, d_out = draw(rng, 7, 9)
    key, value = key[0], value[:1]
    attend = lambda q, k, v, scale: jp.sparse_attention(
        q, k, v, pattern_of(dense), scale=scale, **way
    )
    gradients = jax.vjp(attend, query, key, value, jnp.float32(0.5))[1](d_out)
    d_query, d_key, d_value = references.attention(query, key, value, dense, 0.5, d_out)[2]
    assert_close_in(way, gradients[1], d_key.sum(0))
    assert_close_in(way, gradients[2], d_value.sum(0, keepdims=True))
    terms = d_query * query / 0.5
    eps = TF32_EPS if way["precision"] == "default" else 1e-6
    np.testing.assert_allclose(gradients[3], terms.sum(), atol=eps * np.abs(terms).sum())


@every
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_a_scale_on_the_device_is_not_rounded_into_the_query(dtype, way):
    """Times the scale, the query would overflow float16, and bfloat16 would lose its detail."""
    query, key = np.array([[[1032, 1040]]], dtype), np.zeros((2, 1, 2))
    key[0] = 2**-9, -(2**-9)
    options = {"pattern": pattern_of(np.ones((1, 2), bool)), "scale": jnp.float32(96.5), **way}
    found = jp.sparse_attention_weights(query, key.astype(dtype), **options)
    assert found.dtype == dtype
    np.testing.assert_allclose(wide(found)[0, 0], 1 / (1 + np.exp(96.5 / 64)), rtol=0.07)


@every
@pytest.mark.parametrize("name", ["attention", "weights", "scores"])
def test_nan_in_a_padded_query_stays_out_of_the_gradient_of_the_scale(rng, name, way):
    query, key, value, _ = draw(rng, 7, 9)
    pattern, valid = pattern_of(rng.random((7, 9)) < 0.5), np.arange(7) < [[5], [6]]
    function, *rest = {
        "attention": (jp.sparse_attention, value, pattern),
        "weights": (jp.sparse_attention_weights, pattern),
        "scores": (jp.token_scores_from_qk,),
    }[name]

    @jax.grad
    def gradient(scale, padding):
        padded = np.where(valid[..., None, None], query, padding)
        return jnp.square(function(padded, key, *rest, query_mask=valid, scale=scale, **way)).sum()

    assert_close(gradient(0.3, np.nan), wide(gradient(0.3, 0.0)), roundings=64)
    assert abs(gradient(0.3, np.nan)) > 0


@every
@pytest.mark.parametrize(("queries", "keys", "batch"), [(0, 3, 2), (3, 0, 2), (3, 3, 0), (3, 3, 2)])
def test_no_pairs_give_zeros(rng, queries, keys, batch, way):
    pattern = jp.SparsePattern.from_csr([0] * (queries + 1), [], (queries, keys))
    *inputs, d_out = draw(rng, queries, keys, batch=(batch,))
    attend = lambda *a: jp.sparse_attention(*a, pattern, **way)
    out, pull = jax.vjp(attend, *inputs)
    for actual, like in zip((out, *pull(d_out)), (d_out, *inputs), strict=True):
        np.testing.assert_array_equal(actual, np.zeros_like(like), strict=True)


@every
def test_keys_shared_by_an_empty_batch(rng, way):
    query, _, _, d_out = draw(rng, 3, 3, batch=(0,))
    key = normal(rng, (3, 2, 16))
    pattern = pattern_of(np.ones((3, 3), bool))
    attend = lambda k: jp.sparse_attention(query, k, k, pattern, **way)
    np.testing.assert_array_equal(jax.vjp(attend, key)[1](d_out)[0], np.zeros_like(key))


@every
def test_results_repeat_bit_for_bit(rng, way):
    if way["implementation"] == "xla" and jax.default_backend() == "gpu":
        pytest.skip("XLA's scatter-add takes atomics")
    pattern = pattern_of(rng.random((150, 150)) < 0.9)
    *inputs, d_out = draw(rng, 150, 150)
    attend = lambda *a: jp.sparse_attention(*a, pattern, **way)
    first, second = (jax.vjp(attend, *inputs)[1](d_out) for _ in range(2))
    jax.tree.map(assert_same_bits, first, second)


@pytest.mark.gpu
@pytest.mark.huge
def test_a_window_over_131072_tokens():
    length, reach = 131072, 256
    pattern = jp.SparsePattern.window(length, reach, reach)
    shape = (length, 16, 128)
    inputs = [jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) for i in range(4)]

    def both(pattern, *arrays):
        out, pull = jax.vjp(lambda *a: jp.sparse_attention(*a, pattern), *arrays[:3])
        return out, *pull(arrays[3])

    compiled = jax.jit(both).lower(pattern, *inputs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < sum(x.nbytes for x in inputs[:3])
    # The last tokens' results depend only on those within two reaches of them.
    tail = [np.asarray(x[-3 * reach :, -2:]) for x in inputs]
    out, _, gradients = references.attention(*tail[:3], band(3 * reach, reach), None, tail[3])
    for actual, expected in zip(compiled(pattern, *inputs), (out, *gradients), strict=True):
        assert_close(actual[-reach:, -2:], expected[-reach:], roundings=2)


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
        ({"scale": 1j}, TypeError, "scale must be real"),
        ({"query": {"a": jnp.zeros(3)}}, TypeError, "query must be one array, got a dict"),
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
