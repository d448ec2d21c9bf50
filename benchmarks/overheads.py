"""What a call costs on the host: compiling it, and making it without `jit`."""

import functools
import time
from collections.abc import Sequence

import jax

from benchmarks import report
from benchmarks.case import Workload, jitted
from benchmarks.runner import Options
from benchmarks.timing import Call

_CALLS, _ROUNDS = 20, 30


def run(workloads: Sequence[Workload], options: Options) -> None:
    columns = ["trace and compile, ms", "jitted, us", "eager, us", "difference"]
    report.print_header("overheads: wall time on tiny inputs", columns)
    for workload in workloads:
        case = workload.build()
        call = jitted(case.ours, *case.inputs, implementation=options.implementation)
        eager = functools.partial(case.ours, *case.inputs, implementation=options.implementation)
        first_us = _wall_us(call, 1)
        rounds = [(_wall_us(call, _CALLS), _wall_us(eager, _CALLS)) for _ in range(_ROUNDS)]
        jitted_us, eager_us = map(min, zip(*rounds, strict=True))
        figures = first_us / 1000, jitted_us, eager_us, eager_us - jitted_us
        report.print_cells(workload.label, *(f"{figure:.0f}" for figure in figures))


def _wall_us(call: Call, calls: int) -> float:
    start = time.perf_counter()
    jax.block_until_ready([call() for _ in range(calls)])
    return (time.perf_counter() - start) * 1e6 / calls
