"""Serves prompts of very different lengths with GPT-2, padded and packed, and verifies drafts.

Needs huggingface_hub, safetensors and tokenizers, except with --random-weights.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import common
import gpt2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from passages import PASSAGES

import jax_prune

_FILES = ["config.json", "tokenizer.json", "model.safetensors"]
SHORTEST = 4
BUCKET = 64  # a server rounds the packed size up, so that it compiles few shapes
# The state of each slot in the speculative step, its text so far, and its draft.
SLOTS = [
    ("prefill", "The President of the United", ""),
    ("decode", "Monday, Tuesday, Wednesday,", " Thursday, Friday,"),
    ("idle", "", ""),
    ("stopped", "The end.", ""),
    ("decode", "January, February, March,", " April, bananas,"),
]


class Model(NamedTuple):
    config: gpt2.Config
    params: gpt2.Params
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]


@functools.partial(jax.jit, static_argnames="config")
def padded_step(params: gpt2.Params, ids: Array, lengths: Array, config: gpt2.Config) -> Array:
    """The logits after each prompt. Padding lies on the right, where no token looks."""
    batch, seq = ids.shape
    states = gpt2.forward(params, ids, jnp.arange(seq), jnp.tri(seq, dtype=bool), config)[0]
    return gpt2.logits(params, states[jnp.arange(batch), lengths - 1])


@functools.partial(jax.jit, static_argnames=("config", "size", "reset"))
def packed_step(
    params: gpt2.Params, ids: Array, lengths: Array, config: gpt2.Config, size: int, reset: bool
) -> Array:
    """The same logits from `size` tokens. Without `reset`, positions run on across the prompts."""
    packed = jax_prune.pack(ids, lengths, size=size)
    positions = packed.positions if reset else jnp.arange(size)
    states = gpt2.forward(params, packed.tokens, positions, sees(packed, packed), config)[0]
    return gpt2.logits(params, jax_prune.last_tokens(states, lengths))


def sees(queries: jax_prune.Packed, keys: jax_prune.Packed) -> Array:
    """A token sees its own sequence, up to itself."""
    is_own = queries.segment_ids[:, None] == keys.segment_ids
    return is_own & (queries.positions[:, None] >= keys.positions)


@functools.partial(jax.jit, static_argnames="config")
def prefill(params: gpt2.Params, past: jax_prune.Packed, config: gpt2.Config) -> Array:
    return gpt2.forward(params, past.tokens, past.positions, sees(past, past), config)[1]


@functools.partial(jax.jit, static_argnames=("config", "size"))
def speculative_step(
    params: gpt2.Params,
    ids: Array,
    lengths: Array,
    encoder_lengths: Array,
    past: jax_prune.Packed,
    cache: Array,
    config: gpt2.Config,
    size: int,
) -> tuple[Array, Array]:
    """Runs each slot's new `ids` after its `past`. Returns rows of logits, and their count."""
    decoder_lengths = jnp.diff(past.offsets)
    new = jax_prune.pack(ids, lengths, size=size)
    new = new._replace(positions=new.positions + decoder_lengths[new.segment_ids])
    visible = jnp.hstack([sees(new, past), sees(new, new)])
    states = gpt2.forward(params, new.tokens, new.positions, visible, config, cache)[0]
    rows, count = jax_prune.rebuild_padding(
        states,
        lengths,
        encoder_lengths=encoder_lengths,
        decoder_lengths=decoder_lengths,
        speculative=True,
        size=size,
    )
    return gpt2.logits(params, rows), count


def padded(sequences: Sequence[Sequence[int]]) -> tuple[Array, Array]:
    lengths = [len(sequence) for sequence in sequences]
    tokens = [token for sequence in sequences for token in sequence]
    return jax_prune.unpack(tokens, lengths), jnp.array(lengths)


