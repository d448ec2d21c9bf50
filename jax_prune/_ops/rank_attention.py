"""Sums, for each item, its neighbours' features times the weights of the two ranks."""

import math
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_prune._core.batch import Arrays, Call, Shapes
from jax_prune._core.define import define
from jax_prune._core.kernel import Kernel
from jax_prune._ops.elements import sum_dtype


def read_table(rank_offset: Any) -> tuple[Any, Any, Any, Any]:
    """Own ranks, neighbours' ranks and rows, and which pairs count. For NumPy or JAX arrays."""
    own, ranks, rows = rank_offset[..., :1], rank_offset[..., 1::2], rank_offset[..., 2::2]
    return own, ranks, rows, (own >= 1) & (ranks >= 1)


def bad_pairs(rank_offset: Any, items: int) -> Any:
    own, ranks, rows, counts = read_table(rank_offset)
    max_rank = ranks.shape[-1]
    return counts & ((own > max_rank) | (ranks > max_rank) | (rows < 0) | (rows >= items))


def _portable(*, x: Array, rank_offset: Array, kernel: Array, precision: str) -> Arrays:
    items, max_rank = x.shape[0], kernel.shape[0]
    own, ranks, rows, counts = read_table(rank_offset)
    bad = bad_pairs(rank_offset, items).any(-1, keepdims=True)
    wide = sum_dtype(x.dtype)
    neighbours = jnp.pad(x, ((0, 1), (0, 0)))[jnp.where(counts & ~bad, rows, items)]
    every_rank = jnp.arange(1, max_rank + 1, dtype=np.int32)
    has_rank = ranks[:, :, None] == every_rank[None, None]
    by_rank = jnp.where(has_rank[..., None], neighbours[:, :, None], 0).sum(1)
    # Multiplying for every own rank and then choosing beats grouping the items, in XLA.
    products = jnp.einsum(
        "iuf,rufo->iro",
        by_rank,
        kernel,
        precision=lax.Precision[precision],
        preferred_element_type=wide,
    )
    out = jnp.where((own == every_rank[None])[..., None], products, 0).sum(1)
    return {"out": jnp.where(bad, np.nan, out).astype(x.dtype)}


def _shapes(*, x: ShapeDtypeStruct, kernel: ShapeDtypeStruct, **_: Any) -> Shapes:
    return {"out": ShapeDtypeStruct((x.shape[0], kernel.shape[3]), x.dtype)}


def _gradient_scratch(
    _module: ModuleType, _examples: int, *, x: ShapeDtypeStruct, d_out: ShapeDtypeStruct, **_: Any
) -> int:
    """The handler splits the kernel's gradient into as many partial sums as fit into this."""
    return (x.size + d_out.size) * x.dtype.itemsize // 2


def _loses_to_xla(_platform: str, operands: Arrays, call: Call) -> bool:
    """XLA multiplies for every own rank, but does so faster on tensor cores, or for few items."""
    x, precision = operands["x"], dict(call.options)["precision"]
    takes_tensor_cores = x.dtype.itemsize < (4 if precision == "HIGHEST" else 8)
    return takes_tensor_cores or math.prod(call.batch_shape(operands)) * x.shape[-2] < 2**14


rank_attention_op = define(
    "rank_attention",
    shapes=_shapes,
    portable=_portable,
    kernel=Kernel(loses_to_xla=_loses_to_xla),
    gradient_kernel=Kernel(
        sums=("d_kernel",),
        accumulates=("d_x",),
        scratch=_gradient_scratch,
        loses_to_xla=_loses_to_xla,
    ),
)
