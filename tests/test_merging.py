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

every = implementations("mean_tokens")


def check(x, metric, k, sizes=None, mask=None, keep_first=True, **options):
    options["precision"] = "highest"
    found = jp.merge_tokens(x, metric, k, sizes=sizes, mask=mask, keep_first=keep_first, **options)
    sizes, mask = (np.broadcast_to(1 if a is None else a, metric.shape[:-1]) for a in (sizes, mask))
    assert (found.tokens.dtype, found.assignment.dtype) == (x.dtype, np.int32)
    for row in np.ndindex(metric.shape[:-2]):
        tokens, totals, assignment = references.merged_tokens(
            x[row], metric[row], k, sizes[row], mask[row], keep_first
        )
        np.testing.assert_array_equal(found.assignment[row], assignment)
        np.testing.assert_array_equal(found.mask[row], totals > 0)
        assert_close(found.sizes[row], totals)
        assert_close(found.tokens[row], tokens, roundings=1 if x.itemsize == 2 else 4)
    return found


@every
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("keep_first", [True, False])
def test_dtypes(rng, dtype, keep_first, implementation):
    x, metric = normal(rng, (2, 197, 3, 5), dtype), normal(rng, (2, 197, 16), dtype)
    check(x, metric, 138, keep_first=keep_first, implementation=implementation)


@every
@pytest.mark.parametrize("dim", [7, 100])
def test_the_default_precision_finds_matches_within_its_rounding(rng, dim, implementation):
    metric = normal(rng, (601, dim))
    found = jp.merge_tokens(metric, metric, 301, implementation=implementation).assignment
    units = wide(metric) / np.linalg.norm(metric, axis=1, keepdims=True)
    cosines = units[2::2] @ units[1::2].T
    joined = cosines[np.asarray(found[2::2, None] == found[None, 1::2])]
    np.testing.assert_allclose(joined, cosines.max(1), rtol=0, atol=2 * TF32_EPS)


@every
@pytest.mark.parametrize(("length", "k"), [(1, 1), (2, 2), (3, 2), (4, 3), (59, 30), (60, 31)])
def test_the_least_k(rng, length, k, implementation):
    check(normal(rng, (length,)), normal(rng, (length, 4)), k, implementation=implementation)


@every
@pytest.mark.parametrize("keep_first", [True, False])
@pytest.mark.parametrize("k", [21, 30, 40])
def test_sizes_and_nan_in_padding(rng, k, keep_first, implementation):
    mask = rng.random((2, 3, 40)) < np.array([[0, 0.05, 0.5], [0.7, 0.9, 1]])[..., None]
    x, metric = (np.where(mask[..., None], normal(rng, (2, 3, 40, d)), np.nan) for d in (6, 4))
    sizes = np.where(mask, rng.uniform(0.5, 9, mask.shape), np.nan).astype(np.float32)
    check(x, metric, k, sizes, mask, keep_first, implementation=implementation)

    def mass(x, sizes):
        merged = jp.merge_tokens(
            x, metric, k, sizes=sizes, mask=mask, implementation=implementation
        )
        return (merged.tokens * merged.sizes[..., None]).sum()

    # Merging keeps the sum of the tokens, each times its size.
    d_x, d_sizes = jax.grad(mass, (0, 1))(x, sizes)
    assert_close(d_x, np.nan_to_num(wide(sizes)[..., None] * np.ones(6)))
    assert_close(d_sizes, np.nan_to_num(wide(x).sum(-1)), roundings=32)


@every
def test_sizes_and_mask_broadcast(rng, implementation):
    x, metric = normal(rng, (3, 12, 2)), normal(rng, (3, 12, 4))
    check(x, metric, 8, np.arange(1, 13), np.array([[1], [0], [2]]), implementation=implementation)


@every
@pytest.mark.parametrize("value", [0, 1])
def test_ties_go_to_the_earlier_token(rng, value, implementation):
    metric = np.full((9, 1), value, np.float32)
    found = check(normal(rng, (9, 2)), metric, 7, implementation=implementation)
    assert found.assignment.tolist() == [0, 1, 1, 2, 1, 3, 4, 5, 6]


