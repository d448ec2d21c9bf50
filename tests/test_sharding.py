"""Four host devices stand in for four accelerators."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCSR
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_prune as jp
from jax_prune import paddle
from jax_prune._core import sharding
from tests.subjects import (
    BATCH,
    BOTH,
    EXACT,
    ONLY_OTHER,
    SEQ,
    SUBJECTS,
    Subject,
    floats,
    integers,
    mask,
    patterns,
    pointers,
)
from tests.support import available, normal
from tests.transforms import assert_matches, every_subject, expected, for_all_pairs, with_gradient

pytestmark = pytest.mark.cpu_only

MODES = ("auto", "explicit", "shard_map")
ATTENTION = available(["sparse_attention"], "cpu")


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def mesh_of(mode, shape=(2, 2)):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    return jax.make_mesh(shape, ("a", "b"), (kind,) * 2, devices=jax.devices("cpu"))


def run(function, mesh, arguments, specs):
    """The compiled program's text, and its results. `specs` may be a prefix of `arguments`."""
    arguments = jax.device_put(arguments, jax.tree.map(lambda s: NamedSharding(mesh, s), specs))
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*arguments).compile()
        return compiled.as_text(), compiled(*arguments)


def run_in_place(
    function, mode, arguments, specs, out_spec, *, shape=(2, 2), manual=(), may_move=()
):
    """`with_gradient(function)`. Checks that nothing but sums travels between the devices."""
    mesh = mesh_of(mode, shape)
    if mode == "shard_map":
        axes = set(manual or mesh.axis_names)
        own = lambda spec: P(*(axis if axis in axes else None for axis in spec))
        in_specs, out_specs = jax.tree.map(own, (specs, out_spec))
        function = jax.shard_map(
            function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=axes
        )
    text, found = run(with_gradient(function), mesh, arguments, specs)
    moved = re.findall(r"= \(?(\w+\[.*?\]).* (?:all-gather|all-to-all|collective-permute)\(", text)
    assert set(moved) <= set(may_move), mode
    largest = max(jax.tree.leaves(found[0]), key=np.size)
    assert not largest.sharding.is_fully_replicated, mode
    return found


def _vmap_over_sharded_axes(subject, implementation, mode):
    """`shard_map` leaves one of the two axes to the partitioner."""
    function = for_all_pairs(subject.bound(implementation))
    specs = (P("a"), P("b")), P("a", "b")
    found = run_in_place(function, mode, subject.batches, *specs, manual="b")
    assert_matches(found, expected(subject, implementation))


def _direct_call_on_a_sharded_batch(subject, implementation, mode):
    for axes in subject.direct:
        specs = tuple(P() if axis is None else P("a") for axis in axes)
        function = subject.bound(implementation)
        found = run_in_place(function, mode, subject.arguments(axes), specs, P("a"))
        assert_matches(found, expected(subject, implementation, axes))


def _random_specs(rng, arguments):
    """Each array is split along up to two axes, whatever the others do."""

    def spec(leaf):
        even = [axis for axis, size in enumerate(leaf.shape) if size % 2 == 0]
        names = dict(zip(rng.permutation(even), "ab"[: rng.integers(3)], strict=False))
        return P(*map(names.get, range(leaf.ndim)))

    return jax.tree.map(spec, arguments)


def _any_other_sharding(subject, implementation, mode):
    """The last two axes that can be split are split."""

    def spec(leaf):
        even = [axis for axis, size in enumerate(leaf.shape) if size % 2 == 0]
        return P(*map(dict(zip(even[::-1], "ab", strict=False)).get, range(leaf.ndim)))

    axes = subject.direct[0] if subject.direct else (None, None)
    arguments, function = subject.arguments(axes), with_gradient(subject.bound(implementation))
    found = run(function, mesh_of(mode), arguments, jax.tree.map(spec, arguments))[1]
    assert_matches(found, expected(subject, implementation, axes))


