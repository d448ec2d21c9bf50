"""Paddle's own test cases, and the faults of its operators that we do not share."""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCSR

from jax_prune import SparsePattern, paddle, rebuild_padding
from tests import references
from tests.support import assert_close, assert_same_bits, implementations, normal

_FILE = json.loads(pathlib.Path(__file__).with_name("paddle_cases.json").read_text())
CASES = {(case["op"], case["name"]): case for case in _FILE["upstream"] + _FILE["derived"]}


def cases(op, kind):
    """Each case of a kind, in each of its dtypes."""
    chosen = [c for c in CASES.values() if c["op"] == op and c.get("kind") == kind]
    params = [
        pytest.param(case, jnp.dtype(dtype), id=f"{case['name']}-{dtype}")
        for case in chosen
        for dtype in case.get("dtypes", ["float32"])
    ]
    return pytest.mark.parametrize(("case", "dtype"), params)


def flat_csr(dense):
    return references.csr(dense)[0].ravel(), np.nonzero(dense)[-1]


def reference_attention(query, key, value, allowed, d_out):
    moved = [x.swapaxes(1, 2) for x in (query, key, value, d_out)]
    out, weights, gradients = references.attention(*moved[:3], allowed, d_out=moved[3])
    return [x.swapaxes(1, 2) for x in (out, *gradients)], weights


@implementations("token_scores")
class TestFusedTokenPrune:
    @cases("fused_token_prune", "literal")
    def test_literal(self, case, dtype, implementation):
        attn, x, mask = (np.array(case["inputs"][n], dtype) for n in ("attn", "x", "mask"))
        new_mask = np.ones(case["inputs"]["new_mask_shape"])
        found = paddle.fused_token_prune(
            attn, x, mask, new_mask, **case["params"], implementation=implementation
        )
        assert_same_bits(found.slimmed_x, np.array(case["expected"]["slimmed_x"], dtype))
        index_dtype = np.int64 if dtype == np.float64 else np.int32
        assert_same_bits(found.cls_inds, np.array(case["expected"]["cls_inds"], index_dtype))

    @pytest.mark.parametrize("seq", [23, 24])
    @pytest.mark.parametrize("mask_dtype", [np.float32, np.float16, bool])
    @pytest.mark.parametrize("is_full", [False, True])
    def test_masks(self, rng, seq, mask_dtype, is_full, implementation):
        keeps = rng.random((2, 3, seq, seq) if is_full else (2, 1, 1, seq)) < 0.7
        mask = keeps if mask_dtype is bool else np.where(keeps, -0.0, -1e4).astype(mask_dtype)
        attn, x = rng.random((2, 3, seq, seq), np.float32), normal(rng, (2, seq, 5))
        found = paddle.fused_token_prune(
            attn, x, jnp.asarray(mask), seq, False, implementation=implementation
        )
        order = np.argsort(-(attn * keeps).sum((1, 2), np.float64), kind="stable")
        np.testing.assert_array_equal(found.cls_inds, order)
        assert_same_bits(found.slimmed_x, np.take_along_axis(x, order[..., None], 1))

    def test_an_infinite_score_does_not_displace_the_first_token(self, implementation):
        attn = np.float32([[[[0, np.inf, np.nan]] * 3]])
        found = paddle.fused_token_prune(
            attn, np.ones((1, 3, 1)), 0.0, 1, implementation=implementation
        )
        assert found.cls_inds.tolist() == [[0]]


@implementations("kthvalue")
class TestKthvalue:
    @cases("kthvalue", "literal")
    def test_literal(self, case, dtype, implementation):
        found = paddle.kthvalue(
            case["inputs"]["x"], **case["params"], implementation=implementation
        )
        assert_same_bits(found.values, np.array(case["expected"]["values"], dtype))
        assert found.indices.tolist() == case["expected"]["indices"]

    @cases("kthvalue", "random")
    def test_random(self, rng, case, dtype, implementation):
        x = rng.random(case["shapes"]["x"]).astype(dtype)
        k, axes, keepdim = case["params"].values()
        for axis in np.atleast_1d(axes).tolist():
            select = lambda x, axis=axis: tuple(
                paddle.kthvalue(x, k, axis, keepdim, implementation=implementation)
            )
            values, pull, indices = jax.vjp(select, x, has_aux=True)
            expected = np.argsort(x.astype(np.float64), axis, kind="stable").take([k - 1], axis)
            np.testing.assert_array_equal(indices, expected if keepdim else expected.squeeze(axis))
            assert_same_bits(values, np.take_along_axis(x, expected, axis).reshape(indices.shape))
            d_x = np.zeros_like(x)
            np.put_along_axis(d_x, expected, 1, axis)
            assert_same_bits(pull(jnp.ones_like(values))[0], d_x)

    @cases("kthvalue", "error")
    def test_errors(self, case, dtype, implementation):
        with pytest.raises(ValueError, match=r"(k|axis) must lie"):
            paddle.kthvalue(
                np.zeros(case["shapes"]["x"], dtype),
                **case["params"],
                implementation=implementation,
            )

    def test_ties(self, implementation):
        case = CASES["kthvalue", "ties_all_k"]
        found = [
            paddle.kthvalue(case["inputs"]["x"], k, implementation=implementation)
            for k in range(1, 7)
        ]
        assert [index for _, index in found] == case["indices_for_k_1_to_6"]


