"""Packs a pattern's pairs into dense tiles for matrix units. `cpp/common/attention.h` reads them.

A window is 64 consecutive rows. The columns that any of them has are gathered, 64 to a tile, and a
bitmap tells which cells of the tile are pairs.
"""

from typing import Any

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


def _slots_by_marking(
    windows: Array, columns: Array, count: int, width: int
) -> tuple[Array, Array]:
    """Each pair's place among the distinct columns of its window, and each window's number."""
    marks = jnp.zeros((count, width), np.int32).at[windows, columns].set(1, mode="drop")
    ranks = jnp.cumsum(marks, 1, dtype=np.int32)
    return ranks.at[windows, columns].get(mode="clip") - 1, ranks[:, -1]


def _slots_by_sorting(windows: Array, columns: Array, count: int) -> tuple[Array, Array]:
    """The same. On a GPU, two sorts by one key take a tenth of the time of one sort by two."""
    order = lax.sort_key_val(columns, jnp.arange(len(columns), dtype=np.int32))[1]
    by_window, order = lax.sort_key_val(windows[order], order)
    is_new = (jnp.diff(by_window) != 0) | (jnp.diff(columns[order]) != 0)
    distinct = jnp.cumsum(jnp.pad(is_new, (2, 0), constant_values=True), dtype=np.int32) - 1
    firsts = distinct[pointers(by_window, count)]
    slots = distinct[1:] - 1 - firsts[by_window]
    return jnp.zeros_like(slots).at[order].set(slots, unique_indices=True), jnp.diff(firsts)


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
        slots, distinct = _slots_by_marking(windows, columns, count, width)
    else:
        slots, distinct = _slots_by_sorting(windows, columns, count)
    tiles = _tiles_for(distinct)
    if room < most_tiles(count, width, capacity):
        tiles = _within_room(tiles, jnp.bincount(windows, length=count).astype(np.int32), room)
    ends = jnp.cumsum(tiles, dtype=np.int32)
    firsts = jnp.append(jnp.where(tiles > 0, ends - tiles, room), np.int32(room))
    tile, slot, row = firsts[windows] + slots // _SIDE, slots % _SIDE, rows % _SIDE

    word = slot // 2 % 4 * 32 + row // 16 * 8 + row % 8
    bit = (slot // 8 * 4 + row // 8 % 2 * 2 + slot % 2).astype(np.uint32)
    indices = jnp.full((room, _SIDE), width, np.int32)
    bitmaps = jnp.zeros((room, _BITMAP_WORDS), np.uint32)
    return {
        "ends": ends.reshape(segments, per_segment),
        "indices": indices.at[tile, slot].set(columns, mode="drop"),
        "bitmaps": bitmaps.at[tile, word].add(np.uint32(1) << bit, mode="drop"),
    }


# From distinct pairs in any order, with (rows, columns) = `shape` for padding. The rows form
# `segments` equal runs, and no window spans two of them.
plan_tiles_op = define("plan_tiles", shapes=_shapes, portable=_portable)
