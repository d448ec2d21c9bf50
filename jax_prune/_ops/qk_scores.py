"""Column sums of one head's attention weights, from its queries and keys."""

import functools
import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_prune._core.batch import Arrays, Call, Shapes
from jax_prune._core.define import define
from jax_prune._core.kernel import Kernel
from jax_prune._ops.elements import sum_dtype, widened

# The portable form takes so many queries at a time, or fewer to stay within so many logits.
_CHUNK_QUERIES = 256
_CHUNK_LOGITS = 2**20


def _shapes(*, key: ShapeDtypeStruct, **_: Any) -> Shapes:
    return {"scores": ShapeDtypeStruct(key.shape[:1], sum_dtype(key.dtype))}


def _in_chunks(per_query: list[Any], keys: int) -> list[Any]:
    """Splits the first axis into chunks of equal size. Zeros fill the last."""
    queries = per_query[0].shape[0]
    most = min(max(_CHUNK_LOGITS // max(keys, 1), 1), _CHUNK_QUERIES)
    chunks = max(-(-queries // most), 1)
    size = -(-queries // chunks)

    def split(x: Array) -> Array:
        padded = jnp.pad(x, [(0, chunks * size - queries)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(chunks, size, *x.shape[1:])

    return jax.tree.map(split, per_query)


def _without_padding(x: Array, mask: Array | None) -> Array:
    """Zeros, so that NaN in padding reaches no product and no gradient."""
    return widened(x if mask is None else jnp.where(mask[:, None], x, 0))


def _portable(
    *,
    query: Array,
    key: Array,
    key_mask: Array | None = None,
    query_mask: Array | None = None,
    query_offset: Array | None = None,
    scale: float,
    precision: str,
    repeats: int,
) -> Arrays:
    query, key = _without_padding(query, query_mask), _without_padding(key, key_mask)
    query = -query if scale < 0 else query
    rows, columns = (jnp.arange(x.shape[0], dtype=np.int32) for x in (query, key))

    def add_votes(scores: Array, chunk: list[Array]) -> tuple[Array, None]:
        query, votes, rows = chunk
        masks = [] if key_mask is None else [key_mask[None]]
        if query_mask is not None:
            masks.append(votes[:, None])
        if query_offset is not None:
            masks.append(columns[None] - rows[:, None] <= query_offset)
        allowed = functools.reduce(jnp.logical_and, masks) if masks else None
        products = jnp.matmul(query, key.T, precision=lax.Precision[precision])
        peak = lax.stop_gradient(products).max(1, keepdims=True, where=allowed, initial=-np.inf)
        # Scaling comes last: fused with the subtraction, it would leave a huge peak off zero.
        logits = (products - peak) * abs(scale)
        weights = jnp.exp(logits if allowed is None else jnp.where(allowed, logits, -np.inf))
        total = weights.sum(1)
        shares = jnp.where(votes, 1 / jnp.where(total == 0, 1, total), 0)
        return scores + (shares[:, None] * weights).sum(0), None

    votes = jnp.broadcast_to(True if query_mask is None else query_mask, rows.shape)
    chunks = _in_chunks([query, votes, rows // repeats], key.shape[0])
    step = jax.checkpoint(add_votes, prevent_cse=False)
    scores = lax.scan(step, jnp.zeros(key.shape[:1], key.dtype), chunks)[0]
    return {"scores": scores if key_mask is None else jnp.where(key_mask, scores, 0)}


def _scratch(
    module: ModuleType, heads: int, *, query: ShapeDtypeStruct, key: ShapeDtypeStruct, **_: Any
) -> int:
    return module.qk_scores_scratch_bytes(heads, query.shape[0], key.shape[0], key.dtype.itemsize)


def _suits_kernels(platform: str, *, query: Any, precision: str, **_: Any) -> bool:
    """On a GPU, they want tensor cores."""
    is_tf32 = query.dtype == np.float32 and precision != "HIGHEST" and query.shape[-1] <= 128
    return platform == "cpu" or query.dtype.itemsize == 2 or is_tf32


def _has_short_float32_heads(platform: str, operands: Arrays, call: Call) -> bool:
    """On a GPU their tiles are mostly padding, or so few that each block's wait shows."""
    query, key = operands["query"], operands["key"]
    tokens, dim = max(query.shape[-2], key.shape[-2]), key.shape[-1]
    are_few = dim > 64 and tokens <= 256 and math.prod(call.batch_shape(operands)) <= 16
    return platform == "cuda" and key.dtype == np.float32 and (are_few or tokens <= 0.4 * dim)


def _loses_to_xla(platform: str, operands: Arrays, call: Call) -> bool:
    queries, keys = (operands[name].shape[-2] for name in ("query", "key"))
    if _has_short_float32_heads(platform, operands, call):
        return True
    if platform == "cuda" and queries == 1 and math.prod(call.batch_shape(operands)) * keys < 2**14:
        return True  # XLA spreads these few products over the GPU, where we take a block a head
    # Without tensor cores, computing each product twice takes longer than storing a chunk of them.
    return not _suits_kernels(platform, **dict(call.options), query=operands["query"])


def _gradient_loses_to_xla(platform: str, operands: Arrays, call: Call) -> bool:
    queries, keys = (operands[name].shape[-2] for name in ("query", "key"))
    if platform == "cpu":  # tiny heads do not repay the start of their products
        return queries * keys <= 24 * 24
    if _has_short_float32_heads(platform, operands, call):
        return True
    # A block takes 64 queries past all keys, so a few leave the GPU idle.
    return math.prod(call.batch_shape(operands)) * -(-queries // 64) < 16 and keys > 4096


# query [queries, dim] and key [keys, dim] give scores [keys]. `query_offset` is present in causal
# attention, where every `repeats` queries share a position.
token_scores_from_qk_op = define(
    "token_scores_from_qk",
    shapes=_shapes,
    portable=_portable,
    kernel=Kernel(
        ("query", "key"),
        row_multiples={"cuda": 8},
        scratch=_scratch,
        loses_to_xla=_loses_to_xla,
    ),
    gradient_kernel=Kernel(
        ("query", "key", "d_query", "d_key"),
        row_multiples={"cuda": 8},
        sums=("d_key",),
        scratch=lambda _module, _heads, *, query, **_: 8 * (query.shape[0] + -query.shape[0] % 64),
        covers=_suits_kernels,
        loses_to_xla=_gradient_loses_to_xla,
    ),
)
