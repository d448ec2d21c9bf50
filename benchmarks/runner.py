"""Times one workload, ours and its peers, and checks that they agree."""

import dataclasses
import sys
from typing import Any

from jax import Array

from benchmarks.agreement import as_arrays, error_between
from benchmarks.case import Case, Peer, Workload, jitted
from benchmarks.machine import on_gpu
from benchmarks.timing import Call, Timing, measure, measure_in_turns

XLA_FORM = "our XLA form"
_CLOSE_RATIO = 3  # on a CPU, a peer within it is timed again, in turns with ours


@dataclasses.dataclass(frozen=True)
class Options:
    libraries: frozenset[str]  # whose peers run
    implementation: str | None
    xla_form: bool
    show_kernels: bool
    show_peers: bool


@dataclasses.dataclass
class Row:
    """What was measured. A time is None where the call failed, and `errors` fail the run."""

    workload: Workload
    floor_us: float | None = None
    ours: Timing | None = None
    others_us: dict[str, float | None] = dataclasses.field(default_factory=dict)
    errors: list[str] = dataclasses.field(default_factory=list)

    def fastest(self, *, with_xla_form: bool = False) -> tuple[str, float] | None:
        times = [
            (name, us)
            for name, us in self.others_us.items()
            if us is not None and (with_xla_form or name != XLA_FORM)
        ]
        return min(times, key=lambda entry: entry[1], default=None)


def run(workload: Workload, options: Options) -> Row:
    row = Row(workload)
    try:
        case = workload.build()
        row.floor_us = case.floor_us
        call = jitted(case.ours, *case.inputs, implementation=options.implementation)
        row.ours, result = measure(call)
    except Exception as error:  # the other rows are still worth their time
        row.errors.append(f"ours failed: {summarise(error)}")
        return row

    peers = [peer for peer in case.peers if peer.library in options.libraries]
    is_xla_form = False
    if options.xla_form:
        portable = jitted(case.ours, *case.inputs, implementation="xla")
        is_xla_form = _program(portable) == _program(call)  # a second timing would only add noise
        if not is_xla_form:
            peers.insert(0, Peer(XLA_FORM, "jax", lambda: portable, same_ties=case.same_ties))
    ours = as_arrays(result)
    close = {peer.name: kept for peer in peers if (kept := _compare(row, case, ours, peer))}
    if close:
        ours_us, *theirs_us = measure_in_turns([call, *close.values()])
        row.ours = Timing(ours_us)
        row.others_us |= zip(close, theirs_us, strict=True)
    if is_xla_form:
        row.others_us[XLA_FORM] = row.ours.us
    return row


def _compare(row: Row, case: Case, ours: list[Array], peer: Peer) -> Call | None:
    """Times and checks a peer. Returns its call only if it is to be timed again."""
    try:
        call = peer.prepare()
        us, theirs = _run_peer(peer, call)
    except Exception as error:  # peers run out of memory, or refuse a shape or a dtype
        row.others_us[peer.name] = None
        print(f"{row.workload.label}: {peer.name} failed: {summarise(error)}", file=sys.stderr)
        return None
    row.others_us[peer.name] = us
    if peer.same_result:
        gap = error_between(ours, theirs, None if peer.same_ties else case.digest, case.inputs)
        if not gap <= case.tolerance:
            row.errors.append(f"differs from {peer.name} by {gap:.2g} > {case.tolerance:.2g}")
    return call if not on_gpu() and us < _CLOSE_RATIO * row.ours.us else None


def summarise(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _program(call: Any) -> str:
    return call.func.lower(*call.args).as_text()


def _run_peer(peer: Peer, call: Call) -> tuple[float, list[Array]]:
    timing, result = measure(call)
    arrays = as_arrays(result)
    return timing.us, as_arrays(peer.finish(*arrays)) if peer.finish else arrays
