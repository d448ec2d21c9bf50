import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from tests import references
from tests.support import assert_same_bits, implementations, normal

every = implementations("pack")


@every
@pytest.mark.parametrize("batch", [1, 7, 32])
@pytest.mark.parametrize("wrong", [None, -1, 901])
def test_a_few_long_sequences_with_empty_ones_between(rng, batch, wrong, implementation):
    """A tile of the kernels spans several of them. A wrong length spoils what it does in XLA."""
    lengths = rng.choice([0, 0, 1, 3, 450, 900], batch)
    lengths[batch // 2] = wrong or 700
    x = normal(rng, (batch, 900, 5))

    @functools.partial(jax.jit, static_argnums=2)
    def there_and_back(x, lengths, how):
        packed = jp.pack(x, lengths, size=batch * 800, implementation=how)
        return packed, jp.unpack(packed.tokens, lengths, 900, implementation=how)

    found = there_and_back(x, lengths, implementation)
    jax.tree.map(np.testing.assert_array_equal, found, there_and_back(x, lengths, "xla"))
    if not wrong:
        valid = np.arange(900) < lengths[:, None]
        np.testing.assert_array_equal(found[0].tokens[: valid.sum()], x[valid])
        np.testing.assert_array_equal(found[1], np.where(valid[..., None], x, 0))


@every
@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        (np.uint8, 257),
        (np.int8, 40_003),
        (np.float16, 129),
        (np.float16, 2573),
        (np.float32, 65),
        (np.float32, 130),
    ],
)
def test_wide_rows_that_begin_anywhere_in_a_vector(rng, dtype, width, implementation):
    """Only many such rows are stored in vectors. The tokens run out, which gives the marker."""
    batch = 1_200_000 // (3 * width) + 1
    mask = rng.random((batch, 3)) < 0.7
    tokens = rng.integers(1, 100, (mask.sum(), width)).astype(dtype)
    options = {"fill_value": 101, "implementation": implementation}
    found = jax.jit(lambda tokens, mask: jp.unpack(tokens, mask, **options))(tokens[:-2], mask)
    expected = np.full((batch, 3, width), 101, dtype)
    tokens[-2:] = np.asarray(jnp.take(jnp.zeros(1, dtype), 1, mode="fill"))
    expected[mask] = tokens
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(jp.pack(found, mask, **options).tokens, tokens)


either_form = pytest.mark.parametrize("form", ["lengths", "mask"])
BAD = -(2**31)


def draw_valid(rng, form, batch, seq):
    """`valid` and its mask. Masks have left padding and holes."""
    lengths = rng.integers(0, seq + 1, batch, np.int32)
    mask = np.arange(seq) < lengths[:, None]
    if form == "lengths":
        return lengths, mask
    mask = mask[:, ::-1] & (rng.random((batch, seq)) < 0.9)
    return mask, mask


def assert_packed(packed, expected):
    for found, wanted in zip(packed, expected, strict=True):
        assert_same_bits(found, wanted)


@every
@either_form
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((0, 3, 4), np.float32),
        ((3, 0, 4), np.float32),
        ((3, 4, 0), np.float32),
        ((1, 5000), np.int32),
        ((7, 13, 3), np.float16),
        ((3, 5, 2, 1250), np.float64),
        ((100, 19, 5), np.float32),
        ((300, 21, 7), np.bool_),
        ((2048, 16, 2), np.complex64),
        ((2500, 15, 8), jnp.bfloat16),
        ((100_000, 3), np.int8),
    ],
)
def test_there_and_back(rng, form, shape, dtype, implementation):
    x = (9 * normal(rng, shape)).astype(dtype)
    valid, mask = draw_valid(rng, form, *shape[:2])
    packed = jp.pack(x, valid, implementation=implementation)
    assert_packed(packed, references.pack(x, mask, mask.sum()))
    padded = jp.unpack(packed.tokens, valid, shape[1], implementation=implementation)
    assert_same_bits(padded, references.unpack(x[mask], mask))


