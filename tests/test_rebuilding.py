import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from tests import references
from tests.support import assert_same_bits, implementations, normal

every = implementations("rebuild_padding")


def draw_step(rng, batch):
    """Idle, prefilling, decoding and stopped slots."""
    kind = rng.integers(4, size=batch)
    lengths = np.where(kind == 0, 0, rng.integers(1, 6, batch))
    encoder_lengths = np.where(kind <= 1, rng.integers(1, np.maximum(lengths, 1) + 1), 0)
    return lengths, encoder_lengths, np.where(kind == 3, 0, rng.integers(1, 9, batch))


def rebuild(tokens, lengths, encoder_lengths, decoder_lengths, **options):
    return jp.rebuild_padding(
        tokens, lengths, encoder_lengths=encoder_lengths, decoder_lengths=decoder_lengths, **options
    )


@every
@pytest.mark.parametrize("speculative", [False, True])
@pytest.mark.parametrize(
    ("batch", "row", "dtype"),
    [
        (0, (4,), np.float32),
        (1, (), np.int32),
        (9, (3,), np.float16),
        (9, (2, 2500), np.float64),
        (40, (7,), np.bool_),
        (256, (5,), np.uint8),
        (700, (2,), np.complex64),
        (5000, (8,), jnp.bfloat16),
    ],
)
def test_rows(rng, speculative, batch, row, dtype, implementation):
    step = draw_step(rng, batch)
    tokens = (9 * normal(rng, (step[0].sum(), *row))).astype(dtype)
    sources = references.rebuild_sources(*step, speculative)
    rebuilt = rebuild(tokens, *step, speculative=speculative, implementation=implementation)
    assert_same_bits(rebuilt.tokens, references.rows_at(tokens, sources))
    assert rebuilt.count == len(sources)


@every
@pytest.mark.parametrize("speculative", [False, True])
@pytest.mark.parametrize(
    ("batch", "size"), [(12, 0), (12, 5), (12, 70), (99, 150), (300, 300), (2100, 3000)]
)
def test_a_static_size_pads_or_shows_the_overflow(rng, speculative, batch, size, implementation):
    step = draw_step(rng, batch)
    tokens, d_out = normal(rng, (step[0].sum(), 6)), normal(rng, (size, 6))
    sources = references.rebuild_sources(*step, speculative)

    @jax.jit
    def run(tokens, *step):
        options = {"speculative": speculative, "size": size, "implementation": implementation}
        rows, pull, count = jax.vjp(
            lambda x: tuple(rebuild(x, *step, **options)), tokens, has_aux=True
        )
        return rows, count, pull(d_out)[0]

    rows, count, d_tokens = run(tokens, *step)
    assert count == len(sources)
    sources = (sources + [None] * size)[:size]
    assert_same_bits(rows, references.rows_at(tokens, sources))
    assert_same_bits(d_tokens, references.rows_put_back(d_out, sources, len(tokens)))


@every
def test_a_continued_prefill_yields_the_end_of_its_chunk(implementation):
    """Earlier chunks of the prompt count as decoded."""
    options = {"speculative": True, "implementation": implementation}
    rebuilt = rebuild(np.arange(7), [4, 3], [4, 0], [512, 9], **options)
    assert rebuilt.tokens.tolist() == [3, 4, 5, 6]


@every
def test_a_step_of_idle_slots(implementation):
    step = np.zeros((0, 2), np.float32), [0, 0, 0], [0, 5, 0], [0, 0, 7]
    assert rebuild(*step, implementation=implementation).tokens.tolist() == [[0, 0]] * 3
    tokens, count = rebuild(*step, speculative=True, implementation=implementation)
    assert (tokens.shape, count) == ((0, 2), 0)


@every
@pytest.mark.parametrize("lengths", [[1, -1, 1], [2**31 - 1, 2**31 - 1, 3]])
def test_a_count_in_doubt_is_the_marker(lengths, implementation):
    step = jnp.array(lengths), jnp.zeros(3, int), jnp.ones(3, int)
    options = {"speculative": True, "size": 2, "implementation": implementation}
    assert rebuild(np.arange(5), *step, **options).count == -(2**31)


