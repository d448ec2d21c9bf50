"""The five operators, each under jit, vmap and grad."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_prune

rng = np.random.default_rng(0)


def third_smallest(x: Array) -> Array:
    return jax_prune.kthvalue(x, 3).values


def keep_most_attended(tokens: Array) -> Array:
    """Keeps the first token, and the three others that receive the most attention."""
    weights = jax.nn.softmax(tokens @ tokens.T)[None]  # [heads, queries, keys]
    scores = jax_prune.token_scores(weights)
    return jax_prune.prune_tokens(tokens, scores, 4).tokens


# Each of four tokens sees itself and the one before. Build a pattern once, for all layers.
PATTERN = jax_prune.SparsePattern.from_csr([0, 1, 3, 5, 7], [0, 0, 1, 1, 2, 2, 3], shape=(4, 4))


def attend_to_previous(x: Array) -> Array:
    return jax_prune.sparse_attention(x, x, x, PATTERN)  # x is [seq, heads, dim]


def rows_for_logits(hidden: Array) -> Array:
    """One row a slot: the end of a prompt of five tokens, a decoded token, zeros for no request."""
    return jax_prune.rebuild_padding(
        hidden, [5, 1, 0], encoder_lengths=[5, 0, 0], decoder_lengths=[0, 17, 0]
    ).tokens


# Items 0 and 1 share a page, and item 2 is alone. A row is: own rank, then (rank, item) pairs.
RANK_OFFSET = [[1, 1, 0, 2, 1], [2, 1, 0, 2, 1], [1, 1, 2, -1, -1]]
KERNEL = rng.standard_normal((2, 2, 8, 5), np.float32)  # [own rank, other rank, features, out]


def mix_page(items: Array) -> Array:
    return jax_prune.rank_attention(items, RANK_OFFSET, KERNEL)


def show(name: str, function: Callable[[Array], Array], *shape: int) -> None:
    """Runs a function of one example on a batch of two, and takes a gradient through it."""
    batch = jnp.asarray(rng.standard_normal((2, *shape), np.float32))
    out = jax.jit(jax.vmap(function))(batch)
    gradient = jax.jit(jax.grad(lambda x: jax.vmap(function)(x).sum()))(batch)
    reached = f"the gradient reaches {jnp.count_nonzero(gradient)} of {batch.size} inputs"
    print(f"{name:17}{batch.shape!s:>13} -> {out.shape!s:14}{reached}")


if __name__ == "__main__":
    print(f"On {jax.devices()[0].device_kind}:")
    show("kthvalue", third_smallest, 100)
    show("prune_tokens", keep_most_attended, 10, 8)
    show("sparse_attention", attend_to_previous, 4, 2, 8)
    show("rebuild_padding", rows_for_logits, 6, 8)
    show("rank_attention", mix_page, 3, 8)
