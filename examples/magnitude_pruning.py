"""Prunes MiniLM's weights by magnitude, across all layers at once, on a sparsity schedule.

The step is traced, so one compilation serves the whole schedule. `top_k_mask` keeps exactly the
count that is asked for. The usual rule, `magnitude >= threshold`, also keeps every weight that
ties with the threshold, and in bfloat16 those are many.
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import minilm
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jax.flatten_util import ravel_pytree
from passages import PASSAGES

import jax_prune

STEPS = 4
FINAL_SPARSITY = 0.5


class Counts(NamedTuple):
    sparsity: Array
    asked: Array
    kept: Array
    kept_by_threshold: Array


def prune(params: minilm.Params, step: Array) -> tuple[minilm.Params, Counts]:
    """Zeroes the smallest weights of the dense layers. Embeddings, biases and norms stay."""
    leaves = flatten_dict(params)
    weights, unravel = ravel_pytree({path: x for path, x in leaves.items() if path[-1] == "kernel"})
    magnitudes = jnp.abs(weights)

    sparsity = FINAL_SPARSITY * (1 - (1 - step / STEPS) ** 3)  # fast at first, then gently
    asked = jnp.round(weights.size * (1 - sparsity)).astype(jnp.int32)
    keep = jax_prune.top_k_mask(magnitudes, asked)

    threshold = magnitudes.min(where=keep, initial=jnp.inf)
    counts = Counts(sparsity, asked, keep.sum(), (magnitudes >= threshold).sum())
    return unflatten_dict(leaves | unravel(jnp.where(keep, weights, 0))), counts


def run_schedule(model: minilm.Model) -> None:
    embed = jax.jit(model.encoder.apply)
    inputs = model.tokenize(PASSAGES[:4])
    reference, _ = embed(model.params, *inputs)

    compiled = jax.jit(prune).lower(model.params, jnp.int32(0)).compile()
    print("step  sparsity       asked        kept  >= threshold  cosine to the dense model")
    for step in range(1, STEPS + 1):
        params, counts = compiled(model.params, jnp.int32(step))
        sparsity, asked, kept, by_threshold = (x.item() for x in counts)
        cosine = (embed(params, *inputs)[0] * reference).sum(-1).mean()
        print(f"{step:4}{sparsity:10.1%}{asked:12,}{kept:12,}{by_threshold:14,}{cosine:8.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    minilm.add_model_argument(parser)
    name = parser.parse_args().model
    for dtype in ("float32", "bfloat16"):
        print(f"\n{dtype}")
        run_schedule(minilm.load(name, dtype))


if __name__ == "__main__":
    main()
