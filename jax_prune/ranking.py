"""Attention between the ranked items of a page."""

import functools

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_prune import _arguments as args
from jax_prune import _eager as eager
from jax_prune._core.operation import Implementation
from jax_prune._ops.rank_attention import bad_pairs, rank_attention_op
from jax_prune._ops.rank_offsets import rank_offsets_op


@eager.jit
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


@eager.jit
def rank_offsets(
    page_ids: ArrayLike, ranks: ArrayLike, *, max_rank: int, implementation: Implementation = None
) -> Array:
    """The table for `rank_attention`, in which the items of a page see each other and themselves.

    Rank `u` goes in slot `u - 1`. Of two items with one page and rank, all see the later one.

    Args:
      page_ids: `[..., items]`, any integers, in any order.
      ranks: `[..., items]`. An item ranked outside `1..max_rank` sees nothing and is not seen.
      max_rank: the `R` of `rank_attention`; a static int.
      implementation: "native", "xla", or None for the faster.

    Returns:
      `[..., items, 2 * max_rank + 1]` in int32, with -1 for all that is absent.
    """
    page_ids, ranks = args.labels("page_ids", page_ids), args.labels("ranks", ranks)
    args.check_ndim("page_ids", page_ids, "..., items")
    args.check_ndim("ranks", ranks, "..., items")
    if ranks.shape[-1] != page_ids.shape[-1]:
        raise ValueError(f"ranks must have shape [..., {page_ids.shape[-1]}], got {ranks.shape}")
    args.broadcast_shapes(page_ids=page_ids.shape[:-1], ranks=ranks.shape[:-1])
    max_rank = args.static_int("max_rank", max_rank, 0, 2**30 - 1)
    return _rank_offsets(page_ids, ranks, max_rank, implementation)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _rank_offsets(
    page_ids: Array, ranks: Array, max_rank: int, implementation: Implementation
) -> Array:
    ndim = max(page_ids.ndim, ranks.ndim)
    operands = {
        "page_ids": args.with_ndim(page_ids, ndim),
        "ranks": args.with_ndim(args.to_int32(ranks), ndim),
    }
    return rank_offsets_op(
        operands, batch_ndim=ndim - 1, implementation=implementation, max_rank=max_rank
    )["table"]
