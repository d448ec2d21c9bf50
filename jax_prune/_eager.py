"""Makes an eager call on JAX arrays cost what it does under `jax.jit`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jax_prune._arguments import INT32_MAX

# For each argument: its position or keyword, and for an option its type and value. The type keeps
# apart what compares equal, as 2 and 2.0 do.
type _Signature = tuple[tuple[int | str, type | None, Any], ...]

_OPTION_TYPES = frozenset({type(None), bool, int, float, str, lax.Precision})
# These change from one step of a loop to the next, which must not compile anew.
_COUNTERS = frozenset({"query_offset", "num_keep"})


def jit[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compiles a function, checks and all, for calls that pass only JAX arrays and options.

    The checks of such a call see only shapes and dtypes, so they need to run only when tracing.
    Any other call runs `function` as it is: with tracers, or with values that the host can check.
    So does one that cannot be traced, because it is wrong or takes a size from an array.
    """

    def traced(signature: _Signature, *arrays: Any) -> Any:
        rest = iter(arrays)
        given = {place: value if kind else next(rest) for place, kind, value in signature}
        keywords = {place: x for place, x in given.items() if isinstance(place, str)}
        run: Callable[..., R] = function
        return run(*(x for place, x in given.items() if place not in keywords), **keywords)

    traced.__name__ = function.__name__  # which profiles show
    compiled = jax.jit(traced, static_argnums=0)
    reads_values: set[_Signature] = set()

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        signature, arrays = _split(arguments, keywords)
        if not arrays or signature in reads_values:
            return function(*arguments, **keywords)
        try:
            return compiled(signature, *arrays)
        except (TypeError, ValueError):
            pass  # a wrong call raises again below, with its own arrays in the message
        results = function(*arguments, **keywords)
        reads_values.add(signature)
        return results

    return call


def _split(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[_Signature, list[Any]]:
    """What is static and what is not. Both are empty if the call is not one to compile."""
    signature: list[Any] = []
    arrays = []
    for place, value in itertools.chain(enumerate(arguments), keywords.items()):
        kind: type = type(value)
        if kind in _OPTION_TYPES:
            if kind is float and not abs(value) > 0:  # a cache would confuse ±0 and miss NaN
                return (), []
            if not (kind is int and place in _COUNTERS and abs(value) <= INT32_MAX):
                signature.append((place, kind, value))
                continue
        elif not (_is_concrete(kind) or all(map(_is_concrete, map(type, jax.tree.leaves(value))))):
            return (), []
        signature.append((place, None, None))
        arrays.append(value)
    return tuple(signature), arrays


@functools.cache
def _is_concrete(kind: type) -> bool:
    return issubclass(kind, Array) and not issubclass(kind, jax.core.Tracer)
