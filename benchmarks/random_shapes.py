"""Selection workloads that nobody tuned for."""

import math
import random
from collections.abc import Sequence

import jax.numpy as jnp

from benchmarks.runner import Row
from benchmarks.selection import KthValue, Median, Selection, TopK, TopKMask
from benchmarks.workloads import Scale

_FEWEST_ELEMENTS = 1e3
_COUNT_AND_MOST_ELEMENTS = {"gpu": (40, 1e8), "cpu": (40, 2e6), "smoke": (2, 2e3)}
_DTYPES = [jnp.float32] * 4 + [jnp.bfloat16] * 2 + [jnp.float16, jnp.int32, jnp.int16, jnp.uint8]


def draw(seed: int, scale: Scale) -> list[Selection]:
    rng = random.Random(seed)
    count, most_elements = _COUNT_AND_MOST_ELEMENTS[scale]
    return [_draw_one(rng, most_elements) for _ in range(count)]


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


def _draw_one(rng: random.Random, most_elements: float) -> Selection:
    def log_uniform(low: float, high: float) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    elements = log_uniform(_FEWEST_ELEMENTS, most_elements)
    ndim = rng.choice([1, 2, 2, 2, 3, 3])
    length = elements if ndim == 1 else log_uniform(4, elements)
    sizes = [elements // length] if ndim > 1 else []
    if ndim == 3:
        outer = log_uniform(1, sizes[0])
        sizes = [outer, sizes[0] // outer]
    axis = rng.choice([ndim - 1, rng.randrange(ndim)])
    shape = (*sizes[:axis], length, *sizes[axis:])

    dtype = rng.choice(_DTYPES)
    small_k, any_k = log_uniform(1, length), rng.randint(1, length)
    k = rng.choice([small_k, any_k])
    return rng.choice(
        [
            KthValue(shape, k, dtype, axis, largest=rng.random() < 0.5),
            TopK(shape, small_k, dtype, axis),
            TopKMask(shape, k, dtype, axis),
            Median(shape, None, dtype, axis),
        ]
    )