@every
@either_form
@pytest.mark.parametrize(("batch", "size"), [(6, 0), (6, 11), (6, 99), (4000, 9001), (4000, 30000)])
def test_a_static_size_fills_or_shows_the_overflow(rng, form, batch, size, implementation):
    x, d_tokens = normal(rng, (batch, 9, 2)), normal(rng, (size, 2))
    valid, mask = draw_valid(rng, form, batch, 9)

    @jax.jit
    def run(x, valid):
        options = {"fill_value": -7, "implementation": implementation}
        packed = jp.pack(x, valid, size=size, **options)
        pull = jax.vjp(lambda x: jp.pack(x, valid, size=size, **options).tokens, x)[1]
        padded, pull_back = jax.vjp(lambda t: jp.unpack(t, valid, 9, **options), packed.tokens)
        return packed, padded, *pull(d_tokens), *pull_back(x)

    packed, padded, d_x, d_packed = run(x, valid)
    expected = references.pack(x, mask, size, -7)
    assert_packed(packed, expected)
    np.testing.assert_array_equal(padded, references.unpack(expected[0], mask, -7))
    assert_same_bits(d_x, references.unpack(d_tokens, mask, beyond=0))
    assert_same_bits(d_packed, references.pack(x, mask, size)[0])


@every
@pytest.mark.parametrize(("form", "batch"), [("lengths", 2100), ("mask", 301), ("mask", 4801)])
def test_vmap_over_many_sequences(rng, form, batch, implementation):
    x = normal(rng, (3, batch, 7))
    valid, masks = zip(*(draw_valid(rng, form, batch, 7) for _ in x), strict=True)

    def pack(x, valid, fill):
        return jp.pack(x, valid, size=4 * batch, fill_value=fill, implementation=implementation)

    packed = jax.vmap(pack)(x, np.stack(valid), np.arange(3.0))
    for i, mask in enumerate(masks):
        assert_packed([part[i] for part in packed], references.pack(x[i], mask, 4 * batch, i))


@every
def test_the_fill_has_a_gradient(implementation):
    def loss(x, fill):
        options = {"fill_value": fill, "implementation": implementation}
        tokens = jp.pack(x, [1, 2], size=5, **options).tokens
        return tokens.sum() + 10 * jp.unpack(tokens, [1, 2], 3, **options).sum()

    d_x, d_fill = jax.grad(loss, (0, 1))(np.ones((2, 3, 2), np.float32), 0.5)
    assert d_x[..., 0].tolist() == [[11, 0, 0], [11, 11, 0]]
    assert d_fill == 2 * 2 + 10 * 3 * 2


def test_ordinary_input():
    ids, mask = [[0, 0, 5], [6, 7, 8]], [[0, 0, 1], [1, 2, 1]]
    for valid in (mask, jnp.array(mask, np.uint8)):
        assert jp.pack(ids, valid).tokens.tolist() == [5, 6, 7, 8]
        assert jp.unpack([5, 6, 7, 8], valid).tolist() == ids
    assert jp.unpack([5, 6, 7], jnp.array([1, 2]), fill_value=-1).tolist() == [[5, -1], [6, 7]]
    assert jp.unpack([], []).shape == (0, 0)


def test_random_keys_are_rows_too():
    keys = jax.random.split(jax.random.key(0), (2, 2))
    tokens = jp.pack(keys, [1, 2]).tokens
    assert jp.unpack(tokens, [1, 2])[1, 1] == jp.last_tokens(tokens, [1, 2])[1] == keys[1, 1]


def test_narrow_lengths_are_widened_before_they_are_summed():
    lengths = jnp.full(3, 100, np.int8)
    packed = jp.pack(np.arange(600).reshape(3, 200), lengths)
    assert packed.offsets.tolist() == [0, 100, 200, 300]
    assert jp.last_tokens(packed.tokens, lengths).tolist() == [99, 299, 499]


def test_a_jitted_function_may_close_over_the_lengths():
    lengths = jnp.array([2, 1])
    run = jax.jit(lambda x: jp.unpack(jp.pack(x, lengths).tokens, lengths))
    assert run(jnp.arange(1, 7).reshape(2, 3)).tolist() == [[1, 2], [4, 0]]


