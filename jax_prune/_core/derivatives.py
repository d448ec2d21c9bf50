"""Derivatives of operations. They are operations too, so they batch, shard and differentiate."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jax_prune._core.batch import Arrays, Call, Shapes, shared_axes
from jax_prune._core.kernel import Kernel
from jax_prune._core.operation import Operation

# (operands, results, the operands' nonzero tangents, call) -> the results' nonzero tangents
type TangentRule = Callable[[Arrays, Arrays, Arrays, Call], Arrays]
# (the other operands, the linear operands' shapes, cotangents, call) -> their cotangents
type TransposeRule = Callable[[Arrays, Shapes, Arrays, Call], Arrays]


def register_tangent(operation: Operation, rule: TangentRule, **options: Any) -> None:
    """The rule gets the results of a call with these further options, which may add some."""

    def jvp(
        primals: Sequence[Array], tangents: Sequence[Any], *, names: tuple[str, ...], call: Call
    ) -> tuple[list[Array], list[Any]]:
        operands = dict(zip(names, primals, strict=True))
        nonzero = _nonzero(names, tangents)
        found = operation.bind(operands, call.with_options(**options) if nonzero else call)
        changes = rule(operands, found, nonzero, call) if nonzero else {}
        results = _pick(found, list(operation.results(operands, call)))
        return list(results.values()), [
            changes[name] if name in changes else ad.Zero(jax.typeof(y).to_tangent_aval())
            for name, y in results.items()
        ]

    ad.primitive_jvps[operation.primitive] = jvp


def register_transpose(operation: Operation, rule: TransposeRule) -> None:
    def transpose(
        cotangents: Sequence[Any], *arguments: Any, names: tuple[str, ...], call: Call
    ) -> list[Array | None]:
        named = dict(zip(names, arguments, strict=True))
        linear = {name: x.aval for name, x in named.items() if ad.is_undefined_primal(x)}
        known = {name: x for name, x in named.items() if name not in linear}
        nonzero = _nonzero(list(operation.results(known | linear, call)), cotangents)
        gradients = rule(known, linear, nonzero, call) if nonzero else {}
        return [gradients.get(name) for name in names]

    ad.primitive_transposes[operation.primitive] = transpose


def _nonzero(names: Sequence[str], tangents: Sequence[Any]) -> Arrays:
    return {
        name: tangent
        for name, tangent in zip(names, tangents, strict=True)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }


@dataclasses.dataclass(frozen=True, eq=False)
class Derivative:
    """Differentiates an operation through its portable form, or in reverse through a kernel.

    The operation `<name>_jvp` takes the operands and their tangents `d_<operand>`. Its transpose
    `<name>_grad` takes the operands, the cotangents `d_<result>` and the saved results.
    """

    operation: Operation
    kernel: Kernel | None = None
    # The results that the gradient kernel reads. Portable forms compute them again.
    saved: tuple[str, ...] = ()
    # The results that exist only to be saved. The option `is_differentiated` may add some.
    private: tuple[str, ...] = ()
    # Grows with each order, so that the names of a higher derivative's operands stay distinct.
    prefix: str = "d_"

    def register(self) -> None:
        options = {"is_differentiated": True} if self.private else {}
        register_tangent(self.operation, self.tangent, **options)
        register_transpose(self.operation, self.transpose)

    def tangent(self, operands: Arrays, results: Arrays, tangents: Arrays, call: Call) -> Arrays:
        saved = jax.lax.stop_gradient(self.saved_of(results))
        jvp = _jvp(self, tuple(operands))
        return self.unmarked(jvp.bind(operands | saved | self.marked(tangents), call))

    def transpose(
        self, known: Arrays, linear: dict[str, Any], cotangents: Arrays, call: Call
    ) -> Arrays:
        """The gradient is the same everywhere in the linear operands, so it is taken at zero."""
        operands = known | {name: ad.zeros_like_aval(aval) for name, aval in linear.items()}
        saved = self.operation.bind(operands, call) if self.saved else {}
        return self.gradients(operands, saved, linear, self.marked(cotangents), call)

    def gradients(
        self, operands: Arrays, results: Arrays, wanted: Shapes, cotangents: Arrays, call: Call
    ) -> Arrays:
        batch = call.batch_shape(operands | cotangents)
        summed = tuple((name, shared_axes(x.shape, batch)) for name, x in wanted.items())
        gradient = _gradient(self, tuple(operands), summed)
        return self.unmarked(gradient.bind(operands | self.saved_of(results) | cotangents, call))

    def saved_of(self, results: Arrays) -> Arrays:
        return {name: results[name] for name in self.saved if name in results}

    def marked(self, named: dict[str, Any]) -> dict[str, Any]:
        return {self.prefix + name: x for name, x in named.items()}

    def unmarked(self, named: dict[str, Any]) -> dict[str, Any]:
        return {
            name.removeprefix(self.prefix): x
            for name, x in named.items()
            if name.startswith(self.prefix)
        }

    def differentiable(self, results: dict[str, Any]) -> dict[str, Any]:
        return {
            name: y
            for name, y in results.items()
            if name not in self.private and jnp.issubdtype(y.dtype, jnp.inexact)
        }

    def next_order(self, operation: Operation) -> Operation:
        Derivative(operation, prefix="d" + self.prefix).register()
        return operation


def _pick(named: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: named[name] for name in names}


@functools.cache
def _jvp(derivative: Derivative, names: tuple[str, ...]) -> Operation:
    parent = derivative.operation

    def shapes(arguments: Shapes, call: Call) -> Shapes:
        results = parent.shapes(_pick(arguments, names), call)
        return derivative.marked(derivative.differentiable(results))

    def portable(arguments: Arrays, call: Call) -> Arrays:
        def function(varied: Arrays) -> Arrays:
            return derivative.differentiable(parent.portable(operands | varied, call))

        operands = _pick(arguments, names)
        primals, tangents = {}, {}
        for name, tangent in derivative.unmarked(arguments).items():
            primals[name], tangents[name] = jnp.broadcast_arrays(operands[name], tangent)
        return derivative.marked(jax.jvp(function, (primals,), (tangents,))[1])

    def transpose(known: Arrays, linear: Shapes, cotangents: Arrays, call: Call) -> Arrays:
        wanted = derivative.unmarked(linear)
        gradients = derivative.gradients(_pick(known, names), known, wanted, cotangents, call)
        return derivative.marked(gradients)

    summed = derivative.marked(dict(parent.summed))
    jvp = derivative.next_order(Operation(f"{parent.name}_jvp", shapes, portable, None, summed))
    register_transpose(jvp, transpose)
    return jvp


@functools.cache
def _gradient(
    derivative: Derivative, names: tuple[str, ...], summed: tuple[tuple[str, tuple[int, ...]], ...]
) -> Operation:
    parent = derivative.operation
    wanted = [name for name, _ in summed]

    def shapes(arguments: Shapes, _call: Call) -> Shapes:
        return derivative.marked(_pick(arguments, wanted))

    def portable(arguments: Arrays, call: Call) -> Arrays:
        def function(varied: Arrays) -> Arrays:
            results = parent.portable(operands | varied, call)
            return {n: jnp.broadcast_to(results[n], x.shape) for n, x in cotangents.items()}

        operands = _pick(arguments, names)
        batch = call.batch_shape(arguments)
        cotangents = {
            name: jnp.broadcast_to(x, parent.result_batch(name, batch) + x.shape[call.batch_ndim :])
            for name, x in derivative.unmarked(arguments).items()
        }
        primals = {
            name: jnp.broadcast_to(operands[name], x.shape)
            for name, x in derivative.unmarked(gradient.results(arguments, call)).items()
        }
        return derivative.marked(jax.vjp(function, primals)[1](cotangents)[0])

    gradient = Operation(
        f"{parent.name}_grad", shapes, portable, derivative.kernel, derivative.marked(dict(summed))
    )
    return derivative.next_order(gradient)
