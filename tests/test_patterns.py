import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental import sparse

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


def assert_holds(pattern, dense):
    """The pattern has exactly these pairs, in order, and attention and its gradient see them."""
    assert (*pattern.leading_shape, *pattern.shape) == dense.shape
    for matrix in np.ndindex(dense.shape[:-2]):
        indptr, indices = np.asarray(pattern.indptr)[matrix], np.asarray(pattern.indices)[matrix]
        assert np.diff(indptr).tolist() == dense[matrix].sum(1).tolist()
        assert indices[: indptr[-1]].tolist() == np.nonzero(dense[matrix])[1].tolist()
    if dense.ndim == 2:
        query, key = (np.zeros((n, 1, 1), np.float32) for n in dense.shape)
        attend = lambda v: jp.sparse_attention(query, key, v, pattern, precision="highest").sum()
        d_value = jax.grad(attend)(key)
        expected = (dense / np.maximum(dense.sum(1, keepdims=True), 1)).sum(0)
        np.testing.assert_allclose(d_value.ravel(), expected, rtol=1e-5)


def spoilt_rows(pattern):
    query, key = (np.ones((n, 1, 2), np.float32) for n in pattern.shape)
    return np.isnan(jp.sparse_attention(query, key, key, pattern)[:, 0, 0]).tolist()


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, jax.vmap], ids=["eager", "jit", "vmap"]
)
def test_edges_masks_and_blocks(rng, transform):
    ends, where = rng.integers(0, 5, (2, 3, 30)), rng.random((3, 30)) < 0.7
    dense = np.zeros((3, 5, 7), bool)
    dense[np.nonzero(where)[0], ends[0][where], ends[1][where]] = True
    from_edges = lambda q, k, where: SparsePattern.from_edges(q, k, (5, 7), where=where)
    assert_holds(transform(from_edges)(*np.where(where, ends, 99), where), dense)
    assert_holds(transform(lambda m: SparsePattern.from_mask(m, size=25))(2 * dense), dense)
    from_blocks = lambda m: SparsePattern.from_blocks(m, (2, 3), shape=(9, 20), size=25)
    assert_holds(transform(from_blocks)(dense), dense.repeat(2, 1).repeat(3, 2)[:, :9, :20])


@pytest.mark.parametrize("density", [0, 0.4])
def test_a_concrete_mask_gives_the_exact_capacity(rng, density):
    dense = rng.random((6, 9)) < density
    pattern = SparsePattern.from_mask(jnp.asarray(dense))
    assert pattern.indices.shape == (dense.sum(),)
    assert_holds(pattern, dense)
    assert_holds(SparsePattern.from_blocks(dense, 2), dense.repeat(2, 0).repeat(2, 1))


def test_rows_that_lose_pairs_to_size_give_nan():
    mask = jnp.array([[1, 1, 0], [0, 1, 1], [0, 0, 0], [1, 0, 0]])
    assert spoilt_rows(jax.jit(lambda m: SparsePattern.from_mask(m, size=3))(mask)) == [0, 1, 0, 1]
    blocks = jax.jit(lambda m: SparsePattern.from_blocks(m, 2, size=4))(mask)
    assert spoilt_rows(blocks) == [0] * 6 + [1] * 2
    assert spoilt_rows(blocks | SparsePattern.from_mask(np.ones((8, 6), bool))) == [0] * 6 + [1] * 2


def test_a_matrix_that_loses_pairs_has_nan_for_weights_unless_they_are_padding():
    masks = jnp.array([[[1, 1], [1, 1]], [[1, 1], [1, 1]], [[1, 0], [0, 1]]])[:, None]
    pattern = jax.jit(lambda m: SparsePattern.from_mask(m, size=2))(masks)
    x = np.ones((3, 2, 1, 8), np.float32)
    found = jp.sparse_attention_weights(x, x, pattern, query_mask=[[1, 1], [1, 0], [1, 1]])
    np.testing.assert_array_equal(found[:, 0], [[np.nan, np.nan], [0.5, 0.5], [1, 1]])


@pytest.mark.parametrize(
    ("length", "left", "right", "chosen"),
    [(11, 2, 1, []), (11, 3, 0, [0, 7, 7]), (5, 10**9, -1, []), (5, -3, 1, [2]), (0, 1, 1, [])],
)
def test_windows(length, left, right, chosen):
    i, j = np.ogrid[:length, :length]
    dense = ((-left <= j - i) & (j - i <= right)) | np.isin(i, chosen) | np.isin(j, chosen)
    window = lambda chosen: SparsePattern.window(length, left, right, global_tokens=chosen)
    assert window(chosen).indices.shape == (dense.sum(),)
    assert_holds(window(chosen), dense)
    assert_holds(jax.jit(window)(jnp.array(chosen, np.int32)), dense)


def test_a_long_window_takes_no_square_memory():
    pattern = SparsePattern.window(300_000, 1, 0, global_tokens=[0])
    assert pattern.indices.shape == (4 * 300_000 - 4,)


