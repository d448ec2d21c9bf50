"""The tokens that are kept or merged depend neither on the amount of padding nor on its side."""

import numpy as np
import pytest

import jax_prune as jp
from tests import references
from tests.support import assert_close, assert_same_bits, implementations, normal, wide

LENGTH, K = 37, 27
PADDINGS = np.array([(0, 16), (16, 0), (1, 15), (7, 9)])
amounts = pytest.mark.parametrize("paddings", [PADDINGS // 16, PADDINGS], ids=["one", "many"])


def padded(x, paddings):
    """A batch that holds `x` between each pair of paddings, and its mask."""
    starts, length = paddings[:, 0], LENGTH + paddings.sum(1).max()
    batch = np.full((len(starts), length, *x.shape[1:]), np.nan, x.dtype)
    mask = np.zeros(batch.shape[:2], bool)
    for row, start in enumerate(starts):
        batch[row, start : start + LENGTH], mask[row, start : start + LENGTH] = x, True
    return batch, mask


def scores_from_qk(query, key, mask, is_causal, **options):
    masks = {"key_mask": mask, "query_mask": mask, "is_causal": is_causal}
    return jp.token_scores_from_qk(query, key, precision="highest", **masks, **options)


def scores_from_weights(query, key, mask, is_causal, **options):
    allowed = mask[:, None, None] & (np.tri(mask.shape[1], dtype=bool) | (not is_causal))
    weights = references.attention(query, key, key, allowed)[1].astype(np.float32)
    return jp.token_scores(weights, mask=mask[:, None, None], query_mask=mask, **options)


@implementations("token_scores")
@amounts
@pytest.mark.parametrize("score", [scores_from_qk, scores_from_weights])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("per_head", [False, True])
def test_pruning(rng, per_head, is_causal, score, paddings, implementation):
    def prune(paddings):
        (queries, mask), (keys, _) = padded(query, paddings), padded(key, paddings)
        options = {"implementation": implementation}
        scores = score(queries, keys, mask, is_causal, per_head=per_head, **options)
        mask = mask[..., None] if per_head else mask
        return jp.prune_tokens(keys, scores, K, axis=1, mask=mask, **options)

    query, key = normal(rng, (2, LENGTH, 3, 8))
    alone, found = prune(np.zeros((1, 2), int)), prune(paddings)
    for row, (start, _) in enumerate(paddings):
        assert_same_bits(found.indices[row] - int(start), alone.indices[0])
        assert_same_bits(found.tokens[row], alone.tokens[0])


@implementations("mean_tokens")
@amounts
@pytest.mark.parametrize("keep_first", [False, True])
def test_merging(rng, keep_first, paddings, implementation):
    x, metric = normal(rng, (2, LENGTH, 8))
    options = {"keep_first": keep_first, "implementation": implementation}
    alone = jp.merge_tokens(x, metric, K, **options)
    batch, mask = padded(x, paddings)
    found = jp.merge_tokens(batch, padded(metric, paddings)[0], K, mask=mask, **options)
    for row in range(len(paddings)):
        assert_same_bits(found.assignment[row][mask[row]], alone.assignment)
        assert_same_bits(found.sizes[row], alone.sizes)
        assert_close(found.tokens[row], wide(alone.tokens))
