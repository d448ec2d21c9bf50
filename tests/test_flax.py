"""The layers of `jax_prune.linen` and `jax_prune.nnx`, against Flax's own attention."""

import functools
import importlib
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from jax_prune import _dense_attention
from tests.support import assert_close, assert_same_bits, assert_trees_close, normal, wide

BATCH, SEQ, FEATURES, HEADS, K, RANKS = 3, 13, 32, 2, 5, 3
TOKENS = np.arange(SEQ)
# Left padding with a hole, and fewer than K tokens.
VALID = np.stack([TOKENS >= 0, (TOKENS > 2) & (TOKENS != 7), TOKENS < 3])
PADDING = VALID[:, None, None].astype(np.float32)
BAND = abs(TOKENS - TOKENS[:, None]) <= 2
PAGE_IDS, OWN_RANKS = TOKENS // RANKS, np.where(VALID, TOKENS % RANKS + 1, 0)


class Flax:
    """Builds a layer as its parameters and a pure function of them and the inputs.

    NumPy draws the parameters unless `initializes` is set. That spares compiling, and biases of
    zero would hide mistakes.
    """

    name: str
    initializes = False

    def __init__(self):
        self.flax = pytest.importorskip(f"flax.{self.name}")
        self.ours = importlib.import_module(f"jax_prune.{self.name}")

    def draw(self, initialize):
        if self.initializes:
            return initialize()
        rng = np.random.default_rng(1)
        draw = lambda like: (rng.standard_normal(like.shape) / 6).astype(like.dtype)
        return jax.tree.map(draw, jax.eval_shape(initialize))


class Linen(Flax):
    name = "linen"

    def attention(self, layer, *inputs, call=None, **options):
        return self.bind(layer(HEADS, **options), inputs, call or {})

    def ranks(self, x, table, **options):
        return self.bind(self.ours.RankAttention(8, RANKS, **options), (x, table), {})

    def bind(self, layer, inputs, call):
        init = lambda key: layer.init(key, *inputs, **call)
        params = self.draw(lambda: jax.jit(init)(jax.random.key(0))["params"])
        return params, lambda params, *a, **more: layer.apply({"params": params}, *a, **call | more)


class NNX(Flax):
    name = "nnx"

    def attention(self, layer, *inputs, call=None, **options):
        options = {"decode": False, "in_kv_features": inputs[-1].shape[-1]} | options
        return self.bind(functools.partial(layer, HEADS, FEATURES, **options), call or {})

    def ranks(self, x, table, **options):
        layer = functools.partial(self.ours.RankAttention, FEATURES, 8, RANKS, **options)
        return self.bind(layer, {})

    def bind(self, layer, call):
        nnx = self.flax
        build = lambda: layer(rngs=nnx.Rngs(0))
        graph = nnx.graphdef(nnx.eval_shape(build))
        params = self.draw(lambda: nnx.to_pure_dict(nnx.state(build())))
        return params, lambda params, *a, **more: nnx.merge(graph, params)(*a, **call | more)


@pytest.fixture(params=[Linen, NNX], ids=["linen", "nnx"])
def api(request):
    # Flax's layers rely on promotion, and NNX's attention ignores its `precision`.
    with jax.numpy_dtype_promotion("standard"), jax.default_matmul_precision("highest"):
        yield request.param()


# For what only the shared code decides.
linen_only = pytest.mark.parametrize("api", [Linen], ids=["linen"], indirect=True)


@pytest.fixture
def x(rng):
    return normal(rng, (BATCH, SEQ, FEATURES))


@functools.cache
def pattern(name):
    allowed = BAND if name == "band" else np.ones_like(BAND)
    return jp.SparsePattern.from_mask(allowed, size=SEQ * SEQ)  # one capacity compiles once


@functools.cache
def table():
    return np.asarray(jp.rank_offsets(PAGE_IDS, OWN_RANKS, max_rank=RANKS))


def dense(api, *inputs, **options):
    return api.attention(api.flax.MultiHeadAttention, *inputs, **options)


def sparse(api, *inputs, pairs="full", **options):
    call = {"pattern": pattern(pairs)}
    return api.attention(api.ours.SparseAttention, *inputs, call=call, **options)


def pruning(api, x, k=K, **options):
    return api.attention(api.ours.PruningAttention, x, k=k, **options)


def padded_layer(api, name, x, **options):
    """Any of the three as its parameters, a function of `(params, x, padding)`, and the padding."""
    if name == "rank":
        return *api.ranks(x, table(), **options), table()
    if name == "sparse":
        params, apply = sparse(api, x, pairs="band", **options)
        return params, lambda p, x, valid: apply(p, x, key_mask=valid, query_mask=valid), VALID
    params, apply = pruning(api, x, **options)
    return params, lambda p, x, valid: sum(apply(p, x, mask=valid).tokens), VALID


