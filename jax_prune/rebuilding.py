"""Picks the rows of a serving step that go on to the vocabulary projection."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_prune import _arguments as args
from jax_prune import _eager as eager
from jax_prune._core.operation import Implementation
from jax_prune._ops.rebuild_padding import rebuild_padding_op, rows_per_slot
from jax_prune._ops.take_rows import through_key_data


class Rebuilt(NamedTuple):
    """The rows for the vocabulary projection, and how many the step yields."""

    tokens: Array
    count: Array  # type: ignore[assignment]  # hides tuple.count


@eager.jit
def rebuild_padding(
    tokens: ArrayLike,
    lengths: ArrayLike,
    *,
    encoder_lengths: ArrayLike,
    decoder_lengths: ArrayLike,
    speculative: bool = False,
    size: int | None = None,
    implementation: Implementation = None,
) -> Rebuilt:
    """Picks the hidden states of a serving step that go on to the vocabulary projection.

    A slot in prefill (`encoder_lengths > 0`) yields its row `encoder_lengths - 1`. One that decodes
    yields its first row, or all its rows if `speculative`. A stopped slot (both lengths 0) yields
    zeros in their place. An empty slot yields zeros, or no row if `speculative`.

    Args:
      tokens: `[total, ...]`, the slots' rows end to end.
      lengths: `[batch]`, how many rows each slot has in this step.
      encoder_lengths: `[batch]`, the prompt tokens of each slot in this step.
      decoder_lengths: `[batch]`, the tokens that each slot has decoded.
      speculative: whether the step verifies draft tokens.
      size: the static number of rows to return. By default the exact count, which for a
        speculative step needs concrete lengths; `len(tokens)` always suffices.
      implementation: "native", "xla", or None for the faster.

    Returns:
      `size` rows, with zeros after the first `count`. `count > size` shows an overflow.
    """
    tokens = args.array("tokens", tokens)
    args.check_ndim("tokens", tokens, "total, ...")
    slots = read_slots(
        lengths=lengths, encoder_lengths=encoder_lengths, decoder_lengths=decoder_lengths
    )
    lengths, encoder_lengths, decoder_lengths = slots
    if speculative and size is None:
        if args.is_traced(lengths, encoder_lengths):
            raise ValueError(
                "a speculative step with traced lengths needs a static size; "
                f"size={tokens.shape[0]}, the number of tokens, always suffices"
            )
        slots = [x if args.is_traced(x) else np.asarray(x) for x in slots]
    check_slots(("lengths", "encoder_lengths", "decoder_lengths"), *slots)
    args.check_total("the sum of lengths", slots[0], tokens)

    count = None
    if args.on_host(slots[0]) and args.on_host(slots[1]):
        count = int(rows_per_slot(*slots[:2]).sum(dtype=np.int64)) if speculative else len(lengths)
    if size is None and not speculative:
        size = lengths.shape[0]
    size = args.size_for(size, count, "the rows of this step")
    return rebuild(
        tokens, lengths, encoder_lengths, decoder_lengths, bool(speculative), size, implementation
    )


def read_slots(**lengths: Any) -> list[args.Input]:
    arrays = {name: args.integers(name, x) for name, x in lengths.items()}
    first = next(iter(arrays))
    for name, x in arrays.items():
        args.check_ndim(name, x, "batch")
        if x.shape != arrays[first].shape:
            raise ValueError(
                f"{name} must have the shape of {first} {arrays[first].shape}, got {x.shape}"
            )
    return list(arrays.values())


def check_slots(names: Sequence[str], *slots: args.Input) -> None:
    """Checks those of this step's, the encoder's and the decoder's lengths that are on the host."""
    for name, x in zip(names, slots, strict=True):
        args.check_range(name, x, 0, args.INT32_MAX)
    lengths, encoder_lengths = slots[:2]
    if args.on_host(lengths) and args.on_host(encoder_lengths):
        for slot in np.flatnonzero((encoder_lengths > lengths) & (lengths > 0)):
            raise ValueError(
                f"{names[1]} must not exceed {names[0]}, got {encoder_lengths[slot]} > "
                f"{lengths[slot]} in slot {slot}"
            )


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def rebuild(
    tokens: Array,
    lengths: Array,
    encoder_lengths: Array,
    decoder_lengths: Array,
    speculative: bool,
    size: int,
    implementation: Implementation,
) -> Rebuilt:
    """`rebuild_padding` on checked arguments."""
    data, wrap = through_key_data(tokens)
    results = rebuild_padding_op(
        {
            "x": data,
            "lengths": args.to_int32(lengths),
            "encoder_lengths": args.to_int32(encoder_lengths),
            "decoder_lengths": args.to_int32(decoder_lengths),
        },
        batch_ndim=0,
        implementation=implementation,
        speculative=speculative,
        size=size,
        transposed=False,
        linear=False,
    )
    return Rebuilt(wrap(results["rows"]), results["count"])
