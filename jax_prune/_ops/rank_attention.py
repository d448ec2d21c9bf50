"""Sums, for each item, its neighbours' features times the weights of the two ranks."""

import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_prune._core.batch import Arrays, Call, Shapes
from jax_prune._core.define import define
from jax_prune._core.kernel import Kernel
from jax_prune._ops.elements import spoilt, widened

_PARTIAL_SUMS_BYTES = 2**25


def read_table(rank_offset: Any) -> tuple[Any, Any, Any, Any]:
    """Own ranks, neighbours' ranks and rows, and which pairs count. For NumPy or JAX arrays."""
    own, ranks, rows = rank_offset[..., :1], rank_offset[..., 1::2], rank_offset[..., 2::2]
    return own, ranks, rows, (own >= 1) & (ranks >= 1)


def bad_pairs(rank_offset: Any, items: int) -> Any:
    own, ranks, rows, counts = read_table(rank_offset)
    max_rank = ranks.shape[-1]
    return counts & ((own > max_rank) | (ranks > max_rank) | (rows < 0) | (rows >= items))


def _add_by_rank(neighbours: Array, places: Array) -> Array:
    return jnp.zeros_like(neighbours).at[places].add(neighbours, mode="drop")


def _portable(*, x: Array, rank_offset: Array, kernel: Array, precision: str) -> Arrays:
    items, max_rank = x.shape[0], kernel.shape[0]
    own, ranks, rows, counts = read_table(rank_offset)
    bad = bad_pairs(rank_offset, items).any(-1, keepdims=True)
    is_used = counts & ~bad
    neighbours = jnp.pad(widened(x), ((0, 1), (0, 0)))[jnp.where(is_used, rows, items)]
    by_rank = jax.vmap(_add_by_rank)(neighbours, jnp.where(is_used, ranks - 1, max_rank))
    every_rank = jnp.arange(1, max_rank + 1, dtype=np.int32)
    factor = np.float32 if x.dtype == np.float16 else x.dtype  # a repeated rank's sum may overflow
    # Multiplies for every own rank: grouping the items would copy the kernel for each example.
    products = jnp.einsum(
        "iuf,rufo->iro",
        by_rank.astype(factor),
        kernel.astype(factor),
        precision=lax.Precision[precision],
    )
    out = jnp.where((own == every_rank[None])[..., None], products, 0).sum(1)
    return {"out": spoilt(out, bad).astype(x.dtype)}


def _shapes(*, x: ShapeDtypeStruct, kernel: ShapeDtypeStruct, **_: Any) -> Shapes:
    return {"out": ShapeDtypeStruct((x.shape[0], kernel.shape[3]), x.dtype)}


def _sorting_scratch(_module: ModuleType, _examples: int, *, x: ShapeDtypeStruct, **_: Any) -> int:
    return 6 * x.shape[0]


def _gradient_scratch(
    module: ModuleType, examples: int, *, x: ShapeDtypeStruct, d_out: ShapeDtypeStruct, **_: Any
) -> int:
    """The handler splits the kernel's gradient into as many partial sums as fit into this."""
    d_x_sums = 4 * x.size + 16 if x.dtype.itemsize == 2 else 0
    room = 2 * (x.size + d_out.size) * x.dtype.itemsize
    enough = d_x_sums + _sorting_scratch(module, examples, x=x) + _PARTIAL_SUMS_BYTES // examples
    return jax.core.max_dim(d_x_sums, jax.core.min_dim(room, enough))


def _is_too_narrow(platform: str, operands: Arrays, _call: Call) -> bool:
    """On a CPU, a pair's bookkeeping then outweighs its product for every rank."""
    features, outputs = operands["kernel"].shape[-2:]
    return platform == "cpu" and (features + 1) * (outputs + 4) < 110


_kernel = functools.partial(Kernel, takes_symbolic_sizes=True, loses_to_xla=_is_too_narrow)

rank_attention_op = define(
    "rank_attention",
    shapes=_shapes,
    portable=_portable,
    kernel=_kernel(scratch=_sorting_scratch),
    gradient_kernel=_kernel(sums=("d_kernel",), scratch=_gradient_scratch),
)
