"""What reaches XLA. Lowering for CUDA needs the module, but no GPU."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_prune as jp
from jax_prune._core import native
from tests.subjects import BOTH, ONLY_OTHER, SUBJECTS
from tests.transforms import float_leaves, for_all_pairs, with_gradient

pytestmark = pytest.mark.cpu_only
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="CUDA kernels are built on Linux")


def lowered(function, *arguments, platform="cuda"):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def custom_calls(text):
    return sorted(re.findall(r"custom_call @jax_prune_(\w+)", text))


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


@on_linux
@pytest.mark.parametrize("name", SUBJECTS)
def test_vmap_adds_no_custom_call_and_no_loop(name):
    subject = SUBJECTS[name]
    function = subject.bound("native")
    nested = for_all_pairs(function)
    for text in (lowered(function, *subject.arguments()), lowered(nested, *subject.batches)):
        assert custom_calls(text) == sorted(subject.kernels)
        assert "stablehlo.while" not in text
    if name != "make_attention_fn":  # which offers no choice
        assert not custom_calls(lowered(jax.vmap(subject.bound("xla")), *subject.batches))


def on_four_devices(arguments, spec):
    mesh = jax.make_mesh((4,), ("devices",), (AxisType.Auto,), devices=jax.devices("cpu"))
    return jax.device_put(arguments, NamedSharding(mesh, spec))


@on_linux
@pytest.mark.parametrize("name", [name for name in SUBJECTS if SUBJECTS[name].kernels])
def test_every_cuda_kernel_may_be_split_along_the_batch(name):
    subject = SUBJECTS[name]
    function = with_gradient(jax.vmap(subject.bound("native")))
    text = lowered(function, *on_four_devices(subject.arguments(BOTH), P("devices")))
    calls = re.findall(r"custom_call @jax_prune_.*", text)
    assert calls
    for call in calls:
        assert re.search(r"op_sharding_rule<\(\[i.*->\(\[i.*\{i=[48]\b", call)
        assert not re.search(r"need_replication=\{i\b", call)


@on_linux
def test_scores_keep_the_heads_apart_only_on_several_devices():
    weights = np.zeros((2, 4, 3, 5), np.float32)
    scores = lambda weights: jp.token_scores(weights, implementation="native")
    assert "xf32>) -> tensor<2x5xf32>" in lowered(scores, weights)
    text = lowered(scores, on_four_devices(weights, P(None, "devices")))
    assert re.search(r'jax_prune_token_scores.*num_batch_dims = "2".*tensor<2x4x5xf32>', text)


@on_linux
def test_the_export_checks_allow_every_cuda_kernel():
    used = [subject for subject in SUBJECTS.values() if subject.kernels]
    # The subject for scores asks for a precision at which its gradient has no kernel.
    scores = lambda x: jp.token_scores_from_qk(x, x, implementation="native").std()
    everything = lambda pairs: (
        [jax.grad(scores)(np.ones((9, 2, 8), np.float32))]
        + [
            with_gradient(jax.vmap(subject.bound("native")))(*pair)
            for subject, pair in zip(used, pairs, strict=True)
        ]
    )
    (batch,) = jax.export.symbolic_shape("batch")
    symbolic = lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype)
    export = jax.export.export(
        jax.jit(everything), platforms=["cuda"], disabled_checks=jp.disabled_export_checks()
    )
    exported = export(jax.tree.map(symbolic, [subject.batches for subject in used]))
    assert set(custom_calls(exported.mlir_module())) == native.library("cuda").operations


@on_linux
@pytest.mark.parametrize(
    ("name", "backward"),
    [
        ("sparse_attention-query", "sparse_attention_grad"),
        ("sparse_attention_weights", "sparse_attention_weights_grad"),
        ("rank_attention-kernel", "rank_attention_grad"),
        ("rank_attention-x", "rank_attention_grad"),
        ("paddle.fused_token_prune", "place_rows"),
        ("restore_tokens", "take_rows"),
    ],
)
def test_gradients_take_kernels(name, backward):
    subject = SUBJECTS[name]
    text = lowered(with_gradient(subject.bound("native")), *subject.arguments())
    assert custom_calls(text) == sorted([*subject.kernels, backward])


@on_linux
@pytest.mark.parametrize(("precision", "has_kernel"), [("default", True), ("highest", False)])
def test_the_gradient_of_scores_takes_its_kernel_on_tensor_cores(precision, has_kernel):
    x = np.zeros((9, 2, 8), np.float32)
    scores = lambda x: jp.token_scores_from_qk(x, x, precision=precision, implementation="native")
    text = lowered(jax.grad(lambda x: scores(x).std()), x)
    assert ("token_scores_from_qk_grad" in custom_calls(text)) == has_kernel


@on_linux
@pytest.mark.parametrize(
    ("name", "backward"),
    [("pack", "unpack"), ("unpack", "pack"), ("rebuild_padding-speculative", "rebuild_padding")],
)
def test_the_gradient_of_a_packed_copy_is_one_copy(name, backward):
    subject = SUBJECTS[name]
    x, other = subject.arguments()

    def gradient(x, other):
        rows, pull = jax.vjp(lambda x: float_leaves(subject.function(x, other, None))[0], x)
        return pull(jax.numpy.ones_like(rows))

    text = lowered(gradient, x, other)
    assert custom_calls(text) == [backward]
    assert "scatter" not in text
    assert not re.search(
        r"scatter.*\n.*\n.*stablehlo\.add", lowered(gradient, x, other, platform="tpu")
    )


@on_linux
def test_the_default_takes_the_faster_form():
    def calls(function, *shapes, dtype=np.float32):
        arguments = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
        return custom_calls(lowered(function, *arguments))

    assert calls(lambda x: jp.quantile(x, [0.1, 0.9], 1), (8, 1000)) == ["kthvalue"]
    assert not calls(lambda x: jp.quantile(x, np.linspace(0, 1, 101), 1), (8, 1000))
    assert calls(lambda x: jp.top_k(x, 2**16), (2**22,)) == ["top_k"]
    assert not calls(lambda x: jp.top_k(x, 2**21), (2**22,))
    assert calls(lambda x: jp.top_k(x, 5000), (10_000,)) == ["top_k"]
    assert not calls(lambda x: jp.top_k(x, 5000), (10_000,), dtype=np.float16)
    assert not calls(lambda x: jp.top_k(x, 200), (4500,), dtype=np.uint8)
    padded = lambda x: jp.top_k(x, 2**21, where=x > 0)
    assert not calls(padded, (2**22,))
    assert calls(padded, (2**22,), dtype=np.int32) == ["top_k"]
    prune = lambda x: jp.prune_tokens(x, x[..., 0], 20)
    assert calls(prune, (400, 24, 64)) == ["prune_tokens"]
    assert calls(prune, (2400, 24, 64)) == ["take_rows", "top_k"]
    assert calls(prune, (2, 5000, 64)) == ["top_k"]
    assert calls(jp.token_scores_from_qk, (2, 8, 64), (500, 8, 64)) == ["token_scores_from_qk"]
    assert not calls(jp.token_scores_from_qk, (1, 8, 64), (500, 8, 64))
    assert calls(jp.token_scores, (8, 12, 197, 197)) == ["token_scores"]
    assert not calls(jp.token_scores, (8, 2, 50, 50))
    assert not calls(jp.token_scores, (33, 1, 284, 284))
    assert not calls(jp.token_scores_from_qk, *[(900, 27, 5, 80)] * 2)
    pack = lambda x, mask: jp.pack(x, mask > 0, size=2**22)
    assert calls(pack, (2**16, 128, 2), (2**16, 128)) == ["pack"]
    assert not calls(pack, (2**16, 128), (2**16, 128))


def test_the_default_takes_the_faster_form_on_a_cpu():
    def calls(function, *shape):
        return custom_calls(lowered(function, np.zeros(shape, np.float32), platform="cpu"))

    percentiles = lambda x: jp.quantile(x, np.linspace(0, 1, 101))
    assert calls(percentiles, 10**6) == ["kthvalue"]
    assert not calls(percentiles, 32)
    gradient = jax.grad(lambda x: jp.token_scores_from_qk(x, x)[0])
    assert calls(gradient, 64, 4, 8) == ["token_scores_from_qk_grad"]
    assert not calls(gradient, 8, 4, 8)
    mix = lambda kernel: jp.rank_attention(kernel[0, 0].T[:1], [[1, 1, 0]], kernel)
    assert calls(mix, 1, 1, 16, 16) == ["rank_attention"]
    assert not calls(mix, 1, 1, 4, 4)


@on_linux
def test_merging_stores_no_similarities():
    x = jax.ShapeDtypeStruct((2000, 8), np.float32)
    merge = lambda how: lowered(lambda x: jp.merge_tokens(x, x, 1500, implementation=how), x)
    assert "1000x1000" in merge("xla")
    assert "1000x1000" not in merge(None)


@on_linux
def test_a_shared_operand_is_not_copied():
    subject = SUBJECTS["rank_attention-kernel"]
    function = with_gradient(jax.vmap(subject.bound("native"), ONLY_OTHER))
    text = lowered(function, *subject.arguments(ONLY_OTHER))
    assert "tensor<1x2x2x6x4xf32>" in text
    assert "tensor<8x2x2x6x4xf32>" not in text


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
    def operands(precision, dim=8):
        x = np.zeros((70, 1, dim), np.float32)
        attend = lambda x, pattern: jp.sparse_attention(x, x, x, pattern, precision=precision)
        text = lowered(attend, x, jp.SparsePattern.window(70, 1, 1))
        return set(re.findall(r"(\w+) = (?:array<i64|dense<\[)", text))

    assert {"indices", "tile_bitmaps"} <= operands(None)
    assert not any(name.startswith("column") for name in operands(None))
    assert "tile_bitmaps" not in operands("highest")
    assert "tile_bitmaps" not in operands(None, dim=96)


@pytest.mark.parametrize("way", ["direct", "vmap", "paddle", "paddle_flat"])
def test_a_forward_pass_of_attention_copies_none_of_its_arrays_on_a_cpu(way):
    x, pattern = np.zeros((2, 3, 3, 24), np.float32), jp.SparsePattern.window(3, 1, 1)
    flat = np.tile(pattern.indptr, 6), np.tile(pattern.indices, 6)
    ours = lambda x: jp.sparse_attention(x, x, x, pattern)
    attend = {
        "direct": ours,
        "vmap": jax.vmap(ours),
        "paddle": lambda x: jp.paddle.sparse_attention(x, x, x, pattern),
        "paddle_flat": lambda x: jp.paddle.sparse_attention(x, x, x, flat),
    }[way]
    x = jax.device_put(x, jax.devices("cpu")[0])
    text = jax.jit(attend).lower(x).compile().as_text()
    assert "jax_prune_sparse_attention" in text
    assert not re.findall(r"f32\[[\d,]*24\]\S* (?:copy|transpose)\(", text)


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
    assert re.search("cuda kernels: .*kthvalue.*sparse_attention", report)
    assert native.library("cuda").problem is None