@every_subject("cpu")
def test_sharding_changes_no_result(subject, implementation):
    """One test, so that one worker computes what is expected."""
    for mode in MODES:
        _vmap_over_sharded_axes(subject, implementation, mode)
        _direct_call_on_a_sharded_batch(subject, implementation, mode)
    for mode in ("auto", "explicit"):
        _any_other_sharding(subject, implementation, mode)


def _variants():
    """Options that reshape or combine their arrays in other ways than the subjects do."""
    x, valid, scalars = floats(SEQ, 4), mask(SEQ, 4), integers(1, 4, 4)
    csr = pointers(1), integers(0, SEQ, 2 * SEQ)

    def attend_by_bcsr(x, csr, _):
        matrices = BCSR((csr[1], csr[1], csr[0]), shape=(BATCH, SEQ, SEQ))
        return paddle.sparse_attention(x, x, x, matrices, return_softmax=True)

    def prune(x, other, _):
        scores, keep, valid = other
        return jp.prune_tokens(x, scores, 4, axis=-2, keep=keep, mask=valid)

    def merge(x, other, _):
        return jp.merge_tokens(x, other[0], 4, sizes=other[1])

    def score(x, other, _):
        options = {"query_mask": other[0], "query_offset": other[1], "per_head": True}
        return jp.token_scores_from_qk(*x, is_causal=True, **options)

    def attend(x, other, _):
        return jp.sparse_attention(x[0], x[1], x[1], other[0], mask=other[1])

    def weigh(x, other, _):
        pattern, valid, scale = other
        return jp.sparse_attention_weights(x, x, pattern, query_mask=valid, scale=scale[0])

    variants = {
        "flattened": (lambda x, w, _: jp.kthvalue(x, 2, None, where=w, keepdims=True), x, valid),
        "flattened_mask": (lambda x, w, _: jp.top_k_mask(x, 2, None, where=w), x, valid),
        "mask_of_columns": (
            lambda x, o, _: jp.top_k_mask(x, o[0], 1, where=o[1]),
            x,
            (scalars, valid),
        ),
        "traced_quantiles": (
            lambda x, o, _: jp.quantile(x, o[0], 1, where=o[1]),
            x,
            (floats(), valid),
        ),
        "many_ranks": (
            lambda x, k, _: jp.kthvalue(x, k).values,
            lambda rng: normal(rng, (40,)),
            integers(1, 40),
        ),
        "traced_scale": (weigh, floats(SEQ, 2, 4), (patterns(slice(1)), mask(SEQ), floats())),
        "integer_scores": (prune, x, (integers(0, 9, SEQ, 4), valid, valid)),
        "sizes": (merge, x, (x, floats(SEQ))),
        "one_key_head": (score, (floats(2, 4, 4), floats(SEQ, 1, 4)), (mask(2), integers(0, 4))),
        "odd_key_heads": (score, (floats(2, 6, 4), floats(SEQ, 3, 4)), (mask(2), integers(0, 4))),
        "odd_groups": (
            attend,
            (floats(SEQ, 6, 4), floats(SEQ, 3, 4)),
            (patterns(slice(1)), mask(6, SEQ, SEQ)),
        ),
        "joined_leading_axes": (lambda _, p, __: p.reshape(-1), x, patterns(slice(2))),
        "concrete_union": (lambda _, p, __: jp.SparsePattern.window(SEQ, 1, 1) | p, x, patterns(0)),
        "bcsr": (
            lambda _, csr, __: jp.SparsePattern.from_sparse(
                BCSR((csr[1], csr[1], csr[0]), shape=(BATCH, SEQ, SEQ))
            ),
            x,
            csr,
        ),
        "paddle_longer_lengths": (
            lambda x, n, _: paddle.rebuild_padding(x, np.zeros(3, int), n[0], n[0], n[0], None, 2),
            x,
            (integers(0, 2),),
        ),
        "paddle_odd_ranks": (
            lambda x, w, _: paddle.rank_attention(x[0], np.zeros((BATCH, 7), int), w[0]),
            (floats(2),),
            (lambda rng: normal(rng, (18, 4)),),
        ),
        "paddle_bcsr": (
            lambda x, csr, _: attend_by_bcsr(x[0], csr, _),
            (lambda rng: normal(rng, (4, 2, SEQ, 4)),),
            csr,
        ),
    }
    return {name: Subject(*parts, direct=(BOTH,)) for name, parts in variants.items()}