@every
def test_tokens_that_stay_alone_are_copied_and_inf_spoils_one_mean(rng, implementation):
    x, sizes = normal(rng, (6, 3)), rng.uniform(1, 9, 6)
    x[2, 0] = np.inf
    metric = np.eye(4)[[0, 1, 1, 2, 2, 3]]
    found = jp.merge_tokens(x, metric, 4, sizes=sizes, implementation=implementation)
    assert np.isfinite(found.tokens).all(1).tolist() == [True, False, True, True]
    assert_same_bits(np.asarray(found.tokens)[[0, 3]], x[[0, 5]])


@every
def test_pytrees_and_no_gradient_for_the_metric(rng, implementation):
    x, metric = normal(rng, (2, 11, 3)), normal(rng, (2, 11, 4))
    merge = lambda x, metric: jp.merge_tokens(x, metric, 7, implementation=implementation).tokens
    both = merge({"all": x, "first": x[..., 0]}, metric)
    assert_same_bits(both["all"], merge(x, metric))
    assert_close(both["first"], wide(both["all"][..., 0]))
    assert not jax.grad(lambda metric: merge(x, metric).sum())(metric).any()


def test_repeats_bit_for_bit(rng):
    x, metric = normal(rng, (8, 301, 64)), np.sign(normal(rng, (8, 301, 1)))  # many join the same
    sizes = rng.uniform(1, 2, (8, 301)).astype(np.float32)

    @jax.jit
    def run(x, sizes):
        merged, backward = jax.vjp(
            lambda x, s: jp.merge_tokens(x, metric, 151, sizes=s)[:2], x, sizes
        )
        return *merged, *backward(merged)

    assert run(x, sizes)[1].max() > 50
    for first, second in zip(run(x, sizes), run(x, sizes), strict=True):
        assert_same_bits(first, second)


@every
@pytest.mark.parametrize(
    ("length", "width", "dtype"),
    [
        (1301, 264, np.float32),
        (2101, 40, jnp.bfloat16),
        (130, 1032, jnp.bfloat16),
        (130, 259, np.float16),
        (70, 514, FLOATS[-1]),
    ],
)
def test_many_join_the_same_token(rng, length, width, dtype, implementation):
    metric = np.eye(3, dtype=np.float32)[rng.integers(3, size=(2, length))]
    x, sizes = np.abs(normal(rng, (2, length, width), dtype)), rng.integers(1, 4, length)
    found = check(x, metric, length // 2 + 3, sizes, implementation=implementation)
    assert found.sizes.max() > length / 4


@every
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 2601, 72), jnp.bfloat16),
        ((600, 131, 3), np.float16),
        ((3, 700, 67), np.float32),
        ((2, 257, 40), np.float64),
    ],
)
def test_each_source_finds_its_twin(rng, shape, dtype, implementation):
    batch, length, _ = shape
    pairs = length // 2
    metric = normal(rng, shape, dtype)
    twins = rng.permuted(np.tile(np.arange(pairs), (batch, 1)), axis=1)
    metric[:, 2::2] = 2 * np.take_along_axis(
        metric[:, 1::2], twins[:, : (length - 1) // 2, None], 1
    )
    found = jp.merge_tokens(metric, metric, pairs + 1, implementation=implementation)
    places = np.asarray(found.assignment)
    joined = np.take_along_axis(wide(metric[:, 1::2]), places[:, 2::2, None] - 1, 1)
    unit = lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True)
    np.testing.assert_allclose((unit(joined) * unit(wide(metric[:, 2::2]))).sum(-1), 1, atol=1e-6)


