import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from jax_prune._ops.select import kthvalue_op, top_k_op
from jax_prune.selection import select
from tests import references
from tests.rows import hard_rows, random_row
from tests.support import FLOATS, assert_same_bits, implementations, normal, wide

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
ONE_OF_EACH_WIDTH = [np.int8, jnp.bfloat16, np.float32, np.float64]
# Both sides of each switch between kernels, and of each change in lanes or threads.
LENGTHS = [1, 2, 12, 13, 16, 17, 24, 25, 32, 33, 64, 65, 127, 128, 253, 256, 257, 509, 512, 513]
LENGTHS += [767, 768, 1021, 1024, 1025, 4096]
LENGTHS += [4097, 9217, 16384, 16385, 32768, 32769, 70001, 2**19, 2**19 + 1]
every = implementations("kthvalue")


def invalid_marker(dtype):
    return np.asarray(jnp.take(jnp.zeros(1, dtype), 1, mode="fill"))


def check_kthvalue(x, k, axis=-1, largest=False, where=None, **options):
    order = references.padded_order(x, axis, largest, where)
    ranks = np.broadcast_to(k, order.shape[:-1])[..., None]
    indices = np.take_along_axis(
        order, np.where((ranks < 1) | (ranks > x.shape[axis]), -1, ranks - 1), -1
    )
    indices = np.moveaxis(indices, -1, axis)
    found = jp.kthvalue(x, k, axis, largest=largest, where=where, keepdims=True, **options)
    assert_same_bits(found.indices, indices)
    assert_same_bits(found.values, references.values_at(x, indices, axis, invalid_marker(x.dtype)))


def check_top_k(x, k, axis=-1, largest=True, where=None, order="value", **options):
    indices = references.padded_order(x, axis, largest, where)[..., :k]
    indices = np.moveaxis(np.sort(indices) if order == "index" else indices, -1, axis)
    if x.dtype.kind in "iu":
        filler = np.iinfo(x.dtype).min if largest else np.iinfo(x.dtype).max
    else:
        filler = -np.inf if largest else np.inf
    found = jp.top_k(x, k, axis, largest=largest, where=where, order=order, **options)
    assert_same_bits(found.indices, indices)
    assert_same_bits(found.values, references.values_at(x, indices, axis, filler))


@every
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@pytest.mark.parametrize(("length", "copies"), [(45, 1), (300, 1), (200, 20), (1500, 1)])
def test_every_dtype(rng, dtype, length, copies, implementation):
    x = np.tile(hard_rows(rng, length, dtype), (copies, 1))
    for largest in (False, True):
        for _ in range(3):
            ranks = rng.integers(1, length + 1, len(x))
            check_kthvalue(x, ranks, largest=largest, implementation=implementation)
        check_top_k(x, 40, largest=largest, implementation=implementation)


