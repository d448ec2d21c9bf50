"""Sets of (query, key) pairs for sparse attention."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_prune import _arguments as args
from jax_prune import _eager as eager
from jax_prune import _pairs
from jax_prune import _pattern_inputs as inputs
from jax_prune._core import sharding
from jax_prune._ops.plan_pattern import plan_pattern_op
from jax_prune._ops.plan_tiles import plan_tiles_op


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparsePattern:
    """A set of (query, key) pairs, with everything that the kernels precompute about it.

    Build it once, and use it in all layers. It is a pytree: it can be closed over, passed to a
    jitted function, or built under `jit` and `vmap`. Constructors check concrete input. Under a
    trace, a pair outside `shape` is padding. A repeated pair counts once.

    Attributes:
      shape: `(queries, keys)`.
      indptr: `[..., queries + 1]`, where each row begins in `indices`.
      indices: `[..., capacity]`, each row's keys, rising and none twice; then padding.
    """

    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    indptr: Array
    indices: Array
    # The plan, which is free to change between releases.
    _column_indptr: Array
    _column_indices: Array
    _invalid_rows: Array
    _tile_ends: Array
    _tile_indices: Array
    _tile_bitmaps: Array
    _column_tile_ends: Array
    _column_tile_indices: Array
    _column_tile_bitmaps: Array

    @classmethod
    def from_csr(
        cls, indptr: ArrayLike, indices: ArrayLike, shape: tuple[int, int]
    ) -> "SparsePattern":
        """A pattern from compressed sparse rows. Columns may be unsorted and repeated.

        Under a trace, a row whose pointers fall or leave `indices` gives NaN in attention.

        Args:
          indptr: `[..., queries + 1]`, rising from 0.
          indices: `[..., capacity]`. Entries from `indptr[..., -1]` on are padding.
          shape: `(queries, keys)`.
        """
        shape = inputs.read_shape(shape)
        return plan_csr(*inputs.csr(indptr, indices, shape), shape[1])[0]

    @classmethod
    def from_edges(
        cls,
        queries: ArrayLike,
        keys: ArrayLike,
        shape: tuple[int, int],
        *,
        where: ArrayLike | None = None,
    ) -> "SparsePattern":
        """A pattern from a list of pairs, in any order.

        Args:
          queries: `[..., capacity]`, each pair's query.
          keys: `[..., capacity]`, each pair's key.
          shape: `(queries, keys)`.
          where: `[..., capacity]`; zero for padding.
        """
        shape = inputs.read_shape(shape)
        edges = inputs.edges(queries, keys, where, shape)
        return _plan(_pairs.of_edges, edges, (shape[0],), shape[1])[0]

    @classmethod
    def from_mask(cls, mask: ArrayLike, *, size: int | None = None) -> "SparsePattern":
        """A pattern from the nonzero places of `mask [..., queries, keys]`.

        `size` is the capacity of each matrix. A traced mask needs it, and a row that loses pairs to
        it gives NaN in attention.
        """
        return _from_blocks("mask", mask, 1, None, size)

    @classmethod
    def from_blocks(
        cls,
        block_mask: ArrayLike,
        block_size: int | tuple[int, int],
        *,
        shape: tuple[int, int] | None = None,
        size: int | None = None,
    ) -> "SparsePattern":
        """A pattern of whole blocks.

        Args:
          block_mask: `[..., query blocks, key blocks]`; nonzero for the blocks to take.
          block_size: an int, or `(queries, keys)` of one block.
          shape: `(queries, keys)`, if the last blocks are cut short.
          size: as in `from_mask`, but in blocks.
        """
        return _from_blocks("block_mask", block_mask, block_size, shape, size)

    @classmethod
    def from_sparse(cls, matrix: Any) -> "SparsePattern":
        """The stored positions of a SciPy matrix, a `BCSR` or a `BCOO`, even those that hold 0."""
        if hasattr(matrix, "tocoo") and matrix.ndim == 2:
            entries = matrix.tocoo()
            return cls.from_edges(entries.row, entries.col, matrix.shape)
        # By their attributes, because importing JAX's sparse classes is slow and needs SciPy.
        if getattr(matrix, "n_sparse", None) != 2 or matrix.n_dense:
            raise TypeError(
                "matrix must be a SciPy matrix, or a BCSR or BCOO whose last two axes are its "
                f"sparse ones; got {matrix!r:.80}"
            )
        shape = matrix.shape[-2], matrix.shape[-1]
        if hasattr(matrix, "indptr"):
            csr = inputs.csr(matrix.indptr, matrix.indices, shape, pads_columns=True)
            return _plan(_pairs.of_broadcast_csr, csr, matrix.shape[:-2], shape[1])[0]
        queries, keys, where = at_once_if_concrete(_stored, matrix.indices, *matrix.shape)
        return cls.from_edges(queries, keys, shape, where=where)

    @classmethod
    def window(
        cls, length: int, left: int, right: int, *, global_tokens: ArrayLike | Sequence[int] = ()
    ) -> "SparsePattern":
        """Query `i` sees key `j` if `-left <= j - i <= right`, or if either is a global token."""
        length = args.static_int("length", length, 0, args.INT32_MAX - 1)
        left, right = (
            min(args.static_int(name, reach, -args.INT32_MAX), length - 1)
            for name, reach in (("left", left), ("right", right))
        )
        chosen = args.integers("global_tokens", global_tokens)
        args.check_ndim("global_tokens", chosen, "tokens")
        inputs.check_tokens("global_tokens", chosen, True, length)
        inputs.check_capacity(length * (max(left + right + 1, 0) + 2 * chosen.shape[0]))
        return _plan_trimmed(_pairs.of_window, (chosen,), (length, left, right), length)

    def __or__(self, other: "SparsePattern") -> "SparsePattern":
        """The pairs of both. Under a trace, the capacities add."""
        if not isinstance(other, SparsePattern):
            return NotImplemented
        if other.shape != self.shape:
            raise ValueError(
                f"a union needs patterns of one shape, got {self.shape} and {other.shape}"
            )
        ndims = len(self.leading_shape), len(other.leading_shape)
        if all(ndims) and ndims[0] != ndims[1]:
            raise ValueError(
                "a union needs patterns with as many leading axes, or one with none; "
                f"got {self.leading_shape} and {other.leading_shape}"
            )
        args.broadcast_shapes(left=self.leading_shape, right=other.leading_shape)
        inputs.check_capacity(self.indices.shape[-1] + other.indices.shape[-1])
        both = tuple((p.indptr, p.indices, p._invalid_rows) for p in (self, other))
        return _plan_trimmed(_pairs.of_union, both, (), self.shape[1])

    @property
    def leading_shape(self) -> tuple[int, ...]:
        """The axes in front of `(queries, keys)`."""
        return self.indptr.shape[:-1]

    def reshape(self, *leading_axes: Any) -> "SparsePattern":
        """The same matrices under other leading axes, as in `pattern.reshape(1, heads)`."""
        if len(leading_axes) == 1 and isinstance(leading_axes[0], tuple | list):
            leading_axes = tuple(leading_axes[0])
        count = math.prod(self.leading_shape)
        known = math.prod(size for size in leading_axes if size != -1)
        shape = tuple(count // max(known, 1) if size == -1 else size for size in leading_axes)
        if math.prod(shape) != count or leading_axes.count(-1) > 1:
            raise ValueError(f"cannot reshape leading axes {self.leading_shape} to {leading_axes}")
        return _reshaped(self, *shape)

    def __repr__(self) -> str:
        if not isinstance(self.indptr, Array | np.ndarray):  # JAX puts anything into a pytree
            return f"SparsePattern(shape={self.shape})"
        shape = (*self.leading_shape, *self.shape)
        if args.is_traced(self.indptr):
            return f"SparsePattern(shape={shape}, capacity={self.indices.shape[-1]})"
        pairs = int(np.asarray(self.indptr)[..., -1].sum(dtype=np.int64))
        density = pairs / max(math.prod(shape), 1)
        return f"SparsePattern(shape={shape}, pairs={pairs}, density={density:.3g})"


@eager.jit
def _reshaped(pattern: SparsePattern, *shape: int) -> SparsePattern:
    ndim = len(pattern.leading_shape)
    return jax.tree.map(lambda leaf: sharding.reshape(leaf, shape + leaf.shape[ndim:]), pattern)


@eager.jit
def _stored(indices: Array, *shape: int) -> list[Array]:
    """The rows and columns of a BCOO, and which are no padding."""
    indices = sharding.whole(args.to_int32(indices), -2, -1)
    rows, columns = jnp.unstack(jnp.broadcast_to(indices, shape[:-2] + indices.shape[-2:]), axis=-1)
    return [rows, columns, (rows < shape[-2]) & (columns < shape[-1])]


def plan_csr(indptr: args.Input, indices: args.Input, keys: int) -> tuple[SparsePattern, Array]:
    """`from_csr` on checked arrays, and where each entry of the pattern stood in `indices`."""
    return _plan(_pairs.of_csr, (indptr, indices), (), keys)


def _from_blocks(
    name: str, mask: Any, block_size: Any, shape: Any, size: int | None
) -> SparsePattern:
    mask, block, shape, size = inputs.blocks(name, mask, block_size, shape, size)
    return _plan(_pairs.of_blocks, (mask,), (size, block, shape[0]), shape[1])[0]


def operands_of(pattern: SparsePattern) -> dict[str, Array]:
    """The pattern's arrays under the names that the attention primitives give them."""
    fields = (field.name for field in dataclasses.fields(pattern) if field.name != "shape")
    return {name.removeprefix("_"): getattr(pattern, name) for name in fields}


