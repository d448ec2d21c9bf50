"""Kernels repeat bit for bit, while other threads call them on other inputs."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jax_prune as jp
from tests.fuzzing import CASES
from tests.fuzzing.case import jit
from tests.support import available, normal

THREADS, REPEATS = 4, 1000


def count_changes(run, inputs):
    """How many of the repeats differ from a call that ran alone. Each thread has one input."""

    def bits(arguments):
        return [np.asarray(x).tobytes() for x in jax.tree.leaves(run(*arguments))]

    def repeat(arguments, alone):
        return sum(bits(arguments) != alone for _ in range(REPEATS // THREADS))

    inputs = jax.device_put(inputs)
    alone = [bits(arguments) for arguments in inputs]
    with ThreadPoolExecutor(THREADS) as threads:
        return sum(threads.map(repeat, inputs, alone))


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=name, marks=case.marks)
        for name, case in CASES.items()
        if "native" in available([case.kernel])
    ],
)
def test_kernels_repeat(rng, case):
    def run(*arguments):
        results = case.run("native", *arguments)
        if case.kernel == "rank_attention":
            del results["d_x"]  # a scatter-add
        return results

    assert count_changes(run, [case.draw(rng, faults)[0] for faults in range(THREADS)]) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8, 3, 59, 59), (1, 12, 301, 301)])
def test_token_scores_repeat(rng, shape):
    """The one kernel that takes no index or length."""
    score = jit(lambda how, weights: jp.token_scores(weights, implementation=how))
    inputs = [(normal(rng, shape),) for _ in range(THREADS)]
    assert count_changes(lambda weights: score("native", weights), inputs) == 0
