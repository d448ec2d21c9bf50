"""Trains a click-through model with and without rank attention, and compares their held-out AUC.

The page views are synthetic. An item is clicked more if it is appealing and ranked high. An
appealing or similar item above it takes clicks away and one below it brings some, the more so the
nearer their ranks. That effect is planted: the gain says nothing about the gain on real logs.
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import jax_prune
from jax_prune.nnx import RankAttention

RANKS = 4
FEATURES = 8
WIDTH = 64
HELD_OUT_PAGES = 16384
PEAK_RATE = 0.01


class Items(NamedTuple):
    """Whole pages, in any order: an item sees only the neighbours that are in its batch."""

    features: np.ndarray  # [items, FEATURES]
    page_ids: np.ndarray  # [items], as are the rest
    ranks: np.ndarray
    clicks: np.ndarray


class ClickModel(nnx.Module):
    """Gives each item a logit. Without rank attention, a dense layer keeps the depth the same."""

    def __init__(self, sees_page: bool, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(FEATURES + RANKS, WIDTH, rngs=rngs)
        self.hidden = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 1, rngs=rngs)
        if sees_page:
            self.mix = RankAttention(WIDTH, WIDTH, max_rank=RANKS, rngs=rngs)
        else:
            self.mix = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, features: Array, page_ids: Array, ranks: Array) -> Array:
        x = nnx.gelu(self.embed(jnp.concatenate([features, jax.nn.one_hot(ranks - 1, RANKS)], -1)))
        if isinstance(self.mix, RankAttention):
            # The table holds row numbers, so it must be built after shuffling.
            x += self.mix(x, jax_prune.rank_offsets(page_ids, ranks, max_rank=RANKS))
        else:
            x += self.mix(x)
        return self.head(nnx.gelu(self.hidden(nnx.gelu(x))))[:, 0]


def generate_pages(pages: int, rng: np.random.Generator) -> tuple[Items, np.ndarray]:
    """The shuffled items of new pages, and the probabilities that their clicks were drawn with."""
    features = rng.standard_normal((pages, RANKS, FEATURES), np.float32)
    appeal = features.sum(-1) / FEATURES**0.5
    similarity = features @ features.mT / FEATURES**0.5
    ranks = np.arange(1, RANKS + 1)
    below = ranks[None] - ranks[:, None]  # [own rank, neighbour's rank]
    influence = np.sign(below) / np.maximum(abs(below), 1)
    from_page = (influence * (appeal[:, None] + similarity / 2)).sum(-1)
    probabilities = 1 / (1 + np.exp(-(appeal - ranks / 2 + 0.7 * from_page)))

    page, place = np.divmod(rng.permutation(pages * RANKS), RANKS)
    probabilities = probabilities[page, place]
    clicks = rng.random(len(page)) < probabilities
    return Items(features[page, place], page, ranks[place], clicks), probabilities


@nnx.jit
def predict(model: ClickModel, items: Items) -> Array:
    return model(items.features, items.page_ids, items.ranks)


@nnx.jit
def update(model: ClickModel, optimizer: nnx.Optimizer, items: Items) -> None:
    def loss(model: ClickModel) -> Array:
        return optax.sigmoid_binary_cross_entropy(predict(model, items), items.clicks).mean()

    optimizer.update(model, nnx.grad(loss)(model))


def train(sees_page: bool, steps: int, pages: int, seed: int) -> ClickModel:
    model = ClickModel(sees_page, nnx.Rngs(seed))
    adam = optax.adam(optax.cosine_decay_schedule(PEAK_RATE, steps))
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
    rng = np.random.default_rng(seed)  # both models are trained on the same pages
    for _ in range(steps):
        items, _ = generate_pages(pages, rng)
        update(model, optimizer, items)
    return model


def auc(scores: np.ndarray, clicks: np.ndarray) -> float:
    """The chance that a clicked item outscores one that is not. A tie counts half."""
    others = np.sort(scores[~clicks])
    beaten = [others.searchsorted(scores[clicks], side) for side in ("left", "right")]
    return float(np.mean(beaten) / len(others))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--pages", type=int, default=256, help="in a batch")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    if flags.steps < 1 or flags.pages < 1 or flags.seed < 0:
        parser.error("--steps and --pages must be at least 1, and --seed at least 0")

    (held_out_rng,) = np.random.default_rng(flags.seed).spawn(1)  # apart from training's stream
    held_out, probabilities = generate_pages(HELD_OUT_PAGES, held_out_rng)
    print(
        f"Synthetic page views with a planted effect of rank: {RANKS} items a page, "
        f"{held_out.clicks.mean():.0%} clicked\n"
        f"{flags.steps} steps of {flags.pages} new pages, {HELD_OUT_PAGES} pages held out\n"
    )
    print(f"{'':30}held-out AUC")
    for name, sees_page in ("without rank attention", False), ("with rank attention", True):
        model = train(sees_page, flags.steps, flags.pages, flags.seed)
        print(f"{name:30}{auc(np.asarray(predict(model, held_out)), held_out.clicks):12.3f}")
    print(f"{'true probabilities (ceiling)':30}{auc(probabilities, held_out.clicks):12.3f}")


if __name__ == "__main__":
    main()
