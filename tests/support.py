"""What several test modules share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_prune._core import native

FLOATS = [np.float16, jnp.bfloat16, np.float32, np.float64]
TF32_EPS = 2.0**-10


def available(operations, platform=None):
    """The implementations that this machine should have. On a GPU, missing kernels are failures."""
    on_gpu = (platform or jax.default_backend()) == "gpu"
    has_kernels = on_gpu or native.library("cpu").operations >= set(operations)
    return ["xla", "native"] if has_kernels else ["xla"]


def implementations(operation):
    return pytest.mark.parametrize("implementation", available([operation]))


def normal(rng, shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def example(batch, number):
    return jax.tree.map(lambda leaf: leaf[number], batch)


def wide(x):
    return np.asarray(x).astype(np.float64)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    as_bytes = [np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in (actual, expected)]
    np.testing.assert_array_equal(*as_bytes)


def assert_trees_close(actual, expected):
    jax.tree.map(lambda a, b: assert_close(a, wide(b), roundings=32), actual, expected)


def assert_close(actual, expected, *, roundings=8, eps=None):
    """The error may be a few roundings of the largest expected value. NaN must match NaN."""
    eps = eps or float(jnp.finfo(actual.dtype).eps)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(wide(actual), expected, rtol=0, atol=roundings * eps * scale)
