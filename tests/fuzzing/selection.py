"""Ranks, quantiles, and rows that hold fewer elements than are asked for."""

import numpy as np

import jax_prune as jp
from tests import references
from tests.fuzzing.case import Case, jit, spoil, tolerance_of_sums
from tests.rows import random_row

BAD_QUANTILES = [-1e-30, -1, 1 + 2**-23, 2, 2**31, -(2**31), 1e38, np.inf, -np.inf, np.nan]


def draw_x(rng, rows, length, dtype=np.float32):
    return random_row(rng, rows * length, dtype).reshape(rows, length)


def draw_where(rng, counts, length):
    return np.stack([rng.permutation(length) < count for count in counts])


def ranks(rows, length, dtype=np.float32, **options):
    marker = np.nan if dtype == np.float32 else np.iinfo(dtype).min

    def run(how, x, where, k, q):
        return jp.kthvalue(x, k, where=where, implementation=how)._asdict() | {
            "mask": jp.top_k_mask(x, k, largest=False, where=where, implementation=how),
            "quantiles": jp.quantile(x, q, 1, where=where, implementation=how),
        }

    def draw(rng, faults):
        x, counts = draw_x(rng, rows, length, dtype), rng.integers(length // 2, length + 1, rows)
        where = draw_where(rng, counts, length)
        k = np.where(rng.random(rows) < 0.3, counts, rng.integers(1, counts + 1))
        k = spoil(rng, k, length, faults * -(-rows // 16))
        q = rng.integers(0, 17, 3) / 16  # places that are exact in float32
        q[rng.integers(3, size=faults)] = rng.choice(BAD_QUANTILES, faults)

        order = references.padded_order(x, 1, where=where)
        indices = order[np.arange(rows), np.where((k >= 1) & (k <= counts), k - 1, length)]
        values = references.values_at(x, indices[:, None], 1, marker)[:, 0]
        mask = np.zeros((rows, length + 1), bool)
        np.put_along_axis(mask, order, np.arange(length + 1) < k[:, None], 1)
        quantiles, is_sound = np.full((3, rows), np.nan), (q >= 0) & (q <= 1)
        for row in range(rows):
            quantiles[is_sound, row] = np.quantile(x[row, where[row]].astype(float), q[is_sound])
        expected = {"values": values, "indices": indices, "quantiles": quantiles}
        return (x, where, k, q.astype(np.float32)), expected | {"mask": mask[:, :-1]}

    return Case("kthvalue", jit(run), draw, tolerance_of_sums(np.float32), **options)


def top_k(rows, length, k, order="value", axis=1, **options):
    def run(how, x, where):
        return jp.top_k(x, k, axis, where=where, order=order, implementation=how)._asdict()

    def draw(rng, faults):
        x = draw_x(rng, rows, length)
        where = draw_where(rng, spoil(rng, np.full(rows, length), k, faults), length)
        indices = references.padded_order(x, 1, True, where)[:, :k]
        indices = np.sort(indices) if order == "index" else indices
        values = references.values_at(x, indices, 1, -np.inf)
        x, where, values, indices = (a.swapaxes(1, axis) for a in (x, where, values, indices))
        return (x, where), {"values": values, "indices": indices}

    return Case("top_k", jit(run), draw, **options)


CASES = {
    "ranks-sorted_rows": ranks(7, 53),
    "ranks-few_elements": ranks(3, 153),
    "ranks-short_rows": ranks(2100, 77, draws=4),
    "ranks-held_rank": ranks(3, 5003),
    "ranks-block_rows": ranks(3, 16_411, draws=12),
    "ranks-long_rows": ranks(2, 40_001, draws=12),
    "ranks-byte_rows": ranks(2, 140_001, np.int8, draws=6, is_large=True),
    "ranks-sift": ranks(2, 530_001, draws=6, is_large=True),
    "top_k-tournament": top_k(7, 53, 4),
    "top_k-sorted_rows": top_k(30, 301, 150),
    "top_k-held_rows": top_k(3, 3001, 40),
    "top_k-first_rank": top_k(3, 5003, 1),
    "top_k-first_rank-columns": top_k(301, 1001, 1, axis=0, draws=6, is_large=True),
    "top_k-screen": top_k(2, 40_001, 50, draws=12),
    "top_k-screen-columns": top_k(3, 40_001, 50, axis=0, draws=12, is_large=True),
    "top_k-many_winners": top_k(2, 20_001, 9001, draws=12),
    "top_k-compact": top_k(2, 20_001, 9001, "index", draws=12),
}
