"""Batch axes may be sharded; an example's own axes are whole on each device."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from jax_prune._core.batch import Shape


def _mesh_axes(aval: Any, axis: int) -> tuple[str, ...]:
    entry = aval.sharding.spec[axis]
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def _sharding(avals: Sequence[Any], axes: Iterable[int], shape: Shape) -> Any:
    """Each of `axes` takes the explicit mesh axes of the first array that is sharded along it."""
    spec: list[Any] = [None] * len(shape)
    taken: set[str] = set()
    for axis in axes:
        for aval in avals:
            if (names := _mesh_axes(aval, axis)) and taken.isdisjoint(names):
                spec[axis] = None if shape[axis] == 1 else aval.sharding.spec[axis]
                taken.update(names)
                break
    on_mesh = next((a for a in avals if not a.sharding.mesh.empty), avals[0])
    return on_mesh.sharding.update(spec=PartitionSpec(*spec))


def result_aval(avals: Sequence[Any], batch_ndim: int, shape: Shape, dtype: Any) -> Any:
    # update() keeps the axes that vary under shard_map.
    sharding = _sharding(avals, range(batch_ndim), shape)
    return avals[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def alike(arrays: Any, axes: Sequence[int]) -> Any:
    """A pytree's arrays, sharded in one way along `axes` and whole along their other axes.

    An explicit mesh refuses to combine arrays that differ, and most reshapes of a sharded axis.
    """
    avals = [jax.typeof(x) for x in jax.tree.leaves(arrays)]
    if not any(any(aval.sharding.spec) for aval in avals):
        return arrays

    def moved(x: Array) -> Array:
        sharding = _sharding(avals, axes, x.shape)
        is_there = sharding.spec == jax.typeof(x).sharding.spec
        return x if is_there else jax.sharding.reshard(x, sharding)

    return jax.tree.map(moved, arrays)


def whole(arrays: Any, *axes: int) -> Any:
    """`alike` along all but `axes`, for arrays with equally many."""
    ndim = jax.tree.leaves(arrays)[0].ndim
    return alike(arrays, [a for a in range(ndim) if a not in axes and a - ndim not in axes])


def reshape(x: Array, shape: Shape) -> Array:
    """Keeps an explicit sharding if the new shape can express it, and else gathers."""
    try:
        return x.reshape(shape)
    except Exception:  # JAX does not export the class of its refusal
        return alike(x, ()).reshape(shape)


def shards(x: Array, axis: int) -> int:
    """Into how many parts an explicit mesh splits an axis."""
    aval = jax.typeof(x)
    return math.prod(aval.sharding.mesh.shape[name] for name in _mesh_axes(aval, axis))


def align(operands: Sequence[Array], batch_ndim: int) -> list[Array]:
    """Gives the operands one explicit sharding, and under `shard_map` the same varying axes."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    aligned = []
    for x, own in zip(alike(list(operands), range(batch_ndim)), varying, strict=True):
        # A set's order differs between processes, which must all build the same program.
        missing = tuple(sorted(frozenset().union(*varying) - own, key=str))
        aligned.append(jax.lax.pcast(x, missing, to="varying") if missing else x)
    return aligned


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def outside_traces(function: Callable[..., Any], *arguments: Any) -> Any:
    """Computes at once, even inside `jit` and `shard_map`.

    `ensure_compile_time_eval` would also fold constants into the traces that JAX caches, where they
    stay bound to the mesh of the first call.
    """
    with jax.core.eval_context():
        if not jax.sharding.get_abstract_mesh().manual_axes:
            return function(*arguments)
        with without_mesh():  # shard_map cannot close over arrays on an explicit mesh
            return jax.device_get(function(*arguments))


def partitioned_devices(ctx: mlir.LoweringRuleContext) -> int:
    """Over how many devices XLA's partitioner may spread the operation being lowered."""
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices


def copies_for(size: int, devices: int, *, is_sum: bool) -> int:
    """How many copies of a shared buffer leave one to each shard of a batch axis.

    The partitioner splits every buffer along a sharded axis, also a shared one. It pads an axis
    that its shards do not divide, and a kernel would add that padding to a sum.
    """
    if devices == 1:  # the only case in which `size` may be symbolic
        return 1
    return size if is_sum and size % devices else min(size, devices)


def partitioning_attributes(
    batch: Shape, operands: Sequence[Any], results: Sequence[Any]
) -> dict[str, ir.Attribute]:
    """Lets the partitioner split a custom call along `batch`, and along nothing if that is ()."""
    attributes = {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(len(batch))})
    }
    if not batch:
        return attributes
    sizes: dict[str, int] = {}

    def factor(size: int) -> str:  # Shardy counts i, j, ..., z, z_1, z_2, ...
        name = chr(ord("i") + len(sizes)) if len(sizes) < 18 else f"z_{len(sizes) - 17}"
        sizes[name] = size
        return name

    # An axis is the copies of a shared buffer times the examples that use each, if that works out.
    # The copies of a sum then stay on their devices until they are added up.
    fewest = [min(x.shape[axis] for x in (*operands, *results)) for axis in range(len(batch))]
    counts = [size if size % n else n for size, n in zip(batch, fewest, strict=True)]
    split = [factor(count) for count in counts]
    by_size = [
        {count: name} | ({size: name + factor(size // count)} if size > count else {})
        for size, count, name in zip(batch, counts, split, strict=True)
    ]

    def factors(aval: Any) -> str:
        known = by_size + [{}] * (aval.ndim - len(batch))
        names = (names.get(n) or factor(n) for names, n in zip(known, aval.shape, strict=True))
        return f"[{', '.join(names)}]"

    mapping = f"({', '.join(map(factors, operands))})->({', '.join(map(factors, results))})"
    table = ", ".join(f"{name}={size}" for name, size in sizes.items())
    whole = ", ".join(name for name in sizes if name not in split)
    rule = f"#sdy.op_sharding_rule<{mapping} {{{table}}} need_replication={{{whole}}}, custom>"
    return attributes | {"sdy.sharding_rule": ir.Attribute.parse(rule)}
