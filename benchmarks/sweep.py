"""Draws workloads for every public function, and lists their ratios to the best plain JAX."""

import random
import statistics
from collections.abc import Callable, Mapping, Sequence

from benchmarks import draws, report
from benchmarks.case import Workload
from benchmarks.runner import Row
from benchmarks.workloads import Scale

_MOST_ELEMENTS = {"gpu": 6e8, "cpu": 8e6, "smoke": 2e3}

# How many workloads each family has, and how to draw one.
FAMILIES: dict[str, tuple[int, Callable[[random.Random, float], Workload]]] = {
    "selection": (40, draws.selection),
    "pruning": (16, draws.pruning),
    "merging": (6, draws.merging),
    "scores": (16, draws.scores),
    "attention": (16, draws.attention),
    "packing": (20, draws.packing),
    "ranking": (20, draws.ranking),
    "rank_tables": (2, draws.rank_tables),
}


def draw(family: str, seed: int, scale: Scale) -> list[Workload]:
    rng = random.Random(f"{family} {seed}")
    count, draw_one = FAMILIES[family]
    return [draw_one(rng, _MOST_ELEMENTS[scale]) for _ in range(1 if scale == "smoke" else count)]


def print_ratios(families: Mapping[str, Sequence[Row]]) -> None:
    """Our own XLA form counts as plain JAX."""
    groups = {name: sorted(filter(None, map(_ratio, rows))) for name, rows in families.items()}
    groups["all"] = sorted(entry for group in groups.values() for entry in group)
    report.print_header("ratios, worst first", ["best plain JAX", "ratio"])
    for ratio, label, peer in groups["all"]:
        report.print_cells(label, peer, f"{ratio:.2f}x")

    report.print_header("families", ["cases", "geometric mean", "worst", "under 0.95x"])
    for name, group in groups.items():
        if ratios := [entry[0] for entry in group]:
            figures = (f"{x:.2f}x" for x in (statistics.geometric_mean(ratios), ratios[0]))
            report.print_cells(name, str(len(ratios)), *figures, str(sum(r < 0.95 for r in ratios)))


def _ratio(row: Row) -> tuple[float, str, str] | None:
    fastest = row.fastest(with_xla_form=True)
    return row.ours and fastest and (fastest[1] / row.ours.us, row.workload.label, fastest[0])
