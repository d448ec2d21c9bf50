"""Attention over a pattern in plain JAX and PyTorch. Arrays are [batch, seq, heads, dim]."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.case import Function, to_torch
from benchmarks.machine import torch
from benchmarks.patterns import BIGBIRD_BLOCK, Pattern
from benchmarks.timing import Call

_FLEX_BLOCK = 128
# FlexAttention's default tiles do not divide blocks of 64.
_SMALL_FLEX_TILES = {
    "BLOCK_M": 64,
    "BLOCK_N": 64,
    "BLOCK_M1": 32,
    "BLOCK_N1": 64,
    "BLOCK_M2": 64,
    "BLOCK_N2": 32,
}


def dense(query: Array, key: Array, value: Array, mask: Array, backend: Any) -> Array:
    return jax.nn.dot_product_attention(
        query, key, value, mask=mask[None, None], implementation=backend
    )


def per_edge(query: Array, key: Array, value: Array, rows: Array, columns: Array) -> Array:
    """Segment sums over the pairs, as graph libraries do it."""
    segments: dict[str, Any] = {"num_segments": query.shape[1], "indices_are_sorted": True}

    def one_example(q: Array, k: Array, v: Array) -> Array:
        logits = jnp.einsum("ehd,ehd->eh", q[rows], k[columns], preferred_element_type=jnp.float32)
        logits *= q.shape[-1] ** -0.5
        peaks = jax.lax.stop_gradient(jax.ops.segment_max(logits, rows, **segments))
        weights = jnp.exp(logits - peaks[rows])[..., None]
        total = jax.ops.segment_sum(weights * v[columns], rows, **segments)
        return (total / jax.ops.segment_sum(weights, rows, **segments)).astype(q.dtype)

    if len(query) == 1:  # a batch axis would change the gathers and scatters that XLA emits
        return one_example(query[0], key[0], value[0])[None]
    return jax.vmap(one_example)(query, key, value)


def occupied_blocks(mask: np.ndarray, side: int) -> tuple[np.ndarray, ...]:
    """The row, column and mask of each block that holds a pair."""
    count = len(mask) // side
    blocks = mask.reshape(count, side, count, side).swapaxes(1, 2)
    rows, columns = np.nonzero(blocks.any((2, 3)))
    return rows, columns, blocks[rows, columns]


def blocked(
    query: Array, key: Array, value: Array, rows: Array, columns: Array, masks: Array
) -> Array:
    """Dense products on the occupied blocks alone."""
    batch, seq, heads, dim = query.shape
    side = masks.shape[-1]
    segments: dict[str, Any] = {"num_segments": seq // side, "indices_are_sorted": True}
    q, k, v = (
        x.reshape(batch, -1, side, heads, dim).transpose(1, 0, 3, 2, 4) for x in (query, key, value)
    )
    logits = jnp.where(masks[:, None, None], q[rows] @ k[columns].mT * dim**-0.5, -jnp.inf)
    peaks = jax.ops.segment_max(logits.max(-1, keepdims=True), rows, **segments)
    weights = jnp.exp(logits - jax.lax.stop_gradient(peaks)[rows])
    out = jax.ops.segment_sum(weights @ v[columns], rows, **segments)
    out /= jax.ops.segment_sum(weights.sum(-1, keepdims=True), rows, **segments)
    return out.transpose(1, 0, 3, 2, 4).reshape(query.shape)


def masked_sdpa(arrays: Sequence[Array], mask: np.ndarray, backward: bool) -> Call:
    tensors = to_torch(*arrays)
    allowed = torch.from_numpy(mask).to(tensors[0].device)
    bias = torch.where(allowed, 0.0, -1e9).to(tensors[0].dtype)
    attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, attn_mask=bias)
    return _torch_call(attend, tensors, backward)


def flex(arrays: Sequence[Array], mask: np.ndarray, backward: bool, pattern: Pattern) -> Call:
    from torch.nn.attention.flex_attention import create_block_mask

    rule = pattern.rule
    table = None if rule else torch.from_numpy(mask).cuda()

    def by_rule(batch: Any, head: Any, i: Any, j: Any) -> Any:
        return rule(i, j)

    def by_table(batch: Any, head: Any, i: Any, j: Any) -> Any:
        return table[i, j]

    side = pattern.block or _FLEX_BLOCK
    allows = by_rule if rule else by_table
    block_mask = create_block_mask(allows, None, None, *mask.shape, BLOCK_SIZE=side)
    tiles = _SMALL_FLEX_TILES if side == BIGBIRD_BLOCK else None
    attend = functools.partial(_compiled_flex(), block_mask=block_mask, kernel_options=tiles)
    return _torch_call(attend, to_torch(*arrays), backward)


@functools.cache
def _compiled_flex() -> Function:
    from torch.nn.attention.flex_attention import flex_attention

    compiled = torch.compile(flex_attention, dynamic=False)
    # Each workload compiles anew, and past the limit PyTorch falls back to a slow form.
    torch._dynamo.config.recompile_limit = 64
    return compiled


def _torch_call(attend: Function, tensors: Sequence[Any], backward: bool) -> Call:
    """PyTorch puts heads before the sequence. The transposes are views and launch nothing."""
    leaves = [x.transpose(1, 2).detach().requires_grad_(backward) for x in tensors]

    def call() -> list[Any]:
        out = attend(*leaves)
        gradients = torch.autograd.grad(out, leaves, out) if backward else ()
        return [x.transpose(1, 2) for x in (out, *gradients)]

    return call
