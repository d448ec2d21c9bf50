"""What the README and the docs tell people to run."""

import itertools
import pathlib
import re
import subprocess
import sys

import jax
import pytest

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


def run(*arguments):
    process = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page):
    """The blocks of a page share their names, and state their results as assertions."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert "assert " in code
    if "nnx" in code:
        pytest.importorskip("flax.nnx")
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec(compile(code, str(page), "exec"), {})


def test_quickstart():
    printed = run("examples/quickstart.py")
    for operator in (
        "kthvalue",
        "prune_tokens",
        "sparse_attention",
        "rebuild_padding",
        "rank_attention",
    ):
        assert operator in printed


def test_top_k_sampling():
    assert "1000" in run("examples/top_k_sampling.py")


def check_training(script, *arguments):
    """The loss falls, and dense attention takes the same first steps. Returns what is printed."""
    pytest.importorskip("flax")
    printed = run(f"examples/{script}.py", *arguments)
    losses = [float(x) for x in re.findall(r"^ +\d+ +([\d.]+) +[\d.]+%$", printed, re.MULTILINE)]
    assert losses[-1] < losses[0] / 2, printed
    sparse, dense = ([float(x) for x in row.split()[-5:]] for row in printed.splitlines()[-2:])
    assert sparse == pytest.approx(dense, rel=0.02, abs=0.02), printed
    return printed


def test_long_sequence():
    check_training("long_sequence", "--length=256", "--window=8", "--batch=8", "--steps=150")


def test_graph_transformer():
    check_training("graph_transformer", "--nodes=512", "--steps=60")


def test_graph_transformer_reads_files(tmp_path):
    """Two cliques with an edge between them, and a node without a label."""
    cliques = {side: [f"{side}{i}" for i in range(16)] for side in ("left", "right")}
    pairs = [pair for clique in cliques.values() for pair in itertools.combinations(clique, 2)]
    pairs += [("left0", "right0"), ("left1", "stranger")]
    edges, labels = tmp_path / "edges.txt", tmp_path / "labels.txt"
    edges.write_text("# from to\n" + "".join(f"{a}\t{b}\n" for a, b in pairs))
    labels.write_text("".join(f"{node} {side}\n" for side in cliques for node in cliques[side]))
    printed = check_training("graph_transformer", f"--edges={edges}", f"--labels={labels}")
    assert "33 nodes, 2 classes" in printed
    assert f"pairs={2 * len(pairs) + 33}," in printed


def test_vit_that_keeps_every_token_is_the_full_model():
    options = "--random-weights", "tiny", "--batch", "2", "--dtype", "float32"
    printed = run("examples/reduce_vit.py", *options, "--keep", "1")
    assert len(re.findall(r" 3/3 +-?0\.000\n", printed)) == 7


def test_vit_with_fewer_tokens():
    printed = run("examples/reduce_vit.py", "--random-weights", "tiny", "--batch", "3")
    full, *reduced = map(float, re.findall(r"/3 +([\d.]+)\n", printed))
    assert full == 0
    assert len(reduced) == 6
    assert all(0 < divergence < 1 for divergence in reduced)


def test_cache_eviction():
    printed = run("examples/evict_cache.py", "--random-weights", "--prompts", "1")
    assert "keeps 128 of" in printed
    assert len(re.findall(r" [01] +[01]\n", printed)) == 5


def test_serving_step():
    printed = run(
        "examples/serving_step.py", "--random-weights=tiny", "--prompts=4", "--longest=40"
    )
    _, packed, not_reset, speculative = map(float, re.findall(r"\S+e[-+]\d+$", printed, re.M))
    assert max(packed, speculative) < 0.02 < 0.5 < not_reset, printed  # a GPU takes TF32
    assert re.search(r"^idle +0 +0 +0 nonzero.*\nstopped +2 +2 +0 nonzero", printed, re.M), printed


def test_benchmarks_agree_with_their_peers():
    if jax.default_backend() == "gpu":
        pytest.importorskip("torch", reason="its profiler takes the times")
    table = run("-m", "benchmarks", "--smoke", "--peers", "jax")
    assert len(re.findall(r"\| [\d.]+x \|", table)) == 14
