import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from tests.rows import hard_rows
from tests.support import FLOATS, assert_close, assert_same_bits, implementations, normal, wide

every = implementations("kthvalue")


@every
@pytest.mark.parametrize("method", ["linear", "lower", "higher", "midpoint"])
def test_methods_match_numpy(rng, method, implementation):
    x = normal(rng, (3, 101))
    q = [0, 0.07, 0.1, 0.125, 0.3, 0.5, 0.999, 1]
    found = jp.quantile(x, q, 1, method=method, implementation=implementation)
    assert_close(found, np.quantile(wide(x), q, 1, method=method))


def test_nearest_rounds_halves_down():
    found = jp.quantile([0.0, 1, 2, 3, 4], [0.125, 0.375, 0.38, 0.6], method="nearest")
    assert found.tolist() == [0, 1, 2, 2]


@every
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), (2, 1), ()])
@pytest.mark.parametrize("keepdims", [False, True])
def test_axes(rng, axis, keepdims, implementation):
    x = normal(rng, (4, 5, 6))
    for q in (0.3, [0.2, 0.9]):
        found = jp.quantile(x, q, axis, keepdims=keepdims, implementation=implementation)
        assert_close(found, np.quantile(wide(x), q, axis, keepdims=keepdims))


@every
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("length", [2, 24, 250, 1024, 4096, 50000, 530_000])
def test_medians_of_hard_rows(rng, dtype, length, implementation):
    x = np.tile(hard_rows(rng, length, dtype), (20 if length == 250 else 1, 1))
    with np.errstate(invalid="ignore"):
        ordered = np.sort(wide(x))
    middle = ordered[:, length // 2 - 1 : length // 2 + 1]
    expected = np.where(np.isnan(ordered[:, -1:]), np.nan, middle)
    for column, method in enumerate(["lower", "higher"]):
        found = jp.quantile(x, 0.5, 1, method=method, implementation=implementation)
        np.testing.assert_array_equal(wide(found), expected[:, column])
    found = jp.median(x[:8].T, 0, implementation=implementation)
    assert_close(found, expected[:8].mean(1), roundings=1)


@every
@pytest.mark.parametrize("length", [30, 900, 3000, 40000, 530_000])
def test_where_gives_the_nan_forms(rng, length, implementation):
    x = normal(rng, (4, length))
    x[rng.random(x.shape) < np.array([[0], [0.3], [0.9], [1]])] = np.nan
    found = jp.quantile(x, [0.25, 1], 1, where=~jnp.isnan(x), implementation=implementation)
    assert_close(found[:, :3], np.nanquantile(wide(x[:3]), [0.25, 1], 1))
    assert np.isnan(found[:, 3]).all()


@every
def test_only_a_nan_that_where_leaves_spoils_a_row(implementation):
    x = np.tile(np.float32([4, np.nan, 1, 2]), (4, 1))
    where = [[1, 0, 1, 1], [1, 1, 1, 0], [0, 0, 0, 0], [1, 0, 0, 1]]
    found = jp.median(x, 1, where=where, implementation=implementation)
    np.testing.assert_array_equal(found, [2, np.nan, np.nan, 3])


@pytest.mark.parametrize("dtype", [*FLOATS, np.bool_, np.int8, np.uint32, np.int64])
def test_dtypes_are_those_of_jax(dtype):
    x = np.array([0, 1, 1, 0]).astype(dtype)
    with jax.numpy_dtype_promotion("standard"):
        assert_same_bits(jp.median(x), jnp.median(x))


def test_edge_values():
    big = np.finfo(np.float32).max
    assert jp.median(np.float32([big, big])) == big
    assert jp.median(np.float32([-big, big])) == 0
    assert jp.median([np.inf, np.inf]) == np.inf
    assert jp.quantile([1.0, np.inf], 0.0) == 1
    assert jp.quantile(np.float32([0.1, 0.1]), 0.37) == np.float32(0.1)
    assert jp.median(np.int32([2**31 - 1, 2**31 - 1])) == np.float32(2**31)
    assert np.isnan(jp.median(np.zeros((2, 0)), 1)).tolist() == [True, True]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.float64])