@every
@pytest.mark.parametrize(
    ("length", "rows"),
    [(n, 11) for n in LENGTHS] + [(n, 66_000 // n + 1) for n in LENGTHS if 2 <= n <= 513],
)
def test_every_length(length, rows, implementation):
    rng = np.random.default_rng(length)
    x = np.resize(hard_rows(rng, length, np.float32), (rows, length))
    for ranks in ([1], [length], [(length + 1) // 2], rng.integers(1, length + 1, len(x))):
        check_kthvalue(x, np.broadcast_to(ranks, len(x)), implementation=implementation)
    check_kthvalue(x, min(length, 5), largest=True, implementation=implementation)
    check_top_k(x, min(length, 8), implementation=implementation)
    check_top_k(x, (length + 2) // 3, order="index", implementation=implementation)


@every
@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH)
@pytest.mark.parametrize("length", [5, 12, 13])
def test_where_in_tiny_rows(rng, dtype, length, implementation):
    x = np.tile(hard_rows(rng, length, dtype), (7, 1))
    options = {"where": rng.random(x.shape) < rng.random((len(x), 1))}
    options["implementation"] = implementation
    for largest in (False, True):
        check_kthvalue(x, rng.integers(1, length + 1, len(x)), largest=largest, **options)
        check_top_k(x, 4, largest=largest, **options)


@every
@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_a_bit_that_only_one_element_has(rng, dtype, implementation):
    """The blocks that share a row report at the same time which bits they have seen."""
    x, bits = np.zeros((8, 200_000), dtype), 8 * np.dtype(dtype).itemsize
    for _ in range(4):
        x[:] = 0
        for row in x:
            row[rng.choice(len(row), 8, replace=False)] = dtype(1) << rng.choice(
                bits - 12, 8, replace=False
            ).astype(dtype)
        check_kthvalue(x, np.arange(1, 9), largest=True, implementation=implementation)


@every
@pytest.mark.parametrize(
    ("length", "k", "dtype"),
    [(200, k, np.float32) for k in (0, 1, 9, 64, 65, 200)]
    + [(24, k, dtype) for k in (7, 24) for dtype in ONE_OF_EACH_WIDTH]
    + [(250, k, np.float32) for k in (1, 100, 250)]
    + [(n, n // 2, dtype) for n in (1000, 2048) for dtype in ONE_OF_EACH_WIDTH]
    + [(3000, k, jnp.bfloat16) for k in (85, 86, 128, 129, 256, 257, 3000)]
    + [(20000, k, np.float32) for k in (8192, 8193, 9217, 20000)]
    + [(9000, 4096, np.float64), (9000, 4097, np.float64), (40000, 19000, np.int8)]
    + [(140000, k, np.float32) for k in (32, 33, 64, 65, 128, 129, 2048, 9000)]
    + [(600000, k, np.float32) for k in (100, 700, 9000)]
    + [(70000, 40, dtype) for dtype in (np.uint8, np.float16, np.int32, np.uint64)],
)
def test_every_k(rng, length, k, dtype, implementation):
    x = np.tile(hard_rows(rng, length, dtype), (20 if length == 200 else 1, 1))
    check_top_k(x, k, implementation=implementation)
    where = rng.random(x.shape) < rng.random((len(x), 1)) ** 2
    check_top_k(x, k, largest=False, where=where, order="index", implementation=implementation)


@every
@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH)
@pytest.mark.parametrize(
    ("rows", "length", "k"),
    [(11, n, k) for n, k in [(1, 1), (128, 8), (128, 9), (129, 2), (4096, 2), (4097, 1), (65, 32)]]
    + [(11, n, k) for n, k in [(1000, 100), (2048, 3), (2049, 128), (16384, 64), (16385, 1)]]
    + [(700, 777, 12), (700, 120, 100), (11, 300_001, 1), (1, 5120, 4000), (2, 2000, 900)]
    + [(300, 1001, 1), (9000, 33, 1), (11, 32768, 1), (11, 32769, 1)],
)
def test_the_first_ranks_of_small_inputs(rng, rows, length, k, dtype, implementation):
    x = np.resize(hard_rows(rng, length, dtype), (rows, length))
    where = rng.random(x.shape) < np.linspace(0, 1, rows)[:, None] ** 4
    check_top_k(x, k, implementation=implementation)
    check_top_k(x.T, k, 0, largest=False, where=where.T, implementation=implementation)
    check_kthvalue(x, k, where=where, implementation=implementation)


@every
@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH)
@pytest.mark.parametrize(
    ("rows", "length"),
    [
        (11, 257),
        (11, 4096),
        (11, 4097),
        (11, 8192),
        (11, 8193),
        (300, 1999),
        (2049, 300),
        (11, 3),
        (700, 64),
    ],
)
def test_any_rank_and_the_next(rng, rows, length, dtype, implementation):
    """Up to a size of the input, a block holds each long row, and short ones are sorted."""
    x = np.resize(hard_rows(rng, length, dtype), (rows, length))
    where = rng.random(x.shape) < np.linspace(1, 0, rows)[:, None] ** 2
    counts = where.sum(1)
    ranks = np.where(np.arange(rows) % 3, rng.integers(0, counts + 2), counts).astype(np.int32)
    order = references.padded_order(x, 1, where=where)
    expected = np.take_along_axis(order, np.minimum(ranks[:, None] + [-1, 0], length), 1)
    has_nan = (np.isnan(wide(x)) & where).any(1)
    expected[(ranks == 0) | has_nan] = length
    options = {"k": 0, "largest": False, "with_next": True}
    found, _ = select(kthvalue_op, x, where, ranks, 1, implementation, **options)
    assert_same_bits(found.indices, expected)
    check_kthvalue(x.T, jnp.asarray(ranks), 0, largest=True, implementation=implementation)


@every
@pytest.mark.parametrize(("length", "threads"), [(1024, 256), (8192, 512), (16384, 1024)])
def test_the_best_elements_may_all_fall_to_a_few_threads(length, threads, implementation):
    """The kernel that holds a row deals it out with these shifts."""
    item, place = np.divmod(np.arange(length), threads)
    x = ((place - (item * 0x9E3779B9 % 2**32 >> 23)) % threads).astype(np.float32)
    check_top_k(x, 100, largest=False, implementation=implementation)


@every
@pytest.mark.parametrize("length", [0, 9, 300])
def test_batch_axes_that_broadcast_in_turn(rng, length, implementation):
    x, where = normal(rng, (2, 3, 2, 3, length)), rng.random((2, 1, 2, 1, length)) < 0.7
    check_top_k(x, min(length, 2), where=where, implementation=implementation)
    check_kthvalue(x, jnp.ones((3, 1, 3), np.int32), where=where, implementation=implementation)


@every
@pytest.mark.parametrize("order", ["value", "index"])
@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [
        ((77, 30001, 1), 30001, np.int8),
        ((2, 70001, 11), 61003, np.float16),
        ((22, 20000, 3), 13825, np.float64),
        ((1, 1_300_003, 1), 1_200_001, np.float32),
    ],
)
def test_more_winners_than_scratch_holds(rng, shape, k, dtype, order, implementation):
    outer, length, inner = shape
    x = np.resize(hard_rows(rng, length, dtype), (outer, inner, length)).swapaxes(1, 2)
    where = rng.random(shape) < np.linspace(0.9, 0, outer * inner).reshape(outer, 1, inner)
    check_top_k(x, k, 1, order=order, implementation=implementation)
    check_top_k(x, k, 1, largest=False, where=where, order=order, implementation=implementation)


@pytest.mark.skipif(sys.platform != "linux", reason="CUDA kernels are built on Linux")
@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH)
@pytest.mark.parametrize("shape", [(1, 2**31 - 1), (1, 2**26), (256, 600_000), (8192, 9000)])
@pytest.mark.parametrize("share", [0.05, 0.3, 1])
def test_many_winners_take_a_quarter_of_the_input_as_scratch(shape, dtype, share):
    x = jax.ShapeDtypeStruct(shape, dtype)
    k = max(int(share * shape[1]), 8193)
    traced = jax.jit(lambda x: jp.top_k(x, k, implementation="native")).trace(x)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    (scratch,) = re.findall(rf"tensor<{shape[0]}x(\d+)xui8>\)", text)
    assert int(scratch) <= shape[1] * x.dtype.itemsize / 4


@every
@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH)
@pytest.mark.parametrize("length", [37, 77, 700, 1100, 40001, 530_001])
def test_columns_and_masks(rng, dtype, length, implementation):
    x = np.tile(hard_rows(rng, length, dtype), (80 if length == 77 else 1, 1))
    where = rng.random(x.shape) < np.linspace(0, 1, len(x))[:, None]
    ranks = rng.integers(1, length // 2, len(x))
    check_kthvalue(x, ranks, where=where, implementation=implementation)
    check_kthvalue(x.T, ranks, 0, where=where.T, implementation=implementation)
    check_top_k(
        x, 20, where=where & (np.arange(length) > length // 3), implementation=implementation
    )
    check_top_k(x.T, 20, 0, where=where[5][:, None], implementation=implementation)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("length", "dtype"),
    [(n, dtype) for n in (4097, 2**17 + 1) for dtype in ONE_OF_EACH_WIDTH]
    + [(2**18 + 1, np.float16), (2**19 + 1, np.float32), (2**19 + 1, np.uint8)],
)
def test_the_first_ranks_of_long_columns(rng, length, dtype):
    """Each length has its size of segments. Only the shortest needs copies to be no small input."""
    outer, inner = (3, 231) if length == 4097 else (2, 11)
    x = np.resize(hard_rows(rng, length, dtype), (outer, inner, length)).swapaxes(1, 2)
    where = rng.random(x.shape) < np.linspace(0, 1, outer * inner).reshape(outer, 1, inner) ** 4
    check_top_k(x, 16, 1, where=where, order="index", implementation="native")
    check_kthvalue(x, 1, 1, largest=True, implementation="native")
    check_kthvalue(x, 1, 1, where=where, implementation="native")


@pytest.mark.gpu
@pytest.mark.parametrize("k", [1, 11])
def test_the_first_ranks_of_many_columns(k):
    """A thread then reduces several tiles, or screens several segments."""
    x = jax.random.normal(jax.random.key(0), (2, 13001, 1301), jnp.bfloat16)
    where = jnp.arange(13001)[:, None] > jnp.arange(1301)[None] * 11
    found, expected = (jp.top_k(x, k, 1, where=where, implementation=i) for i in ("native", "xla"))
    jax.tree.map(assert_same_bits, found, expected)


@every
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float16, np.uint32, np.int64])
def test_brackets_at_the_ends_of_the_keys(rng, dtype, implementation):
    x = hard_rows(rng, 530_000, dtype)[[0, 6, 9, 10]]
    for fraction in (0.01, 0.1, 0.8, 0.9, 0.95, 0.99):
        ranks = np.full(len(x), int(fraction * x.shape[1]))
        check_kthvalue(x, ranks, implementation=implementation)
        if dtype == np.uint8:  # a GPU sifts these only as columns
            check_kthvalue(x.T, ranks, 0, implementation=implementation)


