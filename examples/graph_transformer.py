"""Trains a graph transformer, in which each node attends to its neighbours, to classify nodes.

The graph is synthetic, with communities and power-law degrees, unless `--edges` and `--labels`
name files. Nodes need no features: each step shows the model the labels of half the training
nodes, and trains it on those of the other half. The labels of held-out nodes are never shown.
"""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import flax.linen as nn
import numpy as np
import training
from jax import Array
from training import DTYPE, HEADS, ON_GPU, Batch, Pairs

import jax_prune
from jax_prune.linen import SparseAttention

COMMUNITIES = 8
EDGES_PER_NODE = 8
WITHIN_COMMUNITY = 0.6
HELD_OUT = 0.3
UNLABELLED = -1


class Graph(NamedTuple):
    edges: np.ndarray  # [edges, 2], with nodes counted from 0
    labels: np.ndarray  # [nodes], counted from 0, or UNLABELLED


class Attention(nn.Module):
    """Ours or Flax's, on the same parameters."""

    @nn.compact
    def __call__(self, x: Array, pairs: Pairs) -> Array:
        options = {"num_heads": HEADS, "dtype": DTYPE, "name": "attention"}
        if isinstance(pairs, jax_prune.SparsePattern):
            return SparseAttention(**options)(x, pattern=pairs)
        dense = nn.MultiHeadAttention(attention_fn=training.dense_attention, **options)
        return dense(x, mask=pairs)


def generate_graph(nodes: int, rng: np.random.Generator) -> Graph:
    communities = rng.permutation(nodes) % COMMUNITIES
    popularity = 1 + rng.pareto(1.5, nodes)

    def draw_edges(members: np.ndarray, share: float) -> np.ndarray:
        count = round(share * EDGES_PER_NODE * len(members))
        return rng.choice(members, (count, 2), p=popularity[members] / popularity[members].sum())

    groups = (np.flatnonzero(communities == community) for community in np.unique(communities))
    within = [draw_edges(members, WITHIN_COMMUNITY) for members in groups]
    anywhere = draw_edges(np.arange(nodes), 1 - WITHIN_COMMUNITY)
    return Graph(np.concatenate([*within, anywhere]), communities)


def read_graph(edges_path: str, labels_path: str) -> Graph:
    """Nodes and labels may have any names. A node may lack a label."""
    edges, labelled = (
        np.loadtxt(path, str, usecols=(0, 1), ndmin=2) for path in (edges_path, labels_path)
    )
    names = np.union1d(edges, labelled[:, 0])
    labels = np.full(len(names), UNLABELLED)
    labels[names.searchsorted(labelled[:, 0])] = np.unique_inverse(labelled[:, 1]).inverse_indices
    return Graph(names.searchsorted(edges), labels)


def neighbourhoods(graph: Graph) -> jax_prune.SparsePattern:
    """Each edge in both directions, and each node with itself. Repeats count once."""
    nodes = np.arange(len(graph.labels))
    sources, targets = graph.edges.T
    queries, keys = np.r_[sources, targets, nodes], np.r_[targets, sources, nodes]
    return jax_prune.SparsePattern.from_edges(queries, keys, (len(nodes), len(nodes)))


def batches(labels: np.ndarray, classes: int, rng: np.random.Generator) -> Iterator[Batch]:
    labels = labels[None]  # the whole graph is one example
    is_labelled = labels != UNLABELLED
    held_out = is_labelled & (rng.random(labels.shape) < HELD_OUT)
    for_training = is_labelled & ~held_out
    one_hot = np.eye(classes + 1, dtype=np.uint8)  # the last class means "not shown"
    while True:
        shown = for_training & (rng.random(labels.shape) < 0.5)
        features = one_hot[np.where(shown, labels, classes)]
        yield Batch(features, labels, in_loss=for_training & ~shown, held_out=held_out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=16384 if ON_GPU else 4096, help="to generate")
    parser.add_argument("--edges", metavar="FILE", help="lines of `node node`; # starts a comment")
    parser.add_argument("--labels", metavar="FILE", help="lines of `node label`")
    training.add_arguments(parser, steps=100)
    flags = parser.parse_args()
    if bool(flags.edges) != bool(flags.labels):
        parser.error("--edges and --labels go together")

    rng = np.random.default_rng(0)
    if flags.edges:
        graph = read_graph(flags.edges, flags.labels)
    else:
        graph = generate_graph(flags.nodes, rng)
    pattern, classes = neighbourhoods(graph), int(graph.labels.max()) + 1
    degrees = np.diff(pattern.indptr) - 1
    print(
        f"{flags.edges or 'Synthetic graph'}: {len(degrees)} nodes, {classes} classes, "
        f"median degree {np.median(degrees):.0f}, highest {degrees.max()}"
    )
    model = training.Transformer(Attention, classes)
    training.train_and_compare(model, pattern, batches(graph.labels, classes, rng), flags)


if __name__ == "__main__":
    main()