def test_the_middle_of_huge_neighbours_does_not_overflow(dtype):
    unit = 2.0 ** (jnp.finfo(dtype).maxexp - 3)
    x = (np.array([[5, 7], [-7, -5], [-np.inf, 1], [1, np.inf]]) * unit).astype(dtype)
    for middle in (lambda x: jp.median(x, 1), lambda x: jp.quantile(x, 0.5, 1)):
        assert wide(jax.jit(middle)(x)).tolist() == [6 * unit, -6 * unit, -np.inf, np.inf]


def test_a_q_that_shard_map_saw_serves_later_calls():
    x = jnp.arange(13.0)
    mesh = jax.make_mesh((1,), ("a",), (jax.sharding.AxisType.Auto,))
    specs = {"mesh": mesh, "in_specs": jax.P("a"), "out_specs": jax.P("a")}
    assert jax.shard_map(lambda y: y + jp.quantile(x, 0.75), **specs)(jnp.ones(1)) == 10
    assert jp.quantile(x, 0.75) == 9


def test_a_traced_q():
    quantile = jax.jit(lambda q: jp.quantile(jnp.arange(11.0), q, method="higher"))
    found = quantile(jnp.array([0.1, 1, -0.1, 1.1, np.nan]))
    np.testing.assert_array_equal(found, [1, 10, np.nan, np.nan, np.nan])


@pytest.mark.parametrize("has_where", [False, True])
def test_ranks_are_exact_beyond_float32(has_where):
    length = 2**24 + 4
    where = jnp.ones(length, bool) if has_where else None
    # In float32, 0.5 * (length - 1) rounds up to the first 1.
    x = (jnp.arange(length) >= length // 2).astype(np.uint8)
    assert jp.quantile(x, 0.5, where=where) == 0.5


def test_the_last_quantile_of_a_long_row_is_its_maximum():
    x = (jnp.arange(2**24 + 2) == 5).astype(np.uint8)  # float32 rounds the last place down
    assert jp.quantile(x, 1, where=x >= 0) == jax.jit(jp.quantile)(x, 1.0) == 1


@every
def test_gradients(implementation):
    x = jnp.array([4.0, 1, 3, 9, 3])
    quantile = lambda x, q: jp.quantile(x, q, implementation=implementation)
    d_x, d_q = jax.grad(quantile, (0, 1))(x, jnp.float32(0.8125))
    assert (d_x.tolist(), d_q) == ([0.75, 0, 0, 0.25, 0], 20)
    assert jax.grad(quantile)(x, 0.375).tolist() == [0, 0, 0.5, 0, 0.5]


@every
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
@pytest.mark.parametrize("length", [7, 129])
def test_the_gradients_of_many_quantiles_add_up(rng, dtype, length, implementation):
    order = rng.permuted(np.tile(np.arange(length), (3, 1)), axis=1)
    places = np.repeat(rng.integers(0, 2 * length - 1, 9) / 2, rng.integers(1, 90, 9))
    q = rng.permutation(places / (length - 1))
    quantile = lambda x: jp.quantile(x, q, 0, implementation=implementation).sum(dtype=np.float32)
    shares = np.maximum(1 - abs(order[..., None] - places), 0).sum(-1)
    assert_close(jax.grad(quantile)(order.T.astype(dtype)), shares.T, roundings=2)


def test_an_empty_row_stays_out_of_the_gradient_for_q():
    first = lambda q: jp.quantile([[1.0, 4.0], [2.0, 3.0]], q, 1, where=[[1], [0]])[0]
    assert jax.grad(first)(0.3) == 3


def test_the_gradient_takes_no_copy_of_x_for_each_q():
    x = jax.ShapeDtypeStruct((10**6,), np.float32)
    gradient = jax.jit(jax.grad(lambda x: jp.quantile(x, np.linspace(0, 1, 256)).sum()))
    assert gradient.lower(x).compile().memory_analysis().temp_size_in_bytes < 10 * 4 * x.size


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"q": 1.5}, ValueError, r"q must lie in \[0, 1\]"),
        ({"q": [0.5, np.nan]}, ValueError, "q must lie"),
        ({"q": 0.5j}, TypeError, "q must be real"),
        ({"q": 0.5, "method": "cubic"}, ValueError, "method must"),
        ({"q": 0.5, "axis": (0, -2)}, ValueError, "each axis once"),
        ({"q": 0.5, "axis": 2}, ValueError, "axis must lie"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        jp.quantile(np.zeros((3, 4)), **options)