every_layer = pytest.mark.parametrize("name", ["sparse", "pruning", "rank"])


def with_gradients(function, *inputs):
    """The output, and the gradients of half its square."""

    def both(*inputs):
        out, backward = jax.vjp(function, *inputs)
        return out, backward(out)

    return jax.jit(both)(*inputs)


def assert_same_layer(ours, theirs, params, x, **tolerance):
    """Gradients share one scale: that of the key's bias is zero but for rounding."""
    results = [with_gradients(layer, params, x) for layer in (ours, theirs)]
    for parts in zip(*results, strict=True):
        actual, expected = (np.concatenate(jax.tree.leaves(part), axis=None) for part in parts)
        assert_close(actual, wide(expected), **{"roundings": 64} | tolerance)


def reference_scores(params, x, valid):
    query, key = (
        np.einsum("bsf,fhd->bhsd", wide(x), wide(params[name]["kernel"]))
        + wide(params[name]["bias"])[:, None]
        for name in ("query", "key")
    )
    weights = np.exp(query @ key.mT / np.sqrt(query.shape[-1])) * valid[:, None, None]
    return np.einsum("bhqk,bq->bk", weights / weights.sum(-1, keepdims=True), valid)


def kept_rows(rows, pruned):
    return jnp.take_along_axis(rows, pruned.indices[..., None], -2, mode="fill", fill_value=0)


def ramp(step):
    """An initialiser that takes no time to compile."""
    return lambda key, shape, dtype: (
        np.sin(step * np.arange(np.prod(shape), dtype=dtype)).reshape(shape) / 4
    )


def test_checkpoints_load_in_both_directions(api, x):
    """All three layers make the very same tree of parameters."""
    api.initializes = True
    options = {"qkv_features": 16, "out_features": 7, "normalize_qk": True}
    options |= {
        f"{name}_init": ramp(1 + i)
        for i, name in enumerate(("kernel", "out_kernel", "bias", "out_bias"))
    }
    if isinstance(api, NNX):
        options |= {"num_kv_heads": 1}
    params, theirs = dense(api, x, **options)
    expected = wide(jax.jit(theirs)(params, x))

    own, ours = sparse(api, x, **options)
    jax.tree.map(assert_same_bits, own, params)
    assert_close(jax.jit(ours)(params, x), expected, roundings=64)

    own, ours = pruning(api, x, k=SEQ, **options)
    jax.tree.map(assert_same_bits, own, params)
    assert_close(jax.jit(ours)(params, x).tokens[1], expected, roundings=64)


def test_full_pattern_equals_flax_with_its_padding_mask(api, x):
    (params, theirs), (_, ours) = dense(api, x), sparse(api, x)
    assert_same_layer(*(functools.partial(f, mask=PADDING) for f in (ours, theirs)), params, x)


def test_pattern_and_masks_combine(api, x):
    (params, theirs), (_, ours) = dense(api, x), sparse(api, x, pairs="band")
    pairs = api.flax.make_attention_mask(VALID, VALID)
    expected = wide(jax.jit(theirs)(params, x, mask=wide(pairs) * np.tril(BAND))) * VALID[..., None]
    ours = jax.jit(functools.partial(ours, params, x, query_mask=VALID, is_causal=True))
    assert_close(ours(mask=pairs), expected, roundings=64)
    both = {"mask": (VALID | (TOKENS == 7))[:, None, None], "key_mask": VALID | (TOKENS != 7)}
    assert_close(ours(**both), expected, roundings=64)


def test_cross_attention(api, x, rng):
    inputs = x, *normal(rng, (2, BATCH, SEQ, 6))
    params, theirs = dense(api, *inputs, use_bias=False)
    _, ours = sparse(api, *inputs, use_bias=False)
    for given in inputs, inputs[:2]:
        expected = jax.jit(theirs)(params, *given, mask=np.tri(SEQ, k=2))
        actual = jax.jit(functools.partial(ours, is_causal=True, query_offset=2))(params, *given)
        assert_close(actual, wide(expected), roundings=64)


