"""Batch axes may be sharded; an example's own axes are whole on each device."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from jax_prune._core.batch import Shape


def _batch_spec(avals: Sequence[Any], batch_ndim: int) -> list[Any]:
    """For each batch axis, the explicit mesh axes of the first operand that is sharded along it."""
    spec: list[Any] = []
    taken: set[str] = set()
    for axis in range(batch_ndim):
        spec.append(None)
        for aval in avals:
            entry = aval.sharding.spec[axis]
            names = {entry} if isinstance(entry, str) else set(entry or ())
            if names and not names & taken:
                spec[axis] = entry
                taken |= names
                break
    return spec


def _sharding(avals: Sequence[Any], batch_ndim: int, shape: Shape) -> Any:
    spec = _batch_spec(avals, batch_ndim) + [None] * (len(shape) - batch_ndim)
    spec = [None if size == 1 else entry for size, entry in zip(shape, spec, strict=True)]
    on_mesh = next((a for a in avals if not a.sharding.mesh.empty), avals[0])
    return on_mesh.sharding.update(spec=PartitionSpec(*spec))


def result_aval(avals: Sequence[Any], batch_ndim: int, shape: Shape, dtype: Any) -> Any:
    # update() keeps the axes that vary under shard_map.
    sharding = _sharding(avals, batch_ndim, shape)
    return avals[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def align(operands: Sequence[Array], batch_ndim: int) -> list[Array]:
    """Gives the operands one explicit sharding, and under `shard_map` the same varying axes."""
    avals = [jax.typeof(x) for x in operands]
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    aligned = []
    for x, aval in zip(operands, avals, strict=True):
        sharding = _sharding(avals, batch_ndim, aval.shape)
        if sharding.spec != aval.sharding.spec:
            x = jax.sharding.reshard(x, sharding)
        if missing := varying - aval.manual_axis_type.varying:
            x = jax.lax.pcast(x, tuple(missing), to="varying")
        aligned.append(x)
    return aligned


def partitioned_devices(ctx: mlir.LoweringRuleContext) -> int:
    """Over how many devices XLA's partitioner may spread the operation being lowered."""
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices


def partitioning_attributes(
    batch: Shape, operands: Sequence[Any], results: Sequence[Any]
) -> dict[str, ir.Attribute]:
    """Lets the partitioner split a custom call along `batch`, and along nothing if that is ()."""
    attributes = {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(len(batch))})
    }
    if not batch:
        return attributes
    sizes = list(batch)

    def name(factor: int) -> str:  # Shardy counts i, j, ..., z, z_1, z_2, ...
        return chr(ord("i") + factor) if factor < 18 else f"z_{factor - 17}"

    def factors(aval: Any) -> str:
        names = []
        for axis, size in enumerate(aval.shape):
            if axis >= len(batch) or size != batch[axis]:
                axis = len(sizes)
                sizes.append(size)
            names.append(name(axis))
        return f"[{', '.join(names)}]"

    mapping = f"({', '.join(map(factors, operands))})->({', '.join(map(factors, results))})"
    table = ", ".join(f"{name(factor)}={size}" for factor, size in enumerate(sizes))
    whole = ", ".join(map(name, range(len(batch), len(sizes))))
    rule = f"#sdy.op_sharding_rule<{mapping} {{{table}}} need_replication={{{whole}}}, custom>"
    return attributes | {"sdy.sharding_rule": ir.Attribute.parse(rule)}
