"""`make_attention_fn` in Flax's own layers, against the same layers with Flax's attention."""

import functools
import inspect
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_prune as jp
from tests.support import assert_close, assert_same_bits, normal, wide

linen, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")

BATCH, SEQ, FEATURES, HEADS = 2, 13, 32, 4
TOKENS = np.arange(SEQ)
FULL = np.ones((SEQ, SEQ), bool)
# Every query sees key 0 under every mask here, since Flax differs on a query that sees no key.
SPARSE = (abs(TOKENS - TOKENS[:, None]) <= 2) | (TOKENS == 0)
CAUSAL = np.tril(FULL)
PADDING = np.stack([TOKENS < SEQ, TOKENS < 6])[:, None, None]
BY_HEAD = (TOKENS * TOKENS[:, None]) % np.arange(2, 2 + HEADS)[:, None, None] == 0
MASKS = {
    "none": None,
    "padding": PADDING.astype(np.float32),
    "causal and padding": (CAUSAL & PADDING).astype(np.float32),
    "no leading axes": CAUSAL.astype(np.float32),
    "no batch axis": BY_HEAD,
    "keys only": (TOKENS < 9).astype(np.int32),
}
full_and_sparse = pytest.mark.parametrize("allowed", [FULL, SPARSE], ids=["full", "sparse"])


def linen_layer(**options):
    """Returns the parameters, which are the same for any `attention_fn`, and a pure function."""
    build = functools.partial(linen.MultiHeadAttention, HEADS, precision="highest")
    params = build().init(jax.random.key(0), jnp.ones((1, FEATURES)))
    return params, functools.partial(build(**options).apply, rngs={"dropout": jax.random.key(1)})


def nnx_layer(**options):
    options = {"precision": "highest", "decode": False, "rngs": nnx.Rngs(0), **options}
    graph, params = nnx.split(nnx.MultiHeadAttention(HEADS, FEATURES, **options))
    return params, lambda params, *inputs, **call: nnx.merge(graph, params)(*inputs, **call)


either_layer = pytest.mark.parametrize("layer", [linen_layer, nnx_layer], ids=["linen", "nnx"])


@pytest.fixture(autouse=True)
def settings_for_flax():
    """Flax promotes ranks and dtypes, and NNX's attention ignores the layer's `precision`."""
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
    ):
        yield


@pytest.fixture
def x(rng):
    return normal(rng, (BATCH, SEQ, FEATURES))


@pytest.fixture
def qkv(rng):
    return [normal(rng, (BATCH, SEQ, HEADS, 8)) for _ in range(3)]


def attention_over(allowed):
    return jp.make_attention_fn(jp.SparsePattern.from_mask(allowed))


def check(layer, allowed, inputs, mask=None, call=(), roundings=32, **options):
    """Compares the output, and the gradients for the parameters and the inputs."""

    def results(mask, **attention):
        params, apply = layer(**options, **attention)

        @jax.jit
        def run(*operands):
            out, pull = jax.vjp(functools.partial(apply, mask=mask, **dict(call)), *operands)
            gradients = pull(jnp.cos(jnp.arange(out.size)).reshape(out.shape).astype(out.dtype))
            # As one vector, because the gradient of the keys' bias is 0 but for rounding.
            return out, jnp.concatenate([g.ravel() for g in jax.tree.leaves(gradients)])

        return run(params, *inputs)

    equivalent = allowed if mask is None else allowed & (mask != 0)
    *batch, queries, _ = inputs[0].shape
    expected = results(np.broadcast_to(equivalent, (*batch, HEADS, queries, allowed.shape[-1])))
    found = results(mask, attention_fn=attention_over(allowed))
    assert found[0].dtype == expected[0].dtype
    eps = float(jnp.finfo(found[0].dtype).eps)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, wide(theirs), roundings=roundings, eps=eps)


@either_layer
@full_and_sparse
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_masks(layer, allowed, mask, x):
    check(layer, allowed, [x], mask)


@either_layer
@pytest.mark.parametrize("batch", [(), (3, 2)])
def test_batch_axes(rng, layer, batch):
    check(layer, SPARSE, [normal(rng, (*batch, SEQ, FEATURES))], MASKS["no batch axis"])


@either_layer
def test_pattern_for_each_head(layer, x):
    check(layer, BY_HEAD[None], [x], MASKS["padding"])


@either_layer
def test_bfloat16(layer, x):
    check(layer, SPARSE, [x], MASKS["padding"], roundings=4, dtype=jnp.bfloat16)


@either_layer
def test_inactive_dropout(layer, x):
    params, apply = layer(attention_fn=attention_over(SPARSE), dropout_rate=0.5, deterministic=True)
    plain_params, plain = layer(attention_fn=attention_over(SPARSE))
    assert_same_bits(apply(params, x), plain(plain_params, x))


@full_and_sparse
@pytest.mark.parametrize("num_kv_heads", [1, 2, HEADS])
def test_nnx_causal_with_grouped_heads(allowed, num_kv_heads, x):
    check(nnx_layer, allowed, [x], MASKS["padding"], {"is_causal": True}, num_kv_heads=num_kv_heads)