@every
@pytest.mark.parametrize("batch", [0, 5, 200, 100_000])
def test_last_tokens(rng, batch, implementation):
    lengths = rng.integers(0, 4, batch)
    tokens = normal(rng, (lengths.sum() + 2, 3))
    sources = [end - 1 if n else None for n, end in zip(lengths, lengths.cumsum(), strict=True)]
    last, pull = jax.vjp(
        lambda x: jp.last_tokens(x, lengths, implementation=implementation), tokens
    )
    assert_same_bits(last, references.rows_at(tokens, sources))
    assert_same_bits(
        pull(last)[0], references.rows_put_back(np.asarray(last), sources, len(tokens))
    )


@every
@either_form
def test_export_with_symbolic_sizes(rng, form, implementation):
    def run(x, valid):
        batch, seq = x.shape[:2]
        packed = jp.pack(x, valid, size=batch * seq, implementation=implementation)
        lengths = jnp.diff(packed.offsets)
        padded = jp.unpack(packed.tokens, valid, seq, implementation=implementation)
        return packed, padded, jp.last_tokens(packed.tokens, lengths, implementation=implementation)

    x = normal(rng, (5, 7, 2))
    valid, mask = draw_valid(rng, form, 5, 7)
    specs = jax.export.symbolic_args_specs((x, valid), ("b, s, _", "b, s"[: 3 * valid.ndim - 2]))
    names = "pack", "unpack", "rebuild_padding"
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jax_prune_{name}") for name in names]
    packed, padded, last = jax.export.export(jax.jit(run), disabled_checks=allowed)(*specs).call(
        x, valid
    )
    assert_packed(packed, references.pack(x, mask, 35))
    assert_same_bits(padded, references.unpack(x[mask], mask))
    assert_same_bits(last, jp.last_tokens(x[mask], mask.sum(1)))


@every
@pytest.mark.parametrize("empty", [0, 300, 3000])
@pytest.mark.parametrize(
    ("lengths", "tokens", "offsets", "padded", "last"),
    [
        ([1, 3, 1], [1, BAD, BAD, BAD, 5, 0], [1, 4, 5], [1, 0, BAD, BAD, 5, 0], [1, 4, 5]),
        ([1, -1, 1], [1] + [BAD] * 5, [1, BAD, BAD], [1, 0, BAD, BAD, BAD, 0], [1, BAD, BAD]),
        ([2**31 - 1] * 2 + [2], [BAD] * 6, [2**31 - 1, BAD, BAD], [BAD] * 6, [BAD] * 3),
    ],
)
def test_bad_lengths_on_the_device_give_the_marker(
    empty, lengths, tokens, offsets, padded, last, implementation
):
    """`empty` sequences come first, so that each way to sum the lengths sees the bad ones."""
    lengths, rows = jnp.array([0] * empty + lengths), np.arange(1, 7)
    x = np.pad(rows.reshape(3, 2), [(empty, 0), (0, 0)])
    packed = jp.pack(x, lengths, size=6, implementation=implementation)
    assert (packed.tokens.tolist(), packed.offsets[-3:].tolist()) == (tokens, offsets)
    for label in (packed.segment_ids, packed.positions):
        assert (label == BAD).tolist() == [token == BAD for token in tokens]
    assert (
        jp.unpack(rows, lengths, 2, implementation=implementation)[-3:].ravel().tolist() == padded
    )
    assert jp.last_tokens(rows, lengths, implementation=implementation)[-3:].tolist() == last


@every
def test_a_last_token_beyond_the_tokens_is_the_marker(implementation):
    last = jp.last_tokens(np.arange(3), jnp.array([2, 2, 0]), implementation=implementation)
    assert last.tolist() == [1, BAD, 0]


@pytest.mark.gpu
@pytest.mark.huge
@either_form
def test_more_elements_than_int32_counts(form):
    rows = jnp.arange(3 * 50_000).reshape(3, -1).astype(np.uint8)
    widen = jax.jit(lambda rows: jnp.broadcast_to(rows[..., None], (*rows.shape, 2**15)))
    equal = jax.jit(lambda wide, rows: (wide == rows[..., None]).all())
    lengths = np.array([49_999, 3, 50_000])
    mask = np.arange(50_000) < lengths[:, None]
    valid = lengths if form == "lengths" else mask
    tokens = jp.pack(widen(rows), valid, implementation="native").tokens
    assert equal(tokens, np.asarray(rows)[mask])
    assert equal(jp.unpack(tokens, valid, implementation="native"), jnp.where(mask, rows, 0))
    assert equal(jp.last_tokens(tokens, lengths), rows[np.arange(3), lengths - 1])


