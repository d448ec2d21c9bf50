"""Hides a code in a long prompt, evicts most of a language model's cache, and asks for the code.

Needs huggingface_hub, safetensors and tokenizers, except with --random-weights.
"""

import argparse
import collections
import functools
from collections.abc import Callable

import common
import jax
import jax.numpy as jnp
import llama
import numpy as np
from jax import Array
from passages import PASSAGES

import jax_prune

_FILES = ["config.json", "tokenizer.json", "model.safetensors"]
FIRST, LAST = 4, 32  # tokens that always stay; the last are also those that vote
FOLLOWERS = 7
QUESTION = (
    "What is the code of the garden gate?<|im_end|>\n"
    "<|im_start|>assistant\nThe code of the garden gate is"
)

type Encode = Callable[[str], list[int]]
# (queries, keys) -> [layers, seq, key_heads]
type Score = Callable[[Array, Array], Array]


def by_attention(queries: Array, keys: Array) -> Array:
    """The layers are a batch axis, so one call scores them all."""
    return jax_prune.token_scores_from_qk(
        queries[:, -LAST:], keys, is_causal=True, query_offset=keys.shape[1] - LAST, per_head=True
    )


def with_followers(queries: Array, keys: Array) -> Array:
    """A question attends to the start of its answer, so tokens hand their score to the next few."""
    window, padding = (1, FOLLOWERS + 1, 1), [(0, 0), (FOLLOWERS, 0), (0, 0)]
    scores = by_attention(queries, keys)
    return jax.lax.reduce_window(scores, -jnp.inf, jax.lax.max, window, (1, 1, 1), padding)


METHODS: dict[str, Score] = {
    "attention": by_attention,
    "attention, with followers": with_followers,
    "most recent": lambda _, keys: jnp.indices(keys.shape[:3])[1],
    "random": lambda _, keys: jax.random.uniform(jax.random.key(0), keys.shape[:3]),
}


@functools.partial(jax.jit, static_argnames=("score", "k"))
def evict(cache: llama.Cache, queries: Array, score: Score, k: int) -> llama.Cache:
    """Each key head of each layer keeps its own `k` tokens."""
    length = cache.keys.shape[1]
    position = jnp.arange(length)[:, None]
    forced = (position < FIRST) | (position >= length - LAST)
    return jax_prune.prune_tokens(cache, score(queries, cache.keys), k, axis=-2, keep=forced).tokens


@functools.partial(jax.jit, static_argnames="config")
def prefill(params: llama.Params, ids: Array, config: llama.Config) -> tuple[Array, llama.Cache]:
    return llama.forward(params, ids, config)[1:]


@functools.partial(jax.jit, static_argnames=("config", "answer_size"))
def answers(
    params: llama.Params,
    ids: Array,
    config: llama.Config,
    cache: llama.Cache,
    start: int,
    answer_size: int,
) -> Array:
    """Whether greedy decoding would give the last `answer_size` of `ids`."""
    states = llama.forward(params, ids[:-1], config, cache, start)[0][-answer_size:]
    return (llama.logits(params, states).argmax(-1) == ids[-answer_size:]).all()


def make_prompt(encode: Encode, code: int, place: int) -> tuple[list[int], list[int], list[int]]:
    """The tokens of the text with the code before passage `place`, the question and the answer."""
    parts = [*PASSAGES[:place], f"The code of the garden gate is {code}.", *PASSAGES[place:]]
    text = "<|im_start|>user\n" + "\n\n".join(parts) + "\n\n"
    return encode(text), encode(QUESTION), encode(f" {code}")


def load(arguments: argparse.Namespace) -> tuple[llama.Config, llama.Params, Encode]:
    if arguments.random_weights:  # a token for every fourth byte keeps the prompt as long
        params = llama.random_params(llama.TINY, arguments.dtype)
        return llama.TINY, params, lambda text: list(text.encode()[::4])
    folder = common.model_folder(arguments.model, _FILES)
    tensors = common.load_tensors(folder, arguments.dtype)
    config, params = llama.from_checkpoint(common.read_json(folder / "config.json"), tensors)
    tokenizer = common.make_tokenizer(common.read_json(folder / "tokenizer.json"))
    return config, params, lambda text: list(tokenizer.encode(text).ids)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_model_argument(parser, "HuggingFaceTB/SmolLM2-135M-Instruct", _FILES)
    add = parser.add_argument
    add(
        "--random-weights", action="store_true", help="a tiny model, which only shows that all runs"
    )
    add("--keep", type=int, default=128, help="the tokens that each key head keeps")
    add("--prompts", type=int, default=16, help="each has another code, at another depth")
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    if arguments.keep < FIRST + LAST or arguments.prompts < 1:
        parser.error(f"--keep must be at least {FIRST + LAST}, and --prompts at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    config, params, encode = load(arguments)
    codes = np.random.default_rng(0).integers(10_000, 100_000, arguments.prompts)
    right: collections.Counter[tuple[str, str]] = collections.Counter()
    for number, code in enumerate(codes):
        text, question, answer = make_prompt(encode, code, number % len(PASSAGES))
        ids, prompt_size = jnp.array(text + question + answer), len(text) + len(question)
        queries, whole = prefill(params, ids[:prompt_size], config)
        for moment, start in {"after": prompt_size, "before": len(text)}.items():
            full, k = llama.Cache(*(x[:, :start] for x in whole)), min(arguments.keep, start)
            caches = {name: evict(full, queries[:, :start], METHODS[name], k) for name in METHODS}
            for name, cache in {"full cache": full, **caches}.items():
                # The answer's first token is a space, which the prefill predicts.
                found = answers(params, ids[start:], config, cache, start, len(answer) - 1)
                right[name, moment] += bool(found)

    print(f"Each key head keeps {min(arguments.keep, prompt_size)} of {prompt_size} tokens.")
    print(f"Right answers out of {len(codes)}, when evicting after and before the question:\n")
    print(f"{'':28}after  before")
    for name in ("full cache", *METHODS):
        print(f"{name:28}{right[name, 'after']:5}{right[name, 'before']:8}")


if __name__ == "__main__":
    main()
