"""Draws the ratios of a GPU's benchmark tables: one dot for each workload that has a target.

Usage: python -m benchmarks.chart docs/performance.md docs/speed.svg
"""

import argparse
import pathlib

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

_TICKS = [0.5, 1, 2, 4, 8, 16]


def read_ratios(markdown: str) -> dict[str, list[float]]:
    """The ratios under each heading. Only a GPU's tables have floors."""
    ratios: dict[str, list[float]] = {}
    heading, columns = "", []
    for line in markdown.splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if line.startswith("#"):
            heading = line.strip("# ")
        elif cells[0] == "workload" or not line.startswith("|"):
            columns = cells
        elif not line.lstrip("| ").startswith("-"):
            row = dict(zip(columns, cells, strict=False))
            if all(row.get(name) for name in ("ratio", "floor", "target")):
                ratios.setdefault(heading, []).append(float(row["ratio"].removesuffix("x")))
    return ratios


def draw(ratios: dict[str, list[float]], path: pathlib.Path) -> None:
    figure = Figure(figsize=(8, 0.9 + 0.4 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for place, values in enumerate(ratios.values()):
        heights = place + np.resize([-0.12, 0.12], len(values))  # so that dots hide no others
        axes.plot(sorted(values), heights, "o", color="#1f6fb2", alpha=0.75, markeredgewidth=0)
    axes.axvline(1, color="#555555", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS])
    axes.set_xlim(
        0.8 * min(1, *map(min, ratios.values())), 1.2 * max(2, *map(max, ratios.values()))
    )
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.set_ylim(len(ratios) - 0.5, -0.5)
    axes.set_xlabel("speed-up over the fastest peer; one dot for each workload")
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.grid(axis="x", color="#e4e4e4")
    axes.spines[:].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=pathlib.Path, help="output of python -m benchmarks")
    parser.add_argument("picture", type=pathlib.Path)
    arguments = parser.parse_args()
    if not (ratios := read_ratios(arguments.tables.read_text())):
        parser.error(f"{arguments.tables} has no row with a ratio, a floor and a target")
    draw(ratios, arguments.picture)


if __name__ == "__main__":
    main()
