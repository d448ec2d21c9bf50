"""Rows that are hard to select from."""

import jax.numpy as jnp
import numpy as np


def special_values(dtype):
    if not jnp.issubdtype(dtype, jnp.floating):
        limits = np.iinfo(dtype)
        return np.array([limits.min, limits.min + 1, 0, 1, limits.max - 1, limits.max], dtype)
    unsigned = np.dtype(f"uint{8 * np.dtype(dtype).itemsize}")
    sign, infinity = 1 << (8 * unsigned.itemsize - 1), int(np.array(np.inf, dtype).view(unsigned))
    # Zero, subnormals, the largest number, infinity and three NaNs, with both signs.
    bits = [0, 1, 2, infinity - 1, infinity, infinity + 1, infinity + 5, sign - 1]
    return np.array(bits + [sign + b for b in bits], unsigned).view(dtype)


def random_row(rng, n, dtype):
    if jnp.issubdtype(dtype, jnp.floating):
        return rng.standard_normal(n).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, n, dtype, endpoint=True)


def hard_rows(rng, n, dtype):
    """One row of each kind."""
    random, specials = random_row(rng, n, dtype), special_values(dtype)
    rising = random[np.argsort(random.astype(np.float64))]
    unsigned = np.dtype(f"uint{8 * np.dtype(dtype).itemsize}")
    narrow = np.array(7, dtype).view(unsigned) + rng.integers(0, 90, n).astype(unsigned)
    rows = [
        random,
        rising,
        rising[::-1],
        np.full(n, 3, dtype),
        (np.arange(n) % 2).astype(dtype),
        (np.arange(n) % 64).astype(dtype),
        np.where(rng.random(n) < 0.5, random, np.zeros_like(random)),
        narrow.view(dtype),
        rng.integers(0, 256, n * unsigned.itemsize, np.uint8).view(dtype),  # any bit pattern
        rng.choice(specials, n),
        np.where(rng.random(n) < 0.1, rng.choice(specials, n), random),
    ]
    return np.stack(rows)
