"""What XLA's partitioner needs in order to split a custom call along its batch axes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_prune._core.batch import Shape, with_sizes


def partitioned_devices(ctx: mlir.LoweringRuleContext) -> int:
    """Over how many devices XLA's partitioner may spread the operation being lowered."""
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices


def shared_batch(batch: Shape, axes: Iterable[int], devices: int, *, is_sum: bool) -> Shape:
    """The batch axes of a buffer that is shared along `axes`, with a copy for each shard.

    The partitioner splits every buffer along a sharded axis, also a shared one. It pads an axis
    that its shards do not divide, and a kernel would add that padding to a sum.
    """
    if devices == 1:  # the only case in which sizes may be symbolic
        return with_sizes(batch, axes, lambda _: 1)
    return with_sizes(batch, axes, lambda n: n if is_sum and n % devices else min(n, devices))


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
