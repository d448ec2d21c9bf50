"""Trains a long-sequence model whose Flax attention layers see a window and global tokens.

The data is synthetic. A sequence opens with a prompt that states a shift, and goes on in sections
that each have a topic. A token's label is its section's topic plus the shift. Most tokens are
noise, so the topic takes the window; the prompt is far away, so the shift takes the global tokens.
Try `--window 0` and `--global-tokens 0`. No sequence is drawn twice, so all accuracy is held out.
"""

import argparse
from collections.abc import Iterator

import flax.linen as nn
import numpy as np
import training
from jax import Array
from training import DTYPE, HEADS, ON_GPU, Batch, Pairs

import jax_prune

TOPICS = 4
SECTIONS = 8
PROMPT_LENGTH = 16
NOISE = 0.6


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x: Array, pairs: Pairs) -> Array:
        if isinstance(pairs, jax_prune.SparsePattern):
            attention_fn, mask = jax_prune.make_attention_fn(pairs), None
        else:
            attention_fn, mask = training.dense_attention, pairs
        return nn.MultiHeadAttention(HEADS, dtype=DTYPE, attention_fn=attention_fn)(x, mask=mask)


def batches(examples: int, length: int) -> Iterator[Batch]:
    rng = np.random.default_rng(0)
    shape, positions = (examples, length), np.arange(length)
    is_text = np.broadcast_to(positions >= PROMPT_LENGTH, shape)
    one_hot = np.eye(2 * TOPICS, dtype=np.uint8)
    while True:
        shifts = rng.integers(TOPICS, size=(examples, 1))
        topics = rng.integers(TOPICS, size=(examples, SECTIONS))[:, positions * SECTIONS // length]
        words = np.where(rng.random(shape) < NOISE, rng.integers(TOPICS, size=shape), topics)
        tokens = np.where(is_text, words, TOPICS + shifts)
        yield Batch(one_hot[tokens], (topics + shifts) % TOPICS, in_loss=is_text, held_out=is_text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=8192 if ON_GPU else 1024)
    parser.add_argument("--batch", type=int, default=8 if ON_GPU else 4)
    parser.add_argument("--window", type=int, default=128 if ON_GPU else 16, help="on each side")
    parser.add_argument("--global-tokens", type=int, default=PROMPT_LENGTH, help="from the start")
    training.add_arguments(parser, steps=300)
    flags = parser.parse_args()

    print(f"Synthetic data: batches of {flags.batch} sequences of {flags.length} tokens")
    pattern = jax_prune.SparsePattern.window(
        flags.length, flags.window, flags.window, global_tokens=range(flags.global_tokens)
    )
    model = training.Transformer(Attention, TOPICS)
    training.train_and_compare(model, pattern, batches(flags.batch, flags.length), flags)


if __name__ == "__main__":
    main()
