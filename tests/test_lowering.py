"""What reaches XLA. Lowering for CUDA needs the module, but no GPU."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import jax_prune as jp
from jax_prune._core import native
from tests.subjects import SUBJECTS, example, with_gradient

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="CUDA kernels are built on Linux")


def lowered(function, *arguments, platform="cuda"):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def custom_calls(text):
    return sorted(re.findall(r"custom_call @jax_prune_(\w+)", text))


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


@on_linux
@pytest.mark.parametrize("name", SUBJECTS)
def test_vmap_adds_no_custom_call_and_no_loop(rng, name):
    subject = SUBJECTS[name]
    x, other = subject.draw(rng)
    function = subject.bound("native")
    nested = jax.vmap(jax.vmap(function, (0, None)), (None, 0))
    for text in (lowered(function, x[0], example(other, 0)), lowered(nested, x, other)):
        assert custom_calls(text) == sorted(subject.kernels)
        assert "while" not in text
    assert not custom_calls(lowered(jax.vmap(subject.bound("xla")), x, other))


@on_linux
@pytest.mark.parametrize(
    ("name", "backward"),
    [
        ("attention_by_query", "sparse_attention_grad"),
        ("rank_attention", "rank_attention_grad"),
        ("prune_tokens", "take_rows"),
        ("restore_tokens", "take_rows"),
    ],
)
def test_gradients_take_kernels(rng, name, backward):
    subject = SUBJECTS[name]
    text = lowered(with_gradient(subject.bound("native")), *example(subject.draw(rng), 0))
    assert custom_calls(text) == sorted([*subject.kernels, backward])


@on_linux
@pytest.mark.parametrize(
    ("name", "backward"),
    [("pack", "unpack"), ("unpack", "pack"), ("rebuild_padding", "rebuild_padding")],
)
def test_the_gradient_of_a_packed_copy_is_one_copy(rng, name, backward):
    subject = SUBJECTS[name]
    x, other = example(subject.draw(rng), 0)

    def gradient(x, other):
        rows, pull = jax.vjp(lambda x: subject.function(x, other, None), x)
        return pull(jax.numpy.ones_like(rows))

    text = lowered(gradient, x, other)
    assert custom_calls(text) == [backward]
    assert "scatter" not in text
    assert not re.search(
        r"scatter.*\n.*\n.*stablehlo\.add", lowered(gradient, x, other, platform="tpu")
    )


@on_linux
def test_the_default_takes_the_faster_form():
    def calls(function, *shapes):
        arguments = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
        return custom_calls(lowered(function, *arguments))

    assert calls(lambda x: jp.quantile(x, [0.1, 0.9], 1), (8, 1000)) == ["kthvalue"]
    assert not calls(lambda x: jp.quantile(x, np.linspace(0, 1, 101), 1), (8, 1000))
    assert calls(lambda x: jp.top_k(x, 2**16), (2**22,)) == ["top_k"]
    assert not calls(lambda x: jp.top_k(x, 2**21), (2**22,))


@on_linux
def test_a_shared_operand_is_not_copied(rng):
    subject = SUBJECTS["rank_attention"]
    kernels, pages = subject.draw(rng)
    text = lowered(with_gradient(jax.vmap(subject.bound("native"), (None, 0))), kernels[0], pages)
    assert "tensor<1x2x2x3x4xf32>" in text
    assert "tensor<4x2x2x3x4xf32>" not in text


@on_linux
@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(1, 2**26), (256, 600_000), (8192, 40000)])
def test_selection_scratch_is_under_a_quarter_of_a_large_input(dtype, shape):
    x = jax.ShapeDtypeStruct(shape, jax.numpy.dtype(dtype))
    text = lowered(lambda x: (jp.median(x, 1), jp.top_k(x, 20), jp.top_k(x, 1000)), x)
    scratch = [int(size) for size in re.findall(rf"tensor<{shape[0]}x(\d+)xui8>\)", text)]
    assert scratch
    assert max(scratch) <= shape[1] * x.dtype.itemsize / 4


@on_linux
def test_a_forward_pass_takes_only_the_plan_that_it_reads():
    def operands(precision):
        attend = lambda x, pattern: jp.sparse_attention(x, x, x, pattern, precision=precision)
        text = lowered(attend, np.zeros((70, 1, 8), np.float32), jp.SparsePattern.window(70, 1, 1))
        return set(re.findall(r"(\w+) = (?:array<i64|dense<\[)", text))

    assert {"indices", "tile_bitmaps"} <= operands(None)
    assert not any(name.startswith("column") for name in operands(None))
    assert "tile_bitmaps" not in operands("highest")


def test_native_raises_where_there_is_no_kernel():
    top = lambda x: jp.top_k(x, 1, implementation="native")
    with pytest.raises(ValueError, match="implementation='native' needs a top_k kernel"):
        lowered(top, np.zeros(3, np.float32), platform="tpu")
    assert not custom_calls(lowered(lambda x: jp.top_k(x, 1), np.zeros(3), platform="tpu"))


def test_an_unusable_cuda_module_warns_once_and_falls_back():
    script = """
import sys, warnings
warnings.simplefilter("always")
sys.modules["_jax_prune_cuda"] = None
import jax, numpy as np, jax_prune, jax_prune.__main__
for k in (1, 2):
    traced = jax.jit(lambda x: jax_prune.top_k(x, k)).trace(np.zeros(3))
    assert "custom_call" not in traced.lower(lowering_platforms=("cuda",)).as_text()
jax_prune.__main__.main()
"""
    process = run_python("-c", script)
    assert len(re.findall("cannot use its cuda kernels.*_jax_prune_cuda", process.stderr)) == 1
    assert re.search("cuda kernels: unusable.*_jax_prune_cuda", process.stdout)


@on_linux
def test_the_report_names_versions_devices_and_kernels():
    report = run_python("-m", "jax_prune").stdout
    assert f"jax {jax.__version__}" in report
    assert jax.devices()[0].device_kind in report
    assert re.search("cuda kernels: kthvalue.*sparse_attention", report)
    assert native.library("cuda").problem is None
