"""Trains a classifier whose attention layers pass on ever fewer tokens, and counts what they keep.

The data is synthetic. A padded text holds filler and a few clues, and its label is the topic of
most of its clues. The choice of tokens has no gradient: the model learns to attend to the clues,
and so comes to keep them. No text is drawn twice, so all accuracy is held out.
"""

import argparse
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from jax_prune.nnx import PruningAttention

TOPICS = 4  # words 0 to TOPICS - 1 are clues, and the rest is filler
WORDS = 64
CLUES = 5
LENGTH = 128
KEPT = (32, 8)  # by each block
WIDTH, HEADS = 32, 2
BATCH = 32


class Texts(NamedTuple):
    words: np.ndarray  # [BATCH, LENGTH], as is the mask
    mask: np.ndarray
    labels: np.ndarray


class Block(nnx.Module):
    def __init__(self, k: int, rngs: nnx.Rngs) -> None:
        # The texts have no class token to protect.
        self.attention = PruningAttention(HEADS, WIDTH, k=k, keep_first=False, rngs=rngs)
        self.norms = nnx.List(nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.hidden = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.out = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: Array, mask: Array) -> tuple[Array, Array, Array]:
        (x, attended), indices, mask = self.attention(x, mask=mask)
        x = self.norms[0](x + attended)
        return self.norms[1](x + self.out(nnx.gelu(self.hidden(x)))), indices, mask


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(WORDS, WIDTH, embedding_init=nnx.initializers.normal(1), rngs=rngs)
        self.blocks = nnx.List(Block(k, rngs) for k in KEPT)
        self.head = nnx.Linear(WIDTH, TOPICS, rngs=rngs)

    def __call__(self, words: Array, mask: Array) -> tuple[Array, Array]:
        """The logits, and the words that reach the end, with filler in unused places."""
        x = self.embed(words)
        for block in self.blocks:
            x, indices, mask = block(x, mask)
            words = jnp.take_along_axis(words, indices, 1, mode="fill", fill_value=TOPICS)
        return self.head(x.mean(1, where=mask[..., None])), words


def generate_texts(rng: np.random.Generator) -> Texts:
    mask = np.arange(LENGTH) < rng.integers(LENGTH // 2, LENGTH + 1, (BATCH, 1))
    words, labels = rng.integers(TOPICS, WORDS, mask.shape), rng.integers(TOPICS, size=BATCH)
    clues = rng.integers(TOPICS, size=(BATCH, CLUES))
    clues[:, : CLUES // 2 + 1] = labels[:, None]
    places = np.argsort(~mask + rng.random(mask.shape))[:, :CLUES]
    np.put_along_axis(words, places, clues, 1)
    return Texts(words, mask, labels)


@nnx.jit
def update(model: Classifier, optimizer: nnx.Optimizer, texts: Texts) -> Array:
    """Returns the loss, the accuracy and the share of clues that reach the end."""

    def loss(model: Classifier) -> tuple[Array, Array]:
        logits, kept = model(texts.words, texts.mask)
        mean = optax.softmax_cross_entropy_with_integer_labels(logits, texts.labels).mean()
        accuracy = (logits.argmax(-1) == texts.labels).mean()
        return mean, jnp.stack([mean, accuracy, (kept < TOPICS).sum(1).mean() / CLUES])

    gradients, metrics = nnx.grad(loss, has_aux=True)(model)
    optimizer.update(model, gradients)
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    model, rng = Classifier(nnx.Rngs(flags.seed)), np.random.default_rng(flags.seed)
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    print(f"Synthetic texts of up to {LENGTH} words with {CLUES} clues; the blocks keep {KEPT}\n")
    print(" step    loss  accuracy  clues kept")
    for step in range(1, flags.steps + 1):
        metrics = update(model, optimizer, generate_texts(rng))
        if step in (1, flags.steps) or step % max(flags.steps // 10, 1) == 0:
            print("{:5}{:8.4f}{:10.0%}{:12.0%}".format(step, *metrics.tolist()))


if __name__ == "__main__":
    main()