@implementations("sparse_attention")
class TestSparseAttention:
    @cases("sparse_attention", "random")
    def test_random(self, rng, case, dtype, implementation):
        batch, heads, seq, dim = case["shapes"]["qkv"]
        if jax.default_backend() == "cpu" or implementation == "xla":
            batch, heads = 2, 2  # the full size takes the portable form minutes
        *inputs, d_out = rng.random((4, batch, heads, seq, dim)).astype(dtype)
        dense = rng.random((seq, seq)) < 0.5
        masks, allowed = [], np.broadcast_to(dense, (batch, 1, seq, seq))
        if "fill" not in case or case["fill"]["masks"]:
            masks = [(rng.random((n, seq)) < 0.5).astype(dtype) for n in (batch, seq)]
            allowed = dense & (masks[0] != 0)[:, None, None] & (masks[1] != 0)
        indptr, columns = flat_csr(dense)
        csr = np.tile(indptr, batch * heads), np.tile(columns.astype(np.int32), batch * heads)
        attend = lambda *a: paddle.sparse_attention(*a, csr, *masks, implementation=implementation)
        out, pull = jax.vjp(attend, *inputs)
        last = (slice(-1, None), slice(-2, None))  # dense float64 for all heads would take as long
        expected, _ = reference_attention(*(x[last] for x in inputs), allowed[-1:], d_out[last])
        # On positive inputs the gradients are small differences of sums near dim / 4.
        bound = 16 * np.finfo(dtype).eps * dim / 4
        for actual, exact in zip((out, *pull(d_out)), expected, strict=True):
            np.testing.assert_allclose(np.asarray(actual)[last], exact, rtol=0, atol=bound)

    @cases("sparse_attention", "literal")
    def test_literal(self, case, dtype, implementation):
        given = case["inputs"]
        csr = np.ravel(given["row_ptr"]), np.ravel(given["cols"])
        out = paddle.sparse_attention(
            given["query"], given["key"], given["value"], csr, implementation=implementation
        )
        assert_close(out, np.array(case["expected"]["out"]))

    @pytest.mark.parametrize("name", ["zero_scores", "fully_masked_row"])
    def test_derived(self, name, implementation):
        case = CASES["sparse_attention", name]
        given = case["inputs"]
        key_mask = [given["kp"]] if "kp" in given else None
        out = paddle.sparse_attention(
            *([[given[n]]] for n in "qkv"),
            (given["ptr"], given["col"]),
            key_mask,
            implementation=implementation,
        )
        assert_close(out[0, 0], np.array(case["expected"]["out"]))

    def test_long_sequences_and_unequal_pair_counts(self, rng, implementation):
        dense = rng.random((1, 2, 600, 600)) < np.array([0.002, 0.03])[:, None, None]
        *inputs, d_out = normal(rng, (4, 1, 2, 600, 3))
        out = paddle.sparse_attention(*inputs, flat_csr(dense), implementation=implementation)
        assert_close(out, reference_attention(*inputs, dense, d_out)[0][0])

    def test_nan_stays_in_its_matrix_on_tensor_cores(self, rng, implementation):
        dense = rng.random((2, 2, 37, 37)) < 0.8
        *inputs, d_out = normal(rng, (4, 2, 2, 37, 16), np.float16)
        expected = reference_attention(*inputs, dense, d_out)[0][0]
        inputs[2][0, 1] = expected[0, 1] = np.nan
        out = paddle.sparse_attention(*inputs, flat_csr(dense), implementation=implementation)
        assert_close(out, expected, roundings=2)

    @pytest.mark.parametrize("form", ["flat", "traced", "bcsr", "pattern"])
    def test_softmax_is_laid_out_as_the_given_columns(self, rng, form, implementation):
        *inputs, d_out = normal(rng, (4, 2, 3, 5, 4))
        columns = np.argsort(rng.random((6, 5, 5)))[..., :3]
        if form == "pattern":
            columns.sort()
        dense = (columns[..., None] == np.arange(5)).any(2).reshape(2, 3, 5, 5)
        indptr, indices = np.tile(np.arange(0, 16, 3), (6, 1)), columns.reshape(6, 15)
        sparse_mask = (indptr.ravel(), indices.ravel())
        if form == "bcsr":
            sparse_mask = BCSR((np.ones((6, 15)), indices, indptr), shape=(6, 5, 5))
        if form == "pattern":
            sparse_mask = SparsePattern.from_csr(indptr, indices, (5, 5))
        attn_mask = rng.integers(0, 3, (5, 5))
        attend = lambda sparse_mask: paddle.sparse_attention(
            *inputs,
            sparse_mask,
            None,
            attn_mask,
            return_softmax=True,
            implementation=implementation,
        )
        out, softmax = (jax.jit(attend) if form == "traced" else attend)(sparse_mask)
        expected, weights = reference_attention(*inputs, dense & (attn_mask != 0), d_out)
        assert_close(out, expected[0])
        weights = np.take_along_axis(weights.reshape(6, 5, 5), columns, -1)
        assert_close(softmax, weights.reshape(-1 if form in ("flat", "traced") else (6, 15)))


