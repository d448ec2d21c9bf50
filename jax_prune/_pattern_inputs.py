"""Checks the arguments of pattern constructors. It reads their values unless they are traced."""

import math
from typing import Any

import numpy as np

from jax_prune import _arguments as args


def read_shape(shape: Any) -> tuple[int, int]:
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise ValueError(f"shape must be (queries, keys), got {shape!r}")
    limit = args.INT32_MAX - 1  # pointers have one more entry
    queries = args.static_int("queries", shape[0], 0, limit)
    return queries, args.static_int("keys", shape[1], 0, limit)


def csr(
    indptr: Any, indices: Any, shape: tuple[int, int], *, pads_columns: bool = False
) -> tuple[args.Input, args.Input]:
    """With `pads_columns`, a column past the last is padding, as in a BCSR."""
    queries, keys = shape
    indptr, indices = args.integers("indptr", indptr), args.integers("indices", indices)
    args.check_ndim("indptr", indptr, "..., queries + 1")
    args.check_ndim("indices", indices, "..., capacity")
    if indptr.shape[-1] != queries + 1:
        raise ValueError(
            f"indptr must have queries + 1 = {queries + 1} entries, got {indptr.shape[-1]}"
        )
    args.broadcast_shapes(indptr=indptr.shape[:-1], indices=indices.shape[:-1])
    if not args.is_traced(indptr):
        check_pointers("indptr", np.asarray(indptr), indices.shape[-1])
        in_use = np.arange(indices.shape[-1]) < np.asarray(indptr)[..., -1:]
        if pads_columns and not args.is_traced(indices):
            in_use = in_use & (np.asarray(indices) < keys)
        check_tokens("indices", indices, in_use, keys)
    return indptr, indices


def edges(queries: Any, keys: Any, where: Any, shape: tuple[int, int]) -> tuple[args.Input, ...]:
    ends = {"queries": args.integers("queries", queries), "keys": args.integers("keys", keys)}
    for name, tokens in ends.items():
        args.check_ndim(name, tokens, "..., capacity")
    if ends["queries"].shape[-1] != ends["keys"].shape[-1]:
        given = " and ".join(str(tokens.shape[-1]) for tokens in ends.values())
        raise ValueError(f"queries and keys must be equally many, got {given}")
    joint = args.broadcast_shapes(**{name: tokens.shape for name, tokens in ends.items()})
    where = args.mask("where", where)
    args.check_broadcasts("where", where, joint, "the shape of the edges")
    for (name, tokens), size in zip(ends.items(), shape, strict=True):
        check_tokens(name, tokens, True if where is None else where, size)
    return *ends.values(), where


def blocks(
    name: str, mask: Any, block_size: Any, shape: Any, size: Any
) -> tuple[args.Input, tuple[int, ...], tuple[int, int], int]:
    """The mask, the sides of a block, the pattern's shape, and its capacity in blocks."""
    mask = args.mask(name, args.read(name, mask))
    args.check_ndim(name, mask, "..., queries, keys")
    sides = block_size if isinstance(block_size, tuple | list) else (block_size,) * 2
    if len(sides) != 2:
        raise ValueError(f"block_size must be an int or two, got {block_size!r}")
    block = tuple(args.static_int("block_size", side, 1) for side in sides)
    whole = [count * side for count, side in zip(mask.shape[-2:], block, strict=True)]
    shape = read_shape(whole if shape is None else shape)
    if any(not 0 <= most - n < side for most, n, side in zip(whole, shape, block, strict=True)):
        raise ValueError(
            f"shape must end in the last of {mask.shape[-2:]} blocks of {block}, got {shape}"
        )
    block = tuple(min(side, max(n, 1)) for side, n in zip(block, shape, strict=True))

    if args.is_traced(mask):
        if size is None:
            raise ValueError(
                f"a traced {name} needs a static size; "
                f"size={math.prod(mask.shape[-2:])} always suffices"
            )
        needed = 0
    else:
        needed = int(np.count_nonzero(np.asarray(mask), axis=(-2, -1)).max(initial=0))
    size = args.static_int("size", needed if size is None else size, needed)
    check_capacity(size * math.prod(block))
    return mask, block, shape, size


def check_pointers(name: str, indptr: np.ndarray, capacity: int) -> None:
    if np.any(indptr[..., 0] != 0):
        raise ValueError(f"{name} must start at 0, got {indptr[..., 0]}")
    falls = np.argwhere(indptr[..., 1:] < indptr[..., :-1])
    if len(falls):
        raise ValueError(f"{name} must not fall, but does after position {falls[0].tolist()}")
    args.check_range(name, indptr, 0, capacity, ", the number of entries")


def check_tokens(name: str, tokens: args.Input, in_use: Any, count: int) -> None:
    if not args.is_traced(tokens, in_use):
        tokens, in_use = np.broadcast_arrays(np.asarray(tokens), np.asarray(in_use, bool))
        args.check_range(name, tokens[in_use], 0, count - 1)


def check_capacity(capacity: int) -> None:
    if capacity > args.INT32_MAX:
        raise ValueError(f"a pattern holds at most 2**31 - 1 pairs, and this one lists {capacity}")