def test_pruning_keeps_the_most_attended_rows_of_flax(api, x):
    (params, theirs), (_, ours) = dense(api, x), pruning(api, x)
    pruned = jax.jit(ours)(params, x, mask=PADDING)

    scores = reference_scores(params, x, VALID)
    scores[range(BATCH), VALID.argmax(1)] = np.inf
    best = np.argsort(-scores)[:, :K]
    expected = np.sort(np.where(np.take_along_axis(VALID, best, 1), best, SEQ))
    assert_same_bits(pruned.indices, expected.astype(np.int32))
    assert_same_bits(pruned.mask, expected < SEQ)
    assert_same_bits(pruned.tokens[0], kept_rows(x, pruned))
    assert_same_layer(
        lambda p, x: sum(ours(p, x, mask=PADDING).tokens),
        lambda p, x: kept_rows(x + theirs(p, x, mask=PADDING), pruned),
        params,
        x,
    )


def test_pruning_options(api, x):
    params, ours = pruning(api, x, keep_first=False, keep_order=False)
    counts = np.array([K, 2, 0])
    pruned = jax.jit(ours)(params, x, num_keep=counts)
    best = np.argsort(-reference_scores(params, x, np.ones_like(VALID)))[:, :K]
    in_use = np.arange(K) < counts[:, None]
    np.testing.assert_array_equal(pruned.indices, np.where(in_use, best, SEQ))
    np.testing.assert_array_equal(pruned.tokens[1].any(-1), in_use)


@pytest.fixture
def cudnn(monkeypatch):
    """Without a GPU, JAX's XLA form stands in for cuDNN and checks what we pass to it."""
    if jax.default_backend() != "gpu":
        attend = jax.nn.dot_product_attention
        stand_in = lambda *arrays, implementation, **options: attend(*arrays, **options)
        monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
        monkeypatch.setattr(_dense_attention, "suits_cudnn", lambda query: True)


@pytest.mark.parametrize("axes", [(0, None), (None, 0)], ids=["arrays", "mask"])
def test_fused_attention_maps_over_arrays_or_mask(rng, cudnn, axes):
    copies = 2
    arrays = normal(rng, (copies, 3, BATCH, SEQ, HEADS, 16), jnp.bfloat16)
    mask = TOKENS[None, None] < rng.integers(1, SEQ, (copies, BATCH, 1))
    inputs = [x if axis == 0 else x[0] for x, axis in zip((arrays, mask), axes, strict=True)]

    def out_and_gradient(implementation, arrays, mask):
        attend = lambda a: _dense_attention.dense_attention(*a, mask, None, implementation)
        out, backward = jax.vjp(attend, arrays)
        return attend(arrays), *backward(out)

    with jax.numpy_dtype_promotion("standard"):
        fused, portable = (
            jax.jit(jax.vmap(functools.partial(out_and_gradient, implementation), axes))(*inputs)
            for implementation in (None, "xla")
        )
    for actual, expected in zip(fused, portable, strict=True):
        assert_close(actual, wide(expected), roundings=8, eps=2.0**-7)


@pytest.mark.parametrize(
    "valid", [None, VALID & [[True], [True], [False]]], ids=["whole", "padded"]
)
def test_fused_attention_equals_the_portable_form(rng, cudnn, valid):
    x = normal(rng, (BATCH, SEQ, FEATURES), jnp.bfloat16)
    with jax.numpy_dtype_promotion("standard"):
        # With every token kept, no rounding can change the choice.
        build = functools.partial(pruning, Linen(), x, k=SEQ, dtype=jnp.bfloat16)
        (params, fused), (_, portable) = build(), build(implementation="xla")
        layers = [
            lambda p, x, f=f: f(p, x, mask=valid).tokens[1].astype(np.float32)
            for f in (fused, portable)
        ]
        assert_same_layer(*layers, params, x.astype(np.float32), roundings=8, eps=2.0**-7)
        # Without a gradient, odd lengths reach cuDNN as they are.
        actual, expected = (jax.jit(layer)(params, x) for layer in layers)
        assert_close(actual, wide(expected), eps=2.0**-7)
        if jax.default_backend() == "gpu":
            assert "fmha" in jax.jit(layers[0]).lower(params, x).compile().as_text()


@pytest.mark.parametrize(("capability", "suits"), [("7.5", False), ("8.0", True), ("10.0", True)])
def test_cudnn_serves_a_default_device_from_ampere_on(monkeypatch, capability, suits):
    query, cpus = np.zeros((1, 2, 1, 8), np.float16), jax.devices("cpu")
    gpu = types.SimpleNamespace(device_kind="NVIDIA", compute_capability=capability)
    monkeypatch.setattr(jax, "devices", lambda platform=None: cpus if platform else [gpu])
    assert _dense_attention.suits_cudnn(query) == suits
    for device in ("cpu", cpus[0]):
        with jax.default_device(device):
            assert not _dense_attention.suits_cudnn(query)


