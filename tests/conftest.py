import os

import jax
import numpy as np
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share the GPU
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def x64_for_wide_dtypes(request):
    """Turns x64 mode on for tests whose `dtype` parameter needs it."""
    dtype = getattr(request.node, "callspec", None) and request.node.callspec.params.get("dtype")
    is_wide = dtype is not None and np.dtype(dtype).name in ("float64", "int64", "uint64")
    with jax.enable_x64(is_wide):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