@every
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_token_whose_metric_is_not_finite_stays_alone(rng, bad, implementation):
    metric = normal(rng, (300, 4))
    metric[200:202, 1] = bad  # a source and a target
    options = {"precision": "highest", "implementation": implementation}
    found = jp.merge_tokens(metric[:, :0], metric, 200, **options)
    assert found.sizes[found.assignment[200:202]].tolist() == [1, 1]
    others = np.delete(metric, [200, 201], 0)
    expected = jp.merge_tokens(others[:, :0], others, 198, **options).sizes
    np.testing.assert_array_equal(np.delete(found.sizes, found.assignment[200:202]), expected)


@every
def test_a_lone_token_of_size_zero_passes(implementation):
    def merge(x):
        metric, sizes = np.ones((3, 1)), jnp.array([0, 1, 3])
        return jp.merge_tokens(x, metric, 2, sizes=sizes, implementation=implementation).tokens

    x = jnp.array([5.0, 1.0, 2.0])
    assert merge(x).tolist() == [5, 1.75]
    assert jax.jacrev(merge)(x).tolist() == [[1, 0, 0], [0, 0.25, 0.75]]


@every
@pytest.mark.parametrize(("shape", "k"), [((0, 5, 2), 3), ((2, 0, 2), 0), ((2, 5, 0), 3)])
def test_empty_sizes(shape, k, implementation):
    x = np.ones(shape, np.float32)
    found = check(x, x, k, implementation=implementation)
    assert found.tokens.shape == (shape[0], k, shape[2])


def test_a_negative_size_on_the_device_gives_nan():
    found = jp.merge_tokens([1.0, 2.0, 3.0], np.ones((3, 1)), 2, sizes=jnp.array([1, 3, -1]))
    np.testing.assert_array_equal([found.tokens, found.sizes], [[1, np.nan]] * 2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": 3}, ValueError, "above half of the 6 tokens"),
        ({"k": 7}, ValueError, "k must lie"),
        ({"k": 4.0}, TypeError, "k must be an int"),
        ({"metric": np.ones(6)}, ValueError, "metric must have shape"),
        ({"metric": np.ones((6, 2), int)}, TypeError, "metric must be float16"),
        ({"x": np.ones((5, 3))}, ValueError, "x must begin with"),
        ({"x": (np.ones(6), np.arange(6))}, TypeError, r"x\[1\] must be float16"),
        ({"sizes": np.ones(5)}, ValueError, "sizes must broadcast"),
        ({"sizes": -1}, ValueError, "sizes must not be negative"),
        ({"mask": np.ones(6)}, TypeError, "mask must be boolean"),
        ({"mask": np.ones(5, bool)}, ValueError, "mask must broadcast"),
    ],
)
def test_bad_input(change, error, message):
    arguments = {"x": np.ones((6, 3)), "metric": np.ones((6, 2)), "k": 4}
    with pytest.raises(error, match=message):
        jp.merge_tokens(**(arguments | change))


@every
def test_second_derivatives_in_x_and_sizes(rng, implementation):
    arrays = normal(rng, (3, 1)), rng.uniform(1, 2, 3).astype(np.float32)
    options = {"keep_first": False, "implementation": implementation}
    merge = lambda x, sizes: jp.merge_tokens(x, [[1, 0], [1, 0], [0, 1]], 2, sizes=sizes, **options)
    exact = lambda x, sizes: (sizes * x[:, 0])[:2].sum() / sizes[:2].sum() + x[2, 0]
    found = jax.hessian(lambda *arrays: merge(*arrays).tokens.sum(), (0, 1))(*arrays)
    close = lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5)
    jax.tree.map(close, found, jax.hessian(exact, (0, 1))(*arrays))


@every
def test_the_gradient_for_sizes_sees_no_rounded_mean(implementation):
    x, metric = np.array([[0], [128], [129]], jnp.bfloat16), [[0, 1], [1, 0], [1, 0]]
    merge = lambda sizes: jp.merge_tokens(x, metric, 2, sizes=sizes, implementation=implementation)
    assert jax.grad(lambda s: merge(s).tokens[1, 0])(jnp.ones(3)).tolist() == [0, -0.25, 0.25]
