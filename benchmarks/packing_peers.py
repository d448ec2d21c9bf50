"""Packed batches in plain JAX. Nothing here looks out for bad input."""

import jax.numpy as jnp
from jax import Array, lax

_COMPARED_SLOTS = 2048


def pack_by_gather(x: Array, valid: Array, size: int) -> Array:
    mask = _flat_mask(valid, x.shape[1])
    places = jnp.where(mask, jnp.cumsum(mask) - 1, size)
    rows = jnp.full(size, mask.size).at[places].set(jnp.arange(mask.size), mode="drop")
    return _take_rows(lax.collapse(x, 0, 2), rows, True)


def pack_by_scatter(x: Array, valid: Array, size: int) -> Array:
    mask = _flat_mask(valid, x.shape[1])
    places = lax.optimization_barrier(jnp.where(mask, jnp.cumsum(mask) - 1, size))
    tokens = jnp.zeros((size, *x.shape[2:]), x.dtype)
    return tokens.at[places].set(lax.collapse(x, 0, 2), mode="drop", unique_indices=True)


def pack_by_search(x: Array, lengths: Array, size: int) -> Array:
    first = jnp.arange(len(x)) * x.shape[1]
    _, rows, exists = _expand(first, lengths, size)
    return _take_rows(lax.collapse(x, 0, 2), rows, exists)


def unpack(tokens: Array, valid: Array, seq: int) -> Array:
    if valid.ndim == 2:
        return _take_rows(tokens, jnp.cumsum(valid).reshape(valid.shape) - 1, valid)
    position, starts = jnp.arange(seq)[None], jnp.cumsum(valid) - valid
    return _take_rows(tokens, starts[:, None] + position, position < valid[:, None])


def last_tokens(tokens: Array, lengths: Array) -> Array:
    return _take_rows(tokens, jnp.cumsum(lengths) - 1, lengths > 0)


def first_rows(tokens: Array, lengths: Array, encoder: Array, decoder: Array) -> Array:
    """A plain serving step."""
    first = jnp.cumsum(lengths) - lengths + jnp.maximum(encoder - 1, 0)
    return _take_rows(tokens, first, _is_active(lengths, encoder, decoder))


def verified_rows(
    tokens: Array, lengths: Array, encoder: Array, decoder: Array, size: int
) -> Array:
    """A speculative serving step."""
    first = jnp.cumsum(lengths) - lengths + jnp.maximum(encoder - 1, 0)
    slot, rows, exists = _expand(first, _rows_per_slot(lengths, encoder), size)
    return _take_rows(tokens, rows, exists & _is_active(lengths, encoder, decoder)[slot])


def rows_by_offsets(
    tokens: Array,
    lengths: Array,
    encoder: Array,
    decoder: Array,
    by_slot: Array,
    by_row: Array | None = None,
    *,
    max_length: int,
) -> Array:
    """Either step, from Paddle's tables."""
    first = jnp.arange(len(lengths)) * max_length - by_slot + jnp.maximum(encoder - 1, 0)
    is_active = _is_active(lengths, encoder, decoder)
    if by_row is None:
        return _take_rows(tokens, first, is_active)
    row = jnp.arange(len(by_row))
    slot, place = jnp.divmod(row + by_row, max_length)
    exists = row < _rows_per_slot(lengths, encoder).sum()
    return _take_rows(tokens, first[slot] + place, exists & is_active[slot])


def _flat_mask(valid: Array, seq: int) -> Array:
    return (valid if valid.ndim == 2 else jnp.arange(seq)[None] < valid[:, None]).ravel()


def _is_active(lengths: Array, encoder: Array, decoder: Array) -> Array:
    return (lengths > 0) & ((encoder > 0) | (decoder > 0))


def _rows_per_slot(lengths: Array, encoder: Array) -> Array:
    return jnp.where(encoder > 0, jnp.minimum(lengths, 1), lengths)


def _expand(first: Array, counts: Array, size: int) -> tuple[Array, Array, Array]:
    """For runs of rows laid end to end: each place's run, its row, and whether it exists."""
    ends, places = jnp.cumsum(counts), jnp.arange(size)
    method = "compare_all" if len(ends) <= _COMPARED_SLOTS else "scan_unrolled"
    slot = jnp.minimum(jnp.searchsorted(ends, places, side="right", method=method), len(ends) - 1)
    return slot, (first - ends + counts)[slot] + places, places < ends[-1]


def _take_rows(tokens: Array, rows: Array, exists: Array | bool) -> Array:
    # Without the barrier, XLA works out the row again for every element.
    rows = lax.optimization_barrier(jnp.where(exists, rows, len(tokens)))
    return tokens.at[rows].get(mode="fill", fill_value=0)
