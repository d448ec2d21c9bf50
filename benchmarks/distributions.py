"""Whether some data makes a selection slow: each kind of row against random rows."""

import functools
from collections.abc import Sequence

import jax

from benchmarks import machine, report, rows
from benchmarks.agreement import as_arrays, error_between
from benchmarks.case import random_array
from benchmarks.runner import Options, summarise
from benchmarks.selection import Selection
from benchmarks.timing import measure


def run(workloads: Sequence[Selection], options: Options) -> list[str]:
    """Prints the table, and returns the errors."""
    report.print_header("distributions: time, as a multiple of that of random rows", [*rows.KINDS])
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
    noise = random_array(workload.shape, workload.dtype)
    timings, errors = {}, []
    for kind in rows.KINDS:
        x = rows.of_kind(kind, noise, workload.axis)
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
