"""Rank tables, and the ranks that they are built from."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_prune as jp
from tests import references
from tests.fuzzing import copies
from tests.fuzzing.case import Case, jit, spoil, tolerance_of_sums
from tests.support import normal

RANKS = 3


def draw_pages(rng, items):
    """No page repeats a rank, so pairs are mutual. That has a gradient kernel of its own."""
    pages, slots = np.divmod(rng.permutation(items + items // 4)[:items], RANKS)
    return pages, slots + 1


def table_of(pages, ranks):
    listed = list(enumerate(zip(pages.tolist(), ranks.tolist(), strict=True)))
    latest = {place: [place[1], item] for item, place in listed}
    table = np.full((len(pages), 2 * RANKS + 1), -1)
    for item, (page, own) in listed:
        if 1 <= own <= RANKS:
            pairs = [latest.get((page, rank + 1), [-1, -1]) for rank in range(RANKS)]
            table[item] = own, *(x for pair in pairs for x in pair)
    return table


def draw_table(rng, items, faults):
    """A table, which of its pairs count, and which of those are bad."""
    sound = table_of(*draw_pages(rng, items))
    table = spoil(rng, sound, RANKS, faults)
    table[:, 2::2] = spoil(rng, sound[:, 2::2], items, faults)
    own, ranks, rows = table[:, :1], table[:, 1::2], table[:, 2::2]
    counts = (own >= 1) & (ranks >= 1)
    return table, counts, counts & ((own > RANKS) | (ranks > RANKS) | (rows < 0) | (rows >= items))


def rank_attention(items, features, dtype=np.float32, **options):
    def run(how, x, table, kernel, d_out):
        mix = lambda x, kernel: jp.rank_attention(
            x, table, kernel, precision="highest", implementation=how
        )
        out, pull = jax.vjp(mix, x, kernel)
        return dict(zip(("out", "d_x", "d_kernel"), (out, *pull(d_out)), strict=True))

    def draw(rng, faults):
        x, d_out = normal(rng, (2, items, features), dtype)
        kernel = normal(rng, (RANKS, RANKS, features, features), dtype)
        table, _, is_bad = draw_table(rng, items, faults)
        is_bad = is_bad.any(1, keepdims=True)
        out, d_x, d_kernel = references.rank_attention(x, table * ~is_bad, kernel, d_out)
        expected = {"out": np.where(is_bad, np.nan, out), "d_x": d_x, "d_kernel": d_kernel}
        return (x, table, kernel, d_out), expected

    return Case("rank_attention", jit(run), draw, tolerance_of_sums(dtype), **options)


def paddle_input_help(items):
    def run(how, x, table):
        parameters = jnp.ones((RANKS * RANKS * x.shape[1], 1))
        gathered = jp.paddle.rank_attention(x, table, parameters, implementation=how).input_help
        return {"rows": gathered.reshape(items, RANKS, -1)}

    def draw(rng, faults):
        x, (table, counts, is_bad) = copies.draw_rows(rng, items, 3), draw_table(rng, items, faults)
        sources = np.select([is_bad, counts], [copies.INVALID, table[:, 2::2]], copies.ZEROS)
        return (x, table), {"rows": copies.expect(x, sources)["rows"]}

    return Case("take_rows", jit(run), draw)


CASES = {
    "rank_attention-few_items": rank_attention(101, 19),
    "rank_attention-unsorted": rank_attention(601, 19, draws=12),
    "rank_attention-split_tiles": rank_attention(101, 200, jnp.bfloat16, draws=12),
    "rank_attention-windows": rank_attention(2503, 64, draws=6),
    "rank_attention-sorted": rank_attention(10_007, 64, draws=6, is_large=True),
    "rank_attention-large_tiles": rank_attention(12_007, 128, jnp.bfloat16, draws=4, is_large=True),
    "paddle_input_help": paddle_input_help(101),
}
