"""The model, the training loop and the comparison that the sparse attention examples share."""

import argparse
import itertools
import statistics
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jax_prune import SparsePattern

ON_GPU = jax.default_backend() == "gpu"
DTYPE = jnp.bfloat16 if ON_GPU else jnp.float32
HEADS, HEAD_DIM = (4, 64) if ON_GPU else (2, 32)
WIDTH = HEADS * HEAD_DIM
LAYERS = 2
COMPARED_STEPS = 5

# Who attends to whom: a pattern, or the same pairs as a boolean matrix for dense attention.
type Pairs = SparsePattern | Array


class Batch(NamedTuple):
    features: np.ndarray  # [examples, tokens, features]
    labels: np.ndarray  # [examples, tokens], as are the two masks
    in_loss: np.ndarray
    held_out: np.ndarray


class Step(NamedTuple):
    loss: float
    accuracy: float
    seconds: float
    temporary_bytes: int


class Transformer(nn.Module):
    """Classifies every token. `attention` is a layer that is called with `(x, pairs)`."""

    attention: type[nn.Module]
    classes: int

    @nn.compact
    def __call__(self, features: Array, pairs: Pairs) -> Array:
        x = nn.Dense(WIDTH, dtype=DTYPE)(features)
        for _ in range(LAYERS):
            x += self.attention()(nn.LayerNorm(dtype=DTYPE)(x), pairs)
            hidden = nn.Dense(2 * WIDTH, dtype=DTYPE)(nn.LayerNorm(dtype=DTYPE)(x))
            x += nn.Dense(WIDTH, dtype=DTYPE)(nn.gelu(hidden))
        return nn.Dense(self.classes)(nn.LayerNorm()(x))


def dense_backend(tokens: int) -> Any:
    """cuDNN trains with a mask from Ampere on, and only on an even number of tokens."""
    has_cudnn = ON_GPU and float(jax.devices()[0].compute_capability) >= 8
    return "cudnn" if has_cudnn and tokens % 2 == 0 else "xla"


def dense_attention(query: Array, key: Array, value: Array, mask: Array) -> Array:
    backend = dense_backend(len(mask))
    return jax.nn.dot_product_attention(query, key, value, mask=mask, implementation=backend)


def dense_mask(pattern: SparsePattern) -> Array:
    queries = np.repeat(np.arange(pattern.shape[0]), np.diff(pattern.indptr))
    mask = np.zeros(pattern.shape, bool)
    mask[queries, np.asarray(pattern.indices)[: len(queries)]] = True
    return jnp.asarray(mask)


def train(
    model: Transformer, params: Any, pairs: Pairs, batches: Iterable[Batch], steps: int
) -> Iterator[Step]:
    peak_rate = 0.25 / WIDTH
    schedule = optax.warmup_cosine_decay_schedule(peak_rate / 10, peak_rate, steps // 10, steps)
    optimizer = optax.adam(schedule)

    def loss_and_accuracy(params: Any, pairs: Pairs, batch: Batch) -> tuple[Array, Array]:
        logits = model.apply(params, batch.features, pairs)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
        is_right = logits.argmax(-1) == batch.labels
        return losses.mean(where=batch.in_loss), is_right.mean(where=batch.held_out)

    # The pairs are an argument: closed over, they would be compiled into the program.
    @jax.jit
    def update(params: Any, state: Any, pairs: Pairs, batch: Batch) -> tuple[Any, Any, Any]:
        metrics, grads = jax.value_and_grad(loss_and_accuracy, has_aux=True)(params, pairs, batch)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, metrics

    state, compiled = jax.jit(optimizer.init)(params), None
    for batch in itertools.islice(batches, steps):
        operands = jax.block_until_ready((params, state, pairs, jax.device_put(batch)))
        compiled = compiled or update.lower(*operands).compile()
        start = time.perf_counter()
        params, state, (loss, accuracy) = jax.block_until_ready(compiled(*operands))
        seconds = time.perf_counter() - start
        memory = compiled.memory_analysis()
        yield Step(float(loss), float(accuracy), seconds, memory.temp_size_in_bytes)


def add_arguments(parser: argparse.ArgumentParser, steps: int) -> None:
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument(
        "--dense-limit",
        type=int,
        default=16384 if ON_GPU else 4096,
        help="the most tokens or nodes on which dense attention is run too",
    )


def train_and_compare(
    model: Transformer, pattern: SparsePattern, batches: Iterator[Batch], flags: argparse.Namespace
) -> None:
    """Trains with sparse attention, then repeats the first steps with dense attention."""
    print(f"{pattern}\n{LAYERS} layers, {HEADS} heads of {HEAD_DIM}, {np.dtype(DTYPE)}")
    first = list(itertools.islice(batches, min(COMPARED_STEPS, flags.steps)))
    params = jax.jit(model.init)(jax.random.key(0), first[0].features, pattern)

    print("\n step    loss  held-out accuracy")
    sparse = []
    for step in train(model, params, pattern, itertools.chain(first, batches), flags.steps):
        sparse.append(step)
        if len(sparse) in (1, flags.steps) or len(sparse) % max(flags.steps // 10, 1) == 0:
            print(f"{len(sparse):5}{step.loss:8.4f}{step.accuracy:8.1%}")

    print(f"\n{'attention':13}{'ms a step':>10}{'temporary MB':>14}  first losses")
    report("sparse", sparse)
    tokens = pattern.shape[0]
    if tokens <= flags.dense_limit:
        dense = train(model, params, dense_mask(pattern), first, flags.steps)
        report(f"dense, {dense_backend(tokens)}", list(dense))
    else:
        print(f"dense attention is left out above --dense-limit {flags.dense_limit}")


def report(name: str, steps: list[Step]) -> None:
    milliseconds = 1e3 * statistics.median(step.seconds for step in steps)
    losses = " ".join(f"{step.loss:.4f}" for step in steps[:COMPARED_STEPS])
    print(f"{name:13}{milliseconds:10.2f}{steps[0].temporary_bytes / 1e6:14.1f}  {losses}")
