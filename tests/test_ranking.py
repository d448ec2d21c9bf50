import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from tests import references
from tests.subjects import example
from tests.support import (
    FLOATS,
    TF32_EPS,
    assert_close,
    assert_same_bits,
    assert_trees_close,
    implementations,
    normal,
)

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
@pytest.mark.parametrize(
    "sizes",
    [(150, 10, 15, 3), (700, 72, 65, 2), (60, 4, 8, 16), (40, 7, 6, 35), (300, 136, 200, 1)],
)
def test_output_and_gradients(rng, dtype, sizes, implementation):
    arrays = draw(rng, *sizes, dtype=dtype)
    found = run(*arrays, precision="highest", implementation=implementation)
    for actual, expected in zip(found, references.rank_attention(*arrays), strict=True):
        assert actual.dtype == dtype
        assert_close(actual, expected, roundings=3 if np.dtype(dtype).itemsize == 2 else 16)


@every
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
@pytest.mark.parametrize(("features", "max_rank"), [(1, 9), (8, 19), (16, 15), (22, 5), (32, 3)])
def test_narrow_features(rng, dtype, features, max_rank, implementation):
    """The kernel takes several ranks in one step."""
    x, table, kernel, d_out = draw(rng, 900, features, 70, max_rank, dtype=dtype)
    found = jp.rank_attention(x, table, kernel, implementation=implementation)
    expected = references.rank_attention(x, table, kernel, d_out)[0]
    assert_close(found, expected, roundings=3, eps=max(float(jnp.finfo(dtype).eps), TF32_EPS))


@every
@pytest.mark.parametrize(
    ("sizes", "dtype", "precision"),
    [
        ((6000, 136, 248, 3), jnp.bfloat16, None),
        ((6000, 131, 250, 3), np.float16, None),
        ((6000, 132, 244, 3), jnp.bfloat16, None),
        ((9000, 250, 131, 2), np.float32, None),
        ((9000, 131, 250, 2), np.float32, None),
        ((9000, 128, 256, 2), np.float32, "highest"),
        ((5000, 9, 24, 17), np.float64, None),
        ((140_000, 4, 3, 4), np.float32, None),
    ],
)
@pytest.mark.parametrize("is_skewed", [False, True])
def test_many_items(rng, sizes, dtype, precision, is_skewed, implementation):
    """Kernels sort so many by rank, and take large tiles for the wide ones."""
    x, table, kernel, d_out = draw(rng, *sizes, dtype=dtype)
    if is_skewed:  # nearly all have the last rank, and none has the first
        table[:, 0] = np.where(
            (rng.random(len(x)) < 0.95) | (table[:, 0] == 1), sizes[3], table[:, 0]
        )
    found = run(x, table, kernel, d_out, precision=precision, implementation=implementation)
    eps = TF32_EPS if dtype == np.float32 and not precision else None
    for actual, expected in zip(
        found, references.rank_attention(x, table, kernel, d_out), strict=True
    ):
        assert_close(actual, expected, roundings=3 if eps or x.itemsize == 2 else 32, eps=eps)


@every
@pytest.mark.parametrize(
    ("batch", "items", "max_rank"), [((), 1024, 31), ((), 700, 32), ((), 2049, 6), ((37,), 45, 9)]
)
@pytest.mark.parametrize("is_skewed", [False, True])
def test_short_lists_with_many_ranks(rng, batch, items, max_rank, is_skewed, implementation):
    """A block of the kernel picks the items of one rank from a window, across examples too."""
    x, table, kernel, d_out = draw(rng, items, 40, 24, max_rank, batch)
    if is_skewed:
        table[..., 0] = np.where(rng.random(table.shape[:-1]) < 0.9, max_rank, table[..., 0])
    out, d_x, _ = run(x, table, kernel, d_out, precision="highest", implementation=implementation)
    for place in np.ndindex(batch):
        expected = references.rank_attention(x[place], table[place], kernel, d_out[place])
        assert_close(out[place], expected[0], roundings=32)
        assert_close(d_x[place], expected[1], roundings=32)


