"""Attention of one head over the pairs of a CSR pattern, and its probabilities."""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_prune._core.batch import Arrays, Call, Shapes
from jax_prune._core.define import define
from jax_prune._core.kernel import Kernel
from jax_prune._ops.elements import spoilt, sum_dtype, widened
from jax_prune._ops.plan_pattern import rows_of_entries
from jax_prune._ops.plan_tiles import most_tiles

# The portable form gathers this many pairs for each token at a time, whatever the pattern.
_PAIRS_PER_TOKEN = 4


def _gather(x: Array, indices: Array) -> Array:
    """Zeros for a dropped pair, so that NaN in padding reaches no product and no gradient."""
    x = jnp.pad(x, [(0, 1)] + [(0, 0)] * (x.ndim - 1))
    return x.at[indices].get(mode="clip")


def _scan_pairs(
    step: Callable[..., tuple[Any, Any]], carry: Any, tokens: int, *per_pair: tuple[Array, Any]
) -> tuple[Any, Any]:
    """Scans over chunks of pairs, so that no array holds pairs x dim. Arrays come with fillers."""
    pairs = per_pair[0][0].shape[0]
    chunks = max(-(-pairs // max(_PAIRS_PER_TOKEN * tokens, 1024)), 1)
    size = -(-pairs // chunks)
    split = [
        jnp.pad(x, (0, chunks * size - pairs), constant_values=filler).reshape(chunks, size)
        for x, filler in per_pair
    ]
    carry, outputs = lax.scan(jax.checkpoint(step, prevent_cse=False), carry, split)
    return carry, None if outputs is None else outputs.reshape(chunks * size)[:pairs]


def _softmax(
    *,
    query: Array,
    key: Array,
    indptr: Array,
    indices: Array,
    key_mask: Array | None = None,
    query_mask: Array | None = None,
    mask: Array | None = None,
    query_offset: Array | None = None,
    scale: float,
    **_: Any,
) -> tuple[Array, Array, Array, Array]:
    """Each pair's row, column and probability, and each row's log-sum-exp in base 2.

    A pair that is padding or masked has the row and column just past the last.
    """
    queries, keys = query.shape[0], key.shape[0]
    query, key = widened(query), widened(key)  # before the scans, which sum their gradients
    query = -query if scale < 0 else query
    rows, columns = rows_of_entries(indptr, indices.shape[0]), indices
    allowed = (rows < queries) & (columns >= 0) & (columns < keys)
    if queries and keys:
        if key_mask is not None:
            allowed &= key_mask.at[columns].get(mode="clip")
        if query_mask is not None:
            allowed &= query_mask.at[rows].get(mode="clip")
        if mask is not None:  # clipping also broadcasts an axis of size 1
            allowed &= mask.at[rows, columns].get(mode="clip")
    if query_offset is not None:
        allowed &= columns - rows <= query_offset
    rows, columns = jnp.where(allowed, rows, queries), jnp.where(allowed, columns, keys)

    def dot(_carry: None, pair: list[Array]) -> tuple[None, Array]:
        return None, (_gather(query, pair[0]) * _gather(key, pair[1])).sum(-1)

    products = _scan_pairs(dot, None, queries + keys, (rows, queries), (columns, keys))[1]
    lowest = jnp.full(queries + 1, jnp.finfo(products.dtype).min, products.dtype)
    peak = lowest.at[rows].max(lax.stop_gradient(products))
    # Scaling comes last: fused with the subtraction, it would leave a huge peak off zero.
    weights = jnp.where(allowed, jnp.exp((products - peak[rows]) * abs(scale)), 0)
    total = jnp.zeros_like(peak).at[rows].add(weights)
    total = jnp.where(total == 0, 1, total)
    lse = (peak * abs(scale) + jnp.log(total)) / math.log(2)
    return rows, columns, weights / total[rows], lse[:queries]


def _portable(*, value: Array, query: Array, invalid_rows: Array, **rest: Any) -> Arrays:
    rows, columns, weights, lse = _softmax(query=query, **rest)
    queries, keys, value = query.shape[0], value.shape[0], widened(value)

    def add(out: Array, pair: list[Array]) -> tuple[Array, None]:
        return out.at[pair[0]].add(pair[2][:, None] * _gather(value, pair[1])), None

    out = jnp.zeros((queries + 1, value.shape[1]), weights.dtype)
    out = _scan_pairs(add, out, queries + keys, (rows, queries), (columns, keys), (weights, 0))[0]
    is_invalid = invalid_rows & rest.get("query_mask", True)
    out = spoilt(out[:queries], is_invalid[:, None])
    rounded = out.astype(query.dtype)
    return {"out": rounded, "lse": lse, "remainder": (out - widened(rounded)).astype(query.dtype)}


def _shapes(
    *, query: ShapeDtypeStruct, value: ShapeDtypeStruct, is_differentiated: bool = False, **_: Any
) -> Shapes:
    out = ShapeDtypeStruct((query.shape[0], value.shape[1]), query.dtype)
    shapes = {"out": out, "lse": ShapeDtypeStruct(query.shape[:1], sum_dtype(query.dtype))}
    return shapes | {"remainder": out} if is_differentiated and out.dtype.itemsize == 2 else shapes


_TILES = ("tile_ends", "tile_indices", "tile_bitmaps")
_COLUMNS = tuple(f"column_{name}" for name in ("indptr", "indices", *_TILES))
_ALL_TILES = (*_TILES, *_COLUMNS[2:])


def _unused_tiles(
    platform: str, *, query: ShapeDtypeStruct, indices: ShapeDtypeStruct, precision: str, **_: Any
) -> tuple[str, ...]:
    """The batch has no say, since a gradient with more examples must round its logits alike."""
    queries, dim = query.shape
    # A few brief rows end before the first tile of such wide heads would, in float32.
    is_brief = queries <= 512 and indices.shape[0] <= 4 * queries and dim > 64
    # Tensor cores take no more than TF32.
    too_wide = query.dtype.itemsize >= (4 if precision == "HIGHEST" or is_brief else 8)
    return _ALL_TILES if platform == "cuda" and too_wide else ()


def _unused_for_weights(platform: str, **arguments: Any) -> tuple[str, ...]:
    """Short rows do not repay tiles."""
    pairs, queries = (arguments[name].shape[0] for name in ("indices", "query"))
    return _ALL_TILES if pairs < 32 * queries else _unused_tiles(platform, **arguments)


def _unused_for_weights_gradient(platform: str, **arguments: Any) -> tuple[str, ...]:
    return _ALL_TILES if platform == "cpu" else _unused_for_weights(platform, **arguments)


def _has_room_for_all_tiles(**operands: Any) -> dict[str, bool]:
    return {
        prefix + "all_tiled": operands[prefix + "tile_indices"].shape[0]
        >= most_tiles(
            operands[prefix + "tile_ends"].size, operands[other].shape[0], operands["indices"].size
        )
        for prefix, other in (("", "key"), ("column_", "query"))
        if prefix + "tile_ends" in operands
    }


def _scratch(
    is_gradient: bool,
    module: ModuleType,
    heads: int,
    *,
    query: ShapeDtypeStruct,
    key: ShapeDtypeStruct,
    indices: ShapeDtypeStruct,
    value: ShapeDtypeStruct | None = None,
    tile_indices: ShapeDtypeStruct | None = None,
    **_: Any,
) -> int:
    tiles = 0 if tile_indices is None else tile_indices.shape[0]
    dim = max(x.shape[1] for x in (key, value) if x is not None)
    entry_bytes = indices.shape[0] * np.dtype(sum_dtype(key.dtype)).itemsize * (value is None)
    sizes = query.shape[0], key.shape[0], dim, tiles, entry_bytes
    return module.attention_scratch_bytes(heads, *sizes, is_gradient)


def _loses_to_xla(platform: str, operands: Arrays, _call: Call) -> bool:
    """With tiny heads and short rows, the CPU kernel's bookkeeping outweighs the products."""
    dim = max(operands[name].shape[-1] for name in ("query", "value") if name in operands)
    pairs, queries = operands["indices"].shape[-1], operands["query"].shape[-2]
    return platform == "cpu" and dim <= 4 and pairs < 16 * queries


_INTERLEAVED = ("query", "key", "value", "out", "remainder", "d_query", "d_key", "d_value", "d_out")
_kernel = functools.partial(
    Kernel, _INTERLEAVED, row_multiples={"cuda": 8}, loses_to_xla=_loses_to_xla
)

# query [queries, dim], key [keys, dim] and value [keys, value_dim], with the leaves of a pattern.
# `query_offset` is present in causal attention.
sparse_attention_op = define(
    "sparse_attention",
    shapes=_shapes,
    portable=_portable,
    kernel=_kernel(
        ignores=lambda platform, **rest: _COLUMNS + _unused_tiles(platform, **rest),
        attributes=_has_room_for_all_tiles,
        scratch=functools.partial(_scratch, False),
    ),
    gradient_kernel=_kernel(
        sums=("d_key", "d_value"),
        ignores=_unused_tiles,
        attributes=_has_room_for_all_tiles,
        scratch=functools.partial(_scratch, True),
    ),
    saved=("out", "lse", "remainder"),
    private=("lse", "remainder"),
)

sparse_attention_weights_op = define(
    "sparse_attention_weights",
    shapes=lambda *, query, indices, **_: {"weights": ShapeDtypeStruct(indices.shape, query.dtype)},
    portable=lambda **arguments: {
        "weights": _softmax(**arguments)[2].astype(arguments["query"].dtype)
    },
    kernel=_kernel(
        ignores=lambda platform, **rest: _COLUMNS + _unused_for_weights(platform, **rest),
        attributes=_has_room_for_all_tiles,
        scratch=functools.partial(_scratch, False),
    ),
    gradient_kernel=_kernel(
        sums=("d_key",),
        ignores=_unused_for_weights_gradient,
        attributes=_has_room_for_all_tiles,
        scratch=functools.partial(_scratch, True),
    ),
    saved=("weights",),
)
