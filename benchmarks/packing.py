"""Workloads for packed batches."""

import dataclasses
import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jax_prune
from benchmarks import packing_peers as plain
from benchmarks.case import (
    Case,
    Function,
    Workload,
    describe_array,
    jax_peer,
    joined,
    mapped,
    random_array,
)
from benchmarks.machine import floor_us

_DRAFT_TOKENS = 4
_SHARE_IN_PREFILL = 0.1
_LONGEST_PROMPT = 500
_NORM_TOLERANCE = 2.0**-6


@dataclasses.dataclass(frozen=True)
class RebuildPadding(Workload):
    """A serving step: a few slots read a prompt of 100 to 500 tokens, and the rest decode."""

    slots: int
    width: int
    speculative: bool = False
    dtype: DTypeLike = jnp.bfloat16
    variant: Literal["", "gradient", "through paddle", "then a norm"] = ""

    @property
    def label(self) -> str:
        mode = f"speculative, {_DRAFT_TOKENS} tokens" if self.speculative else "plain"
        return joined(mode, describe_array((self.slots, self.width), self.dtype), self.variant)

    @property
    def size(self) -> int:
        return self.slots * (_DRAFT_TOKENS if self.speculative else 1)

    def build(self) -> Case:
        rng = np.random.default_rng(0)
        in_prefill = rng.random(self.slots) < _SHARE_IN_PREFILL
        prompts = rng.integers(100, _LONGEST_PROMPT, self.slots, np.int32)
        lengths = np.where(in_prefill, prompts, _DRAFT_TOKENS)
        x = random_array((int(lengths.sum()), self.width), self.dtype)
        tables = [lengths, prompts * in_prefill, prompts * ~in_prefill]
        rows = 2 * self.size
        ours = self.ours
        peer = functools.partial(plain.verified_rows, size=self.size)
        peer = peer if self.speculative else plain.first_rows
        if self.variant == "through paddle":
            tables += self.paddle_offsets(lengths, in_prefill)
            ours = _paddle_rebuild
            peer = functools.partial(plain.rows_by_offsets, max_length=_LONGEST_PROMPT)
        if self.variant == "gradient":
            ours, peer, rows = _gradient(ours, x), _gradient(peer, x), self.size + len(x)
            x = random_array((self.size, self.width), self.dtype)
        if self.variant == "then a norm":
            ours, peer = _then_norm(ours), _then_norm(peer)
        inputs = [x, *(jnp.asarray(table, np.int32) for table in tables)]
        moved = rows * self.width * x.dtype.itemsize
        name = "XLA's derivative" if self.variant == "gradient" else "XLA gather"
        tolerance = _NORM_TOLERANCE * (self.variant == "then a norm")
        return Case(inputs, ours, [jax_peer(name, peer, *inputs)], floor_us(moved), tolerance)

    def ours(
        self, tokens: Array, lengths: Array, encoder: Array, decoder: Array, implementation: Any
    ) -> Array:
        return jax_prune.rebuild_padding(
            tokens,
            lengths,
            encoder_lengths=encoder,
            decoder_lengths=decoder,
            speculative=self.speculative,
            size=self.size,
            implementation=implementation,
        ).tokens

    def paddle_offsets(self, lengths: np.ndarray, in_prefill: np.ndarray) -> list[np.ndarray]:
        def padding_before(counts: np.ndarray) -> np.ndarray:
            return np.arange(self.slots) * _LONGEST_PROMPT - (counts.cumsum() - counts)

        rows = np.where(in_prefill, 1, lengths)
        by_row = np.pad(
            padding_before(rows).repeat(rows), (0, self.slots * _DRAFT_TOKENS - rows.sum())
        )
        return [padding_before(lengths), by_row][: 1 + self.speculative]


