"""What the README and the docs tell people to run."""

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


def test_benchmarks_agree_with_their_peers():
    if jax.default_backend() == "gpu":
        pytest.importorskip("torch", reason="its profiler takes the times")
    table = run("-m", "benchmarks", "--smoke", "--peers", "jax")
    assert len(re.findall(r"\| [\d.]+x \|", table)) == 13
