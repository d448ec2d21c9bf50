"""Patterns that are built under a trace, and `query_offset`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_prune as jp
from jax_prune.patterns import operands_of
from tests import references
from tests.fuzzing.case import Case, jit, spoil, tolerance_of_sums
from tests.support import normal

BATCH, BLOCK = 2, 8

# A pattern has a program of its own, so that sanitizers see each of its arrays as one buffer.
from_csr = jax.jit(jp.SparsePattern.from_csr, static_argnums=2)
from_blocks = jax.jit(
    jp.SparsePattern.from_blocks, static_argnums=1, static_argnames=("shape", "size")
)


@functools.partial(jax.jit, static_argnums=3)
def from_edges_and_tokens(queries, keys, global_tokens, length):
    edges = jp.SparsePattern.from_edges(queries, keys, (length, length))
    return edges | jp.SparsePattern.window(length, 0, 0, global_tokens=global_tokens)


def draw_mask(rng, length):
    """A corner of full tiles, and thin rows and columns with one hub each."""
    mask = rng.random((length, length)) < 2 / length
    mask[:64, :64] = rng.random((64, 64)) < 0.95
    mask[rng.integers(64, length)] = mask[:, rng.integers(64, length)] = True
    return mask


def mask_of(rows, columns, length):
    """A pair outside the shape is padding."""
    pairs = np.stack(np.broadcast_arrays(rows, columns))
    mask = np.zeros((length, length), bool)
    mask[*pairs[:, ((pairs >= 0) & (pairs < length)).all(0)]] = True
    return mask


def read_csr(indptr, indices, length):
    """The mask, and the rows whose pointers leave `indices` or lie below an earlier one."""
    is_invalid, rows, claimed = np.ones(length, bool), np.full(len(indices), -1), 0
    for row in range(length):
        begin, end = indptr[row : row + 2]
        claimed = max(claimed, min(begin, len(indices)))
        if claimed <= begin <= end <= len(indices):
            is_invalid[row], rows[begin:end] = False, row
    return mask_of(rows, indices, length), is_invalid


def draw_csr(rng, length, capacity, faults):
    indptr, indices = references.csr(draw_mask(rng, length))
    indptr = spoil(rng, indptr, capacity, faults // 2)
    indices = spoil(rng, np.resize(indices, capacity), length, 8 * faults)
    return from_csr(indptr, indices, (length, length)), *read_csr(indptr, indices, length)


def draw_edges(rng, length, capacity, faults):
    tokens = spoil(rng, rng.integers(0, length, 1), length, faults % 2)
    edges = np.argwhere(draw_mask(rng, length))
    edges = np.resize(rng.permutation(edges), (capacity - 3 * length, 2))  # the window has the rest
    queries, keys = spoil(rng, edges, length, 8 * faults).T
    is_global = np.arange(length) == tokens
    mask = mask_of(queries, keys, length) | np.eye(length, dtype=bool)
    pattern = from_edges_and_tokens(queries, keys, tokens, length)
    return pattern, mask | is_global | is_global[:, None], np.zeros(length, bool)


def draw_blocks(rng, length, capacity, faults):
    side, size = -(-length // BLOCK), capacity // BLOCK**2
    count = spoil(rng, [size], size, faults)
    blocks = (rng.permutation(side * side) < count).reshape(side, side)
    loses_pairs = (blocks.sum(1).cumsum() > size) & blocks.any(1)
    mask = (blocks & ~loses_pairs[:, None]).repeat(BLOCK, 0).repeat(BLOCK, 1)[:length, :length]
    pattern = from_blocks(blocks, BLOCK, shape=(length, length), size=size)
    return pattern, mask, loses_pairs.repeat(BLOCK)[:length]


def draw_offsets(rng, batch, queries, keys, faults):
    """Offsets, and the pairs `[batch, 1, queries, keys]` that they allow."""
    offsets = spoil(rng, rng.integers(-queries // 4, keys, batch), keys, faults)
    last_keys = np.arange(queries)[:, None] + offsets.astype(np.int64)[:, None, None, None]
    return offsets, np.arange(keys) <= last_keys


@jit
def attend(how, query, key, value, d_out, pattern, offsets):
    options = {"is_causal": True, "query_offset": offsets, "precision": "highest"}
    options["implementation"] = how
    out, pull = jax.vjp(
        lambda *qkv: jp.sparse_attention(*qkv, pattern, **options), query, key, value
    )
    # Invalid rows count as padding here, or their marker would hide all other weights.
    options["query_mask"] = ~operands_of(pattern)["invalid_rows"]
    weights, pull_weights = jax.vjp(
        lambda *qk: jp.sparse_attention_weights(*qk, pattern, **options), query, key
    )
    return {"out": out, "weights": weights, "gradients": (*pull(d_out), *pull_weights(weights))}


def attention(draw_pattern, length, capacity, dim, dtype=np.float32, **options):
    def draw(rng, faults):
        query, d_out = normal(rng, (2, BATCH, length, 2, dim), dtype)
        key, value = normal(rng, (2, BATCH, length, 1, dim), dtype)
        pattern, mask, is_invalid = draw_pattern(rng, length, capacity, faults)
        offsets, is_causal = draw_offsets(rng, BATCH, length, length, faults // 2)
        out, weights, gradients = references.attention(
            query, key, value, mask & is_causal, d_out=d_out
        )
        gradients += (
            *references.attention_weights_gradients(query, key, mask & is_causal, weights),
        )
        out[:, is_invalid] = np.nan
        weights = np.pad(weights[..., mask], [(0, 0), (0, 0), (0, capacity - mask.sum())])
        expected = {"out": out, "weights": weights, "gradients": gradients}
        return (query, key, value, d_out, pattern, offsets), expected

    return Case("sparse_attention", attend, draw, tolerance_of_sums(dtype), **options)


def paddle_flat_csr(matrices, length):
    capacity = matrices * length * length // 3

    def run(how, query, key, value, crows, cols):
        return {
            "out": jp.paddle.sparse_attention(query, key, value, (crows, cols), implementation=how)
        }

    def draw(rng, faults):
        arrays = normal(rng, (3, matrices, length, 1, 8))
        masks = rng.random((matrices, length, length)) < 0.3
        crows = spoil(rng, references.csr(masks)[0], capacity, faults // 2)
        cols = spoil(rng, np.resize(np.nonzero(masks)[2], capacity), length, 8 * faults)

        # A matrix with bad pointers leaves in doubt where the later ones begin.
        masks, is_invalid, start = np.zeros_like(masks), np.ones((matrices, length), bool), 0
        for matrix, indptr in enumerate(crows.astype(np.int64)):
            if indptr[0] != 0 or (np.diff(indptr) < 0).any():
                break
            masks[matrix], is_invalid[matrix] = read_csr(start + indptr, cols, length)
            start += indptr[-1]
        out = references.attention(*arrays, masks[:, None])[0]
        out[is_invalid] = np.nan
        return (*arrays.swapaxes(2, 3), crows.ravel(), cols), {"out": out.swapaxes(1, 2)}

    return Case("sparse_attention", jit(run), draw, tolerance_of_sums(np.float32))


# The first three share one compiled attention. A GPU takes narrow heads by tiles or by rows,
# window by window, and wide ones by tiles. It cuts a window of over 16 tiles into parts.
# Weights take tiles from 32 pairs a row on, so in the first three and not in the fourth.
CASES = {
    "csr": attention(draw_csr, 203, 6528, 8),
    "edges": attention(draw_edges, 203, 6528, 8),
    "blocks": attention(draw_blocks, 203, 6528, 8),
    "csr-long_windows": attention(draw_csr, 1101, 9001, 64, jnp.bfloat16, draws=6),
    "paddle_flat_csr": paddle_flat_csr(3, 37),
}