@implementations("rebuild_by_offsets")
class TestRebuildPadding:
    @pytest.mark.parametrize("mode", ["plain", "speculative"])
    def test_every_kind_of_slot(self, rng, mode, implementation):
        case = CASES["rebuild_padding", "prefill_idle_draft_chunk_stopped"]
        given = dict(case["inputs"])
        tokens = normal(rng, (given.pop("token_num"), 3), np.float16)  # rows of 6 bytes
        sources = [None if row < 0 else row for row in case["expected"][f"source_rows_{mode}"]]
        ours = rebuild_padding(
            tokens,
            given["seq_len_this_time"],
            encoder_lengths=given["seq_lens_encoder"],
            decoder_lengths=given["seq_lens_decoder"],
            speculative=mode == "speculative",
            implementation=implementation,
        )
        assert_same_bits(ours.tokens, references.rows_at(tokens, sources))

        given["seq_lens_decoder"] = np.array([*given["seq_lens_decoder"], 7])[:, None]
        if mode == "plain":
            given["output_padding_offset"] = None
        else:  # an entry past the count
            given["output_padding_offset"], sources = (
                [*given["output_padding_offset"], 0],
                [*sources, None],
            )
        rebuild = lambda x: paddle.rebuild_padding(x, **given, implementation=implementation)
        rows, pull = jax.vjp(rebuild, tokens)
        assert_same_bits(rows, references.rows_at(tokens, sources))
        assert pull(jnp.ones_like(rows))[0][:, 0].tolist() == [t in sources for t in range(10)]

    def test_three_prompts(self, implementation):
        case = CASES["get_padding_offset", "three_prompts"]
        given = case["inputs"]
        lengths = [given[n] for n in ("seq_lens", "seq_lens_decoder", "seq_lens_encoder")]
        tokens, offsets = case["expected"]["x_remove_padding"], case["derived"]["cum_offsets"]
        rows = paddle.rebuild_padding(
            tokens, offsets, *lengths, None, 10, implementation=implementation
        )
        assert rows.tolist() == [
            ids[n - 1] for ids, n in zip(given["input_ids"], lengths[0], strict=True)
        ]


