"""The sparsity patterns of the attention workloads."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

type Rule = Callable[[Any, Any], Any]

BIGBIRD_BLOCK = 64
_LARGEST_DEGREE = 13_000


@dataclasses.dataclass(frozen=True)
class Pattern:
    """A square pattern, as a rule on positions or as a way to draw its pairs.

    Attributes:
      rule: whether query `i` sees key `j`, for NumPy and PyTorch positions alike.
      draw: from a length and a generator, the rising values of `i * length + j`.
      block: the side of the blocks that suit the pattern, if any do.
      is_graph: too long for a dense mask, and without tiles worth multiplying.
    """

    name: str
    rule: Rule | None = None
    draw: Callable[[int, np.random.Generator], np.ndarray] | None = None
    block: int | None = None
    is_graph: bool = False

    def pairs(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Rows and columns in CSR order, with no pair twice."""
        if self.draw:
            cells = self.draw(length, np.random.default_rng(0))
        elif self.rule:
            cells = np.flatnonzero(self.rule(*np.ogrid[:length, :length]))
        else:
            raise ValueError(f"pattern {self.name!r} needs a rule or a way to draw it")
        rows, columns = np.divmod(cells, length)
        return rows.astype(np.int32), columns.astype(np.int32)


def _window(i: Any, j: Any) -> Any:
    return ((i - j <= 256) & (j - i <= 256)) | (i < 16) | (j < 16)


def _strided(i: Any, j: Any) -> Any:
    return (j <= i) & ((i - j < 64) | ((i - j) % 64 == 0))


def _fixed(i: Any, j: Any) -> Any:
    return (j <= i) & ((i // 128 == j // 128) | (j % 128 >= 120))


def _bigbird(length: int, rng: np.random.Generator) -> np.ndarray:
    """Three neighbouring blocks, two global ones and three drawn at random."""
    count = length // BIGBIRD_BLOCK
    i, j = np.ogrid[:count, :count]
    blocks = (abs(i - j) <= 1) | (i < 2) | (j < 2)
    for row in blocks:
        row[rng.choice(count, 3, replace=False)] = True
    return np.flatnonzero(blocks.repeat(BIGBIRD_BLOCK, 0).repeat(BIGBIRD_BLOCK, 1))


def _graph(nodes: int, rng: np.random.Generator) -> np.ndarray:
    """Degrees follow a power law, about 14 on average."""
    degrees = np.minimum((rng.pareto(1.8, nodes) * 11 + 1).astype(np.int64), _LARGEST_DEGREE)
    rows = np.repeat(np.arange(nodes, dtype=np.int64), degrees)
    return np.unique(rows * nodes + rng.integers(0, nodes, len(rows)))


def _documents(i: Any, j: Any) -> Any:
    """Packed texts that grow in length."""
    return (j <= i) & (i * i // 5_000_000 == j * j // 5_000_000)


def _neighbourhood(i: Any, j: Any) -> Any:
    return (abs(i // 56 - j // 56) <= 3) & (abs(i % 56 - j % 56) <= 3)


def _scattered_globals(i: Any, j: Any) -> Any:
    return (abs(i - j) <= 64) | (i % 500 == 0) | (j % 500 == 0)


def _small_blocks(length: int, rng: np.random.Generator) -> np.ndarray:
    blocks = (rng.random((length // 16,) * 2) < 0.1) | np.eye(length // 16, dtype=bool)
    return np.flatnonzero(blocks.repeat(16, 0).repeat(16, 1))


def band(left: int, right: int, step: int = 1) -> Pattern:
    def rule(i: Any, j: Any) -> Any:
        return (i - j <= left) & (j - i <= right) & ((i - j) % step == 0)

    def draw(length: int, _rng: np.random.Generator) -> np.ndarray:
        rows = np.arange(length)[:, None]
        columns = rows + np.arange(-(left // step * step), right + 1, step)
        return (rows * length + columns)[(columns >= 0) & (columns < length)]

    every = f", every {step}th" if step > 1 else ""
    return Pattern(f"window -{left} to +{right}{every}", rule, draw)


def uniform(density: float) -> Pattern:
    """Random pairs, and the diagonal so that no row is empty."""

    def draw(length: int, rng: np.random.Generator) -> np.ndarray:
        return np.flatnonzero((rng.random((length, length)) < density) | np.eye(length, dtype=bool))

    return Pattern(f"uniform random {density:.0%}", draw=draw)


WINDOW = Pattern("window +-256 and 16 global", _window, block=128)
STRIDED = Pattern("strided causal, 64 local and every 64th", _strided)
FIXED = Pattern("fixed causal, own block of 128 and 8 columns of earlier ones", _fixed)
BIGBIRD = Pattern("BigBird", draw=_bigbird, block=BIGBIRD_BLOCK)
DOCUMENTS = Pattern("causal within packed texts", _documents)
NEIGHBOURHOOD = Pattern("7 x 7 neighbours in an image", _neighbourhood)
SCATTERED_GLOBALS = Pattern("window +-64 and every 500th global", _scattered_globals)
POWERS_OF_TWO = Pattern(
    "causal, at powers of two", lambda i, j: (j <= i) & ((i - j) & (i - j - 1) == 0)
)
SMALL_BLOCKS = Pattern("10% of blocks of 16", draw=_small_blocks)
GRAPH = Pattern("graph", draw=_graph, is_graph=True)
