"""Batch axes may be sharded; an example's own axes are whole on each device."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import Array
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
    """Keeps an explicit sharding where the new shape can express it, and else gathers.

    It joins two axes or splits one at a time, which is all that jax 0.11 can follow on an explicit
    mesh. That includes the sharded axis of a `vmap`, which the type of `x` does not show.
    """
    if x.shape == shape:
        return x
    if 0 in x.shape:
        return alike(x, ()).reshape(shape)
    x = x.squeeze(tuple(axis for axis, size in enumerate(x.shape) if size == 1))
    for axis, size in enumerate(size for size in shape if size != 1):
        while x.shape[axis] % size != 0:
            joined = x.shape[axis] * x.shape[axis + 1]
            x = whole(x, axis + 1).reshape(*x.shape[:axis], joined, *x.shape[axis + 2 :])
        if x.shape[axis] != size:
            x = whole(x, axis) if size % shards(x, axis) != 0 else x
            x = x.reshape(*x.shape[:axis], size, x.shape[axis] // size, *x.shape[axis + 1 :])
    return x.reshape(shape)  # which adds only axes of size 1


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
