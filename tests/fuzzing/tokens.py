"""`num_keep`, the indices of `restore_tokens`, and the `query_offset` of scores."""

import jax.numpy as jnp
import numpy as np

import jax_prune as jp
from tests import references
from tests.fuzzing import copies
from tests.fuzzing.attention import draw_offsets
from tests.fuzzing.case import Case, jit, spoil, tolerance_of_sums
from tests.support import normal

BATCH, WIDTH = 3, 3


def expect_batch(x, sources):
    examples = [copies.expect(*example) for example in zip(x, sources, strict=True)]
    return {name: np.stack([example[name] for example in examples]) for name in examples[0]}


def prune_tokens(length, k, keep_order):
    def run(how, x, scores, mask, num_keep):
        options = {"mask": mask, "num_keep": num_keep, "keep_order": keep_order}

        def copy(x):
            kept = jp.prune_tokens(x, scores, k, **options, implementation=how)
            return kept.tokens, {"indices": kept.indices, "mask": kept.mask}

        return copies.with_gradient(copy, x)

    def draw(rng, faults):
        x, scores = copies.draw_rows(rng, BATCH, length, WIDTH), normal(rng, (BATCH, length))
        mask = rng.random((BATCH, length)) < rng.random((BATCH, 1))
        num_keep = spoil(rng, rng.integers(0, k + 1, BATCH), k, faults)
        indices, none = np.full((BATCH, k), length), np.zeros(length, bool)
        for row, count in enumerate(num_keep.clip(0, k)):
            kept = references.kept_tokens(scores[row], count, mask[row], none, True, keep_order)
            indices[row, : len(kept)] = kept
        expected = expect_batch(x, np.where(indices < length, indices, copies.ZEROS))
        expected |= {"indices": indices, "mask": indices < length}
        return (x, scores, mask, num_keep), expected

    return Case("prune_tokens", jit(run), draw)


def restore_tokens(length, k):
    def run(how, x, indices):
        copy = lambda x: (jp.restore_tokens(x, indices, length, implementation=how), {})
        return copies.with_gradient(copy, x)

    def draw(rng, faults):
        x = copies.draw_rows(rng, BATCH, k, WIDTH)
        indices = spoil(rng, [rng.permutation(length)[:k] for _ in x], length, faults)
        sources = np.full((BATCH, length), copies.ZEROS)
        for row, given in zip(sources, indices, strict=True):
            used = given[given < length]
            if (used < 0).any() or len(set(used)) < len(used):
                row[:] = copies.INVALID
            else:
                row[used] = np.flatnonzero(given < length)
        return (x, indices), expect_batch(x, sources)

    return Case("place_rows", jit(run), draw)


def scores_from_qk(queries, keys, dtype):
    def run(how, query, key, offsets):
        options = {"is_causal": True, "query_offset": offsets, "precision": "highest"}
        scores = jp.token_scores_from_qk(query, key, per_head=True, **options, implementation=how)
        return {"scores": scores}

    def draw(rng, faults):
        query, key = (
            normal(rng, (BATCH, *shape, 32), dtype) for shape in ((queries, 2), (keys, 1))
        )
        offsets, allowed = draw_offsets(rng, BATCH, queries, keys, faults)
        return (query, key, offsets), {"scores": references.qk_scores(query, key, allowed)}

    return Case("token_scores_from_qk", jit(run), draw, tolerance_of_sums(dtype))


CASES = {
    "prune_tokens-counted": prune_tokens(53, 20, False),
    "prune_tokens-in_a_block": prune_tokens(3001, 700, True),
    "prune_tokens-in_steps": prune_tokens(4201, 700, True),
    "restore_tokens": restore_tokens(53, 20),
    "restore_tokens-in_tiles": restore_tokens(9001, 4001),
    "restore_tokens-in_steps": restore_tokens(9001, 4201),
    "scores_from_qk-one_pass": scores_from_qk(70, 97, jnp.bfloat16),
    "scores_from_qk-two_passes": scores_from_qk(70, 601, jnp.bfloat16),
    "scores_from_qk-few_queries": scores_from_qk(5, 601, jnp.bfloat16),
    "scores_from_qk-full_precision": scores_from_qk(70, 97, np.float32),
}