def at_once_if_concrete(function: Callable[..., Any], *arguments: Any) -> Any:
    """Inside a jitted function, plans a constant pattern when tracing instead of on every call."""
    if args.is_traced(arguments):
        return function(*arguments)
    return sharding.outside_traces(function, *arguments)


def pattern_of_pairs(
    pairs: _pairs.Pairs, keys: int, segments: int = 1
) -> tuple[SparsePattern, Array]:
    """The pattern that holds these pairs, and where each of its entries stood among them.

    Kernels keep the `segments` blocks of a block-diagonal pattern apart, and so NaN in them.
    """
    ndim = max(x.ndim for x in pairs if x is not None)
    operands = {n: args.with_ndim(x, ndim) for n, x in pairs._asdict().items() if x is not None}
    plan = plan_pattern_op(operands, batch_ndim=ndim - 1, keys=keys)
    queries = pairs.invalid_rows.shape[-1]

    def tiles(prefix: str, rows: Array, columns: Array, shape: tuple[int, int]) -> dict[str, Array]:
        operands = {"rows": rows, "columns": columns}
        found = plan_tiles_op(operands, batch_ndim=ndim - 1, shape=shape, segments=segments)
        return {prefix + name: x for name, x in found.items()}

    pattern = SparsePattern(
        (queries, keys),
        plan["indptr"],
        plan["indices"],
        plan["column_indptr"],
        plan["column_indices"],
        jnp.broadcast_to(pairs.invalid_rows, (*plan["indptr"].shape[:-1], queries)),
        **tiles("_tile_", plan["rows"], plan["indices"], (queries, keys)),
        **tiles("_column_tile_", plan["indices"], plan["rows"], (keys, queries)),
    )
    return pattern, plan["origins"]


