import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from tests.subjects import BATCH, SUBJECTS, every_subject, example, with_gradient
from tests.support import assert_trees_close


@every_subject()
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_vmap_matches_a_loop(rng, subject, implementation, axes):
    function = subject.bound(implementation)
    batches = subject.draw(rng)
    arguments = [x if axis == 0 else example(x, 0) for x, axis in zip(batches, axes, strict=True)]
    one = jax.jit(with_gradient(function))
    each = [
        one(*(example(x, 0 if axis is None else b) for x, axis in zip(batches, axes, strict=True)))
        for b in range(BATCH)
    ]
    results, gradients = (np.stack(parts) for parts in zip(*each, strict=True))
    inside = jax.jit(jax.vmap(with_gradient(function), axes))(*arguments)
    assert_trees_close(inside, (results, gradients))
    outside = jax.jit(with_gradient(jax.vmap(function, axes)))(*arguments)
    assert_trees_close(outside, (results, gradients.sum(0) if axes[0] is None else gradients))


@every_subject()
def test_nested_vmap_over_other_axes(rng, subject, implementation):
    function = subject.bound(implementation)
    x, other = subject.draw(rng)
    every_pair = jax.vmap(jax.vmap(function, (-1, None)), (None, 0))
    results = jax.jit(every_pair)(np.moveaxis(x, 0, -1), other)
    assert_trees_close(results[1, 2], function(x[2], example(other, 1)))


@every_subject()
@pytest.mark.parametrize("dtype", [np.float64])
def test_derivatives_match_finite_differences(rng, subject, implementation, dtype):
    widen = lambda x: x.astype(dtype) if x.dtype == np.float32 else x
    x, other = jax.tree.map(widen, example(subject.draw(rng), 0))
    function = jax.jit(lambda x: jnp.sin(subject.function(x, other, implementation)))
    check_grads(function, (x,), order=2, eps=1e-6, atol=1e-6, rtol=1e-6)


@every_subject()
def test_scan_and_checkpoint(rng, subject, implementation):
    function = subject.bound(implementation)
    x, other = subject.draw(rng)
    scanned = lambda x, other: jax.lax.map(lambda xs: jax.checkpoint(function)(*xs), (x, other))
    expected = jax.jit(with_gradient(jax.vmap(function)))(x, other)
    assert_trees_close(jax.jit(with_gradient(scanned))(x, other), expected)


@every_subject()
def test_export_with_a_symbolic_batch(rng, subject, implementation):
    function = jax.jit(with_gradient(jax.vmap(subject.bound(implementation))))
    arguments = subject.draw(rng)
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype), arguments)
    names = {*subject.kernels, *(f"{name}_grad" for name in subject.kernels)}
    names |= {"take_rows", "pack", "unpack"}  # the transposes of row copies
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jax_prune_{name}") for name in names]
    exported = jax.export.export(function, disabled_checks=allowed)(*shapes)
    assert_trees_close(exported.call(*arguments), function(*arguments))


def test_forward_over_reverse_is_symmetric(rng):
    subject = SUBJECTS["attention_by_pattern"]
    x, pattern = example(subject.draw(rng), 0)
    loss = lambda x: (subject.function(x, pattern, None) ** 2).sum()
    hessian = jax.jit(jax.hessian(loss))(x).reshape(x.size, x.size)
    assert np.abs(hessian).max() > 0.1
    assert_trees_close(hessian, hessian.T)