def shuffled_pages(rng, items, max_rank):
    """A table in which items see each other both ways, and some have no rank."""
    places = rng.permutation(2 * items)[:items]
    pages, ranks = np.divmod(places, max_rank + 1)
    return np.array(jp.rank_offsets(pages, ranks, max_rank=max_rank))


@every
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((9000, 136, 200, 3), jnp.bfloat16),
        ((9000, 33, 70, 5), np.float32),
        ((6000, 5, 3, 18), np.float64),
    ],
)
def test_mutual_tables_and_those_that_nearly_are(rng, sizes, dtype, implementation):
    """Kernels gather the gradient for x only if every pair of an example is returned."""
    x, _, kernel, d_out = draw(rng, *sizes, dtype=dtype)
    mutual = shuffled_pages(rng, len(x), len(kernel))
    item = np.flatnonzero((mutual[:, 0] == 1) & (mutual[:, 3] == 2))[-1]
    stranger = np.flatnonzero(mutual[:, 0] == 2)[0]
    tables = np.stack([mutual] * 6)
    tables[1, item, 3] = 0  # not returned
    tables[2, item, 4] = stranger
    tables[3, item, 0] = 3  # seen under another rank than its own
    tables[4, item, 0] = 0
    tables[5, item, 1:3] = mutual[item, 3:5]  # twice, and in another slot
    options = {"precision": "highest", "implementation": implementation}
    step = jax.jit(functools.partial(run, **options))
    together = jax.vmap(step, (None, 0, None, None))(x, tables, kernel, d_out)
    for number, table in enumerate(tables):
        expected = references.rank_attention(x, table, kernel, d_out)
        for found in step(x, table, kernel, d_out), example(together, number):
            for actual, exact in zip(found, expected, strict=True):
                assert_close(actual, exact, roundings=2 if x.itemsize == 2 else 32)


@every
@pytest.mark.parametrize("argument", [0, 1])
def test_one_gradient_alone(rng, argument, implementation):
    x, table, kernel, d_out = draw(rng, 9000, 20, 12, 3, dtype=np.float16)
    loss = lambda x, kernel: (
        jp.rank_attention(x, table, kernel, implementation=implementation) * d_out
    ).sum()
    expected = references.rank_attention(x, table, kernel, d_out)[1 + argument]
    assert_close(jax.grad(loss, argument)(x, kernel), expected, roundings=3)


@every
def test_precision_follows_jax(rng, implementation):
    arrays = draw(rng, 3000, 32, 16, 3)
    expected = references.rank_attention(*arrays)
    for actual, exact in zip(run(*arrays, implementation=implementation), expected, strict=True):
        assert_close(actual, exact, roundings=2, eps=TF32_EPS)
    with jax.default_matmul_precision("highest"):
        assert_close(run(*arrays, implementation=implementation)[0], expected[0])


@every
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_the_gradient_of_an_item_that_all_see_is_summed_in_float32(dtype, implementation):
    x, table = np.ones((4096, 1), dtype), np.tile([1, 1, 0], (4096, 1))
    kernel = np.ones((1, 1, 1, 1), dtype)
    assert run(x, table, kernel, x, implementation=implementation)[1][0, 0] == 4096
    options = {"max_rank": 1, "implementation": implementation}
    gather = lambda x: jp.paddle.rank_attention(x, table, x[:1], **options).input_help
    assert jax.vjp(gather, x)[1](x)[0][0, 0] == 4096


