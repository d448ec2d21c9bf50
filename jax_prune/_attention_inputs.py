"""Checks the arguments that all functions of queries and keys share, and splits them by head."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jax_prune import _arguments as args
from jax_prune._core import sharding
from jax_prune._core.batch import Arrays, Shape
from jax_prune._ops.elements import widened

_MAX_DIM = 256


def arrays(given: dict[str, Any]) -> tuple[dict[str, args.Input], Shape]:
    """The query, the key and perhaps the value, and their batch axes."""
    converted = {name: args.floats(name, x) for name, x in given.items()}
    return converted, _batch_shape(converted)


def _batch_shape(arrays: dict[str, args.Input]) -> Shape:
    """Checks that the arrays fit together."""
    for name, x in arrays.items():
        args.check_ndim(name, x, "..., seq, heads, dim")
        if x.shape[-1] > _MAX_DIM:
            raise ValueError(
                f"{name} may have a head size of {_MAX_DIM} at most, got {x.shape[-1]}"
            )
    args.check_same_dtype(**arrays)
    query, key = arrays["query"], arrays["key"]
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key must have query's head size {query.shape[-1]}, got {key.shape[-1]}")
    if key.shape[-2] != query.shape[-2] and (not key.shape[-2] or query.shape[-2] % key.shape[-2]):
        raise ValueError(f"key's heads must divide query's {query.shape[-2]}, got {key.shape[-2]}")
    value: args.Input = arrays.get("value", key)
    if value.shape[-3:-1] != key.shape[-3:-1]:
        raise ValueError(
            f"value must have key's length and heads {key.shape[-3:-1]}, got {value.shape[-3:-1]}"
        )
    return args.broadcast_shapes(**{name: x.shape[:-3] for name, x in arrays.items()})


def masks(given: dict[str, Any], batch: Shape, queries: int, keys: int) -> dict[str, args.Input]:
    """Those that are not None. Checks the shapes of `key_mask` and `query_mask`."""
    found = {name: args.mask(name, x) for name, x in given.items() if x is not None}
    args.check_broadcasts("key_mask", found.get("key_mask"), (*batch, keys), "[..., keys]")
    args.check_broadcasts(
        "query_mask", found.get("query_mask"), (*batch, queries), "[..., queries]"
    )
    return found


def query_offset(offset: Any, is_causal: bool, batch: Shape, queries: int, keys: int) -> args.Input:
    """None unless `is_causal`."""
    if not is_causal:
        if offset is not None:
            raise ValueError("query_offset needs is_causal=True")
        return None
    if offset is None and queries != keys:
        raise ValueError(
            f"is_causal with {queries} queries and {keys} keys needs query_offset: 0 aligns "
            f"the first query with the first key, {keys - queries} the last with the last"
        )
    offset = args.integers("query_offset", 0 if offset is None else offset)
    args.check_broadcasts("query_offset", offset, batch, "the batch axes")
    return offset


def static_scale(
    arrays: dict[str, args.Input], scale: Any, query_mask: args.Input | None
) -> tuple[dict[str, args.Input], float]:
    """A scale on the device moves into the query, through which it also gets its gradient."""
    dim = arrays["query"].shape[-1]
    scale = args.read("scale", max(dim, 1) ** -0.5 if scale is None else scale)
    if scale.ndim:
        raise ValueError(f"scale must be a scalar, got shape {scale.shape}")
    if jnp.iscomplexobj(scale):
        raise TypeError(f"scale must be real, got {scale.dtype}")
    if args.on_host(scale):
        return arrays, float(scale)
    return _scaled(arrays, scale, query_mask), 1.0


@jax.jit
def _scaled(arrays: Arrays, scale: Array, query_mask: Array | None) -> Arrays:
    """In the dtype of sums, since 16 bits would round the scaled query, or overflow."""
    wide = jax.tree.map(widened, arrays)
    query = zero_padding(wide["query"], query_mask, feature_ndim=2)
    return wide | {"query": query * scale.astype(query.dtype)}


def zero_padding(x: Array, keeps: args.Input | None, feature_ndim: int = 1) -> Array:
    """The gradient of a factor multiplies `x`, so NaN in padding must go before the product."""
    if keeps is None:
        return x
    ndim = max(x.ndim, keeps.ndim + feature_ndim)
    keeps = jnp.expand_dims(keeps.astype(bool), range(-feature_ndim, 0))
    x, keeps = sharding.alike([args.with_ndim(y, ndim) for y in (x, keeps)], range(ndim))
    return jnp.where(keeps, x, jnp.zeros((), x.dtype))


def with_keys_for_each_shard(arrays: Arrays) -> Arrays:
    """Repeats key heads until no shard of the query's heads cuts through a group.

    An explicit mesh cannot express such a cut, and would gather the query.
    """
    heads, shards = arrays["key"].shape[-2], sharding.shards(arrays["query"], -2)
    if shards == 1 or heads <= 1 or heads % shards == 0:
        return arrays
    repeats = math.lcm(heads, shards) // heads
    shared = {n: sharding.alike(x, range(x.ndim - 3)) for n, x in arrays.items() if n != "query"}
    return arrays | {name: jnp.repeat(x, repeats, -2) for name, x in shared.items()}


@dataclasses.dataclass(frozen=True)
class Heads:
    """Makes each query head an example, with the batch axes (*batch, key heads, group)."""

    batch_ndim: int  # without the two axes of heads
    query_heads: int
    key_heads: int
    # The caller has transposed arrays that lie in memory with their heads before their sequence.
    first: bool

    @classmethod
    def of(cls, arrays: Arrays, first: bool = False) -> Self:
        batch_ndim = max(x.ndim for x in arrays.values()) - 3
        return cls(batch_ndim, arrays["query"].shape[-2], arrays["key"].shape[-2], first)

    def operands(self, arrays: Arrays, masks: Arrays, query_offset: Array | None) -> Arrays:
        operands = {name: self._by_head(x) for name, x in arrays.items()}
        for name, x in masks.items():
            x = x.astype(bool)
            operands[name] = self.split(x, 2) if name == "mask" else self._for_all(x, 1)
        if query_offset is not None:
            operands["query_offset"] = self._for_all(args.to_int32(query_offset), 0)
        return operands

    def split(self, x: Array, own_ndim: int, *, behind_sequence: bool = False) -> Array:
        """Turns the axis of heads, which may be absent, into two."""
        x = args.with_ndim(x, self.batch_ndim + 1 + own_ndim)
        axis = self.batch_ndim + behind_sequence
        count = x.shape[axis]
        is_grouped = count == self.query_heads and self.key_heads
        sizes = (self.key_heads, count // self.key_heads) if is_grouped else (count, 1)
        if sizes[0] > 1 and sizes[0] % sharding.shards(x, axis):
            x = sharding.whole(x, axis)
        return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])

    def join(self, out: Array) -> Array:
        """From `[..., key heads, group, seq, dim]` to `[..., seq, heads, dim]`."""
        if self.first:
            return out.reshape(*out.shape[:-4], self.query_heads, *out.shape[-2:]).swapaxes(-3, -2)
        out = jnp.moveaxis(out, -2, -4)
        return out.reshape(*out.shape[:-3], self.query_heads, out.shape[-1])

    def _by_head(self, x: Array) -> Array:
        # XLA cancels only adjacent transposes, so ours goes next to the caller's or the lowering's.
        if self.first:
            return self.split(x.swapaxes(-3, -2), 2)
        return jnp.moveaxis(self.split(x, 2, behind_sequence=True), -4, -2)

    def _for_all(self, x: Array, own_ndim: int) -> Array:
        x = args.with_ndim(x, self.batch_ndim + own_ndim)
        return jnp.expand_dims(x, (self.batch_ndim, self.batch_ndim + 1))
