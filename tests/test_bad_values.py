"""Wrong indices and lengths under a trace give the invalid marker, and spoil nothing else.

Every implementation must equal the NumPy model in all places, and so they equal each other.
`make sanitize` and compute-sanitizer run these tests to find accesses outside a buffer.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from tests.fuzzing import CASES, ranking
from tests.fuzzing.case import spoil
from tests.support import assert_close, available, wide

FAULTS = (0, 1, 8, 2, 3, 4)  # in successive draws


def check(case, results, expected):
    def compare(path, actual, expected):
        try:
            if jnp.issubdtype(actual.dtype, jnp.floating):
                assert_close(actual, wide(expected), roundings=case.tolerance, eps=1)
            else:
                np.testing.assert_array_equal(actual, expected)
        except AssertionError as error:
            error.add_note(f"in draw and result {jax.tree_util.keystr(path)}")
            raise

    jax.tree.map_with_path(compare, results, expected)


@pytest.mark.parametrize(
    ("case", "implementation"),
    [
        pytest.param(case, implementation, id=f"{name}-{implementation}", marks=case.marks)
        for name, case in CASES.items()
        for implementation in available([case.kernel])
    ],
)
def test_results_follow_the_model(rng, case, implementation):
    faults = itertools.islice(itertools.cycle(FAULTS), case.draws)
    draws = [case.draw(rng, count) for count in faults]
    # All draws run before any is checked, so that a wrong result hides none from a sanitizer.
    results = [jax.device_get(case.run(implementation, *arguments)) for arguments, _ in draws]
    check(case, results, [expected for _, expected in draws])


def test_rank_offsets_takes_any_pages_and_ranks(rng):
    build = jax.jit(lambda pages, ranks: jp.rank_offsets(pages, ranks, max_rank=ranking.RANKS))
    for faults in range(40):
        pages, ranks = (spoil(rng, x, ranking.RANKS, faults) for x in ranking.draw_pages(rng, 53))
        np.testing.assert_array_equal(build(pages, ranks), ranking.table_of(pages, ranks))


@pytest.mark.parametrize("dtype", [np.int64, np.uint32])
@pytest.mark.parametrize(
    "name",
    [
        "pack-7",
        "unpack-7",
        "speculative_step-7",
        "paddle_rebuild_padding-7",
        "ranks-few_elements",
        "prune_tokens-counted",
        "restore_tokens",
        "scores_from_qk-full_precision",
        "rank_attention-unsorted",
        "paddle_flat_csr",
    ],
)
def test_wide_integers_do_not_wrap_round(rng, name, dtype):
    """A value beyond int32 counts as int32's greatest, whatever its low bits say."""
    case, high_bit = CASES[name], 2**31 if dtype == np.uint32 else 2**32
    for _ in range(6):
        arguments = case.draw(rng, 0)[0]
        widened, saturated = list(arguments), list(arguments)
        for i, x in enumerate(arguments):
            if x.dtype == np.int32:
                is_huge = np.arange(x.size).reshape(x.shape) == rng.integers(2 * x.size)
                widened[i] = (x.clip(0).astype(np.int64) + is_huge * high_bit).astype(dtype)
                saturated[i] = widened[i].clip(max=2**31 - 1)
        check(case, case.run("xla", *widened), case.run("xla", *saturated))
