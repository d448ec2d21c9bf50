"""Calls outside `jit`, on JAX arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCSR

import jax_prune as jp
from jax_prune import _arguments as args
from jax_prune import paddle
from tests.support import assert_same_bits


def ones(*shape, dtype=np.float32):
    return jnp.asarray(np.ones(shape, dtype))


def ints(*shape):
    return ones(*shape, dtype=np.int32)


def window():
    return jp.SparsePattern.window(4, 1, 1)


def qkv():
    return (ones(1, 4, 2, 8),) * 3


# The function, its arguments and its keywords.
CALLS = {
    "kthvalue": lambda: (jp.kthvalue, (ones(2, 4), 2), {}),
    "top_k": lambda: (jp.top_k, (ones(2, 4), 2), {"order": "index"}),
    "top_k_mask": lambda: (jp.top_k_mask, (ones(2, 4), ints(2)), {"where": ints(4)}),
    "median": lambda: (jp.median, (ones(2, 4),), {}),
    "token_scores": lambda: (jp.token_scores, (ones(2, 4, 4),), {}),
    "token_scores_from_qk": lambda: (jp.token_scores_from_qk, qkv()[:2], {"scale": ones()}),
    "prune_tokens": lambda: (jp.prune_tokens, ({"x": ones(4, 2)}, ones(4), 2), {"num_keep": 1}),
    "restore_tokens": lambda: (jp.restore_tokens, (ones(1), ints(1), 3), {"fill_value": ints()}),
    "sparse_attention": lambda: (jp.sparse_attention, (*qkv(), window()), {"scale": 0.5}),
    "sparse_attention_weights": lambda: (jp.sparse_attention_weights, (*qkv()[:2], window()), {}),
    "make_attention_fn": lambda: (jp.make_attention_fn(window()), qkv(), {"mask": ones(1, 4)}),
    "pack": lambda: (jp.pack, (ones(2, 4), ints(2)), {"size": 4, "fill_value": ints()}),
    "unpack": lambda: (jp.unpack, (ones(4), ints(2), 2), {}),
    "last_tokens": lambda: (jp.last_tokens, (ones(4), ints(2)), {}),
    "rebuild_padding": lambda: (
        jp.rebuild_padding,
        (ones(4), ints(2)),
        {"encoder_lengths": ints(2), "decoder_lengths": ints(2)},
    ),
    "rank_attention": lambda: (jp.rank_attention, (ones(2, 4), ints(2, 3), ones(1, 1, 4, 4)), {}),
    "rank_offsets": lambda: (jp.rank_offsets, (ints(2), ints(2)), {"max_rank": 2}),
    "SparsePattern.reshape": lambda: (window().reshape, (1, 1), {}),
    "paddle.fused_token_prune": lambda: (
        paddle.fused_token_prune,
        (ones(1, 2, 4, 4), ones(1, 4, 2), ones(4, 4), 2),
        {},
    ),
    "paddle.kthvalue": lambda: (paddle.kthvalue, (ones(2, 4), 2), {}),
    "paddle.rank_attention": lambda: (
        paddle.rank_attention,
        (ones(2, 4), ints(2, 3), ones(4, 4), 1),
        {},
    ),
    "paddle.rebuild_padding": lambda: (
        paddle.rebuild_padding,
        (ones(4, 2), ints(2), *[ints(3, 1)] * 3, None, 2),
        {},
    ),
    "paddle.sparse_attention": lambda: (
        paddle.sparse_attention,
        (*[ones(1, 2, 4, 8)] * 3, window(), ones(1, 4)),
        {},
    ),
}


def programs(function, *arguments, **keywords):
    """What a call dispatches. The arrays are closed over, so the function sees them concrete."""
    return jax.make_jaxpr(lambda: function(*arguments, **keywords))().eqns


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_one_program_and_is_checked_once(monkeypatch, name):
    function, arguments, keywords = CALLS[name]()
    assert len(programs(function, *arguments, **keywords)) == 1
    monkeypatch.setattr(args, "read", lambda name, _: pytest.fail(f"{name} is checked again"))
    programs(function, *arguments, **keywords)


@pytest.mark.parametrize("is_flat", [True, False], ids=["flat", "bcsr"])
def test_paddles_matrices_are_validated_and_then_planned_in_the_same_program(is_flat):
    def matrices(columns):
        crows, cols = jnp.asarray([0, 1, 2]), jnp.asarray(columns)
        return (crows, cols) if is_flat else BCSR((cols, cols, crows), shape=(2, 2))

    x, mask, good = ones(1, 1, 2, 8), ones(2, 2), matrices([1, 0])
    attend = lambda x, sparse_mask: paddle.sparse_attention(x, x, x, sparse_mask, attn_mask=mask)
    assert len(programs(attend, x, good)) == 1
    assert "plan_pattern" not in str(jax.make_jaxpr(lambda x: attend(x, good))(x))
    with pytest.raises(ValueError, match=r"(cols|indices) must lie in 0\.\.1"):
        attend(x, matrices([1, 2 if is_flat else -1]))  # a BCSR pads with columns past the last


@pytest.mark.parametrize(
    ("call", "numbers"),
    [
        (lambda x, n: jp.prune_tokens(x, x, 3, num_keep=n).mask, (1, 2)),
        (lambda x, n: jp.token_scores_from_qk(x, x, is_causal=True, query_offset=n), (-1, 2)),
        (lambda x, q: jp.quantile(x, q), (0.25, 0.5)),
        (lambda x, q: jp.quantile(x, [q, 1.0], where=ints(4)), (0.25, 0.5)),
    ],
    ids=["num_keep", "query_offset", "q", "listed_q"],
)
def test_a_number_that_changes_from_step_to_step_compiles_once(caplog, call, numbers):
    x = jnp.asarray(np.linspace(1, 2, 36, dtype=np.float32).reshape(3, 3, 4))
    with jax.log_compiles():
        first = call(x, numbers[0])
        assert "Compiling" in caplog.text
        caplog.clear()
        second = call(x, numbers[1])
    assert "Compiling" not in caplog.text
    assert not np.array_equal(first, second)


def test_options_that_compare_equal_are_kept_apart():
    x = ones(1, 2)
    jp.top_k(x, 1)
    with pytest.raises(TypeError, match=r"k must be an int, got 1\.0"):
        jp.top_k(x, 1.0)
    for fill in (0.0, -0.0, np.nan):
        tail = jp.pack(x, ints(1), size=2, fill_value=fill).tokens[1]
        assert_same_bits(tail, np.float32(fill))


def test_a_size_may_come_from_an_array():
    x = ones(4)
    assert [jp.top_k(x, jnp.asarray(k)).values.shape for k in (2, 3)] == [(2,), (3,)]
    assert [len(jp.pack(x[None], jnp.asarray([n])).tokens) for n in (2, 3)] == [2, 3]
    with pytest.raises(ValueError, match=r"the lengths in valid must lie in 0\.\.4"):
        jp.pack(x[None], jnp.asarray([5]))


def test_values_on_the_host_are_checked_beside_arrays_on_the_device():
    x = ones(1, 4)
    with pytest.raises(ValueError, match=r"k must lie in 1\.\.4"):
        jp.kthvalue(x, 5)
    with pytest.raises(ValueError, match="num_keep must lie in"):
        jp.prune_tokens(x, x, 2, num_keep=2**31)
    for lengths in ([5], (5,), np.array([5])):
        with pytest.raises(ValueError, match="the lengths in valid must lie"):
            jp.pack(x, lengths, size=4)