EVERY_USE = SUBJECTS | _variants()


@pytest.mark.parametrize("name", EVERY_USE)
def test_an_explicit_mesh_accepts_any_sharding(rng, name):
    """It refuses while tracing, so many cases cost little."""
    subject, mesh = EVERY_USE[name], mesh_of("explicit")
    arguments = subject.arguments(subject.direct[0] if subject.direct else (None, None))
    describe = lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, s))
    for implementation in (None, "xla") * 12:
        shapes = jax.tree.map(describe, arguments, _random_specs(rng, arguments))
        with jax.set_mesh(mesh):
            jax.jit(with_gradient(subject.bound(implementation))).trace(*shapes)


@pytest.mark.parametrize(
    ("old", "spec", "new", "kept"),
    [
        ((2, 3, 4, 5), P("b"), (1, 1, 24, 5), P(None, None, "b", None)),
        ((1, 24, 5), P(None, "b"), (2, 3, 4, 5), P("b", None, None, None)),
        ((6, 4), P("b"), (4, 6), P("b", None)),
        ((6, 4), P(None, "b"), (3, 2, 1, 4), P(None, None, None, "b")),
        ((6, 4), P("b"), (3, 8), P(None, None)),
        ((6, 4), P(None, "b"), (24,), P(None)),
        ((1, 1), P(), (), P()),
    ],
)
def test_a_reshape_keeps_what_sharding_it_can_under_a_sharded_vmap(rng, old, spec, new, kept):
    x = normal(rng, (2, *old))
    reshape = jax.vmap(lambda x: sharding.reshape(x, new))
    found = run(reshape, mesh_of("explicit"), (x,), (P("a", *spec),))[1]
    np.testing.assert_array_equal(found, x.reshape(2, *new), strict=True)
    assert jax.typeof(found).sharding.spec == P("a", *kept)


def _attend(implementation, x, other):
    return jp.sparse_attention(*x, other[0], key_mask=other[1], implementation=implementation)


def _weigh_and_prune(x, other):
    """Scores for each head, from weights and from queries and keys, choose a cache's tokens."""
    (query, key, value), (pattern, key_mask) = x, other
    weights = jp.sparse_attention_weights(query, key, pattern, key_mask=key_mask)
    votes = jp.token_scores(weights.reshape(*weights.shape[:2], SEQ, SEQ), per_head=True)
    scores = jp.token_scores_from_qk(query, key, key_mask=key_mask, per_head=True)
    return jp.prune_tokens(value, scores, 4, axis=-2).tokens, votes, scores


def _inputs_with_heads(rng, key_heads, leading=()):
    x = tuple(normal(rng, (2, SEQ, heads, 8)) for heads in (BATCH, key_heads, key_heads))
    first = lambda leaf: leaf[: math.prod(leading)].reshape(leading + leaf.shape[1:])
    return x, (jax.tree.map(first, patterns(0)(rng)), rng.random((2, SEQ)) < 0.8)


@pytest.mark.parametrize(
    ("function", "leading", "pattern_spec"),
    [
        pytest.param(functools.partial(_attend, ATTENTION[-1]), (), P(), id="shared"),
        pytest.param(functools.partial(_attend, ATTENTION[-1]), (1, 8), P(None, "b"), id="by_head"),
        pytest.param(functools.partial(_attend, "xla"), (2, 1), P("a"), id="by_example"),
        pytest.param(_weigh_and_prune, (), P(), id="scores"),
    ],
)
def test_batch_and_heads_stay_sharded(rng, function, leading, pattern_spec):
    arguments = _inputs_with_heads(rng, 4, leading)
    wanted = jax.jit(with_gradient(function))(*arguments)
    specs = P("a", None, "b"), (pattern_spec, P("a"))
    for mode in MODES:
        assert_matches(run_in_place(function, mode, arguments, specs, specs[0]), wanted)


