"""Batches whose sequences lie end to end, without padding."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_prune import _arguments as args
from jax_prune import _eager as eager
from jax_prune._core import sharding
from jax_prune._core.operation import Implementation
from jax_prune._ops.pack import pack_op, unpack_op
from jax_prune._ops.take_rows import through_key_data
from jax_prune.rebuilding import rebuild


class Packed(NamedTuple):
    """Tokens end to end, and where each came from."""

    tokens: Array
    segment_ids: Array
    positions: Array
    offsets: Array


@eager.jit
def pack(
    x: ArrayLike,
    valid: ArrayLike,
    *,
    size: int | None = None,
    fill_value: ArrayLike = 0,
    implementation: Implementation = None,
) -> Packed:
    """Lays the valid tokens of a padded batch end to end.

    Args:
      x: `[batch, seq, ...]`, of any dtype.
      valid: lengths `[batch]`, or a mask `[batch, seq]` for left padding or holes.
      size: the static number of tokens to return. By default the exact count, which needs a
        concrete `valid`; `batch * seq` always suffices.
      fill_value: a scalar for the unused tail.
      implementation: "native", "xla", or None for the faster.

    Returns:
      `tokens [size, ...]`; the row of each in `segment_ids` and its number within that row in
      `positions`, both -1 in the tail; and `offsets [batch + 1]`, the running sum of the lengths.
      `offsets[-1] > size` shows an overflow.
    """
    x = args.array("x", x)
    args.check_ndim("x", x, "batch, seq, ...")
    batch, seq = x.shape[:2]
    args.check_axis_size("x, with batch and seq joined,", batch * seq)
    valid = _read_valid(valid)
    if valid.shape != x.shape[: valid.ndim]:
        raise ValueError(
            f"valid must be lengths {(batch,)} or a mask {(batch, seq)}, got {valid.shape}"
        )
    if size is None and args.is_traced(valid):
        raise ValueError(
            f"a traced valid needs a static size; size={batch * seq}, batch * seq, always suffices"
        )
    seen = np.asarray(valid) if size is None else valid
    _check_lengths(seen, seq, ", the length of the rows of x")
    size = args.size_for(size, _count(seen), "the valid tokens")
    return _pack(x, valid, args.fill_value(fill_value, x), size, implementation)


@eager.jit
def unpack(
    tokens: ArrayLike,
    valid: ArrayLike,
    max_length: int | None = None,
    *,
    fill_value: ArrayLike = 0,
    implementation: Implementation = None,
) -> Array:
    """The inverse of `pack`: puts tokens that lie end to end back into a padded batch.

    Args:
      tokens: `[total, ...]`, of any dtype. An unused tail is ignored.
      valid: lengths `[batch]`, or a mask `[batch, seq]`.
      max_length: the static length of the rows. By default the mask's, or the longest of the
        lengths, which must then be concrete.
      fill_value: a scalar for the padding.
      implementation: "native", "xla", or None for the faster.

    Returns:
      `[batch, max_length, ...]`, with the invalid marker for a token that lies beyond `tokens`.
    """
    tokens = args.array("tokens", tokens)
    args.check_ndim("tokens", tokens, "total, ...")
    seen = valid = _read_valid(valid)
    if max_length is None and valid.ndim == 1:
        if args.is_traced(valid):
            raise ValueError(
                "traced lengths need a static max_length; "
                f"max_length={tokens.shape[0]}, the number of tokens, always suffices"
            )
        seen = np.asarray(valid)
        max_length = int(seen.max(initial=0))
    max_length = args.static_int(
        "max_length", valid.shape[1] if max_length is None else max_length, 0
    )
    if valid.ndim == 2 and max_length != valid.shape[1]:
        raise ValueError(f"max_length must be the mask's, {valid.shape[1]}; got {max_length}")
    _check_lengths(seen, max_length, ", max_length")
    args.check_total("the number of valid tokens", valid, tokens)
    args.check_axis_size("the result, with batch and seq joined,", valid.shape[0] * max_length)
    return _unpack(tokens, valid, args.fill_value(fill_value, tokens), max_length, implementation)


@eager.jit
def last_tokens(
    tokens: ArrayLike, lengths: ArrayLike, *, implementation: Implementation = None
) -> Array:
    """The last token of each of the sequences that lie end to end.

    Args:
      tokens: `[total, ...]`, of any dtype.
      lengths: `[batch]`.
      implementation: "native", "xla", or None for the faster.

    Returns:
      `[batch, ...]`, with zeros for an empty sequence, and the invalid marker for a token that
      lies beyond `tokens`.
    """
    tokens = args.array("tokens", tokens)
    args.check_ndim("tokens", tokens, "total, ...")
    lengths = args.integers("lengths", lengths)
    args.check_ndim("lengths", lengths, "batch")
    args.check_range("lengths", lengths, 0, args.INT32_MAX)
    args.check_total("the sum of lengths", lengths, tokens)
    return _last_tokens(tokens, lengths, implementation)


def _read_valid(valid: Any) -> args.Input:
    valid = args.read("valid", valid)
    if valid.ndim not in (1, 2):
        raise ValueError(
            f"valid must be lengths [batch] or a mask [batch, seq], got shape {valid.shape}"
        )
    return args.integers("valid", valid) if valid.ndim == 1 else args.mask("valid", valid)


def _check_lengths(valid: args.Input, seq: int, reason: str) -> None:
    if valid.ndim == 1:
        args.check_range("the lengths in valid", valid, 0, seq, reason)


def _count(valid: args.Input) -> int | None:
    if not args.on_host(valid):
        return None
    return int(valid.sum(dtype=np.int64) if valid.ndim == 1 else np.count_nonzero(valid))


def _as_operand(valid: Array) -> dict[str, Array]:
    if valid.ndim == 1:
        return {"lengths": args.to_int32(valid)}
    if valid.shape[1] == 0:
        return {"lengths": jnp.zeros(valid.shape[0], np.int32)}
    return {"mask": valid.astype(bool)}


@functools.partial(jax.jit, static_argnums=(3, 4))
def _pack(
    x: Array, valid: Array, fill: Array | None, size: int, implementation: Implementation
) -> Packed:
    data, wrap = through_key_data(sharding.alike(x, ()))
    results = pack_op(
        {"x": jax.lax.collapse(data, 0, 2), **_as_operand(valid), "fill": fill},
        batch_ndim=0,
        implementation=implementation,
        size=size,
        seq=x.shape[1],
        linear=False,
    )
    return Packed(wrap(results["rows"]), *(results[name] for name in Packed._fields[1:]))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _unpack(
    tokens: Array, valid: Array, fill: Array | None, seq: int, implementation: Implementation
) -> Array:
    data, wrap = through_key_data(tokens)
    results = unpack_op(
        {"x": data, **_as_operand(valid), "fill": fill},
        batch_ndim=0,
        implementation=implementation,
        size=valid.shape[0] * seq,
        seq=seq,
        linear=False,
    )
    return wrap(results["rows"].reshape(valid.shape[0], seq, *data.shape[1:]))


@functools.partial(jax.jit, static_argnums=2)
def _last_tokens(tokens: Array, lengths: Array, implementation: Implementation) -> Array:
    # A step in which every slot reads a whole prompt.
    return rebuild(
        tokens, lengths, lengths, lengths, False, lengths.shape[0], implementation
    ).tokens
