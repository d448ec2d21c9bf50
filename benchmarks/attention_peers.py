"""Attention over a pattern in plain JAX and PyTorch. Arrays are [batch, seq, heads, dim]."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.case import Function, to_torch
from benchmarks.machine import on_gpu, torch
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


def dense(
    query: Array, key: Array, value: Array, mask: Array, key_mask: Any = None, *, backend: Any
) -> Array:
    mask = mask[None, None] if key_mask is None else mask & key_mask[:, None, None]
    return jax.nn.dot_product_attention(query, key, value, mask=mask, implementation=backend)


def dense_weights(query: Array, key: Array, rows: Array, columns: Array) -> Array:
    logits = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32)
    mask = jnp.zeros(logits.shape[2:], bool).at[rows, columns].set(True)
    weights = jax.nn.softmax(jnp.where(mask, logits * query.shape[-1] ** -0.5, -jnp.inf))
    return weights.astype(query.dtype)[..., rows, columns]


def per_edge(
    query: Array, key: Array, value: Array, rows: Array, columns: Array, key_mask: Any = None
) -> Array:
    """Segment sums over the pairs, as graph libraries do it."""
    # Told that they are sorted, XLA takes minutes to compile a sum of wider rows for a GPU.
    is_narrow = value.size // value.shape[1] <= 2048 or not on_gpu()

    def one_example(q: Array, k: Array, v: Array, key_mask: Array | None) -> Array:
        weights = _exponentials(q, k, rows, columns, key_mask)[..., None]
        total = jax.ops.segment_sum(weights * v[columns], rows, len(q), is_narrow)
        return (total / _row_sums(weights, rows, len(q))).astype(q.dtype)

    return _for_examples(one_example, query, key, value, key_mask)


def weights_per_edge(query: Array, key: Array, rows: Array, columns: Array) -> Array:
    def one_example(q: Array, k: Array) -> Array:
        # Widened first, or the gathers' gradients would add up in 16 bits.
        weights = _exponentials(q.astype(jnp.float32), k.astype(jnp.float32), rows, columns)
        return (weights / _row_sums(weights, rows, len(q))[rows]).astype(q.dtype).T

    return _for_examples(one_example, query, key)


def _exponentials(q: Array, k: Array, rows: Array, columns: Array, key_mask: Any = None) -> Array:
    logits = jnp.einsum("ehd,ehd->eh", q[rows], k[columns], preferred_element_type=jnp.float32)
    logits *= q.shape[-1] ** -0.5
    if key_mask is not None:
        logits = jnp.where(key_mask[columns, None], logits, -1e30)
    peaks = jax.ops.segment_max(logits, rows, len(q), indices_are_sorted=True)
    return jnp.exp(logits - jax.lax.stop_gradient(peaks)[rows])


_row_sums = functools.partial(jax.ops.segment_sum, indices_are_sorted=True)


def _for_examples(function: Function, *arrays: Array | None) -> Array:
    if len(arrays[0]) == 1:  # a batch axis would change the gathers and scatters that XLA emits
        return function(*jax.tree.map(lambda x: x[0], arrays))[None]
    return jax.vmap(function)(*arrays)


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
