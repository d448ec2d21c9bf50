"""Markdown tables, printed a row at a time so that a run cut short still shows its figures."""

from collections.abc import Sequence

from benchmarks.machine import on_gpu
from benchmarks.runner import XLA_FORM, Options, Row
from benchmarks.timing import Timing

COLUMNS = ("ours", XLA_FORM, "fastest peer", "ratio", "floor", "share of the floor", "target")
_NAME_WIDTH = 110


def print_header(title: str, columns: Sequence[str]) -> None:
    print(f"\n### {title}\n")
    print_cells("workload", *columns)
    print_cells("---", *["---:"] * len(columns))


def print_cells(*cells: str) -> None:
    print(f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |", flush=True)


def format_time(us: float | None) -> str:
    if us is None:
        return "failed"
    value = us if on_gpu() else us / 1000
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def print_kernels(timing: Timing) -> None:
    for name, us in timing.kernels:
        print_cells(f"- `{name.removeprefix('void ')[:_NAME_WIDTH]}`", format_time(us))


def print_row(row: Row, options: Options) -> None:
    label = row.workload.label
    if row.ours is None:
        print_cells(label, "**failed**")
        return
    if row.errors:
        label += " **(disagrees)**"
    elif row.fastest(with_xla_form=True) is None:
        label += " (unchecked)"

    peers = {name: us for name, us in row.others_us.items() if name != XLA_FORM}
    peer_cell = [f"({name} failed)" for name, us in peers.items() if us is None]
    ratio = floor = share = ""
    if fastest := row.fastest():
        peer_cell.insert(0, f"{format_time(fastest[1])} {fastest[0]}")
        ratio = f"{fastest[1] / row.ours.us:.2f}x"
    if on_gpu() and row.floor_us:
        floor, share = format_time(row.floor_us), f"{row.floor_us / row.ours.us:.0%}"
    xla_form = format_time(row.others_us[XLA_FORM]) if options.xla_form else ""
    ours = format_time(row.ours.us)
    print_cells(label, ours, xla_form, " ".join(peer_cell), ratio, floor, share, _target(row))

    if options.show_kernels:
        print_kernels(row.ours)
    if options.show_peers:
        for name, us in peers.items():
            print_cells(f"- {name}", "", "", format_time(us))


def _target(row: Row) -> str:
    if row.workload.target_ratio:
        return f"{row.workload.target_ratio:g}x"
    return format_time(row.workload.target_us) if row.workload.target_us else ""