@pytest.mark.parametrize("key_heads", [1, 2])
def test_query_heads_stay_sharded_over_more_devices_than_there_are_key_heads(rng, key_heads):
    def function(x, other):
        scores = jp.token_scores_from_qk(*x[:2], per_head=True)
        by_head = np.arange(1, key_heads + 1, dtype=np.float32)
        return _attend(ATTENTION[-1], x, other), (scores * by_head[None, None]).sum(-1)

    arguments, heads = _inputs_with_heads(rng, key_heads), P(None, None, "b")
    wanted = jax.jit(with_gradient(function))(*arguments)
    for mode in ("auto", "explicit"):
        specs = (heads, P(), P()), P()
        # Devices hold parts of the gradients for keys and values, which each needs whole.
        options = {"shape": (1, 4), "may_move": [f"f32[2,{SEQ},2,8]", f"f32[2,4,{SEQ},8]"]}
        assert_matches(run_in_place(function, mode, arguments, specs, heads, **options), wanted)


def test_a_constant_pattern_is_planned_under_one_mesh_after_another(rng):
    attend = lambda x, _: jp.sparse_attention(x, x, x, jp.SparsePattern.window(SEQ, 1, 1))
    x = normal(rng, (BATCH, SEQ, 2, 8))
    wanted = jax.jit(with_gradient(attend))(x, None)
    specs = P("a"), None
    by_shard = jax.shard_map(attend, in_specs=specs, out_specs=P("a"))
    for mode, function in (("auto", attend), ("explicit", by_shard)):
        assert_matches(run_in_place(function, mode, (x, None), specs, P("a")), wanted)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_scores_are_summed_over_sharded_heads(rng, mode):
    def function(x, _):
        weights, query, key = x
        return jp.token_scores(weights), jp.token_scores_from_qk(query, key, **EXACT)

    x = normal(rng, (2, 4, SEQ, SEQ)), normal(rng, (2, SEQ, 4, 8)), normal(rng, (2, SEQ, 2, 8))
    specs = (P("a", "b"), P("a", None, "b"), P("a", None, "b")), None
    found = run_in_place(function, mode, (x, None), specs, P("a"))
    assert_matches(found, jax.jit(with_gradient(function))(x, None))


@pytest.mark.parametrize(
    ("batch", "axes"), [(3, ("a", "b")), (5, "a"), (6, "a"), (6, ("a", "b")), (12, ("a", "b"))]
)
def test_a_shared_gradient_sums_any_batch(rng, batch, axes):
    """The partitioner pads a batch that the devices do not divide. Padding must not count."""
    subject = SUBJECTS["sparse_attention-query"]
    x, query = subject.arguments(ONLY_OTHER)[0], normal(rng, (batch, 4, 2, 4))
    attend = subject.bound(ATTENTION[-1])
    spread = lambda x, query: attend(x, jnp.cos(jax.lax.with_sharding_constraint(query, P(axes))))
    found = run(with_gradient(spread), mesh_of("auto"), (x, query), P())[1]
    assert_matches(found, jax.jit(with_gradient(attend))(x, np.cos(query)))


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_the_gradient_of_a_long_row_sums_sharded_ranks(rng, mode):
    x, k, mesh = rng.permutation(100).astype(np.float32), rng.integers(1, 4, 8), mesh_of(mode)
    select = jax.vmap(lambda x, k: jp.kthvalue(x, k).values, (None, 0))
    if mode == "shard_map":
        select = jax.shard_map(select, mesh=mesh, in_specs=(P(), P("a")), out_specs=P("a"))
    found = run(jax.grad(lambda x, k: select(x, k).sum()), mesh, (x, k), (P(), P("a")))[1]
    np.testing.assert_array_equal(found, (x[:, None] == k - 1).sum(1))
