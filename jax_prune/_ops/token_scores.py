"""Column sums of attention weights."""

from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_prune._core import sharding
from jax_prune._core.batch import Arrays, Call, Shapes
from jax_prune._core.define import define
from jax_prune._core.kernel import Kernel
from jax_prune._core.operation import Implementation
from jax_prune._ops.elements import sum_dtype

# A block of the kernel sums a band of columns, and needs so many bytes to repay its start and end.
_BAND_BYTES = 512
_LEAST_BLOCK_BYTES = 2**17
# XLA sums so many rows as fast, or twice as many of a small array, unless each has its own mask.
_FEW_ROWS = 1024
# On a CPU, XLA sums fewer in the time that a call takes.
_LEAST_CPU_WEIGHTS = 512


def column_sums(operands: Arrays, batch_ndim: int, implementation: Implementation) -> Array:
    """`[..., keys]`"""
    if sharding.shards(operands["weights"], -3) > 1:
        return sums_by_head(operands, batch_ndim, implementation).sum(-2)
    return token_scores_op(operands, batch_ndim=batch_ndim, implementation=implementation)["scores"]


def sums_by_head(operands: Arrays, batch_ndim: int, implementation: Implementation) -> Array:
    """`[..., heads, keys]`. Each head becomes an example, so heads may be sharded."""
    axes = {"weights": -3, "mask": -3, "query_mask": -2}
    operands = {name: jnp.expand_dims(x, axes[name]) for name, x in operands.items()}
    return column_sums(operands, batch_ndim + 1, implementation)


def _on_many_devices(operands: Arrays, call: Call) -> Arrays | None:
    """An automatic mesh shows no one whether it shards the heads, so they are kept apart."""
    if operands["weights"].shape[-3] == 1:
        return None
    return {"scores": sums_by_head(operands, call.batch_ndim, "native").sum(-2)}


def _shapes(*, weights: ShapeDtypeStruct, **_: Any) -> Shapes:
    return {"scores": ShapeDtypeStruct(weights.shape[2:], sum_dtype(weights.dtype))}


def _portable(
    *, weights: Array, mask: Array | None = None, query_mask: Array | None = None
) -> Arrays:
    if mask is not None:
        weights = jnp.where(mask if mask.dtype == np.bool_ else mask >= 0, weights, 0)
    if query_mask is not None:
        weights = jnp.where(query_mask[:, None], weights, 0)
    return {"scores": weights.sum((0, 1), dtype=sum_dtype(weights.dtype))}


def _tangent(operands: Arrays, _results: Arrays, tangents: Arrays, call: Call) -> Arrays:
    if "weights" not in tangents:
        return {}
    return token_scores_op.bind(operands | {"weights": tangents["weights"]}, call)


def _scratch(module: ModuleType, examples: int, *, weights: ShapeDtypeStruct, **_: Any) -> int:
    heads, queries, keys = weights.shape
    return module.token_scores_scratch_bytes(
        examples, heads * queries, keys, weights.dtype.itemsize
    )


def _refuses(*, weights: ShapeDtypeStruct, **_: Any) -> str | None:
    too_many = weights.shape[0] * weights.shape[1] >= 2**31
    return "an example has 2**31 rows of weights or more" if too_many else None


def _covers(platform: str, *, mask: ShapeDtypeStruct | None = None, **_: Any) -> bool:
    return platform != "cpu" or mask is None or mask.dtype == np.bool_


def _loses_to_xla(platform: str, operands: Arrays, call: Call) -> bool:
    weights = call.examples(operands)["weights"]
    heads, queries, keys = weights.shape
    if platform == "cpu":
        return heads * queries == 1 or operands["weights"].size < _LEAST_CPU_WEIGHTS
    row_bytes = keys * weights.dtype.itemsize
    mask_shape = operands["mask"].shape if "mask" in operands else (1, 1, 1)
    varies_by_row = mask_shape[-3:-1] != (1, 1)
    # The kernel reads such a mask one element at a time.
    is_askew = varies_by_row and row_bytes % 16 != 0 and mask_shape != operands["weights"].shape
    is_small = operands["weights"].size * weights.dtype.itemsize <= 2**25
    rows = heads * queries
    if rows <= _FEW_ROWS * (2 if is_small or is_askew else 1) and (is_askew or not varies_by_row):
        return True
    return rows * min(row_bytes, _BAND_BYTES) < _LEAST_BLOCK_BYTES


# weights [heads, queries, keys] give scores [keys]. `mask` is boolean, or additive in the weights'
# dtype: converting Paddle's masks first would cost a pass over memory.
token_scores_op = define(
    "token_scores",
    shapes=_shapes,
    portable=_portable,
    kernel=Kernel(
        scratch=_scratch,
        loses_to_xla=_loses_to_xla,
        covers=_covers,
        refuses=_refuses,
        on_many_devices=_on_many_devices,
    ),
    tangent=_tangent,
)
