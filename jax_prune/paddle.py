"""PaddlePaddle's five operators, with their own argument order, layouts and masks.

Indices are int64 in JAX's x64 mode. Matrix products run at full precision.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_prune import _arguments as args
from jax_prune import _eager as eager
from jax_prune import ranking, rebuilding, selection, tokens
from jax_prune._core import sharding
from jax_prune._core.operation import Implementation
from jax_prune._ops.rank_attention import bad_pairs, read_table
from jax_prune._ops.rebuild_by_offsets import rebuild_by_offsets_op
from jax_prune._ops.rebuild_padding import rows_per_slot
from jax_prune._ops.take_rows import take_rows_op, through_key_data
from jax_prune._ops.token_scores import column_sums
from jax_prune._paddle_attention import attend
from jax_prune._token_trees import read_tokens

__all__ = ["fused_token_prune", "kthvalue", "rank_attention", "rebuild_padding", "sparse_attention"]


class Slimmed(NamedTuple):
    slimmed_x: Array
    cls_inds: Array


class Attended(NamedTuple):
    out: Array
    softmax: Array


class Ranked(NamedTuple):
    input_help: Array
    out: Array
    ins_rank: Array


@eager.jit
def fused_token_prune(
    attn: ArrayLike,
    x: ArrayLike,
    mask: ArrayLike,
    new_mask: ArrayLike,
    keep_first_token: bool = True,
    keep_order: bool = False,
    *,
    implementation: Implementation = None,
) -> Slimmed:
    """Keeps the tokens of `x [batch, seq, channels]` that receive the most attention.

    Args:
      attn: `[batch, heads, seq, seq]`.
      x: the tokens.
      mask: broadcasts to `attn`. A weight counts where `mask >= 0`, or where a boolean is true.
      new_mask: only `new_mask.shape[2]`, the number of tokens to keep, is used; or that int.
      keep_first_token: always keep token 0.
      keep_order: list tokens by position instead of by falling score.
      implementation: "native", "xla", or None for the faster.
    """
    attn, x, mask = args.floats("attn", attn), args.array("x", x), args.read("mask", mask)
    args.check_ndim("attn", attn, "batch, heads, seq, seq")
    args.check_broadcasts("mask", mask, attn.shape, "the shape of attn")
    if mask.dtype != np.bool_ and args.on_host(mask) and mask.dtype != attn.dtype:
        mask = mask >= 0
    if np.ndim(new_mask) not in (0, 4):
        raise ValueError(
            f"new_mask must be an int or have shape [batch, heads, k, k], got {np.shape(new_mask)}"
        )
    k = np.shape(new_mask)[2] if np.ndim(new_mask) else new_mask
    k = args.static_int("the k of new_mask", k, 0, attn.shape[3])
    x = read_tokens("x", x, (attn.shape[0], attn.shape[3]), "attn's batch and seq")
    return _prune(attn, x, mask, k, bool(keep_first_token), bool(keep_order), implementation)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _prune(
    attn: Array,
    x: Array,
    mask: Array,
    k: int,
    keep_first: bool,
    keep_order: bool,
    implementation: Implementation,
) -> Slimmed:
    if mask.dtype not in (np.bool_, attn.dtype):
        mask = mask >= 0
    operands = jax.lax.stop_gradient({"weights": attn, "mask": args.with_ndim(mask, 4)})
    scores = column_sums(operands, 1, implementation)
    kept = tokens.prune_tokens(
        x, scores, k, keep_first=keep_first, keep_order=keep_order, implementation=implementation
    )
    return Slimmed(kept.tokens, kept.indices.astype(args.index_dtype()))


@eager.jit
def kthvalue(
    x: ArrayLike,
    k: int,
    axis: int | None = None,
    keepdim: bool = False,
    *,
    implementation: Implementation = None,
) -> selection.Selected:
    """The k-th smallest element along `axis`, the last by default, and its index."""
    values, indices = selection.kthvalue(
        x, k, -1 if axis is None else axis, keepdims=keepdim, implementation=implementation
    )
    return selection.Selected(values, indices.astype(args.index_dtype()))


@eager.jit
def rank_attention(
    x: ArrayLike,
    rank_offset: ArrayLike,
    rank_param: ArrayLike,
    max_rank: int = 3,
    max_size: int = 0,
    *,
    implementation: Implementation = None,
) -> Ranked:
    """Rank attention of `x [items, features]` with `rank_param [R * R * features, out]`.

    Returns:
      With `m = max(items, max_size)`: the gathered rows by slot `[m, R * features]`, the output
      `[items, out]`, and the own ranks as floats `[m, 1]`. Under `jit`, unused ones cost nothing.
    """
    x, rank_param = args.floats("x", x), args.floats("rank_param", rank_param)
    rank_offset = args.integers("rank_offset", rank_offset)
    args.check_same_dtype(x=x, rank_param=rank_param)
    args.check_ndim("x", x, "items, features")
    args.check_ndim("rank_offset", rank_offset, "items, 2 * max_rank + 1")
    args.check_ndim("rank_param", rank_param, "max_rank * max_rank * features, out")
    max_rank = args.static_int("max_rank", max_rank, 1)
    max_size = args.static_int("max_size", max_size, 0)
    if rank_param.shape[0] != max_rank**2 * x.shape[1]:
        raise ValueError(
            f"rank_param must have max_rank * max_rank * features = {max_rank**2 * x.shape[1]} "
            f"rows, got {rank_param.shape[0]}"
        )
    kernel = sharding.reshape(rank_param, (max_rank, max_rank, x.shape[1], rank_param.shape[1]))
    out = ranking.rank_attention(
        x, rank_offset, kernel, precision="highest", implementation=implementation
    )
    input_help, ins_rank = _rank_inputs(x, rank_offset, max_size, implementation)
    return Ranked(input_help, out, ins_rank)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _rank_inputs(
    x: Array, rank_offset: Array, max_size: int, implementation: Implementation
) -> tuple[Array, Array]:
    items, features = x.shape
    rank_offset = sharding.alike(rank_offset, ())
    padding = jax.core.max_dim(max_size - items, 0)
    table = jnp.pad(args.to_int32(rank_offset), ((0, padding), (0, 0)), constant_values=-1)
    own, _, rows, counts = read_table(table)
    rows = jnp.where(bad_pairs(table, items), -1, jnp.where(counts, rows, items))
    gathered = _take_rows(x, rows.ravel(), implementation)
    by_item = sharding.reshape(gathered, (rows.shape[0], rows.shape[1] * features))
    return by_item, own.astype(x.dtype)


def _take_rows(x: Array, indices: Array, implementation: Implementation) -> Array:
    operands = {"x": x, "indices": indices}
    results = take_rows_op(operands, batch_ndim=0, implementation=implementation, distinct=False)
    return results["rows"]


@eager.jit
def rebuild_padding(
    tmp_out: ArrayLike,
    cum_offsets: ArrayLike,
    seq_len_this_time: ArrayLike,
    seq_lens_decoder: ArrayLike,
    seq_lens_encoder: ArrayLike,
    output_padding_offset: ArrayLike | None,
    max_input_length: int,
    *,
    implementation: Implementation = None,
) -> Array:
    """The rows of `tmp_out [tokens, dim]` that go on to the vocabulary projection.

    Slot `b` starts at row `b * max_input_length - cum_offsets[b]`. The result has one row for each
    slot, or one for each entry of `output_padding_offset` if that is given.
    """
    tmp_out = args.array("tmp_out", tmp_out)
    args.check_ndim("tmp_out", tmp_out, "tokens, ...")
    cum_offsets = _column("cum_offsets", cum_offsets)
    batch = cum_offsets.shape[0]
    given = {
        "seq_len_this_time": seq_len_this_time,
        "seq_lens_encoder": seq_lens_encoder,
        "seq_lens_decoder": seq_lens_decoder,
    }
    _, *slots = rebuilding.read_slots(
        cum_offsets=cum_offsets, **{name: _column(name, x)[:batch] for name, x in given.items()}
    )
    rebuilding.check_slots(list(given), *slots)
    limit = args.INT32_MAX // batch if isinstance(batch, int) and batch else args.INT32_MAX
    max_input_length = args.static_int("max_input_length", max_input_length, 1, limit)
    offsets = output_padding_offset
    if offsets is not None:
        offsets = _column("output_padding_offset", offsets)
    if all(map(args.on_host, (cum_offsets, *slots))):
        _check_rows(tmp_out.shape[0], cum_offsets, slots[0], slots[1], offsets, max_input_length)
    return _rebuild(tmp_out, cum_offsets, slots, offsets, max_input_length, implementation)


def _column(name: str, value: Any) -> args.Input:
    value = args.integers(name, value)
    if value.ndim == 0 or value.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must have shape [n] or [n, 1], got {value.shape}")
    return sharding.alike(value, ()).ravel()


def _check_rows(
    total: int,
    cum_offsets: np.ndarray,
    lengths: np.ndarray,
    encoder_lengths: np.ndarray,
    offsets: args.Input | None,
    max_input_length: int,
) -> None:
    """Checks that the slots, and the rows that `offsets` names, lie in the tokens."""
    starts = np.arange(len(lengths)) * max_input_length - cum_offsets
    edges = np.stack([starts, starts + lengths])[:, lengths > 0]
    args.check_range("the rows that cum_offsets gives the slots", edges, 0, total)
    if offsets is not None and args.on_host(offsets):
        offsets = offsets[: rows_per_slot(lengths, encoder_lengths).sum()]
        slot, place = np.divmod(np.arange(len(offsets)) + offsets, max_input_length)
        args.check_range("the slots that output_padding_offset names", slot, 0, len(lengths) - 1)
        rows = (starts + np.maximum(encoder_lengths, 1) - 1)[slot] + place
        rows = rows[lengths[slot] > 0]
        args.check_range("the rows that output_padding_offset names", rows, 0, total - 1)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _rebuild(
    tmp_out: Array,
    cum_offsets: Array,
    slots: list[Array],
    offsets: Array | None,
    max_input_length: int,
    implementation: Implementation,
) -> Array:
    data, wrap = through_key_data(tmp_out)
    names = "lengths", "encoder_lengths", "decoder_lengths", "slot_offsets", "row_offsets"
    tables = jax.tree.map(args.to_int32, [*slots, cum_offsets, offsets])
    results = rebuild_by_offsets_op(
        {"x": data, **dict(zip(names, tables, strict=True))},
        batch_ndim=0,
        implementation=implementation,
        max_length=max_input_length,
    )
    return wrap(results["rows"])


def sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    sparse_mask: Any,
    key_padding_mask: ArrayLike | None = None,
    attn_mask: ArrayLike | None = None,
    *,
    return_softmax: bool = False,
    implementation: Implementation = None,
) -> Array | Attended:
    """Attention over CSR matrices, on `[batch, heads, seq, dim]`.

    Args:
      query: `[batch, heads, seq, dim]`.
      key: likewise.
      value: likewise.
      sparse_mask: `batch * heads` matrices of `seq x seq`. A `SparsePattern`, which is planned only
        once; a `BCSR`; or the flat `(crows, cols)`, in which each matrix has `seq + 1` pointers
        from 0 and the columns lie end to end.
      key_padding_mask: `[batch, seq]`; 0 drops a key.
      attn_mask: `[seq, seq]`; 0 drops a pair.
      return_softmax: also return the probabilities, laid out as the given columns are. The first
        entry of a repeated pair gets its probability.
      implementation: "native", "xla", or None for the faster.
    """
    masks = sparse_mask, key_padding_mask, attn_mask
    out, softmax = attend(query, key, value, *masks, bool(return_softmax), implementation)
    return out if softmax is None else Attended(out, softmax)