X, TOKENS = np.zeros((2, 3), np.int8), np.zeros(4, np.int8)
TOO_MANY_PLACES = jax.ShapeDtypeStruct((2**16, 2**15), np.int8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jp.pack(TOKENS, [1]), ValueError, r"x must have shape \[batch, seq"),
        (lambda: jp.pack(X, 2), ValueError, "valid must be lengths"),
        (lambda: jp.pack(X, [1, 2, 3]), ValueError, r"lengths \(2,\) or a mask \(2, 3\)"),
        (lambda: jp.pack(X, [True, False]), TypeError, "valid must hold integers"),
        (lambda: jp.pack(X, np.ones((2, 3))), TypeError, "valid >= 0"),
        (lambda: jp.pack(X, [1, 4]), ValueError, r"must lie in 0\.\.3.*got 4"),
        (lambda: jp.pack(X, jnp.array([1, -1])), ValueError, "got -1"),
        (lambda: jp.pack(X, [3, 2], size=4), ValueError, "size must be at least 5"),
        (lambda: jp.pack(X, X == 0, size=4), ValueError, "size must be at least 6"),
        (lambda: jp.pack(X, [1, 1], fill_value=300), ValueError, "fill_value must fit"),
        (lambda: jp.pack(X, [1, 1], fill_value=1j), TypeError, "fill_value must be real"),
        (lambda: jp.pack(X, [1, 1], fill_value=[1]), ValueError, "fill_value must be a scalar"),
        (lambda: jax.jit(jp.pack)(X, X), ValueError, "size=6"),
        (lambda: jax.eval_shape(jp.pack, *[TOO_MANY_PLACES] * 2), ValueError, "batch and seq"),
        (lambda: jp.unpack(3, [1]), ValueError, r"tokens must have shape \[total"),
        (lambda: jp.unpack(TOKENS, [1, 3], 2), ValueError, r"0\.\.2, max_length; got 3"),
        (lambda: jp.unpack(TOKENS, [2, 3]), ValueError, "the number of tokens; got 5"),
        (lambda: jp.unpack(TOKENS, X == 0), ValueError, "the number of tokens; got 6"),
        (lambda: jp.unpack(TOKENS, X, 4), ValueError, "max_length must be the mask's, 3"),
        (lambda: jp.unpack(TOKENS, [1, 1], 2**30), ValueError, "batch and seq"),
        (lambda: jax.jit(jp.unpack)(TOKENS, TOKENS), ValueError, "max_length=4"),
        (lambda: jp.last_tokens(TOKENS, X), ValueError, r"lengths must have shape \[batch\]"),
        (lambda: jp.last_tokens(TOKENS, [1, -1]), ValueError, "lengths must lie in 0"),
        (lambda: jp.last_tokens(TOKENS, [2, 3]), ValueError, "the number of tokens; got 5"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("dtype", "fill", "expected"),
    [
        (np.uint8, -100, 255),
        (np.uint32, -2, 2**32 - 1),
        (np.int8, 300, -128),
        (np.int32, np.uint32(2**31 + 5), -(2**31)),
        (np.int32, np.nan, -(2**31)),
        (np.int32, 2.0**31, -(2**31)),
        (np.int32, np.float16(np.inf), -(2**31)),
        (np.int32, 1.5, -(2**31)),
        (np.int8, -100.0, -100),
        (np.uint8, 200, 200),
        (np.bool_, 1, True),
    ],
)
def test_a_fill_value_on_the_device_fits_or_gives_the_marker(dtype, fill, expected):
    x, fill = np.ones((1, 1), dtype), jnp.asarray(fill)
    assert jp.pack(x, [0], size=1, fill_value=fill).tokens.tolist() == [expected]


def test_numpy_arrays_of_either_byte_order():
    x = np.array([[1, 2], [3, 4]], np.dtype(np.int32).newbyteorder())
    assert jp.pack(x, [2, 1]).tokens.tolist() == [1, 2, 3]