@every
def test_export_with_symbolic_sizes(rng, implementation):
    def run(tokens, *step):
        options = {"speculative": True, "size": tokens.shape[0], "implementation": implementation}
        return rebuild(tokens, *step, **options)

    total, batch = jax.export.symbolic_shape("total, batch")
    slots = [jax.ShapeDtypeStruct((batch,), np.int32)] * 3
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jax_prune_rebuild_padding")]
    export = jax.export.export(jax.jit(run), disabled_checks=allowed)
    exported = export(jax.ShapeDtypeStruct((total, 3), np.float32), *slots)
    step = [x.astype(np.int32) for x in draw_step(rng, 9)]
    tokens, sources = normal(rng, (step[0].sum(), 3)), references.rebuild_sources(*step, True)
    rows, count = exported.call(tokens, *step)
    assert_same_bits(rows[:count], references.rows_at(tokens, sources))


def test_a_jitted_function_may_close_over_the_lengths():
    step = jnp.array([2, 3]), jnp.array([2, 0]), jnp.array([0, 1])
    run = jax.jit(lambda tokens: rebuild(tokens, *step, speculative=True).tokens)
    assert run(jnp.arange(5)).tolist() == [1, 2, 3, 4]


def test_narrow_lengths_are_widened_before_they_are_summed():
    lengths = jnp.full(3, 100, np.int8)
    assert rebuild(np.arange(300), lengths, lengths, lengths).tokens.tolist() == [99, 199, 299]


@every
@pytest.mark.parametrize(
    ("lengths", "encoder_lengths", "plain", "speculative"),
    [
        ([1, 2, 4], [0, 0, 4], [0, 1, None], [0, 1, 2, None]),  # beyond the tokens
        ([1, 2, 1], [0, 3, 0], [0, None, 3], [0, None, 3, -1]),  # more prompt than rows
        ([1, -1, 1], [0, 0, 0], [0, None, None], [0, None, None, None]),
        ([2**31 - 1, 2**31 - 1, 3], [1, 1, 1], [0, None, None], [0, None, None, -1]),
    ],
)
def test_bad_lengths_on_the_device_give_the_marker(
    lengths, encoder_lengths, plain, speculative, implementation
):
    step = jnp.array(lengths), jnp.array(encoder_lengths), jnp.ones(3, int)
    tokens = np.arange(1.0, 6.0)
    for rows, options in ((plain, {}), (speculative, {"speculative": True, "size": 4})):
        rebuilt = rebuild(tokens, *step, implementation=implementation, **options)
        np.testing.assert_array_equal(rebuilt.tokens, np.array(rows, float) + 1)


@pytest.mark.gpu
@pytest.mark.huge
def test_more_elements_than_int32_counts():
    tokens = jax.jit(
        lambda: jax.lax.broadcasted_iota(np.int32, (70000, 2**15), 0).astype(np.uint8)
    )()
    rebuilt = rebuild(tokens, [69999, 1], [0, 0], [1, 1], speculative=True, implementation="native")
    assert jax.jit(jnp.array_equal)(rebuilt.tokens, tokens)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lengths": [2, -1]}, ValueError, "lengths must lie in 0"),
        ({"lengths": [2, 9]}, ValueError, r"sum of lengths must lie in 0\.\.5"),
        ({"lengths": [2.0, 3.0]}, TypeError, "lengths must hold integers"),
        ({"lengths": [[2, 3]]}, ValueError, r"lengths must have shape \[batch\]"),
        ({"lengths": np.array([2, 2**32 + 3])}, ValueError, "lengths must lie"),
        ({"encoder_lengths": [3, 0]}, ValueError, "3 > 2 in slot 0"),
        ({"decoder_lengths": [0]}, ValueError, "decoder_lengths must have the shape"),
        ({"speculative": True, "size": 3}, ValueError, "size must be at least 4"),
        (
            {"speculative": True, "lengths": lambda: jnp.array([2, -1])},
            ValueError,
            "lengths must lie",
        ),
    ],
)
def test_bad_input(change, error, message):
    step = {"lengths": [2, 3], "encoder_lengths": [2, 0], "decoder_lengths": [0, 1]}
    step |= {name: x() if callable(x) else x for name, x in change.items()}
    with pytest.raises(error, match=message):
        jp.rebuild_padding(np.zeros((5, 2)), **step)


def test_traced_lengths_need_a_size():
    run = jax.jit(lambda n: rebuild(np.zeros((5, 2)), n, n, n, speculative=True))
    with pytest.raises(ValueError, match="size=5"):
        run(jnp.array([2, 3]))
