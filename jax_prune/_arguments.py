"""Converts and checks the arguments of public functions."""

import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_prune._core.batch import Shape
from jax_prune._ops.elements import spoilt, widened
from jax_prune._ops.take_rows import through_key_data

INT32_MAX = 2**31 - 1
FLOATS = tuple(np.dtype(kind) for kind in (np.float16, jnp.bfloat16, np.float32, np.float64))
_ARRAYS, _NUMBERS, _INTEGERS = (Array, np.ndarray), (int, float), (int, np.integer)

# What `read` returns: NumPy for input from the host, whose values can be checked at no cost.
type Input = Any


def read(name: str, value: Any) -> Input:
    """A JAX array as it is, and anything else as a NumPy array with all its precision."""
    if isinstance(value, _ARRAYS):
        array = value
    elif isinstance(value, _NUMBERS):
        array = np.asarray(value)
    elif isinstance(value, Mapping | jax.Ref):
        raise TypeError(f"{name} must be one array, got a {type(value).__name__}")
    elif any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value)):
        array = jnp.asarray(value)
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} must be rectangular: {error}") from None
    if on_host(array):
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} must not be a masked array; pass its data and mask apart")
        if array.dtype.kind in "OUSMm":
            raise TypeError(f"{name} must be an array of numbers, got {value!r:.80}")
        if not array.dtype.isnative:  # as files of another byte order give
            array = array.astype(array.dtype.newbyteorder())
    for size in array.shape:
        check_axis_size(name, size)
    return array


def check_axis_size(name: str, size: Any) -> None:
    if isinstance(size, _INTEGERS) and size > INT32_MAX:
        raise ValueError(f"an axis of {name} may hold at most 2**31 - 1 elements, got {size}")


def on_host(array: Input) -> bool:
    return not isinstance(array, Array)


def is_traced(*values: Any) -> bool:
    """Whether the host cannot read some value. That also holds if other processes have parts."""
    return any(
        isinstance(leaf, jax.core.Tracer)
        or (isinstance(leaf, Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated))
        for leaf in jax.tree.leaves(values)
    )


def array(name: str, value: Any) -> Input:
    """`value` in the dtype that JAX gives it. An integer that would change is an error."""
    value = read(name, value)
    if not on_host(value):
        return value
    dtype = jax.dtypes.canonicalize_dtype(value.dtype)
    if dtype != value.dtype and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        check_range(name, value, limits.min, limits.max, f", as JAX narrows it to {dtype}")
    return value.astype(dtype, copy=False)


def floats(name: str, value: Any) -> Input:
    converted = array(name, value)
    if isinstance(value, list | tuple) and converted.dtype.kind in "iu":
        converted = array(name, converted.astype(float))  # [1, 2] is how one writes [1.0, 2.0]
    if converted.dtype not in FLOATS:
        raise TypeError(
            f"{name} must be float16, bfloat16, float32 or float64, got {converted.dtype}"
        )
    return converted


def ordered(name: str, value: Any) -> Input:
    """An array that can be selected from."""
    value = array(name, value)
    if value.dtype not in FLOATS and not _is_integer(value):
        raise TypeError(
            f"{name} must hold 16- to 64-bit floats or 8- to 64-bit integers, got {value.dtype}"
        )
    return value


def _is_integer(value: Input) -> bool:
    return isinstance(value.dtype, np.dtype) and value.dtype.kind in "iu"


def labels(name: str, value: Any) -> Input:
    """Integers that keep the width that JAX gives them."""
    value = read(name, value)
    if on_host(value) and value.size == 0:
        return value.astype(np.int32)  # NumPy makes [] a float array
    if not _is_integer(value):
        raise TypeError(f"{name} must hold integers, got {value.dtype}")
    return array(name, value)


def integers(name: str, value: Any) -> Input:
    """Lengths, offsets and tables. Pass them through `to_int32` under the trace."""
    value = read(name, value)
    if not _is_integer(value):
        return labels(name, value)
    check_range(name, value, -INT32_MAX - 1, INT32_MAX)
    return value.astype(np.int32, copy=False) if on_host(value) else value


def to_int32(value: Array) -> Array:
    """Saturates, so that a huge value stays out of range instead of wrapping round into it."""
    limits = np.iinfo(value.dtype)
    if limits.max > INT32_MAX:
        value = jnp.clip(value, max(limits.min, -INT32_MAX - 1), INT32_MAX)
    return value.astype(np.int32)


def mask(name: str, value: Any) -> Input:
    """None stays None. Pass the result through `to_bool` under the trace."""
    if value is None:
        return None
    value = read(name, value)
    if (
        value.dtype != np.bool_
        and not _is_integer(value)
        and not (on_host(value) and not value.size)
    ):
        raise TypeError(
            f"{name} must be boolean or integer, got {value.dtype}; pass `{name} >= 0` for an "
            f"additive mask or `{name} != 0` for a 0/1 mask"
        )
    return value.astype(bool, copy=False) if on_host(value) else value


def to_bool(value: Array | None, ndim: int) -> Array | None:
    """A mask as operations take it: boolean, with leading axes of size 1 up to `ndim`."""
    return None if value is None else with_ndim(value.astype(bool), ndim)


def with_ndim(value: Array, ndim: int) -> Array:
    return jnp.expand_dims(value, range(ndim - value.ndim))


