"""The click-through example."""

import pathlib
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

SCRIPT = str(pathlib.Path(__file__).parent.parent / "examples" / "click_through.py")


@pytest.fixture(autouse=True)
def needs_nnx():
    pytest.importorskip("flax.nnx")


def test_rank_attention_wins():
    # A process of its own, since the example is not written for strict promotion.
    command = [sys.executable, SCRIPT, "--steps=100", "--pages=128"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    printed = process.stdout
    assert "Synthetic" in printed
    without, with_layer, ceiling = (
        float(re.search(rf"^{row} .* ([\d.]+)$", printed, re.MULTILINE)[1])
        for row in ("without", "with", "true")
    )
    assert without > 0.7, printed  # beating a baseline that has not learnt would show nothing
    assert without + 0.04 < with_layer < ceiling, printed


def test_auc_counts_pairs(rng):
    scores = rng.integers(0, 5, 200)  # many ties
    clicks = rng.random(200) < (scores + 1) / 8
    signs = np.sign(scores[clicks, None] - scores[None, ~clicks])
    assert runpy.run_path(SCRIPT)["auc"](scores, clicks) == pytest.approx((signs.mean() + 1) / 2)
