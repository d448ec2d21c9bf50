"""Every public function under every transformation. `conftest.py` makes promotion strict.

Compiling takes nearly all the time, so one program serves several checks.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from jax_prune._core import partitioning
from tests.subjects import BOTH, ONLY_OTHER, ONLY_X, SUBJECTS
from tests.support import available, example
from tests.transforms import (
    assert_matches,
    by_loop,
    every_subject,
    expected,
    float_leaves,
    for_all_pairs,
    is_float,
    with_gradient,
)

PADDLE = [subject for name, subject in SUBJECTS.items() if name.startswith("paddle.")]


def test_every_public_function_has_a_subject():
    def functions(prefix, owner, names):
        return {prefix + name for name in names if inspect.isroutine(getattr(owner, name))}

    methods = [name for name in vars(jp.SparsePattern) if not name.startswith("_")]
    public = (
        functions("", jp, set(jp.__all__) - {"disabled_export_checks"})
        | functions("paddle.", jp.paddle, jp.paddle.__all__)
        | functions("SparsePattern.", jp.SparsePattern, [*methods, "__or__"])
    )
    assert {name.partition("-")[0] for name in SUBJECTS} == public


def _eager(subject, implementation):
    results = subject.function(*subject.arguments(), implementation)
    assert_matches(results, example(by_loop(subject, implementation)[0], (0, 0)))


def _eval_shape(subject, implementation):
    shapes = jax.eval_shape(with_gradient(subject.bound(implementation)), *subject.arguments())
    describe = lambda tree: jax.tree.map(lambda x: (x.shape, x.dtype), tree)
    assert describe(shapes) == describe(example(by_loop(subject, implementation), (0, 0)))


def _nested_vmap(subject, implementation):
    """The gradient is taken inside for each pair, and outside for each `x`."""
    function, (x, other) = subject.bound(implementation), subject.batches
    inside = for_all_pairs(with_gradient(function), x_axis=-1)
    moved = jax.tree.map(lambda leaf: np.moveaxis(leaf, 0, -1), x)
    assert_matches(jax.jit(inside)(moved, other), by_loop(subject, implementation))
    if float_leaves(x):
        outside = with_gradient(for_all_pairs(function))
        assert_matches(jax.jit(outside)(x, other), expected(subject, implementation))


def _scan_and_checkpoint(subject, implementation):
    function = jax.checkpoint(subject.bound(implementation))
    scanned = with_gradient(lambda x, other: jax.lax.map(lambda xs: function(*xs), (x, other)))
    assert_matches(jax.jit(scanned)(*subject.batches), expected(subject, implementation, BOTH))


def _export(subject, implementation):
    axes = subject.direct[0] if subject.direct else BOTH
    function = subject.bound(implementation)
    function = with_gradient(function if subject.direct else jax.vmap(function))
    arguments = subject.arguments(axes)
    (batch,) = jax.export.symbolic_shape("batch")
    symbolic = lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype)
    pairs = zip(arguments, axes, strict=True)
    shapes = [x if axis is None else jax.tree.map(symbolic, x) for x, axis in pairs]
    export = jax.export.export(jax.jit(function), disabled_checks=jp.disabled_export_checks())
    assert_matches(export(*shapes).call(*arguments), expected(subject, implementation, axes))


@every_subject()
def test_transformations_match_a_loop_under_jit(subject, implementation):
    """One test, so that one worker computes the loop."""
    assert all(np.isfinite(y).any() for y in jax.tree.leaves(by_loop(subject, implementation)))
    for step in (_eager, _eval_shape, _nested_vmap, _scan_and_checkpoint, _export):
        step(subject, implementation)


@pytest.mark.parametrize("name", ["quantile", "median", "merge_tokens"])
def test_markers_that_go_unused_do_not_trip_the_nan_check_without_jit(name):
    with jax.disable_jit(), jax.debug_nans(True):
        _eager(SUBJECTS[name], None)


def _dot(a, b):
    return sum(jnp.sum(p * q) for p, q in zip(*map(float_leaves, (a, b)), strict=True))


@every_subject()
@pytest.mark.parametrize("dtype", [np.float64])
def test_x64_mode_and_two_derivatives(rng, subject, implementation, dtype):
    widths = {np.dtype(np.float32): dtype, np.dtype(np.int32): np.int64}
    is_pattern = lambda node: isinstance(node, jp.SparsePattern)
    widen = lambda x: x if is_pattern(x) else x.astype(widths.get(x.dtype, x.dtype))
    x, other = jax.tree.map(widen, subject.arguments(), is_leaf=is_pattern)
    function = lambda x: subject.function(x, other, implementation)

    # Without wide inputs, only Paddle's indices are wider than outside x64 mode.
    narrow = lambda: jax.eval_shape(subject.bound(implementation), *subject.arguments())
    with jax.enable_x64(False):
        usual = jax.tree.leaves(narrow())
    for y, wanted in zip(jax.tree.leaves(narrow()), usual, strict=True):
        is_index = subject in PADDLE and not is_float(wanted)
        assert y.dtype == (np.int64 if is_index else wanted.dtype)

    if not float_leaves(x):
        traced = jax.jit(subject.bound(implementation))(x, other)
        with jax.enable_x64(False):
            assert_matches(traced, example(by_loop(subject, implementation)[0], (0, 0)))
        return

    loss = lambda x: sum(jnp.sin(y).sum() for y in float_leaves(function(x)))
    direction = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape), x)

    @jax.jit
    def derivatives(x, direction):
        along = lambda f: jax.jvp(f, (x,), (direction,))
        (value, gradient), (slope, forward_over_reverse) = along(jax.value_and_grad(loss))
        twice_reverse = jax.grad(lambda x: _dot(jax.grad(loss)(x), direction))(x)
        return value, gradient, slope, forward_over_reverse, twice_reverse

    step = 1e-6
    moved = lambda by: jax.tree.map(lambda leaf, d: leaf + by * d, x, direction)
    at = lambda by: jax.tree.map(np.asarray, derivatives(moved(by), direction))
    _, gradient, slope, *curvatures = at(0)
    differences = jax.tree.map(lambda a, b: (a - b) / (2 * step), at(step)[:2], at(-step)[:2])
    close = lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6, atol=1e-6)
    assert abs(slope) > 1e-4
    close(slope, differences[0])
    close(sum(map(np.vdot, *map(jax.tree.leaves, (gradient, direction)))), differences[0])
    for curvature in curvatures:
        jax.tree.map(close, curvature, differences[1])


@pytest.mark.cpu_only
def test_an_exported_program_is_written_and_read_with_our_types():
    pytest.importorskip("flatbuffers")
    subject = SUBJECTS["sparse_attention-pattern"]
    function = jax.jit(lambda x, pattern: jp.top_k(subject.function(x, pattern, None), 2))
    export = jax.export.export(function, disabled_checks=jp.disabled_export_checks())
    read = jax.export.deserialize(export(*subject.arguments()).serialize())
    assert_matches(read.call(*subject.arguments()), function(*subject.arguments()))


def test_a_hessian_is_symmetric():
    subject = SUBJECTS["sparse_attention-query"]
    (x, _), query = subject.arguments()
    loss = lambda x: (subject.function((x, x), query, None) ** 2).sum()
    hessian = np.asarray(jax.jit(jax.hessian(loss))(x)).reshape(x.size, x.size)
    assert np.abs(hessian).max() > 0.1
    assert_matches(hessian, hessian.T)


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("sparse_attention-pattern", ONLY_X),
        ("sparse_attention-query", ONLY_OTHER),
        ("rank_attention-kernel", ONLY_OTHER),
    ],
)
def test_kernels_take_spare_copies_of_what_is_shared(monkeypatch, name, axes):
    """A device gets those if the batch is spread over fewer than all. One GPU can show it."""
    subject = SUBJECTS[name]
    implementation = available(subject.kernels)[-1]
    run = lambda: jax.jit(with_gradient(subject.bound(implementation)))(*subject.arguments(axes))
    usual = run()
    monkeypatch.setattr(partitioning, "partitioned_devices", lambda _: 2)
    assert_matches(run(), usual)


FEW_ROWS = {
    "prune_tokens": lambda x, n: jp.prune_tokens(x, jnp.arange(len(x)) % n[0], 3).tokens,
    "last_tokens": jp.last_tokens,
    "pack": lambda x, n: jp.pack(x.reshape(4, -1, 8), n, size=12).tokens,
    "unpack": lambda x, n: jp.unpack(x, n, 4),
}


@pytest.mark.parametrize("name", FEW_ROWS)
def test_examples_that_take_few_rows_of_one_x_share_its_gradient(rng, name):
    x, lengths = rng.standard_normal((1000, 8), np.float32), rng.integers(1, 6, (64, 4), np.int32)
    lengths[0, 1] = -1
    loss = lambda x, n: jnp.nancumsum(FEW_ROWS[name](x, n)).sum()
    together = jax.jit(jax.grad(lambda x, n: jax.vmap(loss, (None, 0))(x, n).sum()))
    apart = jax.vmap(jax.grad(loss), (None, 0))(x, lengths)
    np.testing.assert_array_equal(together(x, lengths), apart.sum(0))
    memory = together.lower(x, lengths).compile().memory_analysis()
    assert memory.temp_size_in_bytes < apart.nbytes / 2


LINEAR = {
    "merge_tokens": lambda x: jp.merge_tokens(x, np.eye(2)[[0, 0, 1, 1, 0]], 3).tokens,
    "paddle.rebuild_padding": lambda x: jp.paddle.rebuild_padding(
        x, [0, 1], [3, 2], [0, 4], [3, 0], None, 4
    ),
    "pack": lambda x: jp.pack(x[None], [2], size=4, fill_value=x[4, 0]).tokens,
    "unpack": lambda x: jp.unpack(x, [1, 2], 3, fill_value=x[4, 0]),
    "only a fill": lambda x: jp.unpack(np.zeros((3, 2), np.float32), [1, 2], 3, fill_value=x[4, 0]),
}


@pytest.mark.parametrize("name", LINEAR)
def test_a_transpose_is_the_gradient(rng, name):
    x = rng.standard_normal((5, 2), np.float32)
    result, pull = jax.vjp(LINEAR[name], x)
    (found,) = jax.linear_transpose(LINEAR[name], x)(result)
    assert found.any()
    np.testing.assert_allclose(found, pull(result)[0], rtol=1e-6)


def test_a_symbolic_length_must_be_known_to_hold_k():
    def export(*constraints):
        x = jax.ShapeDtypeStruct(
            jax.export.symbolic_shape("n", constraints=constraints), np.float32
        )
        return jax.export.export(jax.jit(lambda x: jp.top_k(x, 3, implementation="xla").indices))(x)

    assert export("n >= 3").call(np.arange(5, dtype=np.float32)).tolist() == [4, 3, 2]
    with pytest.raises(jax.errors.InconclusiveDimensionOperation, match="'n' < '3'"):
        export()
