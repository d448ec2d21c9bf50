"""What a workload is, and the pieces from which each operator builds one."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from benchmarks.machine import torch
from benchmarks.timing import Call

type Shape = tuple[int, ...]
type Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Peer:
    """Another way to get our result.

    Attributes:
      prepare: does the untimed set-up, and returns the call to time.
      finish: an untimed step from the call's arrays to the layout of ours.
      same_ties: whether it breaks ties as we do, so that no digest is needed to compare.
      same_result: false for a baseline that computes something else, and so is only timed.
    """

    name: str
    library: Literal["jax", "numpy", "torch"]
    prepare: Callable[[], Call]
    finish: Function | None = None
    same_ties: bool = False
    same_result: bool = True


@dataclasses.dataclass(frozen=True)
class Case:
    """A workload with its data on the device.

    Attributes:
      ours: called as `ours(*inputs, implementation=...)`.
      tolerance: the largest error allowed, as a share of a result's largest magnitude.
      digest: `digest(results, *inputs)` gives what must agree however ties are broken.
      same_ties: whether our kernel and our XLA form must break ties alike.
    """

    inputs: Sequence[Any]
    ours: Function
    peers: Sequence[Peer]
    floor_us: float
    tolerance: float = 0.0
    digest: Function | None = None
    same_ties: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload(abc.ABC):
    """One row of a table. It holds no data until it is built."""

    target_us: float | None = None
    target_ratio: float | None = None

    @property
    @abc.abstractmethod
    def label(self) -> str: ...

    @abc.abstractmethod
    def build(self) -> Case: ...


def jitted(function: Function, *inputs: Any, **options: Any) -> Call:
    return functools.partial(jax.jit(functools.partial(function, **options)), *inputs)


def jax_peer(name: str, function: Function, *inputs: Any, same_ties: bool = False) -> Peer:
    return Peer(name, "jax", lambda: jitted(function, *inputs), same_ties=same_ties)


def numpy_peer(name: str, function: Function, *inputs: Array) -> Peer:
    return Peer(name, "numpy", lambda: functools.partial(function, *map(np.asarray, inputs)))


def torch_peer(
    name: str, function: Function, *inputs: Array, finish: Function | None = None
) -> Peer:
    return Peer(name, "torch", lambda: functools.partial(function, *to_torch(*inputs)), finish)


def to_torch(*arrays: Array) -> list[Any]:
    """Tensors that share the arrays' memory."""
    return [torch.from_dlpack(x) for x in jax.block_until_ready(arrays)]


def with_backward(function: Function, count: int, *, takes_cotangent: bool = False) -> Function:
    """Adds the gradients of a function's first result for its first `count` arguments.

    The cotangent is that result itself, or with `takes_cotangent` one more argument at the end.
    """

    def both(*inputs: Any, **options: Any) -> tuple[Array, ...]:
        def forward(*varied: Any) -> tuple[Array, list[Array]]:
            fixed = inputs[count : -1 if takes_cotangent else None]
            results = jax.tree.leaves(function(*varied, *fixed, **options))
            return results[0], results

        out, backward, results = jax.vjp(forward, *inputs[:count], has_aux=True)
        return *results, *backward(inputs[-1] if takes_cotangent else out)

    return both


def mapped(function: Function, axes: Any = 0) -> Function:
    """`vmap` of the inputs, which leaves keyword options alone."""
    return lambda *inputs, **options: jax.vmap(functools.partial(function, **options), axes)(
        *inputs
    )


def rewrapped(peer: Peer, wrap: Callable[[Function], Function], *more: Any) -> Peer:
    """A JAX peer that runs `wrap` of its function, on its inputs and `more`."""

    def prepare() -> Call:
        call: Any = peer.prepare()
        return jitted(wrap(call.func), *call.args, *more)

    return dataclasses.replace(peer, prepare=prepare)


@dataclasses.dataclass(frozen=True)
class WithBackward(Workload):
    """Adds the gradients for a workload's first `count` inputs."""

    forward: Workload
    count: int = 1

    @property
    def label(self) -> str:
        return f"{self.forward.label}, with backward"

    def build(self) -> Case:
        case, wrap = self.forward.build(), functools.partial(with_backward, count=self.count)
        # A peer that breaks ties in another way sends the gradient elsewhere.
        peers = [
            dataclasses.replace(rewrapped(peer, wrap), same_result=not case.digest)
            for peer in case.peers
            if peer.library == "jax"
        ]
        tolerance = max(case.tolerance, 4 * float(jnp.finfo(case.inputs[0].dtype).eps))
        return Case(case.inputs, wrap(case.ours), peers, 2 * case.floor_us, tolerance)


@functools.partial(jax.jit, static_argnums=(0, 1))
def random_array(shape: Shape, dtype: DTypeLike, seed: int = 0) -> Array:
    """Normal floats, or uniform integers that float32 holds exactly."""
    key = jax.random.key(seed)
    if jnp.issubdtype(dtype, jnp.floating):
        return jax.random.normal(key, shape, jnp.float32).astype(dtype)
    limits = jnp.iinfo(dtype)
    low, high = max(limits.min, -(2**22)), min(limits.max, 2**22)
    return jax.random.randint(key, shape, low, high + 1, jnp.int32).astype(dtype)


def random_padding(shape: Shape, axis: int = -1, least: int = 1) -> Array:
    """A mask that keeps the first half or more of each row, and at least `least`."""
    length = shape[axis]
    rows = np.delete(shape, axis)
    lengths = np.random.default_rng(0).integers(max(least, length // 2), length + 1, rows)
    return jnp.asarray(np.moveaxis(np.arange(length) < lengths[..., None], -1, axis))


def joined(*parts: str) -> str:
    """A label, without the empty parts."""
    return ", ".join(filter(None, parts))


def describe_array(shape: Shape, dtype: DTypeLike) -> str:
    return f"{' x '.join(map(str, shape))} {jnp.dtype(dtype).name}"