def test_rank_attention_applies_its_kernel(api, x):
    api.initializes = True
    params, apply = api.ranks(x, table())
    kernel = wide(params["kernel"])
    assert kernel.shape == (RANKS, RANKS, FEATURES, 8)
    assert kernel.std() == pytest.approx((RANKS * FEATURES) ** -0.5, rel=0.1)
    sees = (PAGE_IDS[:, None] == PAGE_IDS) & VALID[:, None] & VALID[..., None]
    weights = kernel[OWN_RANKS[..., None] - 1, OWN_RANKS[:, None] - 1]
    expected = np.einsum("bij,bjf,bijfo->bio", sees, wide(x), weights)
    assert_close(apply(params, x, table()), expected, roundings=64)


@every_layer
def test_trains_with_nan_in_padding(api, x, name):
    """Each layer fits a constant, and padding changes neither its output nor any gradient."""
    params, apply, padding = padded_layer(api, name, x)

    @jax.jit
    def step(params, x):
        loss = lambda params, x: jnp.square(apply(params, x, padding) - 1).sum(-1).mean()
        value, gradients = jax.value_and_grad(loss, (0, 1))(params, x)
        return value, jax.tree.map(lambda p, g: p - 0.02 * g, params, gradients[0]), gradients[1]

    dirty = np.where(VALID[..., None], x, np.float32(np.nan))
    first = step(params, dirty)
    assert_trees_close(first, step(params, x))
    for _ in range(100):
        last, params, _ = step(params, dirty)
    assert last < 0.75 * first[0]


@linen_only
@every_layer
def test_vmap_equals_a_batch(api, x, name):
    params, apply, padding = padded_layer(api, name, x)
    mapped = jax.jit(jax.vmap(apply, (None, 0, 0)))(params, x, padding)
    assert_close(mapped, wide(jax.jit(apply)(params, x, padding)), roundings=64)


@every_layer
def test_dtypes_and_options_reach_the_operation(api, x, name):
    options = {"dtype": jnp.bfloat16, "param_dtype": jnp.float16, "implementation": "xla"}
    params, apply, padding = padded_layer(api, name, x, precision="high", **options)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {"float16"}
    traced = jax.jit(apply).trace(params, x.astype(jnp.bfloat16), padding)
    assert traced.out_info.dtype == jnp.bfloat16
    lowered = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "custom_call @jax_prune" not in lowered
    assert "HIGH, HIGH" in lowered
    assert "HIGHEST" not in lowered


def test_bad_input(api, x):
    def refuses(message, function, *inputs, error=ValueError, **options):
        with pytest.raises(error, match=re.escape(message)):
            jax.eval_shape(lambda: function(*inputs, **options))

    params, apply = sparse(api, x)
    refuses("inputs_q must have shape [..., seq, features]", apply, params, x[0, 0])
    refuses("inputs_v needs inputs_k", apply, params, x, None, x)
    refuses("inputs_v must have the 13 tokens", apply, params, x, x, x[:, :4])
    refuses("batch axes must broadcast", apply, params, x, x[:2])
    refuses("pattern must have shape (4, 4)", apply, params, x[:, :4])
    refuses("must be a SparsePattern", apply, params, x, pattern=BAND, error=TypeError)
    refuses("key_mask must broadcast", apply, params, x, key_mask=VALID[:, :4])
    refuses("`key_mask != 0`", apply, params, x, key_mask=VALID * 1.0, error=TypeError)
    refuses("mask must broadcast", apply, params, x, mask=PADDING[:2])
    refuses("`mask >= 0` for an additive mask", apply, params, x, mask=np.where(BAND, 0, -1e9))
    refuses("mask must have no leading axes", apply, params, x, mask=VALID[:, None])
    refuses("num_heads must divide the 7 qkv_features", sparse, api, x, qkv_features=7)

    params, apply = pruning(api, x)
    refuses("k must lie in 0..4", apply, params, x[:, :4])
    refuses("mask must broadcast to [..., seq]", apply, params, x, mask=PADDING * BAND)

    params, apply = api.ranks(x, table())
    refuses("rank_offset must have shape [..., 13, 7]", apply, params, x, table()[..., :5])

    if isinstance(api, NNX):
        refuses("x must have 32 features", apply, params, x[..., :4], table())
        params, apply = sparse(api, x)
        refuses("key projection must have 32 features", apply, params, x, x[..., :4])
        refuses("has no dropout_rate", sparse, api, x, dropout_rate=0.1)
        refuses("has no decode", pruning, api, x, decode=True)


@pytest.mark.cpu_only
def test_each_import_takes_only_what_it_needs():
    pytest.importorskip("flax.linen")
    code = (
        "import sys, jax_prune; assert 'flax' not in sys.modules\n"
        "from jax_prune import linen; assert 'flax.nnx' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