def test_the_portable_sum_of_a_repeated_rank_does_not_overflow():
    x, kernel = np.full((2, 1), 2**15, np.float16), np.full((2, 2, 1, 1), 0.25, np.float16)
    found = jp.rank_attention(x, [[1, 1, 0, 1, 1]] * 2, kernel, implementation="xla")
    assert found.tolist() == [[2**14]] * 2


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (("default", "highest"), "highest"),
        ((jax.lax.Precision.HIGH, None), "high"),
        ("F32_F32_F32", "highest"),
        (jax.lax.DotAlgorithmPreset.TF32_TF32_F32_X3, "highest"),
        (jax.lax.DotAlgorithmPreset.DEFAULT, "default"),
    ],
)
def test_precision_takes_every_form_that_matmul_does(rng, given, meant):
    arrays = draw(rng, 3, 2, 2, 1)[:3]
    programs = [
        str(jax.make_jaxpr(functools.partial(jp.rank_attention, precision=precision))(*arrays))
        for precision in (given, meant, "default" if meant != "default" else "high")
    ]
    assert programs[0] == programs[1] != programs[2]


@every
@pytest.mark.parametrize(("batch", "items"), [(7, 50), (3, 9000), (900, 23)])
def test_a_batch_shares_the_kernel(rng, batch, items, implementation):
    x, table, kernel, d_out = draw(rng, items, 6, 5, 5, batch=(batch,))
    options = {"precision": "highest", "implementation": implementation}
    each = [references.rank_attention(x[b], table[b], kernel, d_out[b]) for b in range(batch)]
    out, d_x, d_kernel = (np.stack(parts) for parts in zip(*each, strict=True))
    assert_trees_close(run(x, table, kernel, d_out, **options), (out, d_x, d_kernel.sum(0)))
    per_example = jax.vmap(functools.partial(run, **options), (0, 0, None, 0))
    assert_trees_close(per_example(x, table, kernel, d_out), (out, d_x, d_kernel))


@every
def test_items_that_nobody_sees_may_hold_nan(rng, implementation):
    x, table, kernel, d_out = draw(rng, 20_000, 12, 8, 5)
    table[:, 2::2] = table[:, 2::2] // 2 * 2
    table[1::2, 0] = 0
    expected = references.rank_attention(x, table, kernel, d_out)
    x[1::2], d_out[1::2] = np.nan, np.nan
    found = run(x, table, kernel, d_out, precision="highest", implementation=implementation)
    assert_trees_close(found, expected)


@pytest.mark.gpu
def test_all_but_the_gradient_for_x_repeats_bit_for_bit(rng):
    arrays = [jnp.asarray(a) for a in draw(rng, 30_000, 64, 48, 3)]
    first, *others = (run(*arrays, implementation="native")[::2] for _ in range(5))
    for other in others:
        jax.tree.map(assert_same_bits, other, first)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
@pytest.mark.parametrize("sizes", [(16384, 512, 256, 3), (100, 64, 64, 16), (10**6, 10, 15, 3)])
def test_temporaries_stay_within_twice_x_and_the_output(sizes, dtype):
    items, features, outputs, max_rank = sizes
    x, d_out = (jax.ShapeDtypeStruct((4, items, n), dtype) for n in (features, outputs))
    table = jax.ShapeDtypeStruct((4, items, 2 * max_rank + 1), np.int32)
    kernel = jax.ShapeDtypeStruct((max_rank, max_rank, features, outputs), dtype)
    mapped = jax.vmap(functools.partial(jp.rank_attention, implementation="native"), (0, 0, None))

    def step(x, table, kernel, d_out):
        out, pull = jax.vjp(lambda x, kernel: mapped(x, table, kernel), x, kernel)
        return out, pull(d_out)

    memory = jax.jit(step).lower(x, table, kernel, d_out).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 2 * (x.size + d_out.size) * x.dtype.itemsize + 4096


@pytest.mark.gpu
@pytest.mark.huge
def test_more_elements_than_int32_counts():
    items, width = 2**22 + 3, 512
    rows = jnp.arange(items)
    table = jnp.stack([jnp.ones_like(rows), jnp.ones_like(rows), rows[::-1]], 1)

    @jax.jit
    def reverses(table):
        x = jax.lax.broadcasted_iota(np.int32, (items, width), 0) % 251
        x, kernel = x.astype(jnp.bfloat16), jnp.eye(width, dtype=jnp.bfloat16)[None, None]
        out, d_x, _ = run(x, table, kernel, x, implementation="native")
        return jnp.array_equal(out, x[::-1]) & jnp.array_equal(d_x, x[::-1])

    assert reverses(table)


