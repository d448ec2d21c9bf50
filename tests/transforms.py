"""Transforms the subjects, and finds by a plain loop what they should then give."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.subjects import BATCH, ONLY_OTHER, SUBJECTS
from tests.support import assert_close, available, example, wide


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def float_leaves(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if is_float(leaf)]


def with_gradient(function):
    """The results, and the gradient for `x` of a loss that weighs their elements differently."""

    def both(x, other):
        def floats_and_all(x):
            results = function(x, other)
            return float_leaves(results), results

        if not float_leaves(x):
            return function(x, other), None
        outputs, pull, results = jax.vjp(floats_and_all, x, has_aux=True)
        return results, pull([jnp.cos(y) for y in outputs])[0]

    return both


def for_all_pairs(function, x_axis=0):
    """Each argument has an axis of its own, along which the other one is shared."""
    return jax.vmap(jax.vmap(function, ONLY_OTHER), (x_axis, None))


@functools.cache
def by_loop(subject, implementation):
    """`with_gradient` for all pairs of examples, one call at a time: `[x, other, ...]`."""
    one = jax.jit(with_gradient(subject.bound(implementation)))
    x, other = subject.batches
    stack = lambda trees: jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
    row = lambda i: stack([one(example(x, i), example(other, j)) for j in range(BATCH)])
    return stack([row(i) for i in range(BATCH)])


def expected(subject, implementation, axes=None):
    """What `with_gradient` gives around `vmap(..., axes)`, or around `for_all_pairs`."""
    results, gradients = by_loop(subject, implementation)
    if axes is None:
        return results, jax.tree.map(lambda g: g.sum(1), gradients)
    pairs = tuple(np.arange(BATCH) if axis == 0 else 0 for axis in axes)
    results, gradients = example((results, gradients), pairs)
    return results, jax.tree.map(lambda g: g.sum(0) if axes == ONLY_OTHER else g, gradients)


def assert_matches(actual, wanted):
    def check(actual, wanted):
        assert actual.dtype == wanted.dtype
        if is_float(actual):
            assert_close(actual, wide(wanted), roundings=32)
        else:
            np.testing.assert_array_equal(actual, wanted, strict=True)

    jax.tree.map(check, actual, wanted)


def _implementations(subject, platform):
    """Where a platform lacks some kernel, the default takes those that it has."""
    both = available(subject.kernels, platform)
    if len(both) == 1 or not subject.kernels:
        return [None]
    return ["native"] if subject.is_adapter else both


def every_subject(platform=None):
    """Parameters `subject` and `implementation`, for all that the platform can run."""
    return pytest.mark.parametrize(
        ("subject", "implementation"),
        [
            pytest.param(subject, implementation, id=f"{name}-{implementation}")
            for name, subject in SUBJECTS.items()
            for implementation in _implementations(subject, platform)
        ],
    )
