import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from tests.support import FLOATS, assert_same_bits, implementations, normal

every = implementations("place_rows")


@every
@pytest.mark.parametrize("dtype", [*FLOATS, np.int8, np.uint64, np.bool_, np.complex64])
@pytest.mark.parametrize("fill_value", [0, 1])
def test_rows_go_back_and_unused_places_are_skipped(rng, dtype, fill_value, implementation):
    tokens = (rng.random((3, 40, 2, 7)) * 100).astype(dtype)
    indices = rng.random((3, 70)).argsort()[:, :40]
    expected = np.full((3, 70, 2, 7), fill_value, dtype)
    expected[np.arange(3)[:, None], indices] = tokens
    options = {"fill_value": fill_value, "implementation": implementation}
    assert_same_bits(jp.restore_tokens(tokens, indices, 59, **options), expected[:, :59])


@every
@pytest.mark.parametrize("keep_order", [True, False])
@pytest.mark.parametrize("axis", [0, -2, -1])
def test_undoes_pruning(rng, axis, keep_order, implementation):
    scores, mask = normal(rng, (9, 11, 10)), rng.random((9, 11, 10)) < 0.5
    x = {"cache": normal(rng, (9, 11, 10, 8)), "ids": rng.integers(1, 99, mask.shape, np.int32)}
    options = {"axis": axis, "implementation": implementation}
    pruned = jp.prune_tokens(x, scores, 5, mask=mask, keep_order=keep_order, **options)
    restored, kept = jp.restore_tokens(
        (pruned.tokens, pruned.mask), pruned.indices, scores.shape[axis], **options
    )
    np.testing.assert_array_equal(kept.sum(axis), np.minimum(mask.sum(axis), 5))
    assert_same_bits(restored["ids"], np.where(kept, x["ids"], 0))
    assert_same_bits(restored["cache"], np.where(kept[..., None], x["cache"], 0))


@every
def test_gradients_reach_the_tokens_in_use_and_the_fill_value(rng, implementation):
    restore = lambda tokens, fill: jp.restore_tokens(
        tokens, [3, 4, 0], 4, fill_value=fill, implementation=implementation
    )
    d_out = np.arange(8, dtype=np.float32).reshape(4, 2)
    d_tokens, d_fill = jax.vjp(restore, normal(rng, (3, 2)), jnp.float32(1))[1](d_out)
    assert d_tokens.tolist() == [[6, 7], [0, 0], [0, 1]]
    assert d_fill == 2 + 3 + 4 + 5


@every
@pytest.mark.parametrize("fill_value", [-0.0, -np.inf, np.nan])
def test_special_fill_values(fill_value, implementation):
    found = jp.restore_tokens([5.0], [1], 2, fill_value=fill_value, implementation=implementation)
    assert_same_bits(found, np.array([fill_value, 5], np.float32))


@every
@pytest.mark.parametrize("fill_value", [0, 7])
def test_bad_indices_on_the_device_spoil_their_row(fill_value, implementation):
    indices = jnp.array([[0, -1], [2, 2], [3, 3], [2, 0]])
    tokens = np.ones((4, 2), np.float32), np.ones((4, 2), np.int8)
    floats, integers = jp.restore_tokens(
        tokens, indices, 3, fill_value=fill_value, implementation=implementation
    )
    good = [[fill_value] * 3, [1, fill_value, 1]]
    np.testing.assert_array_equal(floats, [[np.nan] * 3] * 2 + good)
    np.testing.assert_array_equal(integers, [[-128] * 3] * 2 + good)


@every
def test_random_keys(implementation):
    keys = jax.random.split(jax.random.key(0), 2)
    restored = jp.restore_tokens(keys, [2, 0], 3, implementation=implementation)
    assert restored[2] == keys[0]
    assert restored[0] == keys[1]


@every
@pytest.mark.parametrize(
    ("shape", "length"), [((0, 2, 3), 4), ((2, 0, 3), 4), ((2, 2, 0), 4), ((2, 2, 3), 0)]
)
def test_empty_sizes(shape, length, implementation):
    indices = np.full(shape[:2], length)
    found = jp.restore_tokens(np.ones(shape), indices, length, implementation=implementation)
    assert_same_bits(found, np.zeros((shape[0], length, shape[2]), np.float32))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": [0, -1]}, ValueError, "indices must lie in 0"),
        ({"indices": [1, 1]}, ValueError, "distinct along axis 0, got 1 twice"),
        ({"indices": [0.0, 1.0]}, TypeError, "indices must hold integers"),
        ({"indices": 0}, ValueError, "0-d array has no axis"),
        ({"tokens": {"a": np.ones(3)}}, ValueError, r"tokens\['a'\] must begin with"),
        ({"length": -1}, ValueError, "length must lie"),
        ({"length": 2.0}, TypeError, "length must be an int"),
        ({"axis": 1}, ValueError, "axis must lie"),
        ({"fill_value": [0, 0]}, ValueError, "fill_value must be a scalar"),
        ({"fill_value": -1}, ValueError, "fill_value must fit tokens of uint8"),
        ({"fill_value": np.nan}, ValueError, "fill_value must fit tokens of uint8"),
    ],
)
def test_bad_input(change, error, message):
    arguments = {"tokens": np.ones((2, 3), np.uint8), "indices": [0, 1], "length": 4}
    with pytest.raises(error, match=message):
        jp.restore_tokens(**(arguments | change))


def test_the_gradient_of_the_fill_value_is_summed_in_float32():
    tokens, fill = np.zeros((8, 1, 16), jnp.bfloat16), jnp.bfloat16(1)
    restore = lambda fill: jp.restore_tokens(tokens, np.zeros((8, 1), int), 1025, fill_value=fill)
    restored, pull = jax.vjp(restore, fill)
    assert pull(jnp.ones_like(restored))[0] == 8 * 1024 * 16