def static_int(name: str, value: Any, low: int, high: Any = INT32_MAX) -> Any:
    """A size that is known when tracing. It may be symbolic."""
    if jax.export.is_symbolic_dim(value):
        return value
    if not isinstance(value, int) and is_traced(value):
        raise TypeError(f"{name} sets a shape, so it must be a Python int; got a traced value")
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, got {value!r:.80}") from None
    if value < low or value > high:  # JAX asks for a constraint if a symbolic bound leaves it open
        raise ValueError(f"{name} must lie in {low}..{high}, got {value}")
    return value


def axis(name: str, value: Any, ndim: int) -> int:
    """An axis counted from the front."""
    if ndim == 0:
        raise ValueError(f"{name} is {value}, but a 0-d array has no axis")
    return static_int(name, value, -ndim, ndim - 1) % ndim


def check_range(name: str, value: Input, low: int, high: Any, reason: str = "") -> None:
    """Checks values on the host. Those on a device give the invalid marker later."""
    if on_host(value) and value.size and not jax.export.is_symbolic_dim(high):
        # A reduction takes NumPy as long to start as Python takes for a short list.
        few = value.ravel().tolist() if value.size <= 32 else (value.min(), value.max())
        for extreme in (int(min(few)), int(max(few))):
            if not low <= extreme <= high:
                raise ValueError(f"{name} must lie in {low}..{high}{reason}; got {extreme}")


def check_total(name: str, counts: Input, tokens: Input) -> None:
    """Checks that lengths or a mask on the host ask for no more than `tokens` holds."""
    if on_host(counts):
        total = np.asarray(counts.sum(dtype=np.int64))
        check_range(name, total, 0, tokens.shape[0], ", the number of tokens")


def size_for(size: Any, count: int | None, what: str) -> Any:
    """The static size for a `count` that depends on data, and is None if that is on the device."""
    size = static_int("size", count if size is None else size, 0)
    if count is not None and isinstance(size, int) and size < count:
        raise ValueError(f"size must be at least {count}, {what}; got {size}")
    return size


def fill_value(value: Any, tokens: Input) -> Input:
    """A scalar in the dtype of `tokens`, or None for zero. It may be rounded only to a float."""
    fill = read("fill_value", value)
    if fill.ndim:
        raise ValueError(f"fill_value must be a scalar, got shape {fill.shape}")
    if on_host(fill) and not any(fill.tobytes()):
        return None
    dtype = through_key_data(tokens)[0].dtype
    if jnp.iscomplexobj(fill) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"fill_value must be real for tokens of {dtype}, got {fill.dtype}")
    with np.errstate(invalid="ignore", over="ignore"):
        converted = fill.astype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact) or fill.dtype == dtype:
        return converted
    if not on_host(fill):
        return spoilt(converted, _has_changed(fill, converted))
    if converted != fill:
        raise ValueError(f"fill_value must fit tokens of {dtype}, got {fill}")
    return converted


def _has_changed(number: Array, converted: Array) -> Array:
    """Comparing them directly would promote both, which can wrap round too."""
    signs = [x.astype(np.float32) < 0 for x in (number, converted)]
    changed = (converted.astype(number.dtype) != number) | (signs[0] != signs[1])
    if jnp.issubdtype(number.dtype, jnp.floating) and converted.dtype != np.bool_:
        # The greatest integer, at which a conversion stops, may round back to the same float.
        changed |= widened(number) >= jnp.iinfo(converted.dtype).max + 1.0
    return changed


def check_ndim(name: str, value: Input, layout: str) -> None:
    """`layout` names the axes, as in "..., seq, dim"."""
    axes = layout.split(", ")
    if value.ndim < len(axes) - 1 if "..." in axes else value.ndim != len(axes):
        raise ValueError(f"{name} must have shape [{layout}], got {value.shape}")


def check_broadcasts(name: str, value: Input | None, shape: Shape, what: str) -> None:
    """Checks that `value` broadcasts to `shape` without enlarging it."""
    if value is None:
        return
    pairs = zip(reversed(value.shape), reversed(shape), strict=False)
    if value.ndim > len(shape) or any(own not in (1, size) for own, size in pairs):
        raise ValueError(f"{name} must broadcast to {what} {tuple(shape)}, got {value.shape}")


def broadcast_shapes(**shapes: Shape) -> Shape:
    if len(distinct := set(shapes.values()) - {()}) <= 1:
        return next(iter(distinct), ())
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except (TypeError, ValueError):
        given = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"batch axes must broadcast against each other, got {given}") from None


def check_same_dtype(**arrays: Input) -> None:
    if len({x.dtype for x in arrays.values()}) > 1:
        given = ", ".join(f"{name} {x.dtype}" for name, x in arrays.items())
        raise TypeError(f"{' and '.join(arrays)} must have one dtype, got {given}")


def precision(value: Any) -> str:
    """The name of the `lax.Precision` for a matrix product. The highest satisfies any algorithm."""
    if value is None:
        return precision(jax.default_matmul_precision.value or "default")
    if isinstance(value, tuple | list) and len(value) == 2:  # one for each factor
        return max(map(precision, value), key=lambda name: lax.Precision[name].value)
    if isinstance(value, str):
        value = lax.DotAlgorithmPreset.__members__.get(value, value)
    if isinstance(value, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return "DEFAULT" if value is lax.DotAlgorithmPreset.DEFAULT else "HIGHEST"
    try:
        return lax.Precision(value).name
    except (TypeError, ValueError):
        raise ValueError(
            "precision must be None, 'default', 'high', 'highest', a lax.Precision, a pair of them "
            f"or a dot algorithm, got {value!r}"
        ) from None


def index_dtype() -> np.dtype:
    """int64 in JAX's x64 mode, and int32 otherwise."""
    return jax.dtypes.canonicalize_dtype(np.int64)