@every
@pytest.mark.parametrize("sizes", [(0, 3, 4, 2), (5, 0, 4, 2), (5, 3, 0, 2)])
def test_empty_sizes(rng, sizes, implementation):
    arrays = draw(rng, *sizes)
    found = run(*arrays, implementation=implementation)
    jax.tree.map(np.testing.assert_array_equal, found, references.rank_attention(*arrays))


@every
@pytest.mark.parametrize("copies", [1, 9000])
def test_a_bad_table_on_the_device_gives_nan(copies, implementation):
    table = [
        [1, 1, 0, 0, 99],
        [3, 1, 0, 0, 0],
        [1, 3, 0, 0, 0],
        [1, 1, 6 * copies, 0, 0],
        [2, 1, 0, 2, -1],
    ]
    table = jnp.array([*table, [9, 0, 0, -1, 0]] * copies)
    x = np.float32([[1], [np.nan], [0], [0], [0], [0]] * copies)
    out = jp.rank_attention(x, table, np.full((2, 2, 1, 1), 2.0), implementation=implementation)
    np.testing.assert_array_equal(out[:, 0], [2, np.nan, np.nan, np.nan, np.nan, 0] * copies)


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


def table_of(page_ids, ranks, max_rank):
    winners = {key: item for item, key in enumerate(zip(page_ids, ranks, strict=True))}
    table = np.full((len(ranks), 2 * max_rank + 1), -1, np.int32)
    for row, page, own in zip(table, page_ids, ranks, strict=True):
        for rank in range(1, max_rank + 1):
            if 1 <= own <= max_rank and (page, rank) in winners:
                row[0], row[2 * rank - 1], row[2 * rank] = own, rank, winners[page, rank]
    return table


@every
@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64])
@pytest.mark.parametrize(
    ("items", "pages", "max_rank"),
    [
        (0, 1, 2),
        (1, 1, 1),
        (9, 1, 0),
        (5, 1, 3),
        (97, 30, 4),
        (9, 999, 16),
        (1500, 700, 5),
        (3, 2, 600),
    ],
)
def test_rank_offsets(rng, items, pages, max_rank, dtype, implementation):
    limits = np.iinfo(dtype)
    names = rng.integers(limits.min, limits.max, pages, dtype, endpoint=True)
    page_ids, ranks = rng.choice(names, (2, items)), rng.integers(-1, max_rank + 3, (2, items))
    expected = np.stack([table_of(*both, max_rank) for both in zip(page_ids, ranks, strict=True)])
    build = functools.partial(jp.rank_offsets, max_rank=max_rank, implementation=implementation)
    assert_same_bits(build(page_ids, ranks), expected)
    assert_same_bits(jax.jit(jax.vmap(build, (0, None)))(page_ids, ranks[1])[1], expected[1])


@pytest.mark.parametrize("dtype", [np.int64])
def test_wide_page_ids_and_ranks_do_not_wrap_round(dtype):
    table = jp.rank_offsets([1, 1 + 2**32, 1], [1, 1, 1 + 2**32], max_rank=1)
    assert table.tolist() == [[1, 1, 0], [1, 1, 1], [-1, -1, -1]]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"page_ids": [0.0, 1.0]}, TypeError, "page_ids must hold integers"),
        ({"page_ids": [0, 2**40]}, ValueError, "page_ids must lie in"),
        ({"page_ids": 0}, ValueError, "page_ids must have shape"),
        ({"ranks": [1]}, ValueError, r"ranks must have shape \[\.\.\., 2\]"),
        ({"max_rank": -1}, ValueError, "max_rank must lie in"),
    ],
)
def test_bad_input_to_rank_offsets(change, error, message):
    with pytest.raises(error, match=message):
        jp.rank_offsets(**{"page_ids": [0, 0], "ranks": [1, 2], "max_rank": 2} | change)
