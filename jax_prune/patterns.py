"""Sets of (query, key) pairs for sparse attention."""

import contextlib
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_prune import _arguments as args
from jax_prune._ops.plan_pattern import csr_rows_op, plan_pattern_op


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparsePattern:
    """A set of (query, key) pairs, with everything that the kernels precompute about it.

    Build one with `from_csr`, once, and use it in all layers. It is a pytree: it can be closed
    over, passed to a jitted function, or built under `jit` and `vmap`.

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

    @classmethod
    def from_csr(
        cls, indptr: ArrayLike, indices: ArrayLike, shape: tuple[int, int]
    ) -> "SparsePattern":
        """A pattern from compressed sparse rows. Columns may be unsorted and repeated.

        Concrete input is checked. Under a trace, a column outside `shape` is padding, and a row
        whose pointers fall or leave `indices` gives NaN in attention.

        Args:
          indptr: `[..., queries + 1]`, rising from 0.
          indices: `[..., capacity]`. Entries from `indptr[..., -1]` on are padding.
          shape: `(queries, keys)`.
        """
        return plan_csr(indptr, indices, shape)[0]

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
        if math.prod(shape) != count:
            raise ValueError(f"cannot reshape leading axes {self.leading_shape} to {leading_axes}")
        return jax.tree.map(lambda leaf: leaf.reshape(*shape, leaf.shape[-1]), self)

    def __repr__(self) -> str:
        if not isinstance(self.indptr, Array | np.ndarray):  # JAX puts anything into a pytree
            return f"SparsePattern(shape={self.shape})"
        shape = (*self.leading_shape, *self.shape)
        if args.is_traced(self.indptr):
            return f"SparsePattern(shape={shape}, capacity={self.indices.shape[-1]})"
        pairs = int(np.asarray(self.indptr)[..., -1].sum(dtype=np.int64))
        density = pairs / max(math.prod(shape), 1)
        return f"SparsePattern(shape={shape}, pairs={pairs}, density={density:.3g})"


def plan_csr(indptr: Any, indices: Any, shape: Any) -> tuple[SparsePattern, Array]:
    """`from_csr`, and where each entry of the pattern stood in `indices`."""
    queries, keys = _read_shape(shape)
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
    if not args.is_traced(indptr, indices):
        in_use = np.arange(indices.shape[-1]) < np.asarray(indptr)[..., -1:]
        columns, in_use = np.broadcast_arrays(np.asarray(indices), in_use)
        args.check_range("indices", columns[in_use], 0, keys - 1)
    with at_once_if_concrete(indptr, indices):
        return _plan_csr(indptr, indices, keys)


def operands_of(pattern: SparsePattern) -> dict[str, Array]:
    """The pattern's arrays under the names that the attention primitives give them."""
    fields = (field.name for field in dataclasses.fields(pattern) if field.name != "shape")
    return {name.removeprefix("_"): getattr(pattern, name) for name in fields}


def at_once_if_concrete(*values: Any) -> contextlib.AbstractContextManager[Any]:
    """Inside a jitted function, plans a constant pattern when tracing instead of on every call."""
    return contextlib.nullcontext() if args.is_traced(values) else jax.ensure_compile_time_eval()


def check_pointers(name: str, indptr: np.ndarray, capacity: int) -> None:
    if np.any(indptr[..., 0] != 0):
        raise ValueError(f"{name} must start at 0, got {indptr[..., 0]}")
    falls = np.argwhere(indptr[..., 1:] < indptr[..., :-1])
    if len(falls):
        raise ValueError(f"{name} must not fall, but does after position {falls[0].tolist()}")
    args.check_range(name, indptr, 0, capacity, ", the number of entries")


def pattern_of_pairs(
    rows: Array, columns: Array, invalid_rows: Array, keys: int, where: Array | None = None
) -> tuple[SparsePattern, Array]:
    """The pattern that holds these pairs, and where each of its entries stood among them."""
    operands = {"rows": rows, "columns": columns, "invalid_rows": invalid_rows, "where": where}
    plan = plan_pattern_op(operands, batch_ndim=rows.ndim - 1, keys=keys)
    pattern = SparsePattern(
        (invalid_rows.shape[-1], keys),
        plan["indptr"],
        plan["indices"],
        plan["column_indptr"],
        plan["column_indices"],
        jnp.broadcast_to(invalid_rows, plan["indptr"].shape[:-1] + invalid_rows.shape[-1:]),
    )
    return pattern, plan["origins"]


def _read_shape(shape: Any) -> tuple[int, int]:
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise ValueError(f"shape must be (queries, keys), got {shape!r}")
    limit = args.INT32_MAX - 1  # pointers have one more entry
    return args.static_int("queries", shape[0], 0, limit), args.static_int(
        "keys", shape[1], 0, limit
    )


def pairs_of_csr(indptr: Array, indices: Array) -> tuple[Array, Array, Array]:
    """Each entry's row and column, and the rows that bad pointers spoil."""
    ndim = max(indptr.ndim, indices.ndim)
    indptr, indices = (args.with_ndim(args.to_int32(x), ndim) for x in (indptr, indices))
    found = csr_rows_op({"indptr": indptr}, batch_ndim=ndim - 1, capacity=indices.shape[-1])
    return found["rows"], indices, found["invalid_rows"]


@functools.partial(jax.jit, static_argnums=2)
def _plan_csr(indptr: Array, indices: Array, keys: int) -> tuple[SparsePattern, Array]:
    return pattern_of_pairs(*pairs_of_csr(indptr, indices), keys)
