"""Layers for `flax.nnx`. `jax_prune.linen` has the same three."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.typing import PrecisionLike
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jax_prune import _layers
from jax_prune._core.operation import Implementation
from jax_prune.patterns import SparsePattern
from jax_prune.tokens import Pruned

__all__ = ["PruningAttention", "RankAttention", "SparseAttention"]


class _MultiHead(nnx.Module):
    """The parameters of `nnx.MultiHeadAttention`, under its names."""

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        *,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        for name in ("dropout_rate", "decode", "attention_fn"):
            if options.get(name):
                raise ValueError(f"{type(self).__name__} has no {name}, got {options[name]}")
        _layers.head_dim(qkv_features or in_features, num_heads)
        # Flax builds the projections, so every option that shapes or shards them works.
        flax = nnx.MultiHeadAttention(
            num_heads, in_features, qkv_features, out_features, rngs=rngs, **options
        )
        self.query, self.key, self.value, self.out = flax.query, flax.key, flax.value, flax.out
        self.query_ln, self.key_ln = flax.query_ln, flax.key_ln
        self.precision = flax.precision
        self.implementation = implementation

    def _attention(self) -> _layers.Attention:
        query = _projection("query", self.query, self.query_ln)
        key, value = _projection("key", self.key, self.key_ln), _projection("value", self.value)
        return _layers.Attention(query, key, value, self.out, self.precision, self.implementation)


def _projection(
    name: str, linear: nnx.LinearGeneral, norm: nnx.LayerNorm | None = None
) -> _layers.Projection:
    def project(x: Array) -> Array:
        _check_features(f"the input of the {name} projection", x, *linear.in_features)
        return linear(x) if norm is None else norm(linear(x))

    return project


def _check_features(name: str, x: Array, features: int) -> None:
    if x.shape[-1] != features:
        raise ValueError(f"{name} must have {features} features, got shape {x.shape}")


class SparseAttention(_MultiHead):
    """Multi-head attention over a pattern, with the parameters of `nnx.MultiHeadAttention`.

    It is built as that is, with `dtype`, `param_dtype`, `precision`, initialisers, `num_kv_heads`
    and so on, but has no dropout and no cache. `implementation` is "native", "xla", or None for
    the faster.
    """

    def __call__(
        self,
        inputs_q: ArrayLike,
        inputs_k: ArrayLike | None = None,
        inputs_v: ArrayLike | None = None,
        *,
        pattern: SparsePattern,
        key_mask: ArrayLike | None = None,
        query_mask: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        is_causal: bool = False,
        query_offset: ArrayLike | None = None,
    ) -> Array:
        """Maps `[..., queries, in_features]` to `[..., queries, out_features]`.

        `inputs_k` defaults to `inputs_q`, and `inputs_v` to `inputs_k`. The other arguments are
        those of `sparse_attention`, but `mask` may also be Flax's 0/1 floats. Padded queries give
        zeros.
        """
        return _layers.attend_over_pattern(
            self._attention(),
            _layers.read_tokens("inputs_q", inputs_q),
            inputs_k,
            inputs_v,
            pattern,
            key_mask=key_mask,
            query_mask=query_mask,
            mask=mask,
            is_causal=is_causal,
            query_offset=query_offset,
        )


class PruningAttention(_MultiHead):
    """Self-attention that keeps the `k` tokens which receive the most of it.

    It has the parameters of `nnx.MultiHeadAttention` and the arguments of `SparseAttention`.
    `k`, `keep_first` and `keep_order` are those of `prune_tokens`.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        *,
        k: int,
        keep_first: bool = True,
        keep_order: bool = True,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(num_heads, in_features, qkv_features, out_features, rngs=rngs, **options)
        self.k, self.keep_first, self.keep_order = k, keep_first, keep_order

    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, num_keep: ArrayLike | None = None
    ) -> Pruned:
        """Returns the kept rows of `x` and of attention's output as the pair `tokens`.

        Args:
          x: `[..., seq, in_features]`.
          mask: `[..., seq]`, or Flax's `[..., 1, 1, seq]`; zero for padding, in any dtype.
          num_keep: lowers `k` for an example. It may be traced.
        """
        return _layers.attend_and_prune(
            self._attention(),
            _layers.read_tokens("x", x),
            self.k,
            mask=mask,
            num_keep=num_keep,
            keep_first=self.keep_first,
            keep_order=self.keep_order,
        )


class RankAttention(nnx.Module):
    """`rank_attention` with its `kernel [max_rank, max_rank, in_features, out_features]`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        max_rank: int,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = _layers.rank_kernel_init,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        shape = _layers.rank_kernel_shape(max_rank, in_features, out_features)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.dtype, self.precision, self.implementation = dtype, precision, implementation

    def __call__(self, x: ArrayLike, rank_offset: ArrayLike) -> Array:
        """Maps `[..., items, in_features]` to `[..., items, out_features]`. See `rank_offsets`."""
        items, kernel = _layers.read_tokens("x", x), self.kernel[...]
        _check_features("x", items, kernel.shape[-2])
        options = self.dtype, self.precision, self.implementation
        return _layers.mix_ranks(items, rank_offset, kernel, *options)
