"""Attention between the ranked items of a page."""

import functools

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_prune import _arguments as args
from jax_prune._core.operation import Implementation
from jax_prune._ops.rank_attention import bad_pairs, rank_attention_op


def rank_attention(
    x: ArrayLike,
    rank_offset: ArrayLike,
    kernel: ArrayLike,
    *,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """Mixes each item's neighbours, with weights chosen by its rank and by theirs.

    An item of rank `r` gets the sum of `x[j] @ kernel[r - 1, u - 1]` over its pairs `(u, j)`.

    Args:
      x: `[..., items, features]`.
      rank_offset: `[..., items, 2 * R + 1]`: the item's own rank, then `R` pairs of a neighbour's
        rank and row, in any order. Ranks count from 1, and a rank below that means absent.
      kernel: `[R, R, features, out]`.
      precision: as in `jnp.matmul`; None is TF32 for float32 on a GPU.
      implementation: "native", "xla", or None for the faster.

    Returns:
      `[..., items, out]`. The gradient for `x` is a scatter-add, so on a GPU its rounding may
      differ from run to run.
    """
    x, kernel = args.floats("x", x), args.floats("kernel", kernel)
    rank_offset = args.integers("rank_offset", rank_offset)
    args.check_same_dtype(x=x, kernel=kernel)
    args.check_ndim("x", x, "..., items, features")
    args.check_ndim("rank_offset", rank_offset, "..., items, 2 * R + 1")
    args.check_ndim("kernel", kernel, "R, R, features, out")
    items, features = x.shape[-2:]
    max_rank = kernel.shape[0]
    if kernel.shape[1:3] != (max_rank, features):
        raise ValueError(f"kernel must have shape [R, R, {features}, out], got {kernel.shape}")
    if rank_offset.shape[-2:] != (items, 2 * max_rank + 1):
        raise ValueError(
            f"rank_offset must have shape [..., {items}, {2 * max_rank + 1}] for {items} items "
            f"and {max_rank} ranks, got {rank_offset.shape}"
        )
    args.broadcast_shapes(x=x.shape[:-2], rank_offset=rank_offset.shape[:-2])
    if args.on_host(rank_offset):
        for *item, _ in np.argwhere(bad_pairs(rank_offset, items)).tolist():
            raise ValueError(
                f"rank_offset must hold ranks up to {max_rank} and rows in 0..{items - 1}, "
                f"got {rank_offset[tuple(item)].tolist()} for item {item}"
            )
    return _rank_attention(x, rank_offset, kernel, args.precision(precision), implementation)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _rank_attention(
    x: Array, rank_offset: Array, kernel: Array, precision: str, implementation: Implementation
) -> Array:
    batch_ndim = max(x.ndim, rank_offset.ndim) - 2
    operands = {
        "x": args.with_ndim(x, batch_ndim + 2),
        "rank_offset": args.with_ndim(args.to_int32(rank_offset), batch_ndim + 2),
        "kernel": args.with_ndim(kernel, batch_ndim + 4),
    }
    return rank_attention_op(
        operands, batch_ndim=batch_ndim, implementation=implementation, precision=precision
    )["out"]