def test_nnx_causal_with_fewer_queries(x):
    check(nnx_layer, SPARSE[:5], [x[:, :5], x], call={"is_causal": True})


@either_layer
def test_traced_pattern(layer, x):
    def run(pattern):
        params, apply = layer(attention_fn=jp.make_attention_fn(pattern))
        return apply(params, x)

    params, apply = layer()
    expected = apply(params, x, mask=SPARSE)
    assert_close(jax.jit(run)(jp.SparsePattern.from_mask(SPARSE)), wide(expected), roundings=32)


@pytest.mark.parametrize("name", ["linen", "nnx"])
def test_names_every_argument_of_flax(name):
    theirs = inspect.signature(pytest.importorskip(f"flax.{name}").dot_product_attention).parameters
    assert set(theirs) <= set(inspect.signature(attention_over(FULL)).parameters)


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        ((np.float32,) * 3, jnp.bfloat16),
        ((jnp.bfloat16,) * 3, None),
        ((jnp.bfloat16, np.float16, jnp.bfloat16), None),
        ((np.int32,) * 3, None),
    ],
)
def test_promotes_as_flax_does(qkv, given, dtype):
    arrays = [x.astype(own) for x, own in zip(qkv, given, strict=True)]
    expected = linen.dot_product_attention(*arrays, dtype=dtype)
    found = attention_over(FULL)(*arrays, dtype=dtype)
    assert found.dtype == expected.dtype
    assert_close(found, wide(expected))


def test_custom_promotion(qkv):
    halved = lambda arrays, dtype: tuple(jnp.asarray(x / 2, dtype) for x in arrays)
    attention_fn = attention_over(SPARSE)
    found = attention_fn(*qkv, dtype=np.float16, promote_dtype=halved)
    assert_same_bits(found, attention_fn(*halved(qkv, np.float16)))


@pytest.mark.parametrize(
    ("precision", "expected"),
    [(None, "HIGHEST"), ("default", "DEFAULT"), (("default", jax.lax.Precision.HIGH), "HIGH")],
)
def test_precision_reaches_the_kernel(qkv, precision, expected):
    traced = jax.make_jaxpr(functools.partial(attention_over(SPARSE), precision=precision))(*qkv)
    assert set(re.findall(r"DEFAULT|HIGHEST|HIGH", str(traced))) == {expected}


def test_masks_are_not_expanded():
    length = 1000
    attention_fn = jp.make_attention_fn(jp.SparsePattern.window(length, 1, 1))
    qkv = [jnp.ones((BATCH, length, HEADS, 8))] * 3
    for shape in [(BATCH, 1, 1, length), (HEADS, length, 1)]:
        traced = jax.make_jaxpr(attention_fn)(*qkv, None, jnp.ones(shape))
        assert f"{length},{length}" not in str(traced)


def test_query_without_keys_gives_zeros(qkv):
    valid = PADDING[:, 0, 0]
    out = attention_over(FULL)(*qkv, mask=linen.make_attention_mask(valid, valid))
    np.testing.assert_array_equal(out.any(axis=(-2, -1)), valid)


@either_layer
@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"dropout_rate": 0.1}, {"deterministic": False}, "no dropout, got dropout_rate=0.1"),
        ({}, {"sow_weights": True}, "does not support sow_weights"),
        ({}, {"mask": np.ones((3, SEQ, SEQ))}, "mask must have"),
    ],
)
def test_layers_are_refused(layer, options, call, message, x):
    params, apply = layer(attention_fn=attention_over(FULL), **options)
    with pytest.raises(ValueError, match=message):
        apply(params, x, **call)


@pytest.mark.parametrize(
    "name", ["bias", "input_positions", "einsum_dot_general", "attn_weights_value_einsum"]
)
def test_arguments_are_refused(qkv, name):
    with pytest.raises(ValueError, match=f"does not support {name}"):
        attention_over(FULL)(*qkv, **{name: object()})


def test_linen_einsums_are_refused(x):
    einsums = {"qk_attn_weights_einsum_cls": lambda: jnp.einsum}
    params, apply = linen_layer(attention_fn=attention_over(FULL), **einsums)
    with pytest.raises(ValueError, match="does not support qk_attn_weights_einsum"):
        apply(params, x)


def test_linen_cached_decoding_is_refused(x):
    attention = {"attention_fn": attention_over(FULL), "decode": True}
    layer = linen.MultiHeadAttention(HEADS, **attention)
    variables = layer.init(jax.random.key(0), x)
    with pytest.raises(ValueError, match=rf"pattern must have shape \(1, {SEQ}\)"):
        layer.apply(variables, x[:, :1], mutable=["cache"])


def test_nnx_cached_decoding_is_refused(x):
    attention = {"attention_fn": attention_over(FULL), "decode": True}
    layer = nnx.MultiHeadAttention(HEADS, FEATURES, rngs=nnx.Rngs(0), **attention)
    layer.init_cache(x.shape)
    with pytest.raises(ValueError, match=rf"pattern must have shape \(1, {SEQ}\)"):
        layer(x[:, :1])


def test_flax_is_not_imported():
    code = "import sys, jax_prune; sys.exit('flax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
