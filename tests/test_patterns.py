import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from jax_prune import SparsePattern


def traced_from_csr(indptr, indices, shape):
    build = jax.jit(SparsePattern.from_csr, static_argnums=2)
    return build(jnp.array(indptr), jnp.array(indices), shape)


@pytest.mark.parametrize("build", [SparsePattern.from_csr, traced_from_csr])
def test_a_pattern_is_a_sorted_set(build):
    pattern = build([0, 4, 4, 6], [3, 0, 3, 1, 2, 2, 99], (3, 4))
    assert pattern.shape == (3, 4)
    assert pattern.indptr.tolist() == [0, 3, 3, 4]
    assert pattern.indices.tolist() == [0, 1, 3, 2, 4, 4, 4]
    assert repr(pattern) == "SparsePattern(shape=(3, 4), pairs=4, density=0.333)"


def test_vmap_builds_the_same_pattern_as_leading_axes():
    indptr, indices = jnp.array([[0, 1, 3], [0, 0, 2]]), jnp.array([[1, 1, 0], [0, 1, 0]])
    mapped = jax.vmap(lambda *csr: SparsePattern.from_csr(*csr, (2, 2)))(indptr, indices)
    direct = SparsePattern.from_csr(indptr, indices, (2, 2))
    assert jax.tree.all(jax.tree.map(np.array_equal, mapped, direct))
    assert {leaf.shape[:2] for leaf in jax.tree.leaves(direct.reshape(1, -1))} == {(1, 2)}


def test_a_constant_pattern_is_planned_when_tracing():
    indptr = jax.jit(lambda: SparsePattern.from_csr([0, 2], [1, 0], (1, 2)).indptr)
    assert "sort" not in indptr.lower().as_text()


def test_a_traced_column_outside_the_shape_is_padding():
    pattern = traced_from_csr([0, 3, 4], [-1, 1, 2, 0], (2, 2))
    assert (pattern.indptr.tolist(), pattern.indices[:2].tolist()) == ([0, 1, 2], [1, 0])


@pytest.mark.parametrize(
    ("indptr", "spoilt"),
    [
        ([0, 3, 1, 4, 4], [0, 1, 1, 0]),
        ([0, 1, 2, 3, 9], [0, 0, 0, 1]),
        ([-2, 1, 2, 3, 4], [1, 0, 0, 0]),
    ],
)
def test_bad_traced_pointers_give_nan(indptr, spoilt):
    pattern = traced_from_csr(indptr, [0, 1, 2, 3], (4, 4))
    x = np.ones((4, 1, 2), np.float32)
    assert np.isnan(jp.sparse_attention(x, x, x, pattern)[:, 0, 0]).tolist() == spoilt


@pytest.mark.parametrize("to_array", [np.array, jnp.array])
@pytest.mark.parametrize(
    ("indptr", "indices", "shape", "error", "message"),
    [
        ([0, 1], [0], (2, 2), ValueError, "indptr must have queries"),
        ([1, 1, 1], [0], (2, 2), ValueError, "indptr must start at 0"),
        ([0, 2, 1], [0, 1], (2, 2), ValueError, "indptr must not fall"),
        ([0, 1, 3], [0, 1], (2, 2), ValueError, r"indptr must lie in 0\.\.2"),
        ([0, 1, 2], [0, 2], (2, 2), ValueError, r"indices must lie in 0\.\.1; got 2"),
        ([0, 1, 2], [0, -1], (2, 2), ValueError, "indices must lie"),
        ([0, 1, 2], [0.0, 1.0], (2, 2), TypeError, "indices must hold integers"),
        ([0, 1, 2], [0, 1], (1, 2, 2), ValueError, "shape must be"),
        ([[0, 1, 2]] * 2, [[0, 1]] * 3, (2, 2), ValueError, "must broadcast"),
    ],
)
def test_concrete_input_is_checked(to_array, indptr, indices, shape, error, message):
    with pytest.raises(error, match=message):
        SparsePattern.from_csr(to_array(indptr), to_array(indices), shape)