def _plan(
    list_pairs: Callable[..., _pairs.Pairs],
    arrays: tuple[Any, ...],
    sizes: tuple[Any, ...],
    keys: int,
) -> tuple[SparsePattern, Array]:
    """`pattern_of_pairs` for `list_pairs(*arrays, *sizes)`, as one compiled function."""
    return at_once_if_concrete(_plan_compiled, arrays, list_pairs, sizes, keys)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _plan_compiled(
    arrays: tuple[Any, ...],
    list_pairs: Callable[..., _pairs.Pairs],
    sizes: tuple[Any, ...],
    keys: int,
) -> tuple[SparsePattern, Array]:
    return pattern_of_pairs(list_pairs(*arrays, *sizes), keys)


def _plan_trimmed(
    list_pairs: Callable[..., _pairs.Pairs],
    arrays: tuple[Any, ...],
    sizes: tuple[Any, ...],
    keys: int,
) -> SparsePattern:
    """`_plan` without the padding that all matrices have, if that is known."""
    if args.is_traced(arrays):
        return _plan(list_pairs, arrays, sizes, keys)[0]

    def plan() -> SparsePattern:
        csr = _csr_compiled(arrays, list_pairs, sizes, keys)
        capacity = int(np.asarray(csr[0])[..., -1].max(initial=0))
        return _plan_compiled(csr, _pairs.of_trimmed, (capacity,), keys)[0]

    return sharding.outside_traces(plan)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _csr_compiled(*arguments: Any) -> tuple[Array, Array, Array]:
    """XLA drops the rest of the plan."""
    pattern = _plan_compiled(*arguments)[0]
    return pattern.indptr, pattern.indices, pattern._invalid_rows
