"""The weighted means of the tokens that merge."""

from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_prune._core.batch import Arrays, Call, Shapes
from jax_prune._core.define import define
from jax_prune._core.kernel import Kernel
from jax_prune._ops.elements import widened
from jax_prune._ops.take_rows import copy_rows


def _shapes(*, x: ShapeDtypeStruct, sizes: Any, assignment: Any, moved: Any, **_: Any) -> Shapes:
    k = assignment.shape[0] - moved.shape[0]
    return {
        "means": ShapeDtypeStruct((k, *x.shape[1:]), x.dtype),
        "totals": ShapeDtypeStruct((k,), sizes.dtype),
    }


def _by_row(values: Array, rows: Array) -> Array:
    return jnp.expand_dims(values, range(1, rows.ndim))


def _portable(
    *, x: Array, sizes: Array, kept: Array, moved: Array, moved_to: Array, **_: Any
) -> Arrays:
    """Only the places that a token moves to are worked out. The others are copies."""
    merges = jnp.arange(moved.shape[0], dtype=moved.dtype)
    totals, moved_sizes = copy_rows(sizes, kept), copy_rows(sizes, moved)
    # All merges into a place add up in the row of its first.
    first = jnp.full_like(kept, moved.shape[0]).at[moved_to].min(merges, mode="drop")
    targets = copy_rows(kept, moved_to)
    sums = _by_row(copy_rows(sizes, targets), x) * copy_rows(x, targets).astype(sizes.dtype)
    terms = _by_row(moved_sizes, x) * copy_rows(x, moved).astype(sizes.dtype)
    leader = first.at[moved_to].get(mode="fill", fill_value=2**31 - 1) if kept.size else moved_to
    totals = totals.at[moved_to].add(moved_sizes, mode="drop")
    means = sums.at[leader].add(terms, mode="drop") / _by_row(copy_rows(totals, moved_to), x)
    places = jnp.where(leader == merges, moved_to, kept.shape[0])
    means = copy_rows(x, kept).at[places].set(means.astype(x.dtype), mode="drop")
    return {"means": means, "totals": totals}


def _changes(
    *,
    x: Array,
    sizes: Array,
    assignment: Array,
    means: Array,
    totals: Array,
    x_change: Array | None = None,
    sizes_change: Array | None = None,
    **_: Any,
) -> Arrays:
    """Each token adds a term to its place. So the transpose only gathers, and repeats exactly."""
    total = copy_rows(totals, assignment)
    # That leaves out padding, and lets a lone token of size 0 pass.
    is_weighed = total != 0
    total = jnp.where(is_weighed, total, 1)
    terms, changes = jnp.zeros(x.shape, sizes.dtype), jnp.zeros_like(totals)
    if x_change is not None:
        terms += _by_row(jnp.where(is_weighed, sizes, 1) / total, x) * x_change.astype(sizes.dtype)
    if sizes_change is not None:
        distance = x.astype(sizes.dtype) - copy_rows(means, assignment)
        terms += _by_row(sizes_change / total, x) * jnp.where(_by_row(is_weighed, x), distance, 0)
        changes = changes.at[assignment].add(sizes_change, mode="drop")
    sums = jnp.zeros(means.shape, sizes.dtype).at[assignment].add(terms, mode="drop")
    return {"means": sums.astype(x.dtype), "totals": changes}


def _tangent(operands: Arrays, results: Arrays, tangents: Arrays, call: Call) -> Arrays:
    changes = {f"{name}_change": tangent for name, tangent in tangents.items()}
    # A mean in 16 bits would lose a token's distance from it.
    if "sizes" in tangents and operands["x"].dtype != operands["sizes"].dtype:
        results = mean_tokens_op.bind(operands | {"x": widened(operands["x"])}, call)
    found = _changes_op.bind(operands | results | changes, call)
    return found if "sizes" in tangents else {"means": found["means"]}


_changes_op = define("mean_tokens_change", shapes=_shapes, portable=_changes)

# x [length, ...], sizes [length] in the dtype of its sums, and the results of assign_tokens.
mean_tokens_op = define(
    "mean_tokens",
    shapes=_shapes,
    portable=_portable,
    kernel=Kernel(ignores=lambda *_, **__: ["assignment"]),
    tangent=_tangent,
)