@dataclasses.dataclass(frozen=True)
class Packing(Workload):
    """`shape` is the padded one. The lengths are uniform, and scaled so that `tokens` are valid.

    The mask pads on the left. `vmap` is the size of one more axis, if any.
    """

    function: Literal["pack", "unpack", "last_tokens"]
    shape: tuple[int, ...]
    tokens: int
    dtype: DTypeLike = jnp.bfloat16
    mask: bool = False
    gradient: bool = False
    vmap: int = 0
    then: Literal["", "a norm", "a projection", "a layer"] = ""

    @property
    def label(self) -> str:
        return joined(
            f"{self.function}, {describe_array(self.shape, self.dtype)}",
            "mask" * self.mask,
            "gradient" * self.gradient,
            f"vmap of {self.vmap}" * (self.vmap > 0),
            f"then {self.then}" * bool(self.then),
        )

    def build(self) -> Case:
        batch, seq, *row = self.shape
        lengths = _random_lengths(batch, seq, self.tokens)
        valid = np.arange(seq)[::-1] < lengths[:, None] if self.mask else lengths
        padded, packed = self.shape, (self.tokens, *row)
        source, result = {
            "pack": (padded, packed),
            "unpack": (packed, padded),
            "last_tokens": (packed, (batch, *row)),
        }[self.function]
        copied = min(self.tokens, math.prod(result) // math.prod(row))

        ours, peers = self.ours, self.peers(self.function)
        if self.gradient:
            like = jax.ShapeDtypeStruct(source, self.dtype)
            derivative = {"XLA's derivative": _gradient(next(iter(peers.values())), like)}
            inverse = {"pack": "unpack", "unpack": "pack"}.get(self.function)
            ours, peers = _gradient(ours, like), derivative | self.peers(inverse)
            source, result = result, source
        if self.then:
            follow = _FOLLOWERS[self.then]
            ours, peers = follow(ours), {name: follow(f) for name, f in peers.items()}
        if self.vmap:
            source, valid = (self.vmap, *source), np.stack([valid] * self.vmap)
            ours, peers = mapped(ours), {name: mapped(f) for name, f in peers.items()}

        inputs = [random_array(source, self.dtype), jnp.asarray(valid)]
        elements = max(self.vmap, 1) * (copied * math.prod(row) + math.prod(result))
        moved = elements * jnp.dtype(self.dtype).itemsize + valid.nbytes
        peers = [jax_peer(name, f, *inputs) for name, f in peers.items()]
        return Case(inputs, ours, peers, floor_us(moved), _NORM_TOLERANCE * bool(self.then))

    def ours(self, x: Array, valid: Array, implementation: Any) -> Array:
        if self.function == "pack":
            return jax_prune.pack(x, valid, size=self.tokens, implementation=implementation).tokens
        if self.function == "unpack":
            return jax_prune.unpack(x, valid, self.shape[1], implementation=implementation)
        return jax_prune.last_tokens(x, valid, implementation=implementation)

    def peers(self, function: str | None) -> dict[str, Function]:
        if function == "pack":
            forms = {"XLA gather": plain.pack_by_gather, "XLA scatter": plain.pack_by_scatter}
            forms |= {} if self.mask else {"XLA search and gather": plain.pack_by_search}
            return {name: functools.partial(f, size=self.tokens) for name, f in forms.items()}
        if function == "unpack":
            return {"XLA gather": functools.partial(plain.unpack, seq=self.shape[1])}
        return {"XLA gather": plain.last_tokens} if function else {}


def _random_lengths(batch: int, seq: int, tokens: int) -> np.ndarray:
    weights = np.random.default_rng(0).random(batch)
    lengths = np.zeros(batch, np.int32)
    while missing := tokens - lengths.sum():
        room = weights * (lengths < seq)
        shares = np.diff(np.round(missing * room.cumsum() / room.sum()), prepend=0)
        lengths = np.minimum(lengths + shares, seq).astype(np.int32)
    return lengths


def _paddle_rebuild(
    tokens: Array,
    lengths: Array,
    encoder: Array,
    decoder: Array,
    by_slot: Array,
    by_row: Array | None = None,
    *,
    implementation: Any,
) -> Array:
    step = by_slot, lengths, decoder, encoder, by_row, _LONGEST_PROMPT
    return jax_prune.paddle.rebuild_padding(tokens, *step, implementation=implementation)


def _gradient(function: Function, like: Any) -> Function:
    """Takes a cotangent in place of the first argument, which is shaped as `like`."""
    shape, dtype = like.shape, like.dtype

    def backward(cotangent: Array, *tables: Array, **options: Any) -> Array:
        pull = jax.vjp(lambda x: function(x, *tables, **options), jnp.zeros(shape, dtype))[1]
        return pull(cotangent)[0]

    return backward


def _then_norm(function: Function) -> Function:
    """XLA can fuse a norm with its own gather, but not with a kernel."""
    return lambda *inputs, **options: _normalised(function(*inputs, **options))


def _then_projection(function: Function) -> Function:
    return lambda x, *tables, **options: function(x, *tables, **options) @ _weights_in(x)


def _then_layer(function: Function) -> Function:
    """A norm, a projection and a residual sum."""

    def layer(x: Array, *tables: Array, **options: Any) -> Array:
        rows = function(x, *tables, **options)
        return rows + _normalised(rows) @ _weights_in(x)

    return layer


_FOLLOWERS = {"a norm": _then_norm, "a projection": _then_projection, "a layer": _then_layer}


def _weights_in(x: Array) -> Array:
    """Some of the input's rows serve as a square matrix."""
    return x.reshape(-1, x.shape[-1])[: x.shape[-1]]


def _normalised(rows: Array) -> Array:
    return jax.nn.standardize(rows.astype(np.float32)).astype(rows.dtype)