@implementations("rank_attention")
class TestRankAttention:
    @cases("rank_attention", "random")
    def test_page_views(self, rng, case, dtype, implementation):
        table = []
        for size in rng.integers(1, 5, case["params"]["page_views"]):
            ranks, first = (rng.permutation(size) + 1).tolist(), len(table)
            slots = [(u, first + ranks.index(u)) if u in ranks else (-1, -1) for u in (1, 2, 3)]
            table += [[rank, *np.ravel(slots)] if rank <= 3 else [-1] * 7 for rank in ranks]
        table, items = np.array(table), len(table)
        x, param, d_out = (rng.random(s, dtype) for s in ((items, 10), (90, 15), (items, 15)))
        attend = lambda param: paddle.rank_attention(
            x, table, param, 3, 700, implementation=implementation
        )
        found, pull = jax.vjp(attend, param)
        out, _, d_kernel = references.rank_attention(x, table, param.reshape(3, 3, 10, 15), d_out)
        assert_close(found.out, out)
        zeros = jax.tree.map(jnp.zeros_like, found)
        assert_close(pull(zeros._replace(out=d_out))[0], d_kernel.reshape(90, 15))
        padded = np.pad(table, ((0, 700 - items), (0, 0)), constant_values=-1)
        gathered = np.where(padded[:, 2::2, None] >= 0, x[padded[:, 2::2]], 0)
        assert_same_bits(found.input_help, gathered.reshape(case["shapes"]["input_help"]))
        assert_same_bits(found.ins_rank, padded[:, :1].astype(dtype))

    @cases("rank_attention", "shape_only")
    def test_any_number_of_items(self, case, dtype, implementation):
        (items,) = jax.export.symbolic_shape("items")
        x, table, param = (
            jax.ShapeDtypeStruct([items if n is None else n for n in shape], kind)
            for shape, kind in zip(case["shapes"].values(), (dtype, np.int32, dtype), strict=True)
        )
        attend = lambda *a: paddle.rank_attention(
            *a, **case["params"], implementation=implementation
        )
        assert [y.shape for y in jax.eval_shape(attend, x, table, param)] == [
            (items, 6),
            (items, 3),
            (items, 1),
        ]

    def test_gradients_go_by_rank_and_reach_x(self, implementation):
        case = CASES["rank_attention", "swapped_slots"]
        x, param, d_out = (np.float32(case["inputs"][n]) for n in ("x", "rank_param", "d_out"))
        table = case["inputs"]["rank_offset"]
        attend = lambda x, param: (
            paddle.rank_attention(x, table, param, 2, implementation=implementation).out
        )
        out, pull = jax.vjp(attend, x, param)
        found = dict(zip(("out", "d_x", "d_rank_param"), (out, *pull(d_out)), strict=True))
        assert {name: y.tolist() for name, y in found.items()} == case["expected"]


X = np.zeros((1, 2, 2, 3), np.float32)
CSR = ([0, 1, 2] * 2, [0, 1] * 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: paddle.fused_token_prune(X, X[0, :1], 0, 1), ValueError, "x must begin with"),
        (lambda: paddle.fused_token_prune(X, X, 0, np.ones((2, 2))), ValueError, "new_mask must"),
        (lambda: paddle.fused_token_prune(X, X, 0, 4), ValueError, "k of new_mask must lie"),
        (lambda: paddle.sparse_attention(X, X, X, X), TypeError, "sparse_mask must be"),
        (
            lambda: paddle.sparse_attention(X, X, X, ([0, 1, 2], [0, 1])),
            ValueError,
            "crows must hold",
        ),
        (
            lambda: paddle.sparse_attention(X, X, X, (CSR[0], [0, 1, 0])),
            ValueError,
            "cols must hold",
        ),
        (
            lambda: paddle.sparse_attention(X, X, X, (CSR[0], [0, 1, 0, 2])),
            ValueError,
            "cols must lie",
        ),
        (
            lambda: paddle.sparse_attention(X, X, X, CSR, [1, 1]),
            ValueError,
            "key_padding_mask must",
        ),
        (
            lambda: paddle.rebuild_padding(X, [0, 0], [1], [1], [0], None, 4),
            ValueError,
            "must have the shape",
        ),
        (
            lambda: paddle.rebuild_padding(X, [-1], [1], [1], [0], None, 4),
            ValueError,
            "cum_offsets gives",
        ),
        (
            lambda: paddle.rebuild_padding(X, [0], [1], [1], [0], [4], 4),
            ValueError,
            "slots that output",
        ),
        (
            lambda: paddle.rank_attention(X[0, 0], np.ones((2, 7), int), X[0, 0]),
            ValueError,
            "27 rows",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("bad", [0, 1])
def test_bad_traced_pointers_give_nan_for_probabilities(bad):
    x, columns = np.ones((1, 2, 3, 8), np.float32), np.tile(np.arange(3), (2, 1))
    pointers = np.tile(np.arange(4), (2, 1))
    pointers[bad] = 0, 2, 1, 3
    softmax = jax.jit(lambda mask: paddle.sparse_attention(x, x, x, mask, return_softmax=True)[1])
    assert np.isnan(softmax((pointers.ravel(), columns.ravel()))).all()
    expected = np.ones((2, 3))
    expected[bad] = np.nan
    found = softmax(BCSR((np.ones((2, 3)), columns, pointers), shape=(2, 3, 3)))
    np.testing.assert_array_equal(found, expected)
