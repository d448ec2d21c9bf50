"""Times jax_prune beside its peers, checks that the results agree, and prints Markdown tables.

A ratio is the fastest peer's time over ours. The exit status is 1 if one of our calls fails or
disagrees with a peer. On a GPU, kernel times come from PyTorch's profiler.
"""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

from benchmarks import distributions, machine, random_shapes, report, runner
from benchmarks.workloads import EXTRAS, OPERATORS, WORKLOADS, Scale

_SUITES = [*OPERATORS, *EXTRAS, *random_shapes.SUITES]


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    options = runner.Options(
        libraries=_libraries(arguments.peers),
        implementation=arguments.implementation,
        xla_form=not arguments.no_xla_form,
        show_kernels=arguments.kernels,
        show_peers=arguments.each_peer,
    )
    scale: Scale = "smoke" if arguments.smoke else "gpu" if machine.on_gpu() else "cpu"
    drawn = {name: random_shapes.draw(name, arguments.seed, scale) for name in random_shapes.SUITES}
    tables = WORKLOADS[scale] | drawn
    chosen = {
        suite: [
            row
            for row in tables.get(suite, ())
            if any(t in row.label for t in arguments.match or [""])
        ]
        for suite in arguments.suites or OPERATORS
    }
    if not any(chosen.values()):
        print(f"error: no workload's label contains any of {arguments.match}", file=sys.stderr)
        return 2

    print(machine.describe())
    errors = []
    for suite, workloads in chosen.items():
        if workloads:
            errors += _run_suite(suite, workloads, options)
    for error in errors:
        print(f"error: {error}", file=sys.stderr)
    return 1 if errors else 0


def _run_suite(suite: str, workloads: Sequence[Any], options: runner.Options) -> list[str]:
    if suite == "distributions":
        return distributions.run(workloads, options)
    if suite in random_shapes.SUITES:
        options = dataclasses.replace(options, libraries=options.libraries & {"jax"})
    report.print_header(suite, report.COLUMNS)
    rows = []
    for workload in workloads:
        rows.append(runner.run(workload, options))
        report.print_row(rows[-1], options)
        machine.release_memory()
    if suite in random_shapes.SUITES:
        random_shapes.print_worst(rows)
    return [f"{row.workload.label}: {error}" for row in rows for error in row.errors]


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
    add("suites", nargs="*", metavar="op", help=f"{', '.join(_SUITES)} (default: the operators)")
    add("--match", action="append", metavar="TEXT", help="only rows with TEXT in their label")
    add("--peers", choices=["none", "jax", "all"], default="all", help="(default: all installed)")
    add("--no-xla-form", action="store_true", help="neither time our XLA form nor check against it")
    add("--implementation", choices=["native", "xla"], help="force ours to use this one")
    add("--kernels", action="store_true", help="list our GPU kernels and their times under a row")
    add("--each-peer", action="store_true", help="list every peer's time under a row")
    add("--seed", type=int, default=0, help="for the random suites")
    add("--smoke", action="store_true", help="one tiny workload for each op")
    arguments = parser.parse_intermixed_args(argv)
    if unknown := [suite for suite in arguments.suites if suite not in _SUITES]:
        parser.error(f"unknown op {unknown[0]!r}; choose from {', '.join(_SUITES)}")
    if machine.on_gpu() and not (machine.torch and machine.torch.cuda.is_available()):
        parser.error("timing on a GPU needs PyTorch with CUDA, for its profiler")
    return arguments


if __name__ == "__main__":
    sys.exit(main())