@every
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("length", [2**14, 2**14 + 1, 163_839])
def test_long_rows_of_bytes(rng, dtype, length, implementation):
    x = hard_rows(rng, length, dtype)
    where = rng.random(x.shape) < np.linspace(0, 1, len(x))[:, None]
    drawn = rng.integers(1, length + 1, len(x))
    for ranks in (jnp.resize(jnp.array([0, 1, length, length + 1]), len(x)), drawn):
        check_kthvalue(x, ranks, implementation=implementation)
    check_kthvalue(x, drawn // 2 + 1, largest=True, where=where, implementation=implementation)
    for q in (0.5, 1 - 0.5 / length):
        expected = np.quantile(x.astype(np.float32), q, 1, method="midpoint")
        found = jp.quantile(x, q, 1, method="midpoint", implementation=implementation)
        np.testing.assert_array_equal(found, expected)


@every
@pytest.mark.parametrize("length", [2**24 - 15, 2**24 - 14])
def test_the_longest_row_of_bytes_with_histograms(rng, length, implementation):
    x = rng.integers(1, 256, length, np.uint8)
    x[-1] = 0
    assert jp.kthvalue(x, jnp.array(1), implementation=implementation).indices == length - 1


@every
@pytest.mark.parametrize("seed", range(24))
def test_random_problems(seed, implementation):
    rng = np.random.default_rng(seed)
    length = int(2 ** rng.uniform(0, 16.5))
    shape = rng.integers(1, 5, rng.integers(0, 3)).tolist()
    axis = int(rng.integers(len(shape) + 1))
    shape.insert(axis, length)
    dtype = [np.float16, jnp.bfloat16, np.float32, np.uint8, np.int16, np.int32][seed % 6]
    pool = hard_rows(rng, length, dtype)
    x = np.moveaxis(pool[rng.integers(len(pool), size=shape[:axis] + shape[axis + 1 :])], -1, axis)
    where = rng.random([size if rng.random() < 0.7 else 1 for size in shape]) < 0.8
    options = {
        "largest": bool(rng.integers(2)),
        "where": where if rng.random() < 0.5 else None,
        "implementation": implementation,
    }
    k = int(length ** rng.random())
    check_kthvalue(x, k, axis, **options)
    check_top_k(x, k, axis, order=["value", "index"][rng.integers(2)], **options)

    counts = rng.integers(-1, length + 2, shape[:axis] + shape[axis + 1 :])
    order = references.padded_order(x, axis, options["largest"], options["where"])
    expected = np.zeros(order.shape, bool)
    np.put_along_axis(expected, order, np.arange(length + 1) < counts[..., None], -1)
    mask = jp.top_k_mask(x, jnp.asarray(counts), axis, **options)
    assert_same_bits(mask, np.moveaxis(expected[..., :length], -1, axis))


@every
@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_one_row_that_is_sifted_twice(rng, dtype, implementation):
    x = random_row(rng, 2_500_001, dtype)
    check_kthvalue(x, len(x) // 2, implementation=implementation)
    x.sort()
    check_kthvalue(x, len(x) // 2, implementation=implementation)


@every
@pytest.mark.parametrize("margin", [0.0, 40.0], ids=["bracket_misses", "list_overflows"])
def test_an_unlucky_sample_changes_nothing(rng, margin, implementation):
    x = hard_rows(rng, 530_000, np.float32)
    order = references.padded_order(x, -1)
    options = {"batch_ndim": 1, "implementation": implementation, "largest": False}
    found = kthvalue_op(
        {"x": jnp.asarray(x)}, k=60_000, with_next=False, sample_margin=margin, **options
    )
    assert_same_bits(found["indices"], order[:, 59_999:60_000])
    found = top_k_op({"x": jnp.asarray(x)}, k=3000, by_index=False, sample_margin=margin, **options)
    assert_same_bits(found["indices"], order[:, :3000])


@every
@pytest.mark.parametrize("length", [0, 9, 90, 600, 3000, 40000, 530_000])
def test_a_traced_rank_out_of_range_gives_the_marker(rng, length, implementation):
    ranks = jnp.array([0, -1, length + 1, 2**31 - 1, -(2**31)] * (200 if length == 90 else 1))
    check_kthvalue(normal(rng, (len(ranks), length)), ranks, implementation=implementation)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_a_wide_rank_does_not_wrap_round(dtype):
    assert jp.kthvalue([3.0, 1.0], jnp.array(2**32 + 1, dtype)).indices == 2


@every
@pytest.mark.parametrize(
    ("rows", "length"),
    [(70, 17000), (300, 25000), (600, 513), (9000, 130), (50000, 25), (20000, 14)],
)
def test_many_rows(rng, rows, length, implementation):
    """Enough of them that the kernels choose for throughput."""
    x = np.resize(hard_rows(rng, length, np.float16), (rows, length))
    order = np.resize(references.padded_order(x[:11], -1), (rows, length + 1))
    for k in (7, length // 2):
        assert_same_bits(jp.kthvalue(x, k, implementation=implementation).indices, order[:, k - 1])
    assert_same_bits(
        jp.top_k(x, 12, largest=False, implementation=implementation).indices, order[:, :12]
    )


@every
def test_shapes(rng, implementation):
    x = normal(rng, (2, 3, 4))
    options = {"implementation": implementation}
    assert jp.kthvalue(x, 5, None, **options) == (np.sort(x, None)[4], np.argsort(x, None)[4])
    assert jp.kthvalue(x, 5, None, keepdims=True, **options).values.shape == (1, 1, 1)
    assert jp.kthvalue(np.float32(2), 1, **options) == (2, 0)
    several = jp.kthvalue(x, np.array([1, 3])[:, None, None], 1, **options)
    assert_same_bits(several.values, np.stack([x.min(1), x.max(1)]))
    assert jp.kthvalue(x[:0], 2, **options).values.shape == (0, 3)
    assert jp.top_k(x[..., :0], 0, **options).indices.shape == (2, 3, 0)
    assert jp.top_k_mask(np.ones((3, 5)), 7, None, **options).ravel().tolist() == [1] * 7 + [0] * 8
    assert not jp.top_k_mask(x, 0, **options).any()
    assert jp.top_k([3, 9, 4], 2, where=[1, 0, 2], **options).values.tolist() == [4, 3]


@every
def test_gradients_go_to_the_selected_positions(rng, implementation):
    x = normal(rng, (6, 5))
    where = np.arange(6)[:, None] < np.array([0, 1, 2, 6, 6])
    x[~where] = np.nan
    weights = normal(rng, (2, 5))
    top = lambda x: jp.top_k(x, 2, 0, where=where, implementation=implementation).values
    expected = np.zeros((7, 5), np.float32)
    np.put_along_axis(expected, references.padded_order(x, 0, True, where)[:, :2].T, weights, 0)
    assert_same_bits(jax.vjp(top, x)[1](weights)[0], expected[:6])


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize(
    "shape", [(1, 2**31 - 1), (3, 2**30 + 1), (2**26 + 1, 33), (2**21 + 1, 1025)]
)
def test_more_elements_than_int32_counts(shape):
    @jax.jit
    def make():
        column = jax.lax.broadcasted_iota(np.int32, shape, 1)
        x = (column % 100).astype(np.int8)
        return jnp.where(column == shape[1] - 2, np.int8(-5), x)

    x = make()
    assert np.all(np.asarray(jp.kthvalue(x, 1, implementation="native").indices) == shape[1] - 2)
    assert np.all(np.asarray(jp.top_k(x, 2, largest=False).indices) == [shape[1] - 2, 0])
    # After the -5 come the zeros at 0, 100, 200, ...
    zeros = (shape[1] - 3) // 100 + 1
    assert np.all(np.asarray(jp.kthvalue(x, zeros + 1).indices) == (zeros - 1) * 100)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jp.kthvalue(x, 0), ValueError, r"k must lie in 1\.\.4; got 0"),
        (lambda x: jp.kthvalue(x, [1, 2, 5]), ValueError, "k must lie.*got 5"),
        (lambda x: jp.kthvalue(x, 1.5), TypeError, "k must hold integers"),
        (lambda x: jp.kthvalue(x, [1, 2]), ValueError, "must broadcast"),
        (lambda x: jp.kthvalue(x, 1, 2), ValueError, "axis must lie"),
        (lambda x: jp.kthvalue(x > 0, 1), TypeError, "x must hold.*bool"),
        (lambda x: jp.kthvalue("abc", 1), TypeError, "x must be an array of numbers"),
        (lambda x: jp.kthvalue([[1], [2, 3]], 1), ValueError, "x must be rectangular"),
        (lambda x: jp.kthvalue(np.array([2**40]), 1), ValueError, "narrows it to int32"),
        (lambda x: jp.kthvalue(np.ma.array(x), 1), TypeError, "masked array"),
        (lambda x: jp.kthvalue(x, 1, where=x), TypeError, "where >= 0.*where != 0"),
        (lambda x: jp.kthvalue(x, 1, where=[1, 0]), ValueError, "where must broadcast"),
        (lambda x: jp.kthvalue(x, 1, implementation="cuda"), ValueError, "implementation must"),
        (lambda x: jp.top_k(x, 5), ValueError, r"k must lie in 0\.\.4"),
        (lambda x: jax.jit(jp.top_k)(x, 2), TypeError, "k sets a shape"),
        (lambda x: jp.top_k(x, 1, order="rank"), ValueError, "order must"),
        (lambda x: jp.top_k(x[0, 0], 1), ValueError, "0-d"),
        (lambda x: jp.top_k_mask(x, 5), ValueError, "k must lie"),
        (lambda x: jp.top_k_mask(x, [[1], [2]]), ValueError, "k must broadcast"),
        (lambda x: jp.top_k(np.broadcast_to(x[0, 0], 2**31), 1), ValueError, r"2\*\*31 - 1"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(np.zeros((3, 4), np.float32))
