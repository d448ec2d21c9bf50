"""Builds rank attention's table from each item's page and rank."""

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_prune._core.batch import Arrays
from jax_prune._core.define import define
from jax_prune._core.kernel import Kernel


def _portable(*, page_ids: Array, ranks: Array, max_rank: int) -> Arrays:
    count = page_ids.shape[0]
    items = jnp.arange(count, dtype=np.int32)
    sorted_ids, order = lax.sort_key_val(page_ids, items, is_stable=False)
    numbers = jnp.cumsum(sorted_ids != jnp.roll(sorted_ids, 1), dtype=np.int32)
    pages = jnp.zeros_like(items).at[order].set(numbers, unique_indices=True)

    is_ranked = (ranks >= 1) & (ranks <= max_rank)
    slots = jnp.where(is_ranked, ranks - 1, max_rank)
    winners = jnp.full((count + 1, max_rank), -1, np.int32).at[pages, slots].max(items, mode="drop")
    rows = jnp.where(is_ranked[:, None], winners[pages], -1)
    seen_ranks = jnp.where(rows >= 0, jnp.arange(1, max_rank + 1, dtype=np.int32)[None], -1)
    pairs = jnp.stack([seen_ranks, rows], -1).reshape(count, 2 * max_rank)
    return {"table": jnp.concatenate([jnp.where(is_ranked, ranks, -1)[:, None], pairs], 1)}


rank_offsets_op = define(
    "rank_offsets",
    shapes=lambda *, page_ids, ranks, max_rank: {
        "table": ShapeDtypeStruct((page_ids.shape[0], 2 * max_rank + 1), np.int32)
    },
    portable=_portable,
    kernel=Kernel(
        scratch=lambda _module, _examples, *, ranks, max_rank, **_: (
            4 * (3 + max_rank) * ranks.shape[0]
        ),
        takes_symbolic_sizes=True,
    ),
)
