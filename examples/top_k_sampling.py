"""Top-k sampling for a batch of requests that each bring their own k.

`k` is an array, so a new mix of requests needs no new compilation.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_prune

VOCABULARY = 32_000
DRAWS = 200


@jax.jit
def sample(key: Array, logits: Array, k: Array) -> Array:
    """One token for each row of `logits [requests, vocabulary]`, from its `k [requests]` best."""
    allowed = jax_prune.top_k_mask(logits, k)
    return jax.random.categorical(key, jnp.where(allowed, logits.astype(jnp.float32), -jnp.inf))


def main() -> None:
    k = jnp.array([1, 5, 50, 1000])
    logits = jax.random.normal(jax.random.key(0), (len(k), VOCABULARY)).astype(jnp.bfloat16)
    keys = jax.random.split(jax.random.key(1), DRAWS)
    # Under vmap, the logits and `k` are shared, so the draws share one selection.
    tokens = np.asarray(jax.vmap(sample, (0, None, None), 1)(keys, logits, k))

    # Many bfloat16 logits tie. As in a stable sort, the lower token then ranks first.
    ranks = np.argsort(-np.asarray(logits, np.float32), stable=True).argsort() + 1
    print(f"{DRAWS} draws a request\n    k  distinct tokens  worst rank drawn")
    for limit, drawn, rank in zip(k.tolist(), tokens, ranks, strict=True):
        print(f"{limit:5}{len(set(drawn)):17}{rank[drawn].max():18}")


if __name__ == "__main__":
    main()
