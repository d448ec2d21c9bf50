import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from tests import references
from tests.support import FLOATS, TF32_EPS, assert_close, implementations, normal

every = implementations("rank_attention")


def draw(rng, items, features, outputs, max_rank, batch=(), dtype=np.float32):
    """x, a table with absent and repeated ranks in any slot, the kernel, and a cotangent."""
    table = rng.integers(-1, max_rank + 1, (*batch, items, 2 * max_rank + 1))
    rows = rng.integers(0, max(items, 1), (*batch, items, max_rank))
    table[..., 2::2] = np.where(table[..., 1::2] > 0, rows, -7)
    x, d_out = (normal(rng, (*batch, items, n), dtype) for n in (features, outputs))
    return x, table, normal(rng, (max_rank, max_rank, features, outputs), dtype), d_out


def run(x, table, kernel, d_out, **options):
    out, pull = jax.vjp(lambda x, kernel: jp.rank_attention(x, table, kernel, **options), x, kernel)
    return out, *pull(d_out)


@every
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("sizes", [(150, 10, 15, 3), (700, 72, 65, 2), (60, 4, 8, 16)])
def test_output_and_gradients(rng, dtype, sizes, implementation):
    arrays = draw(rng, *sizes, dtype=dtype)
    found = run(*arrays, precision="highest", implementation=implementation)
    for actual, expected in zip(found, references.rank_attention(*arrays), strict=True):
        assert actual.dtype == dtype
        assert_close(actual, expected, roundings=3 if np.dtype(dtype).itemsize == 2 else 16)


@every
def test_precision_follows_jax(rng, implementation):
    arrays = draw(rng, 3000, 32, 16, 3)
    expected = references.rank_attention(*arrays)
    for actual, exact in zip(run(*arrays, implementation=implementation), expected, strict=True):
        assert_close(actual, exact, roundings=2, eps=TF32_EPS)
    with jax.default_matmul_precision("highest"):
        assert_close(run(*arrays, implementation=implementation)[0], expected[0])


@every
def test_a_batch_shares_the_kernel(rng, implementation):
    x, table, kernel, d_out = draw(rng, 50, 6, 5, 3, batch=(7,))
    found = run(x, table, kernel, d_out, precision="highest", implementation=implementation)
    each = [references.rank_attention(x[b], table[b], kernel, d_out[b]) for b in range(7)]
    out, d_x, d_kernel = (np.stack(parts) for parts in zip(*each, strict=True))
    for actual, expected in zip(found, (out, d_x, d_kernel.sum(0)), strict=True):
        assert_close(actual, expected)


@every
@pytest.mark.parametrize("sizes", [(0, 3, 4, 2), (5, 0, 4, 2), (5, 3, 0, 2)])
def test_empty_sizes(rng, sizes, implementation):
    arrays = draw(rng, *sizes)
    found = run(*arrays, implementation=implementation)
    jax.tree.map(np.testing.assert_array_equal, found, references.rank_attention(*arrays))


@every
def test_a_bad_table_on_the_device_gives_nan(implementation):
    table = [[1, 1, 0, 0, 99], [3, 1, 0, 0, 0], [1, 3, 0, 0, 0], [1, 1, 6, 0, 0], [2, 1, 0, 2, -1]]
    table = jnp.array([*table, [9, 0, 0, -1, 0]])
    x = np.float32([[1], [np.nan], [0], [0], [0], [0]])
    out = jp.rank_attention(x, table, np.full((2, 2, 1, 1), 2.0), implementation=implementation)
    np.testing.assert_array_equal(out[:, 0], [2, np.nan, np.nan, np.nan, np.nan, 0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.zeros(2)}, ValueError, "x must have shape"),
        (
            {"kernel": np.zeros((1, 1, 4, 4))},
            ValueError,
            r"kernel must have shape \[R, R, 3, out\]",
        ),
        ({"kernel": np.zeros((1, 1, 3, 4), np.float16)}, TypeError, "one dtype"),
        ({"rank_offset": [[1, 1, 0]]}, ValueError, r"rank_offset must have shape \[\.\.\., 2, 3\]"),
        ({"rank_offset": np.ones((2, 3))}, TypeError, "rank_offset must hold integers"),
        ({"rank_offset": [[1, 1, 0], [1, 2, 0]]}, ValueError, r"ranks up to 1.*item \[1\]"),
        ({"rank_offset": [[1, 1, 2], [1, 1, 0]]}, ValueError, r"rows in 0\.\.1.*item \[0\]"),
    ],
)
def test_bad_input(change, error, message):
    arguments = {
        "x": np.zeros((2, 3)),
        "rank_offset": [[1, 1, 0]] * 2,
        "kernel": np.zeros((1, 1, 3, 4)),
    }
    with pytest.raises(error, match=message):
        jp.rank_attention(**arguments | change)
