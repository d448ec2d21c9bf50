"""Packs a pattern's pairs into dense tiles for matrix units. `cpp/common/attention.h` reads them.

A window is 64 consecutive rows. The columns that any of them has are gathered, 64 to a tile, and a
bitmap tells which cells of the tile are pairs.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_prune._core.batch import Arrays, Shapes
from jax_prune._core.define import define
from jax_prune._ops.plan_pattern import pointers

_SIDE = 64
_BITMAP_WORDS = _SIDE * _SIDE // 32

# A tile takes 768 bytes. A large pattern has room for one in so many pairs, and its sparsest
# windows may go without. Up to `_TILES_FOR_ANY_PATTERN`, there is room for the worst case.
_PAIRS_PER_DENSE_TILE = 256
_TILES_FOR_ANY_PATTERN = 2**18


def _tiles_for(count: Any) -> Any:
    return -(-count // _SIDE)


def most_tiles(windows: int, width: int, capacity: int) -> int:
    """What any pattern needs at most. All tiles but a window's last hold 64 pairs or more."""
    return min(capacity // _SIDE + min(windows, capacity), windows * _tiles_for(width))


def _sizes(shape: tuple[int, int], segments: int, capacity: int) -> tuple[int, int]:
    """The windows of one segment, and the tiles that there is room for."""
    windows = _tiles_for(shape[0] // segments)
    room = max(capacity // _PAIRS_PER_DENSE_TILE, _TILES_FOR_ANY_PATTERN) + segments * windows
    return windows, min(room, most_tiles(segments * windows, shape[1], capacity))


class _Columns(NamedTuple):
    """The distinct columns of the windows. One may stand several times, with some of its rows."""

    windows: Array  # the number of windows for padding
    columns: Array
    slots: Array  # the place among the window's columns
    row_bits: Array  # [..., 2], a word for each half of the window
    counts: Array  # of each window's columns


def _row_bit(rows: Array) -> Array:
    """Rows that share a word of the bitmap lie two bits apart, as they do there."""
    return np.uint32(1) << (rows & 16 | (rows & 6) << 1 | (rows & 8) >> 2 | rows & 1).astype("u4")


def _by_marking(windows: Array, rows: Array, columns: Array, count: int, width: int) -> _Columns:
    """One pass over the pairs, for a table of windows and columns that is not much larger."""
    bits = jnp.zeros((count, width, 2), np.uint32)
    bits = bits.at[windows, columns, rows // 32].add(_row_bit(rows), mode="drop")
    is_used = bits.any(-1)
    ranks = jnp.cumsum(is_used, 1, dtype=np.int32)
    windows, columns = jnp.indices((count, width), np.int32)
    slots = jnp.maximum(ranks - 1, 0)
    return _Columns(jnp.where(is_used, windows, count), columns, slots, bits, ranks[:, -1])


def _by_sorting(windows: Array, rows: Array, columns: Array, count: int) -> _Columns:
    """On a GPU, two sorts by one key take a tenth of the time of one sort by two."""
    order = lax.sort_key_val(columns, jnp.arange(len(columns), dtype=np.int32))[1]
    windows, order = lax.sort_key_val(windows[order], order)
    rows, columns = rows[order], columns[order]
    is_new = (jnp.diff(windows) != 0) | (jnp.diff(columns) != 0)
    distinct = jnp.cumsum(jnp.pad(is_new, (2, 0), constant_values=True), dtype=np.int32) - 1
    firsts = distinct[pointers(windows, count)]
    bits = jnp.stack([jnp.where(rows // 32 == half, _row_bit(rows), 0) for half in range(2)], -1)
    return _Columns(windows, columns, distinct[1:] - 1 - firsts[windows], bits, jnp.diff(firsts))


def _bitmaps(row_bits: Array) -> Array:
    """From [tiles, columns, 2] to the layout of a tensor core's sums."""
    words = np.arange(_BITMAP_WORDS, dtype=np.uint32)[None]
    shifts = words & 1 | (words & 14) << 1
    # Column 8 j + 2 t + e gives bits 4 j + e and 4 j + e + 2 to the words 32 t to 32 t + 31.
    by_step = row_bits.reshape(-1, 8, 4, 2, 2)
    parts = (
        (by_step[:, j, :, e].reshape(-1, 8).repeat(16, 1) >> shifts & 5) << 4 * j + e
        for j, e in np.ndindex(8, 2)
    )
    return functools.reduce(jnp.bitwise_or, parts)


def _within_room(tiles: Array, pairs: Array, room: int) -> Array:
    """Dense windows always fit, and sparse ones take what is left in their order."""
    is_dense = tiles - 1 <= pairs // _PAIRS_PER_DENSE_TILE
    left = room - jnp.where(is_dense, tiles, 0).sum(dtype=np.int32)
    fits = jnp.cumsum(jnp.where(is_dense, 0, tiles), dtype=np.int32) <= left
    return jnp.where(is_dense | fits, tiles, 0)


def _shapes(*, rows: Any, shape: tuple[int, int], segments: int, **_: Any) -> Shapes:
    windows, room = _sizes(shape, segments, rows.shape[0])
    return {
        "ends": ShapeDtypeStruct((segments, windows), np.int32),
        "indices": ShapeDtypeStruct((room, _SIDE), np.int32),
        "bitmaps": ShapeDtypeStruct((room, _BITMAP_WORDS), np.uint32),
    }


def _portable(*, rows: Array, columns: Array, shape: tuple[int, int], segments: int) -> Arrays:
    capacity, width = len(rows), shape[1]
    per_segment, room = _sizes(shape, segments, capacity)
    if not room:
        empty = _shapes(rows=rows, shape=shape, segments=segments)
        return {name: jnp.zeros(x.shape, x.dtype) for name, x in empty.items()}
    count = segments * per_segment
    segment, rows = jnp.divmod(rows, shape[0] // segments)
    windows = segment * per_segment + rows // _SIDE  # `count` for padding

    if count * width <= 4 * capacity:
        found = _by_marking(windows, rows % _SIDE, columns, count, width)
    else:
        found = _by_sorting(windows, rows % _SIDE, columns, count)
    tiles = _tiles_for(found.counts)
    if room < most_tiles(count, width, capacity):
        tiles = _within_room(tiles, jnp.bincount(windows, length=count).astype(np.int32), room)
    ends = jnp.cumsum(tiles, dtype=np.int32)
    firsts = jnp.append(jnp.where(tiles > 0, ends - tiles, room), np.int32(room))
    places = firsts[found.windows] + found.slots // _SIDE, found.slots % _SIDE

    indices = jnp.full((room, _SIDE), width, np.int32).at[places].set(found.columns, mode="drop")
    row_bits = jnp.zeros((room, _SIDE, 2), np.uint32).at[places].add(found.row_bits, mode="drop")
    return {
        "ends": ends.reshape(segments, per_segment),
        "indices": indices,
        "bitmaps": _bitmaps(row_bits),
    }


# From distinct pairs in any order, with (rows, columns) = `shape` for padding. The rows form
# `segments` equal runs, and no window spans two of them.
plan_tiles_op = define("plan_tiles", shapes=_shapes, portable=_portable)
