"""The indices behind token merging: who would join whom, and where each token ends up."""

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_prune._core.batch import Arrays, Shapes
from jax_prune._core.define import define
from jax_prune._core.kernel import Kernel
from jax_prune._ops.elements import gather, sum_dtype
from jax_prune._ops.take_rows import invert_indices


def _ranks(mask: Array, unused: int) -> Array:
    """Counts the true places from 0."""
    return jnp.where(mask, jnp.cumsum(mask, dtype=np.int32) - 1, unused)


def _look_up(table: Array, indices: Array, beyond: int) -> Array:
    filler = np.array(beyond, table.dtype)
    return gather(table, indices, filler, filler)


def _match_shapes(*, metric: ShapeDtypeStruct, **_: ShapeDtypeStruct) -> Shapes:
    shape = ((metric.shape[0] + 1) // 2,)
    return {
        "similarity": ShapeDtypeStruct(shape, sum_dtype(metric.dtype)),
        "sources": ShapeDtypeStruct(shape, np.int32),
        "targets": ShapeDtypeStruct(shape, np.int32),
    }


def _match(*, metric: Array, mask: Array | None = None) -> Arrays:
    length = metric.shape[0]
    positions = jnp.arange(length, dtype=np.int32)
    if mask is not None:  # valid tokens alternate, so that padding does not change the two sets
        positions = invert_indices(_ranks(mask, length), length)
        metric = _look_up(metric, positions, 0)
    wide = sum_dtype(metric.dtype)
    norm = jnp.linalg.norm(metric.astype(wide), axis=1)
    norm = jnp.where(norm == 0, 1, norm)
    sources, targets = positions[::2], positions[1::2]
    # Dividing afterwards leaves 16-bit floats to the tensor cores, which multiply them exactly.
    precision = None if metric.dtype.itemsize == 2 else lax.Precision.HIGHEST
    products = jnp.matmul(
        metric[::2], metric[1::2].T, precision=precision, preferred_element_type=wide
    )
    similarity = products / norm[None, 1::2]
    similarity = jnp.where(targets[None] < length, similarity, -np.inf)
    best = similarity.argmax(1) if length > 1 else jnp.zeros_like(sources)
    return {
        "similarity": similarity.max(1, initial=-np.inf) / norm[::2],
        "sources": sources,
        "targets": _look_up(targets, best, length),
    }


def _assign_shapes(*, chosen: ShapeDtypeStruct, mask: ShapeDtypeStruct, **_: object) -> Shapes:
    (merges,), (length,) = chosen.shape, mask.shape
    sizes = {"kept": length - merges, "moved": merges, "moved_to": merges, "assignment": length}
    return {name: ShapeDtypeStruct((size,), np.int32) for name, size in sizes.items()}


def _assign(*, chosen: Array, sources: Array, targets: Array, mask: Array) -> Arrays:
    (merges,), (length,) = chosen.shape, mask.shape
    k = length - merges
    needed = jnp.arange(merges, dtype=np.int32) < mask.sum(dtype=np.int32) - k
    moved = jnp.where(needed, _look_up(sources, chosen, length), length)
    merge_of = invert_indices(moved, length)
    stays = mask & (merge_of == merges)
    places = _ranks(stays, k)
    moved_to = jnp.where(needed, _look_up(places, _look_up(targets, chosen, length), k), k)
    return {
        "kept": invert_indices(places, k),
        "moved": moved,
        "moved_to": moved_to,
        "assignment": jnp.where(stays, places, _look_up(moved_to, merge_of, k)),
    }


# metric [length, dim] gives, for every other valid token, its position (`sources`; `length` past
# the last), that of the most similar of the remaining tokens (`targets`), and that similarity.
match_tokens_op = define("match_tokens", shapes=_match_shapes, portable=_match)

# `chosen` lists matches, best first. As many are merged as leave `length - len(chosen)` tokens.
# `kept` and `moved` are positions in the input, and the other results places in the output.
assign_tokens_op = define("assign_tokens", shapes=_assign_shapes, portable=_assign, kernel=Kernel())
