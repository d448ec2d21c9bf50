"""The indices behind token merging: who would join whom, and where each token ends up."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_prune._core.batch import Arrays, Shapes
from jax_prune._core.define import define
from jax_prune._core.kernel import Kernel
from jax_prune._ops.elements import gather, sum_dtype, widened
from jax_prune._ops.take_rows import invert_indices


def _ranks(mask: Array, unused: int) -> Array:
    """Counts the true places from 0."""
    return jnp.where(mask, jnp.cumsum(mask, dtype=np.int32) - 1, unused)


def _look_up(table: Array, indices: Array, beyond: int) -> Array:
    filler = np.array(beyond, table.dtype)
    return gather(table, indices, filler, filler)


def _deal_shapes(*, metric: ShapeDtypeStruct, mask: Any = None) -> Shapes:
    shapes = {
        "metric": metric,
        "norms": ShapeDtypeStruct(metric.shape[:1], sum_dtype(metric.dtype)),
    }
    return shapes if mask is None else shapes | {"order": ShapeDtypeStruct(mask.shape, np.int32)}


def _deal(*, metric: Array, mask: Array | None = None) -> Arrays:
    length = metric.shape[0]
    if mask is None:
        norms = jnp.linalg.norm(widened(metric), axis=1)
        norms = jnp.where(norms == 0, 1, norms)
        return {"metric": metric, "norms": jnp.where(jnp.isfinite(norms), norms, 0)}
    order = invert_indices(_ranks(mask, length), length)
    dealt = _deal(metric=_look_up(metric, order, 0))
    return dealt | {"norms": jnp.where(order < length, dealt["norms"], 0), "order": order}


def _match_shapes(*, norms: ShapeDtypeStruct, **_: Any) -> Shapes:
    shape = ((norms.shape[0] + 1) // 2,)
    return {
        "similarity": ShapeDtypeStruct(shape, norms.dtype),
        "targets": ShapeDtypeStruct(shape, np.int32),
    }


def _match(*, metric: Array, norms: Array, precision: str) -> Arrays:
    # Dividing afterwards leaves 16-bit floats to the tensor cores, which multiply them exactly.
    least = None if metric.dtype.itemsize == 2 else lax.Precision[precision]
    products = jnp.matmul(
        metric[::2], metric[1::2].T, precision=least, preferred_element_type=norms.dtype
    )
    scores = jnp.where(norms[None, 1::2] != 0, products / norms[None, 1::2], -np.inf)
    targets = scores.argmax(1) if scores.shape[1] != 0 else jnp.zeros(scores.shape[:1])
    similarity = scores.max(1, initial=-np.inf) / norms[::2]
    return {"similarity": similarity, "targets": targets.astype(np.int32)}


def _assign_shapes(*, chosen: ShapeDtypeStruct, length: int, **_: Any) -> Shapes:
    (merges,) = chosen.shape
    sizes = {"kept": length - merges, "moved": merges, "moved_to": merges, "assignment": length}
    return {name: ShapeDtypeStruct((size,), np.int32) for name, size in sizes.items()}


def _assign(
    *, chosen: Array, targets: Array, mask: Any = None, order: Any = None, length: int
) -> Arrays:
    (merges,) = chosen.shape
    k = length - merges
    mask = jnp.ones(length, bool) if mask is None else mask

    def position(turns: Array) -> Array:
        return turns if order is None else _look_up(order, turns, length)

    needed = jnp.arange(merges, dtype=np.int32) < mask.sum(dtype=np.int32) - k
    moved = jnp.where(needed, position(2 * chosen), length)
    merge_of = invert_indices(moved, length)
    stays = mask & (merge_of == merges)
    places = _ranks(stays, k)
    joined = position(2 * _look_up(targets, chosen, 0) + 1)
    moved_to = jnp.where(needed, _look_up(places, joined, k), k)
    return {
        "kept": invert_indices(places, k),
        "moved": moved,
        "moved_to": moved_to,
        "assignment": jnp.where(stays, places, _look_up(moved_to, merge_of, k)),
    }


# Moves the valid rows of metric [length, dim] to the front, so that padding does not change the two
# sets. `order` has their positions. A norm of 0 marks what is similar to nothing: padding, and a
# row whose norm is not finite.
deal_tokens_op = define("deal_tokens", shapes=_deal_shapes, portable=_deal)

# The even rows are sources and the odd ones targets. Gives each source's most similar target.
match_tokens_op = define("match_tokens", shapes=_match_shapes, portable=_match, kernel=Kernel())

# `chosen` lists sources, best first. As many are merged as leave `length - len(chosen)` tokens.
# `kept` and `moved` are positions in the input, and the other results places in the output.
assign_tokens_op = define("assign_tokens", shapes=_assign_shapes, portable=_assign, kernel=Kernel())
