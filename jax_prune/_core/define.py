"""Declares an operation in terms of one example."""

from collections.abc import Callable

from jax_prune._core.batch import Arrays, Call, Shapes, map_examples
from jax_prune._core.derivatives import (
    Derivative,
    TangentRule,
    TransposeRule,
    register_tangent,
    register_transpose,
)
from jax_prune._core.kernel import Kernel
from jax_prune._core.operation import Operation


def define(
    name: str,
    *,
    shapes: Callable[..., Shapes],
    portable: Callable[..., Arrays],
    kernel: Kernel | None = None,
    gradient_kernel: Kernel | None = None,
    saved: tuple[str, ...] = (),
    private: tuple[str, ...] = (),
    tangent: TangentRule | None = None,
    transpose: TransposeRule | None = None,
) -> Operation:
    """Makes a primitive with batching, sharding, derivatives and lowerings.

    Args:
      name: of the primitive, and of its handlers.
      shapes: the results' shapes. It gets one example's operands and the options, by keyword.
      portable: the results, in plain JAX, from the same arguments.
      kernel: present if some platform has a handler.
      gradient_kernel: present if some platform has a handler `<name>_grad`.
      saved: the results that the gradient handler reads.
      private: the saved results that no caller uses. A call whose results will be saved then gets
        the option `is_differentiated`, so that others can do without them.
      tangent: a derivative to take in place of the portable form's.
      transpose: likewise, for an operation that is linear.
    """

    def example_shapes(operands: Shapes, call: Call) -> Shapes:
        return shapes(**operands, **dict(call.options))

    def batched(operands: Arrays, call: Call) -> Arrays:
        return map_examples(
            lambda example: portable(**example, **dict(call.options)),
            operands,
            call.batch_shape(operands),
        )

    operation = Operation(name, example_shapes, batched, kernel)
    Derivative(operation, gradient_kernel, saved, private).register()
    if tangent:
        register_tangent(operation, tangent)
    if transpose:
        register_transpose(operation, transpose)
    return operation
