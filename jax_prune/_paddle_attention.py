"""Paddle's sparse attention: its layout, its masks, and its three forms of a pattern."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_prune import _arguments as args
from jax_prune import _eager as eager
from jax_prune import _pattern_inputs, attention, patterns
from jax_prune._core import sharding
from jax_prune._core.operation import Implementation
from jax_prune._flat_csr import FlatCsr, plan_flat_csr, read_flat_csr
from jax_prune._ops.add_rows import add_rows
from jax_prune.patterns import SparsePattern

_LAYOUT = "batch, heads, seq, dim"


class _BatchedCsr(NamedTuple):
    indptr: args.Input
    indices: args.Input


def attend(query: Any, key: Any, value: Any, sparse_mask: Any, *rest: Any) -> tuple[Array, Any]:
    """`_plan_and_attend`, once the host has validated what is not yet a pattern."""
    if not isinstance(sparse_mask, SparsePattern):
        query = args.floats("query", query)
        args.check_ndim("query", query, _LAYOUT)
        batch, heads, seq, _ = query.shape
        sparse_mask = _read_csr(sparse_mask, batch * heads, seq)
    return _plan_and_attend(query, key, value, sparse_mask, *rest)


def _read_csr(csr: Any, matrices: int, seq: int) -> FlatCsr | _BatchedCsr:
    if isinstance(csr, tuple | list) and len(csr) == 2:
        return read_flat_csr(csr[0], csr[1], matrices, seq)
    if not (hasattr(csr, "n_sparse") and hasattr(csr, "indptr")):
        raise TypeError(
            "sparse_mask must be a SparsePattern, a BCSR or (crows, cols), "
            f"got {type(csr).__name__}"
        )
    if csr.shape[-2:] != (seq, seq):
        raise ValueError(f"sparse_mask must hold matrices of {(seq, seq)}, got {csr.shape[-2:]}")
    return _BatchedCsr(*_pattern_inputs.csr(csr.indptr, csr.indices, (seq, seq), pads_columns=True))


@eager.jit
def _plan_and_attend(
    query: Any,
    key: Any,
    value: Any,
    sparse_mask: SparsePattern | FlatCsr | _BatchedCsr,
    key_padding_mask: Any,
    attn_mask: Any,
    return_softmax: bool,
    implementation: Implementation,
) -> tuple[Array, Array | None]:
    """The output, and the probabilities if they are asked for."""
    arrays = {"query": query, "key": key, "value": value}
    arrays = {name: args.floats(name, x) for name, x in arrays.items()}
    for name, x in arrays.items():
        args.check_ndim(name, x, _LAYOUT)
        if x.shape[:3] != arrays["query"].shape[:3]:
            raise ValueError(f"{name} must begin as query {arrays['query'].shape}, got {x.shape}")
    batch, heads, seq, _ = arrays["query"].shape
    key_mask = _read_mask("key_padding_mask", key_padding_mask, (batch, seq), "[batch, seq]")
    mask = _read_mask("attn_mask", attn_mask, (seq, seq), "[seq, seq]")

    if isinstance(sparse_mask, FlatCsr):
        pattern, origins = plan_flat_csr(sparse_mask, batch * heads, seq, mask)
        mask = None
    elif isinstance(sparse_mask, _BatchedCsr):
        pattern, origins = patterns.plan_csr(*sparse_mask, seq)
    else:
        pattern, origins = sparse_mask, None
    if len(pattern.leading_shape) == 1 and pattern.leading_shape != (batch * heads,):
        raise ValueError(
            f"sparse_mask must hold batch * heads = {batch * heads} matrices, "
            f"got {pattern.leading_shape[0]}"
        )
    options = isinstance(sparse_mask, FlatCsr), return_softmax, implementation
    return _attend(arrays, pattern, origins, {"key_mask": key_mask, "mask": mask}, *options)


def _read_mask(name: str, mask: Any, shape: tuple[int, int], layout: str) -> args.Input | None:
    """Of any dtype. Converting one on the device here would hide that it is a constant."""
    if mask is None:
        return None
    mask = args.read(name, mask)
    args.check_ndim(name, mask, layout.strip("[]"))
    args.check_broadcasts(name, mask, shape, layout)
    return mask.astype(bool) if args.on_host(mask) else mask


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _attend(
    arrays: dict[str, Array],
    pattern: SparsePattern,
    origins: Array | None,
    masks: dict[str, Any],
    is_flat: bool,
    return_softmax: bool,
    implementation: Implementation,
) -> tuple[Array, Array | None]:
    out_shape = arrays["value"].shape
    batch, heads, seq, _ = out_shape
    masks = {name: x.astype(bool) for name, x in masks.items() if x is not None}
    invalid_rows = patterns.operands_of(pattern)["invalid_rows"]
    has_joint_axis = len(pattern.leading_shape) == 1
    if has_joint_axis:
        pattern = pattern.reshape(batch, heads)
    if is_flat:  # one long sequence with one head
        arrays, masks = sharding.alike((arrays, masks), ())
        length = batch * heads * seq
        arrays = {n: sharding.reshape(x, (1, 1, length, x.shape[3])) for n, x in arrays.items()}
        if "key_mask" in masks:
            by_head = jnp.broadcast_to(masks["key_mask"][:, None], (batch, heads, seq))
            masks = {"key_mask": sharding.reshape(by_head, (length,))}

    def over(*names: str) -> Array:
        moved = {name: arrays[name].swapaxes(1, 2) for name in names}
        return attention.attend(
            moved, pattern, masks, False, None, None, "highest", implementation, heads_first=True
        )

    out = sharding.reshape(over("query", "key", "value").swapaxes(1, 2), out_shape)
    if not return_softmax:
        return out, None
    softmax = over("query", "key")
    if is_flat:
        softmax = softmax[0, 0]
    elif has_joint_axis:
        softmax = sharding.reshape(softmax, (batch * heads, softmax.shape[2]))
    if origins is not None:
        origins = args.with_ndim(origins, softmax.ndim)
        softmax = add_rows(softmax, origins, softmax.shape, distinct=True)
        softmax = attention.mark_lost_rows(softmax, args.with_ndim(invalid_rows, softmax.ndim))
    return out, softmax
