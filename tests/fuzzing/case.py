"""What a case is, and how its values go wrong."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
import pytest

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


@dataclasses.dataclass
class Case:
    """One compiled function. Its sizes are chosen to reach one family of kernels."""

    kernel: str
    run: Callable  # (implementation, *arguments) -> results by name
    draw: Callable  # (rng, faults) -> the arguments, and the expected results
    tolerance: float = 0  # of floats, relative to the largest
    draws: int = 24
    is_large: bool = False  # slow on a CPU, and reaches nothing new there

    @property
    def marks(self):
        return [pytest.mark.gpu] if self.is_large else []


def jit(run):
    return jax.jit(run, static_argnums=0)


def tolerance_of_sums(dtype):
    """Wide enough for any order of sums. A wrong or missing term is far larger."""
    return 1e-4 if np.dtype(dtype).itemsize == 4 else 3e-2


def spoil(rng, values, limit, faults):
    """`values` in int32, with up to `faults` entries replaced. Sound ones end near `limit`."""
    values = np.array(values, np.int64)
    for _ in range(faults):
        place = rng.choice([0, values.size - 1, *rng.integers(values.size, size=4)])
        own = values.flat[place]
        near = [own - 1, own + 1, own // 2, -own, -1, 0, limit - 1, limit, limit + 1]
        # Some of these look sound after they are narrowed, multiplied or added to a position.
        far = [own + 2**16, own + 2**30, own + INT32_MIN, INT32_MAX - own, INT32_MIN, INT32_MAX]
        values.flat[place] = rng.choice([*near, *far, rng.integers(INT32_MIN, INT32_MAX)])
    return values.clip(INT32_MIN, INT32_MAX).astype(np.int32)
