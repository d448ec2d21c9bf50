"""Kinds of data that could make a selection slow."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

# From normal noise and each element's position in its row.
KINDS: dict[str, Callable[[Array, Array], Array]] = {
    "random": lambda noise, position: noise,
    "sorted": lambda noise, position: position,
    "reversed": lambda noise, position: -position,
    "constant": lambda noise, position: jnp.ones_like(noise),
    "two-valued": lambda noise, position: jnp.where(noise > 0, 1.0, -1.0),
    "half-zero": lambda noise, position: jnp.where(noise > 0, noise, 0.0),
    "periodic": lambda noise, position: position % 32,  # in step with any power-of-two sampling
    "narrow-range": lambda noise, position: 1 + 1e-5 * noise,
    "heavy-tailed": lambda noise, position: jnp.sinh(8 * noise),
    "NaN-laden": lambda noise, position: jnp.where(jnp.abs(noise) > 1, jnp.nan, noise),
}


def of_kind(kind: str, noise: Array, axis: int) -> Array:
    if kind == "random":
        return noise
    return _of_kind(list(KINDS).index(kind), noise, axis)


@functools.partial(jax.jit, static_argnums=2)
def _of_kind(number: int, noise: Array, axis: int) -> Array:
    """`number` is traced, so that a shape costs one compilation."""
    position = lax.broadcasted_iota(jnp.float32, noise.shape, axis)
    rows = lax.switch(number, list(KINDS.values()), noise.astype(jnp.float32), position)
    return rows.astype(noise.dtype)
