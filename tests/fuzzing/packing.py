"""Lengths, and Paddle's offsets."""

import itertools

import numpy as np

import jax_prune as jp
from tests.fuzzing import copies
from tests.fuzzing.case import INT32_MIN, Case, jit, spoil
from tests.fuzzing.copies import INVALID, ZEROS

SEQ, WIDTH = 5, 3
LOST = 2**31  # a running sum from a negative length or an overflow on


def running_sum(lengths):
    counts = np.where(lengths < 0, LOST, lengths.astype(np.int64))
    return np.minimum(np.append(0, counts.cumsum()), LOST)


def marked(sums):
    return np.where(sums == LOST, INT32_MIN, sums)


def end_to_end(runs, size):
    """The first `size` sources of the runs, which may be very long, and then zeros."""
    return np.fromiter(itertools.chain(*runs, itertools.repeat(ZEROS)), np.int64, size)


def invalid_run(length):
    return itertools.repeat(INVALID, LOST if length < 0 else length)


def room_for(slots):
    """The mean of the total, so that about half of the sound draws overflow."""
    return slots * SEQ // 2


def draw_lengths(rng, slots, faults):
    return spoil(rng, rng.integers(0, SEQ + 1, slots), SEQ, faults)


def pack(slots):
    size = room_for(slots)

    def run(how, x, lengths):
        def copy(x):
            packed = jp.pack(x.reshape(slots, SEQ, WIDTH), lengths, size=size, implementation=how)
            labels = packed._asdict()
            return labels.pop("tokens"), labels

        return copies.with_gradient(copy, x)

    def draw(rng, faults):
        x, lengths = copies.draw_rows(rng, slots * SEQ, WIDTH), draw_lengths(rng, slots, faults)
        runs = [
            range(slot * SEQ, slot * SEQ + n) if 0 <= n <= SEQ else invalid_run(n)
            for slot, n in enumerate(lengths.tolist())
        ]
        sources = end_to_end(runs, size)
        segment_ids, positions = (
            np.select([sources == ZEROS, sources == INVALID], [-1, INT32_MIN], label)
            for label in np.divmod(sources, SEQ)
        )
        labels = {"segment_ids": segment_ids, "positions": positions}
        labels["offsets"] = marked(running_sum(lengths))
        return (x, lengths), copies.expect(x, sources) | labels

    return Case("pack", jit(run), draw)


def unpack(slots):
    def run(how, x, lengths):
        last = jp.last_tokens(x, lengths, implementation=how)
        copy = lambda x: (jp.unpack(x, lengths, SEQ, implementation=how), {"last": last})
        return copies.with_gradient(copy, x)

    def draw(rng, faults):
        x, lengths = copies.draw_rows(rng, room_for(slots), WIDTH), draw_lengths(rng, slots, faults)
        starts, places = running_sum(lengths)[:-1], np.arange(SEQ)
        sources = np.where(places < lengths[:, None], starts[:, None] + places, ZEROS)
        sources[(lengths < 0) | (lengths > SEQ)] = INVALID
        last = np.select([lengths < 0, lengths == 0], [INVALID, ZEROS], starts + lengths - 1)
        return (x, lengths), copies.expect(x, sources) | {"last": copies.expect(x, last)["rows"]}

    return Case("unpack", jit(run), draw)


def draw_step(rng, slots):
    """Idle slots, and ones that prefill, decode or have stopped."""
    lengths = rng.integers(0, SEQ + 1, slots)
    encoder_lengths = rng.integers(0, lengths + 1) * (rng.random(slots) < 0.5)
    return np.stack([lengths, encoder_lengths, rng.integers(0, 4, slots)])


def source_in_slot(start, n, e, d, place=0):
    if min(n, e, d) < 0 or e > n > 0:
        return INVALID
    if n == 0 or e == d == 0:
        return ZEROS
    return start + max(e - 1, 0) + place if start >= 0 else INVALID


def speculative_rows(step):
    return np.where((step[0] > 0) & (step[1] > 0), 1, step[0])


def rebuild_padding(slots, speculative):
    size = 2 * slots if speculative else slots

    def run(how, x, lengths, encoder_lengths, decoder_lengths):
        step = {"encoder_lengths": encoder_lengths, "decoder_lengths": decoder_lengths}

        def copy(x):
            rows, count = jp.rebuild_padding(
                x, lengths, **step, speculative=speculative, size=size, implementation=how
            )
            return rows, {"count": count}

        return copies.with_gradient(copy, x)

    def draw(rng, faults):
        x = copies.draw_rows(rng, room_for(slots), WIDTH)
        step = spoil(rng, draw_step(rng, slots), SEQ, faults)
        ends = running_sum(speculative_rows(step) if speculative else np.ones(slots, int))
        described = np.column_stack([running_sum(step[0])[:-1], *step]).tolist()
        sources = (
            source_in_slot(*slot, place)
            for slot, rows in zip(described, np.diff(ends), strict=True)
            for place in range(rows)
        )
        expected = copies.expect(x, end_to_end([sources], size))
        return (x, *step), expected | {"count": marked(ends[-1])}

    return Case("rebuild_padding", jit(run), draw)


def paddle_rebuild_padding(slots):
    """A plain and a speculative step."""
    size = 2 * slots

    def run(how, x, cum_offsets, lengths, encoder_lengths, decoder_lengths, offsets):
        step = cum_offsets, lengths, decoder_lengths, encoder_lengths
        rebuild = lambda x, offsets: jp.paddle.rebuild_padding(
            x, *step, offsets, SEQ, implementation=how
        )
        plain = rebuild(x, None)
        return copies.with_gradient(lambda x: (rebuild(x, offsets), {"plain": plain}), x)

    def draw(rng, faults):
        x, step = copies.draw_rows(rng, room_for(slots), WIDTH), draw_step(rng, slots)
        padded_starts = np.arange(slots) * SEQ
        cum_offsets = padded_starts - running_sum(step[0])[:-1]
        padded_rows = np.flatnonzero(np.arange(SEQ) < speculative_rows(step)[:, None])
        offsets = np.resize(padded_rows, size) - np.arange(size)
        cum_offsets, offsets = (spoil(rng, t, slots * SEQ, faults) for t in (cum_offsets, offsets))
        step = spoil(rng, step, SEQ, faults // 2)

        described = np.column_stack([padded_starts - cum_offsets, *step]).tolist()
        count = running_sum(speculative_rows(step))[-1]

        def source(row):
            slot, place = divmod(row + int(offsets[row]), SEQ)
            if row >= count:
                return ZEROS
            is_known = count < LOST and 0 <= slot < slots
            return source_in_slot(*described[slot], place) if is_known else INVALID

        plain = copies.expect(x, [source_in_slot(*slot) for slot in described])["rows"]
        expected = copies.expect(x, [source(row) for row in range(size)]) | {"plain": plain}
        return (x, cum_offsets, *step, offsets), expected

    return Case("rebuild_by_offsets", jit(run), draw)


# On a GPU, a thread takes one of up to 256 slots and several of up to 2048. Blocks share more.
SLOTS = (7, 300, 2500)
CASES = {
    **{f"pack-{n}": pack(n) for n in SLOTS},
    **{f"unpack-{n}": unpack(n) for n in SLOTS},
    **{f"rebuild_padding-{n}": rebuild_padding(n, False) for n in (100, 2500)},
    **{f"speculative_step-{n}": rebuild_padding(n, True) for n in SLOTS},
    **{f"paddle_rebuild_padding-{n}": paddle_rebuild_padding(n) for n in SLOTS[:2]},
}
