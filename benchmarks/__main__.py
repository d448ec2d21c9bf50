"""Times jax_prune beside its peers, checks that the results agree, and prints Markdown tables.

A ratio is the fastest peer's time over ours. The exit status is 1 if one of our calls fails or
disagrees with a peer. On a GPU, kernel times come from PyTorch's profiler.
"""

import argparse
import sys
from collections.abc import Sequence

from benchmarks import distributions, machine, overheads, report, runner, sweep
from benchmarks.case import Workload
from benchmarks.workloads import EXTRAS, OPERATORS, WORKLOADS, Scale


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    sweeps = arguments.sweep is not None
    options = runner.Options(
        libraries=_libraries(arguments.peers or ("jax" if sweeps else "all")),
        implementation=arguments.implementation,
        xla_form=not arguments.no_xla_form,
        show_kernels=arguments.kernels,
        show_peers=arguments.each_peer,
    )
    scale: Scale = "smoke" if arguments.smoke else "gpu" if machine.on_gpu() else "cpu"
    tables = WORKLOADS[scale]
    if sweeps:
        tables = {family: sweep.draw(family, arguments.sweep, scale) for family in sweep.FAMILIES}
    chosen = {
        suite: [
            row
            for row in tables.get(suite, ())
            if any(t in row.label for t in arguments.match or [""])
        ]
        for suite in arguments.suites or (sweep.FAMILIES if sweeps else OPERATORS)
    }
    if not any(chosen.values()):
        print(f"error: no workload's label contains any of {arguments.match}", file=sys.stderr)
        return 2

    print(machine.describe())
    errors, measured = [], {}
    for suite, workloads in chosen.items():
        if workloads and suite == "distributions":
            errors += distributions.run(workloads, options)
        elif workloads and suite == "overheads":
            overheads.run(workloads, options)
        elif workloads:
            rows = measured[suite] = _run_suite(suite, workloads, options)
            errors += [f"{row.workload.label}: {error}" for row in rows for error in row.errors]
    if sweeps:
        sweep.print_ratios(measured)
    for error in errors:
        print(f"error: {error}", file=sys.stderr)
    return 1 if errors else 0


def _run_suite(
    suite: str, workloads: Sequence[Workload], options: runner.Options
) -> list[runner.Row]:
    report.print_header(suite, report.COLUMNS)
    rows = []
    for workload in workloads:
        rows.append(runner.run(workload, options))
        report.print_row(rows[-1], options)
        machine.release_memory()
    return rows


def _libraries(peers: str) -> frozenset[str]:
    usable = {
        "jax": peers != "none",
        "torch": peers == "all" and machine.torch is not None,
        "numpy": peers == "all" and not machine.on_gpu(),
    }
    return frozenset(library for library, used in usable.items() if used)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    suites, families = [*OPERATORS, *EXTRAS], [*sweep.FAMILIES]
    add("suites", nargs="*", metavar="op", help=f"{', '.join(suites)} (default: the operators)")
    add("--sweep", type=int, metavar="SEED", help=f"draw workloads; ops are {', '.join(families)}")
    add("--match", action="append", metavar="TEXT", help="only rows with TEXT in their label")
    add("--peers", choices=["none", "jax", "all"], help="(default: all; in a sweep, jax)")
    add("--no-xla-form", action="store_true", help="neither time our XLA form nor check against it")
    add("--implementation", choices=["native", "xla"], help="force ours to use this one")
    add("--kernels", action="store_true", help="list our GPU kernels and their times under a row")
    add("--each-peer", action="store_true", help="list every peer's time under a row")
    add("--smoke", action="store_true", help="one tiny workload for each op")
    arguments = parser.parse_intermixed_args(argv)
    known = suites if arguments.sweep is None else families
    if unknown := [suite for suite in arguments.suites if suite not in known]:
        parser.error(f"unknown op {unknown[0]!r}; choose from {', '.join(known)}")
    if machine.on_gpu() and not (machine.torch and machine.torch.cuda.is_available()):
        parser.error("timing on a GPU needs PyTorch with CUDA, for its profiler")
    return arguments


if __name__ == "__main__":
    sys.exit(main())
