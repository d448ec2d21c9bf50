"""The example that trains `PruningAttention`."""

import re

import pytest

from tests.test_examples import run


def test_learns_to_keep_the_clues():
    pytest.importorskip("flax.nnx")
    printed = run("examples/pruning_classifier.py", "--steps=150")
    (_, at_first), *_, (accuracy, at_last) = re.findall(r"(\d+)% +(\d+)%$", printed, re.MULTILINE)
    assert int(at_first) < 60, printed
    assert min(int(accuracy), int(at_last)) > 80, printed
