"""Turns pairs, in any order and with repeats, into the arrays that attention kernels read."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_prune._core.batch import Arrays, Shapes
from jax_prune._core.define import define


def rows_of_entries(indptr: Array, capacity: int) -> Array:
    """The row of each entry under a rising `indptr`; the number of rows for padding."""
    ends = (
        jnp.zeros(capacity, np.int32)
        .at[indptr[1:]]
        .add(1, mode="drop", wrap_negative_indices=False)
    )
    return jnp.cumsum(ends, dtype=np.int32)


def pointers(sorted_ids: Array, count: int) -> Array:
    """Where each of the ids `0..count` begins. None is greater."""
    is_last = sorted_ids != jnp.append(sorted_ids, np.int32(count))[1:]
    ends = jnp.zeros(count + 1, np.int32).at[jnp.where(is_last, sorted_ids, count) + 1]
    return lax.cummax(ends.set(jnp.arange(1, len(sorted_ids) + 1, dtype=np.int32), mode="drop"))


def _portable_csr_rows(*, indptr: Array, capacity: int) -> Arrays:
    queries = indptr.shape[0] - 1
    rising = lax.cummax(jnp.clip(indptr, 0, capacity))
    # A row is sound if it lies in the buffer and no earlier row has claimed its entries.
    invalid = (indptr[:-1] != rising[:-1]) | (indptr[1:] != rising[1:])
    rows = rows_of_entries(rising, capacity)
    rows = jnp.where(jnp.arange(capacity, dtype=np.int32) < rising[0], queries, rows)
    return {"rows": rows, "invalid_rows": invalid}


def _portable_mask_pairs(*, mask: Array, size: int) -> Arrays:
    counts = mask.sum(1, dtype=np.int32)
    ends = jnp.cumsum(counts, dtype=np.int32)
    fits = (ends <= size) & (lax.cummin(ends) >= 0)  # the sum may wrap round
    indptr = lax.cummax(jnp.pad(jnp.where(fits, ends, 0), (1, 0)))
    places = indptr[:-1, None] + jnp.cumsum(mask, 1, dtype=np.int32) - 1
    columns = jnp.full(size, mask.shape[1], np.int32)
    columns = columns.at[jnp.where(mask & fits[:, None], places, size)].set(
        lax.broadcasted_iota(np.int32, mask.shape, 1), mode="drop"
    )
    rows = rows_of_entries(indptr, size)
    return {"rows": rows, "columns": columns, "invalid_rows": ~fits & (counts > 0)}


def _join_shapes(*, rows: Any, more_rows: Any, invalid_rows: Any, **_: Any) -> Shapes:
    joined = ShapeDtypeStruct((rows.shape[0] + more_rows.shape[0],), np.int32)
    return {"rows": joined, "columns": joined, "invalid_rows": invalid_rows}


def _portable_join(**pairs: Array) -> Arrays:
    joined = {n: jnp.append(pairs[n], pairs[f"more_{n}"]) for n in ("rows", "columns")}
    return joined | {"invalid_rows": pairs["invalid_rows"] | pairs["more_invalid_rows"]}


def _portable_plan(
    *, rows: Array, columns: Array, invalid_rows: Array, where: Array | None = None, keys: int
) -> Arrays:
    queries, capacity = invalid_rows.shape[0], rows.shape[0]
    kept = (rows >= 0) & (rows < queries) & (columns >= 0) & (columns < keys)
    if queries:
        kept &= ~invalid_rows.at[rows].get(mode="clip")
    if where is not None:
        kept &= where
    entries = jnp.arange(capacity, dtype=np.int32)

    def rises(rows: Array, columns: Array) -> Array:
        """Whether each pair is greater than the one before it."""
        later = (rows[1:] > rows[:-1]) | ((rows[1:] == rows[:-1]) & (columns[1:] > columns[:-1]))
        return jnp.pad(later, (1, 0), constant_values=True)[:capacity]

    def as_given() -> tuple[Array, ...]:
        fillers = zip((rows, columns, entries), (queries, keys, capacity), strict=True)
        return tuple(jnp.where(kept, x, filler) for x, filler in fillers)

    def without_gaps(kept: Array, *arrays: Array) -> tuple[Array, ...]:
        places = jnp.where(kept, jnp.cumsum(kept, dtype=np.int32) - 1, capacity)
        return tuple(
            jnp.full(capacity, filler, np.int32).at[places].set(x, mode="drop")
            for x, filler in zip(arrays, (queries, keys, capacity), strict=True)
        )

    def sorted_once_each() -> tuple[Array, ...]:
        *pairs, origins = lax.sort((jnp.where(kept, rows, queries), columns, entries), num_keys=2)
        return without_gaps(rises(*pairs) & (pairs[0] < queries), *pairs, origins)

    is_unsorted = ~rises(rows, columns) & (rows < queries)
    follows_gap = kept & ~jnp.pad(kept, (1, 0), constant_values=True)[:capacity]
    disorder = jnp.where(is_unsorted, 2, follows_gap.astype(np.int32)).max(initial=0)
    remedies = [as_given, lambda: without_gaps(kept, rows, columns, entries), sorted_once_each]
    rows, columns, origins = lax.switch(disorder, remedies)
    # Under jit, XLA drops this sort unless a gradient needs it.
    by_column, column_indices = lax.sort_key_val(columns, rows)
    return {
        "indptr": pointers(rows, queries),
        "rows": rows,
        "indices": columns,
        "column_indptr": pointers(by_column, keys),
        "column_indices": column_indices,
        "origins": origins,
    }


def _plan_shapes(
    *, rows: ShapeDtypeStruct, invalid_rows: ShapeDtypeStruct, keys: int, **_: Any
) -> Shapes:
    return {
        "indptr": ShapeDtypeStruct((invalid_rows.shape[0] + 1,), np.int32),
        "rows": rows,
        "indices": rows,
        "column_indptr": ShapeDtypeStruct((keys + 1,), np.int32),
        "column_indices": rows,
        "origins": rows,
    }


# The row of each CSR entry, and the rows that a bad `indptr` spoils.
csr_rows_op = define(
    "csr_rows",
    shapes=lambda *, indptr, capacity: {
        "rows": ShapeDtypeStruct((capacity,), np.int32),
        "invalid_rows": ShapeDtypeStruct((indptr.shape[0] - 1,), np.bool_),
    },
    portable=_portable_csr_rows,
)

# The first `size` pairs of a dense mask, and the rows that lose some.
mask_pairs_op = define(
    "mask_pairs",
    shapes=lambda *, mask, size: {
        "rows": ShapeDtypeStruct((size,), np.int32),
        "columns": ShapeDtypeStruct((size,), np.int32),
        "invalid_rows": ShapeDtypeStruct(mask.shape[:1], np.bool_),
    },
    portable=_portable_mask_pairs,
)

# Two lists of pairs end to end. An explicit mesh would not concatenate them if only one is mapped.
join_pairs_op = define("join_pairs", shapes=_join_shapes, portable=_portable_join)

# The pairs by row and by column. `origins` is where each entry of `indices` stood in the input.
plan_pattern_op = define("plan_pattern", shapes=_plan_shapes, portable=_portable_plan)