def test_unions(rng):
    first, second = rng.random((2, 1, 5, 6)) < 0.3, rng.random((1, 3, 5, 6)) < 0.3
    a, b, shared = map(SparsePattern.from_mask, (first, second, first[0, 0]))
    assert_holds(a | b, first | second)
    assert_holds(shared | b, first[0, 0] | second)
    assert (shared | shared).indices.shape == shared.indices.shape
    traced = jax.jit(lambda a, b: a | b)(a, b)
    assert traced.indices.shape[-1] == a.indices.shape[-1] + b.indices.shape[-1]
    assert_holds(traced, first | second)


def test_sparse_matrices(rng):
    dense = rng.random((2, 4, 6)) < 0.4
    stored_zeros = scipy.sparse.csc_array(dense[0].astype(float))
    stored_zeros.data[:] = 0
    assert_holds(SparsePattern.from_sparse(stored_zeros), dense[0])
    for kind in (sparse.BCOO, sparse.BCSR):
        padded = kind.fromdense(jnp.asarray(dense, np.float32), nse=20, n_batch=1)
        assert_holds(SparsePattern.from_sparse(padded), dense)
        assert_holds(jax.jit(SparsePattern.from_sparse)(padded), dense)


@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
def test_a_sparse_matrix_may_be_larger_than_its_index_dtype_counts(kind):
    ends = np.array([[1, 2], [200, 250]], np.uint8)
    indptr = np.searchsorted(ends[:, 0], np.arange(301)).astype(np.uint8)
    parts = (ends,) if kind is sparse.BCOO else (ends[:, 1], indptr)
    pattern = SparsePattern.from_sparse(kind((np.ones(2), *parts), shape=(300, 300)))
    assert (pattern.indptr.tolist(), pattern.indices.tolist()) == (indptr.tolist(), [2, 250])


def test_a_bcsr_pads_with_columns_and_has_its_pointers_checked():
    matrix = lambda indptr: sparse.BCSR((np.ones(4), np.arange(4), indptr), shape=(3, 3))
    assert_holds(SparsePattern.from_sparse(matrix(np.array([0, 1, 2, 4]))), np.eye(3, dtype=bool))
    falling = np.array([0, 2, 1, 3])
    with pytest.raises(ValueError, match="indptr must not fall"):
        SparsePattern.from_sparse(matrix(falling))
    assert spoilt_rows(jax.jit(SparsePattern.from_sparse)(matrix(falling))) == [0, 1, 1]


def test_a_block_beyond_the_shape_takes_no_room():
    pattern = SparsePattern.from_blocks([[1], [0]], (2, 2**20), shape=(3, 3))
    assert (pattern.indptr.tolist(), pattern.indices.tolist()) == ([0, 3, 6, 6], [0, 1, 2] * 2)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: SparsePattern.from_edges([0, 2], [0, 0], (2, 2)), ValueError, "queries must lie"),
        (lambda: SparsePattern.from_edges([0, 1], [0], (2, 2)), ValueError, "equally many"),
        (lambda: SparsePattern.from_mask(np.eye(2)), TypeError, "mask != 0"),
        (lambda: SparsePattern.from_mask([[1, 1]], size=1), ValueError, r"size must lie in 2\.\."),
        (lambda: jax.jit(SparsePattern.from_mask)(np.ones((2, 3), bool)), ValueError, "size=6"),
        (lambda: SparsePattern.from_blocks([[1]], 4, shape=(5, 4)), ValueError, "shape must end"),
        (lambda: SparsePattern.from_blocks([[1]], 2**16), ValueError, "at most 2"),
        (lambda: SparsePattern.from_sparse(np.eye(2)), TypeError, "matrix must be"),
        (
            lambda: SparsePattern.window(4, 1, 1, global_tokens=[4]),
            ValueError,
            "global_tokens must",
        ),
        (lambda: SparsePattern.window(2**20, 2**12, 0), ValueError, "at most 2"),
        (
            lambda: SparsePattern.window(3, 1, 1) | SparsePattern.window(4, 1, 1),
            ValueError,
            "one shape",
        ),
    ],
)
def test_bad_input(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_vmap_builds_the_same_pattern_as_leading_axes():
    indptr, indices = jnp.array([[0, 1, 3], [0, 0, 2]]), jnp.array([[1, 1, 0], [0, 1, 0]])
    mapped = jax.vmap(lambda *csr: SparsePattern.from_csr(*csr, (2, 2)))(indptr, indices)
    direct = SparsePattern.from_csr(indptr, indices, (2, 2))
    assert jax.tree.all(jax.tree.map(np.array_equal, mapped, direct))
    assert {leaf.shape[:2] for leaf in jax.tree.leaves(direct.reshape(1, -1))} == {(1, 2)}
    with pytest.raises(ValueError, match="cannot reshape"):
        SparsePattern.window(2, 1, 1).reshape(-1, -1)


def test_a_constant_pattern_is_planned_when_tracing():
    matrix = sparse.BCSR.fromdense(jnp.eye(3))

    def build():
        csr = SparsePattern.from_csr([0, 2, 2, 2], [1, 0], (3, 3))
        mask = SparsePattern.from_mask(np.tri(3, dtype=bool))
        return csr | mask | SparsePattern.window(3, 0, 1) | SparsePattern.from_sparse(matrix)

    assert "sort" not in jax.jit(build).lower().as_text()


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
    assert spoilt_rows(traced_from_csr(indptr, [0, 1, 2, 3], (4, 4))) == spoilt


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
