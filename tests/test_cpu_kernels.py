"""What only the CPU kernels have: instruction sets, and their own ways to cut the work."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from tests import references, test_merging, test_qk_scores, test_selection
from tests.support import FLOATS, assert_close, assert_same_bits, normal, wide
from tests.test_attention import check, draw, pattern_of
from tests.test_attention_weights import check_weights

QUERIES, KEYS = 251, 245
NATIVE = {"implementation": "native", "precision": "highest"}


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def mixed(rng):
    """Rows and columns both have windows of tiles and of lists, on every instruction set.

    The third window of each is nearly empty, so most of its pairs lie in a tile in the other pass.
    """
    i, j = np.ogrid[:QUERIES, :KEYS]
    i, j = i // 64, j // 64
    dense = rng.random((QUERIES, KEYS)) < np.where((i == 2) | (j == 2), 0.01, 0.95)
    dense[5] = dense[:, 9] = False
    return dense


def test_top_k_whose_best_elements_are_all_sampled(rng):
    """So fewer than k lie before the end of the bracket. The positions are `sample_position`'s."""
    length, samples = 2**17, 645
    strata = np.arange(samples, dtype=np.uint32)
    jitter = (strata + 1) * np.uint32(0x9E3779B1)
    jitter = (jitter ^ jitter >> 15) * np.uint32(0x85EBCA77)
    jitter = (jitter ^ jitter >> 13) * np.uint32(0xC2B2AE3D)
    x = normal(rng, (1, length))
    x[0, (strata.astype(int) * length + (jitter >> 15)) // samples] += 100
    test_selection.check_top_k(x, 50, implementation="native")


def attend(pattern, **options):
    return lambda *arrays: jp.sparse_attention(*arrays, pattern, **NATIVE, **options)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("dims", [(64, 120), (3, 256), (250, 9)])
def test_attention_in_tiles_and_lists(rng, mixed, dtype, dims):
    arrays = draw(rng, QUERIES, KEYS, dims=dims, batch=(), dtype=dtype)
    roundings = 2 if np.dtype(dtype).itemsize == 2 else 16
    check(arrays, pattern_of(mixed), mixed, roundings=roundings, **NATIVE)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_attention_cancels_what_keys_and_values_have_in_common(rng, mixed, dtype):
    query, key, value, d_out = draw(rng, QUERIES, KEYS, batch=())
    arrays = [x.astype(dtype) for x in (query, key + 10, value + 10, d_out)]
    check(arrays, pattern_of(mixed), mixed, roundings=2, **NATIVE)


@pytest.mark.parametrize("has_mask", [False, True])
def test_attention_masks_tiles(rng, mixed, has_mask):
    key_mask, query_mask = rng.random((2, KEYS)) < 0.8, rng.random((2, QUERIES)) < 0.8
    mask = rng.random((QUERIES, KEYS)) < 0.8 if has_mask else None
    offset = np.array([30, -70])
    causal = np.arange(KEYS) <= np.arange(QUERIES)[:, None] + offset[:, None, None, None]
    allowed = mixed & causal & key_mask[:, None, None] & query_mask[:, None, :, None]
    arrays = draw(rng, QUERIES, KEYS)
    paddings = [query_mask, key_mask, key_mask, query_mask]
    poisoned = [
        np.where(m[..., None, None], x, np.nan) for x, m in zip(arrays, paddings, strict=True)
    ]
    options = {"key_mask": key_mask, "query_mask": query_mask, "mask": mask, "is_causal": True}
    options |= {"query_offset": offset, "scale": -0.3, **NATIVE}
    allowed = allowed & mask if has_mask else allowed
    check(arrays, pattern_of(mixed), allowed, poisoned, roundings=16, **options)


@pytest.mark.parametrize(("dtype", "dim"), [*((dtype, 40) for dtype in FLOATS), (np.float32, 5)])
def test_attention_weights_in_tiles_and_lists(rng, mixed, dtype, dim):
    key_mask, query_mask = rng.random(KEYS) < 0.8, rng.random(QUERIES) < 0.8
    mask = rng.random((QUERIES, KEYS)) < 0.8
    allowed = mixed & mask & key_mask & query_mask[:, None] & np.tri(QUERIES, KEYS, 90, bool)
    query, key = draw(rng, QUERIES, KEYS, dims=(dim, 1), batch=(), dtype=dtype)[:2]
    arrays = query, key, normal(rng, (query.shape[1], QUERIES, KEYS), dtype)
    paddings = query_mask[:, None, None], key_mask[:, None, None], allowed
    poisoned = [np.where(m, x, dtype(np.nan)) for x, m in zip(arrays, paddings, strict=True)]
    options = {"key_mask": key_mask, "query_mask": query_mask, "mask": mask, "is_causal": True}
    check_weights(arrays, mixed, allowed, poisoned, query_offset=90, **options, **NATIVE)


@pytest.mark.parametrize("wanted", range(2))
def test_attention_weights_give_one_gradient_alone(rng, mixed, wanted):
    pattern, inputs = pattern_of(mixed), draw(rng, QUERIES, KEYS, batch=())[:2]
    loss = lambda *x: jp.sparse_attention_weights(*x, pattern, **NATIVE).std()
    assert_same_bits(jax.grad(loss, wanted)(*inputs), jax.grad(loss, (0, 1))(*inputs)[wanted])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_attention_rounds_a_logit_alike_in_tiles_and_lists(rng, mixed, dtype):
    *inputs, d_out = draw(rng, QUERIES, KEYS, dims=(44, 44), batch=(), dtype=dtype)
    out, _, gradients = references.attention(*inputs, mixed, 1e20, d_out)
    found, pull = jax.vjp(attend(pattern_of(mixed), scale=1e20), *inputs)
    d_query, d_key, d_value = pull(d_out)
    assert_close(found, out)
    assert_close(d_value, gradients[2])
    assert not d_query.any()
    assert not d_key.any()


@pytest.mark.parametrize("wanted", range(3))
def test_attention_gives_one_gradient_alone(rng, mixed, wanted):
    *inputs, d_out = draw(rng, QUERIES, KEYS, batch=())
    function = attend(pattern_of(mixed))
    of_one = lambda x: function(*inputs[:wanted], x, *inputs[wanted + 1 :])
    alone = jax.vjp(of_one, inputs[wanted])[1](d_out)[0]
    assert_same_bits(alone, jax.vjp(function, *inputs)[1](d_out)[wanted])


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
@pytest.mark.parametrize("dim", [4, 256])
def test_attention_converts_every_16_bit_number(dtype, dim):
    """Each query takes the mean of two values: a number, and itself or the next."""
    value = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(dim, -1).T[:, None]
    rows = np.arange(len(value))
    zeros = np.zeros((len(value), 1, 1), dtype)
    for others in (rows, np.roll(rows, 1)):
        pattern = jp.SparsePattern.from_edges([*rows, *rows], [*rows, *others], (len(rows),) * 2)
        with np.errstate(all="ignore"):
            wide = value.astype(np.float32)
            expected = wide if others is rows else (wide + wide[others]) / 2
            is_normal = ~(abs(wide) < 2.0**-124)  # XLA's threads flush subnormal floats
            found = np.asarray(attend(pattern)(zeros, zeros, value)).astype(np.float32)
            expected = expected.astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(found[is_normal], expected[is_normal])


@pytest.mark.parametrize(("dim", "calls"), [(4, 0), (5, 2)])
def test_tiny_heads_on_short_rows_take_xla(rng, dim, calls):
    pattern = jp.SparsePattern.window(9, 1, 1)
    loss = lambda x: jp.sparse_attention(x, x, x, pattern).sum()
    lowered = jax.jit(jax.grad(loss)).lower(draw(rng, 9, 9, dims=(dim, dim))[0])
    assert lowered.as_text().count("custom_call @jax_prune_sparse_attention") == calls


@pytest.mark.parametrize("batch", [(), (3,)])
def test_xla_copies_nothing_around_the_kernels(rng, batch):
    def both(pattern, *arrays):
        out, pull = jax.vjp(attend(pattern), *arrays[:3])
        return out, pull(arrays[3])

    arguments = jp.SparsePattern.window(9, 1, 1), *draw(rng, 9, 9, batch=batch)
    compiled = jax.jit(both).lower(*arguments).compile().as_text()
    assert " transpose(" not in compiled
    assert " copy(" not in compiled


@pytest.mark.parametrize(("dtype", "dim"), [*((dtype, 24) for dtype in FLOATS), (jnp.bfloat16, 7)])
def test_vectors_score_masked_bands_of_keys(rng, dtype, dim):
    """Two chunks of queries see up to three bands. Some processors multiply bfloat16 in pairs."""
    arrays = test_qk_scores.draw(rng, 70, 1000, (2, 1), dim, (4,), dtype)
    test_qk_scores.check(*arrays, **NATIVE, **test_qk_scores.masks_named(rng, "all", 70, 1000))
    test_qk_scores.check_gradients(rng, arrays, "all", **NATIVE)


def test_a_negative_scale_has_the_gradient_of_negated_queries(rng):
    query, key = test_qk_scores.draw(rng, 9, 500)
    loss = lambda q, k, scale: jp.token_scores_from_qk(q, k, scale=scale, **NATIVE).std()
    found = jax.grad(loss, (0, 1))(query, key, -0.3)
    expected = jax.grad(lambda q, k: loss(-q, k, 0.3), (0, 1))(query, key)
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_a_head_scores_alike_alone_and_in_a_batch(rng):
    """Threads share the keys of a lone head, and take whole heads of many."""
    query, key = test_qk_scores.draw(rng, 130, 1400, (1, 1), 64, (2 * os.cpu_count(),))
    d_scores = normal(rng, key.shape[:2])

    def run(query, key, d_scores):
        scores, pull = jax.vjp(lambda *x: jp.token_scores_from_qk(*x, **NATIVE), query, key)
        return scores, *pull(d_scores)

    alone, together = run(query[0], key[0], d_scores[0]), run(query, key, d_scores)
    for first, batch in zip(alone, together, strict=True):
        assert_same_bits(first, batch[0])


@pytest.mark.parametrize("dtype", FLOATS)
def test_vectors_sum_rows_of_every_width(rng, dtype):
    for keys in (1, 3, 7, 13, 35, 64, 157):
        mask = rng.random((2, 20, keys)) < 0.7
        weights = np.where(mask, rng.random(mask.shape), np.nan).astype(dtype)
        found = jp.token_scores(weights, mask=mask, implementation="native")
        expected = np.nansum(wide(weights), (0, 1))
        assert_close(found, expected)
        zeroed = np.where(mask, weights, np.zeros((), dtype))  # without a mask, rows are joined
        assert_close(jp.token_scores(zeroed, implementation="native"), expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_vectors_merge(rng, dtype):
    x, metric = normal(rng, (2, 150, 21), dtype), normal(rng, (2, 150, 10), dtype)
    test_merging.check(x, metric, 90, mask=rng.random(150) < 0.9, implementation="native")


@pytest.mark.parametrize("width", [1, 2, 3, 7, 12, 17, 33, 64])
def test_scattered_narrow_rows_are_copied_filled_or_marked(rng, width):
    tokens = rng.integers(1, 100, (2, 30, width), np.int8)
    indices = np.stack([rng.permutation(60)[:30], np.full(30, -1)])
    restore = lambda how: jp.restore_tokens(
        tokens, jnp.asarray(indices), 60, fill_value=-7, implementation=how
    )
    expected = np.full((60, width), -7, np.int8)
    expected[indices[0]] = tokens[0]
    assert_same_bits(restore("native")[0], expected)
    assert_same_bits(restore("native"), restore("xla"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has several")
@pytest.mark.parametrize("instruction_set", ["baseline", "avx2"])
@pytest.mark.parametrize(
    ("file", "chosen"),
    [
        ("test_selection.py", "native and (dtype or columns or unlucky) and not 530001"),
        ("test_cpu_kernels.py", "(test_attention or test_vectors) and not instruction"),
    ],
    ids=["selection", "products"],
)
def test_narrower_instruction_sets(instruction_set, file, chosen):
    environment = os.environ | {"JAX_PRUNE_MAX_ISA": instruction_set, "JAX_PLATFORMS": "cpu"}
    pytest_command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider"]
    command = [*pytest_command, Path(__file__).with_name(file), "-k", chosen]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
