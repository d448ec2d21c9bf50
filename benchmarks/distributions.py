"""Whether some data makes a selection slow: each kind of row against random rows."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks import machine, report
from benchmarks.agreement import as_arrays, error_between
from benchmarks.case import random_array
from benchmarks.runner import Options, summarise
from benchmarks.selection import Selection
from benchmarks.timing import measure

# From normal noise and each element's position in its row.
_KINDS: dict[str, Callable[[Array, Array], Array]] = {
    "random": lambda noise, position: noise,
    "sorted": lambda noise, position: position,
    "reversed": lambda noise, position: -position,
    "constant": lambda noise, position: jnp.ones_like(noise),
    "two-valued": lambda noise, position: jnp.where(noise > 0, 1.0, -1.0),
    "half-zero": lambda noise, position: jnp.where(noise > 0, noise, 0.0),
    "periodic": lambda noise, position: position % 32,  # in step with any power-of-two sampling
    "narrow-range": lambda noise, position: 1 + 1e-5 * noise,
    "heavy-tailed": lambda noise, position: jnp.sinh(8 * noise),
    "NaN-laden": lambda noise, position: jnp.where(jnp.abs(noise) > 1, jnp.nan, noise),
}


def run(workloads: Sequence[Selection], options: Options) -> list[str]:
    """Prints the table, and returns the errors."""
    report.print_header("distributions: time, as a multiple of that of random rows", [*_KINDS])
    errors = []
    for workload in workloads:
        try:
            errors += _run_kinds(workload, options)
        except Exception as error:  # the other rows are still worth their time
            report.print_cells(workload.label, "**failed**")
            errors.append(f"{workload.label}: {summarise(error)}")
        machine.release_memory()
    return errors


def _run_kinds(workload: Selection, options: Options) -> list[str]:
    ours = jax.jit(functools.partial(workload.ours, implementation=options.implementation))
    by_sort = jax.jit(workload.by_sort)
    noise = random_array(workload.shape, jnp.float32)
    timings, errors = {}, []
    for number, kind in enumerate(_KINDS):
        x = _rows(number, noise, workload.axis).astype(workload.dtype)
        timings[kind], result = measure(functools.partial(ours, x))
        if not error_between(as_arrays(result), as_arrays(by_sort(x))) <= workload.tolerance:
            errors.append(f"{workload.label}: differs from XLA sort on {kind} rows")

    random_us, *others_us = (timing.us for timing in timings.values())
    label = workload.label + (" **(disagrees)**" if errors else "")
    ratios = [f"{us / random_us:.2f}x" for us in others_us]
    report.print_cells(label, report.format_time(random_us), *ratios)
    if options.show_kernels:
        slowest = max(timings, key=lambda kind: timings[kind].us)
        report.print_cells(f"- slowest: {slowest}")
        report.print_kernels(timings[slowest])
    return errors


@functools.partial(jax.jit, static_argnums=2)
def _rows(kind: int, noise: Array, axis: int) -> Array:
    """`kind` is traced, so that a shape costs one compilation."""
    position = lax.broadcasted_iota(jnp.float32, noise.shape, axis)
    return lax.switch(kind, list(_KINDS.values()), noise, position)
