"""Workloads that nobody tuned for."""

import random
from collections.abc import Callable, Sequence

import jax.numpy as jnp

from benchmarks import packing, ranking
from benchmarks.case import Workload, log_uniform
from benchmarks.runner import Row
from benchmarks.selection import KthValue, Median, Selection, TopK, TopKMask
from benchmarks.workloads import Scale

_FEWEST_ELEMENTS = 1e3
_MOST_ELEMENTS = {"gpu": 1e8, "cpu": 2e6, "smoke": 2e3}
_DTYPES = [jnp.float32] * 4 + [jnp.bfloat16] * 2 + [jnp.float16, jnp.int32, jnp.int16, jnp.uint8]


def draw(suite: str, seed: int, scale: Scale) -> list[Workload]:
    rng = random.Random(seed)
    count, draw_one = SUITES[suite]
    return [draw_one(rng, _MOST_ELEMENTS[scale]) for _ in range(2 if scale == "smoke" else count)]


def print_worst(rows: Sequence[Row]) -> None:
    ratios = [
        (fastest[1] / row.ours.us, row.workload.label, fastest[0])
        for row in rows
        if row.ours and (fastest := row.fastest(with_xla_form=True))
    ]
    if ratios:
        ratio, label, name = min(ratios)
        slower = sum(entry[0] < 1 for entry in ratios)
        print(f"\nSlower than the fastest JAX form on {slower} of {len(ratios)}.")
        print(f"Worst ratio: {ratio:.2f}x, on {label}, against {name}.", flush=True)


def _draw_selection(rng: random.Random, most_elements: float) -> Selection:
    elements = log_uniform(rng, _FEWEST_ELEMENTS, most_elements)
    ndim = rng.choice([1, 2, 2, 2, 3, 3])
    length = elements if ndim == 1 else log_uniform(rng, 4, elements)
    sizes = [elements // length] if ndim > 1 else []
    if ndim == 3:
        outer = log_uniform(rng, 1, sizes[0])
        sizes = [outer, sizes[0] // outer]
    axis = rng.choice([ndim - 1, rng.randrange(ndim)])
    shape = (*sizes[:axis], length, *sizes[axis:])

    dtype = rng.choice(_DTYPES)
    small_k, any_k = log_uniform(rng, 1, length), rng.randint(1, length)
    k = rng.choice([small_k, any_k])
    return rng.choice(
        [
            KthValue(shape, k, dtype, axis, largest=rng.random() < 0.5),
            TopK(shape, small_k, dtype, axis),
            TopKMask(shape, k, dtype, axis),
            Median(shape, None, dtype, axis),
        ]
    )


# How many workloads each suite has, and how to draw one.
SUITES: dict[str, tuple[int, Callable[[random.Random, float], Workload]]] = {
    "random_shapes": (40, _draw_selection),
    "random_packing": (20, packing.draw),
    "random_ranking": (20, ranking.draw),
}
