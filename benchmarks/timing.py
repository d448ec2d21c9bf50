"""The time of one call, taken in the same way for every library."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from benchmarks.machine import on_gpu, torch

type Call = Callable[[], Any]

_REPEATS = 7
_REPEATS_IF_SLOW = 3
_SLOW_US = 50_000
_REPEATS_ON_CPU = 51  # the clock also sees threads waking up, and other processes
_TURNS = 11
_FLUSH_BYTES = 96 << 20  # about twice an H100's L2


@dataclasses.dataclass(frozen=True)
class Timing:
    us: float
    kernels: tuple[tuple[str, float], ...] = ()  # names and microseconds, in launch order


def measure(call: Call) -> tuple[Timing, Any]:
    """The median time of `call()` once it is compiled, and its result."""
    result = _finish(call)
    repeats = _REPEATS if on_gpu() else _REPEATS_ON_CPU
    if _wall_us(call) > _SLOW_US:
        repeats = _REPEATS_IF_SLOW
    runs = _profile(call, repeats) if on_gpu() else [Timing(_wall_us(call)) for _ in range(repeats)]
    median = statistics.median_high(run.us for run in runs)
    return next(run for run in runs if run.us == median), result


def measure_in_turns(calls: Sequence[Call]) -> list[float]:
    """Wall times in microseconds that share the drift of a CPU's speed, which can be twofold."""
    turns = [
        [statistics.median(_wall_us(call) for _ in range(_REPEATS)) for call in calls]
        for _ in range(_TURNS)
    ]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def _finish(call: Call) -> Any:
    result = jax.block_until_ready(call())
    if on_gpu():
        torch.cuda.synchronize()
    return result


def _wall_us(call: Call) -> float:
    start = time.perf_counter()
    _finish(call)
    return (time.perf_counter() - start) * 1e6


@functools.cache
def _flush_buffer() -> Any:
    return torch.ones(_FLUSH_BYTES // 8, dtype=torch.int64, device="cuda")


def _profile(call: Call, repeats: int) -> list[Timing]:
    """PyTorch's profiler reads CUPTI, so it sees JAX's kernels as well as its own."""
    flush = _flush_buffer()
    marker = torch.ones(1, dtype=torch.float64, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            # Two kernels that no workload launches bracket the flush. It only reads, so that it
            # leaves no dirty line for the call to write back.
            marker.erfinv()
            flush.sum()
            marker.lgamma()
            torch.cuda.synchronize()
            _finish(call)

    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    runs: list[list[tuple[str, float]]] = []
    flushing = True
    for event in sorted(events, key=lambda e: e.time_range.start):
        if "erfinv" in event.name:
            flushing = True
        elif "lgamma" in event.name:
            flushing = False
            runs.append([])
        elif not flushing:
            runs[-1].append((event.name, event.time_range.end - event.time_range.start))
    if not any(runs):
        raise RuntimeError("the profiler recorded no kernel of this call")
    return [Timing(sum(us for _, us in run), tuple(run)) for run in runs if run]