def bucket(lengths: Array) -> int:
    return -(-int(lengths.sum()) // BUCKET) * BUCKET


def compare_prefills(model: Model, count: int, longest: int) -> None:
    prompts = [
        np.resize(model.encode(" ".join(np.roll(PASSAGES, -number))), round(length))
        for number, length in enumerate(np.geomspace(longest, SHORTEST, count))
    ]
    ids, lengths = padded(prompts)
    inputs, size = (model.params, ids, lengths, model.config), bucket(lengths)
    steps = {
        "padded": (ids.size, lambda: padded_step(*inputs)),
        "packed": (size, lambda: packed_step(*inputs, size, True)),
        "packed, positions not reset": (size, lambda: packed_step(*inputs, size, False)),
    }
    results = {name: common.timed(step) for name, (_, step) in steps.items()}
    expected = results["padded"][0]

    print(f"Prompts of {', '.join(map(str, lengths))} tokens, on {jax.devices()[0].device_kind}.\n")
    print(f"{'':28}tokens        ms  same next token  largest difference in logits")
    for name, (logits, milliseconds) in results.items():
        same = f"{(logits.argmax(-1) == expected.argmax(-1)).sum()}/{count}"
        difference = abs(logits - expected).max()
        print(f"{name:28}{steps[name][0]:6}{milliseconds:10.2f}{same:>17}{difference:30.1e}")


def verify_drafts(model: Model) -> None:
    config, params, encode, decode = model
    kinds = np.array([kind for kind, _, _ in SLOTS])
    texts, drafts = ([encode(slot[part]) for slot in SLOTS] for part in (1, 2))
    # A decoding slot has cached all but its newest token, which runs ahead of the draft.
    cached = [
        text[:-1] if kind == "decode" else [] for kind, text in zip(kinds, texts, strict=True)
    ]
    ids, lengths = padded(
        [text[len(old) :] + draft for old, text, draft in zip(cached, texts, drafts, strict=True)]
    )
    past = jax_prune.pack(*padded(cached))
    cache = prefill(params, past, config)
    encoder_lengths = jnp.where(kinds == "prefill", lengths, 0)
    logits, count = speculative_step(
        params, ids, lengths, encoder_lengths, past, cache, config, bucket(lengths)
    )
    rows = np.where(kinds == "prefill", 1, lengths)
    by_slot = np.asarray(jax_prune.unpack(logits, rows))

    print(f"\nA speculative step of {lengths.sum()} tokens yields {count} rows of logits.\n")
    print(f"{'slot':9}tokens  rows  accepted")
    prefixes, found = [], []
    for slot, (kind, text, draft) in enumerate(zip(kinds, texts, drafts, strict=True)):
        own = by_slot[slot, : rows[slot]]
        note = f"{'':10}{np.count_nonzero(own)} nonzero logits"
        if kind in ("prefill", "decode"):
            # The draft holds up to its first mistake, where the model's own choice follows.
            choices = own.argmax(-1).tolist()
            accepted = np.cumprod(np.equal(choices[:-1], draft)).sum()
            added = decode(choices[: accepted + 1])
            note = f"{accepted:6}/{len(draft):<3}{decode(text)!r} + {added!r}"
            prefixes += [text + draft[:n] for n in range(len(own))]
            found += list(own)
        print(f"{kind:9}{lengths[slot]:6}{len(own):6}  {note}")
    difference = abs(np.array(found) - padded_step(params, *padded(prefixes), config)).max()
    print(f"\nLargest difference from padded runs without a cache: {difference:.1e}")


def load(arguments: argparse.Namespace) -> Model:
    if arguments.random_weights:  # a token for every fourth byte keeps the texts as long
        config = gpt2.SIZES[arguments.random_weights]
        params = gpt2.random_params(config, arguments.dtype)
        return Model(config, params, lambda text: list(text.encode()[::4]), str)
    folder = common.model_folder(arguments.model, _FILES)
    tensors = common.load_tensors(folder, arguments.dtype)
    config, params = gpt2.from_checkpoint(common.read_json(folder / "config.json"), tensors)
    tokenizer = common.make_tokenizer(common.read_json(folder / "tokenizer.json"))
    return Model(config, params, lambda text: list(tokenizer.encode(text).ids), tokenizer.decode)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_model_argument(parser, "distilbert/distilgpt2", _FILES)
    add = parser.add_argument
    add("--random-weights", choices=gpt2.SIZES, help="a model of this size, with no download")
    add("--prompts", type=int, default=8, help=f"their lengths fall geometrically to {SHORTEST}")
    add("--longest", type=int, default=256, help="the tokens of the longest prompt")
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    if arguments.longest < SHORTEST or arguments.prompts < 1:
        parser.error(f"--longest must be at least {SHORTEST}, and --prompts at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    model = load(arguments)
    if arguments.longest > model.config.n_positions:
        raise SystemExit(f"--longest must be at most {model.config.n_positions} for this model")
    compare_prefills(model, arguments.prompts, arguments.longest)
    verify_drafts(model)


if __name__ == "__main__":
    main()
