"""Layers for `flax.linen`. `jax_prune.nnx` has the same three."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax.typing import PrecisionLike
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jax_prune import _layers
from jax_prune._core.operation import Implementation
from jax_prune.patterns import SparsePattern
from jax_prune.tokens import Pruned

__all__ = ["PruningAttention", "RankAttention", "SparseAttention"]


class _MultiHead(nn.Module):
    """The parameters of `nn.MultiHeadAttention`, under its names."""

    num_heads: int
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    qkv_features: int | None = None
    out_features: int | None = None
    precision: PrecisionLike = None
    kernel_init: Initializer = nn.linear.default_kernel_init
    out_kernel_init: Initializer | None = None
    bias_init: Initializer = nn.initializers.zeros
    out_bias_init: Initializer | None = None
    use_bias: bool = True
    normalize_qk: bool = False
    implementation: Implementation = None

    @nn.nowrap
    def _attention(self, features: int) -> _layers.Attention:
        dim = _layers.head_dim(self.qkv_features or features, self.num_heads)
        dtypes: dict[str, Any] = {"dtype": self.dtype, "param_dtype": self.param_dtype}
        dense = functools.partial(
            nn.DenseGeneral, use_bias=self.use_bias, precision=self.precision, **dtypes
        )

        def by_head(name: str, normalize: bool) -> _layers.Projection:
            project = dense(
                features=(self.num_heads, dim),
                kernel_init=self.kernel_init,
                bias_init=self.bias_init,
                name=name,
            )
            if not normalize:
                return project
            norm = nn.LayerNorm(use_bias=False, name=f"{name}_ln", **dtypes)
            return lambda x: norm(project(x))

        query, key = (by_head(name, self.normalize_qk) for name in ("query", "key"))
        value = by_head("value", normalize=False)
        out = dense(
            features=self.out_features or features,
            axis=(-2, -1),
            kernel_init=self.out_kernel_init or self.kernel_init,
            bias_init=self.out_bias_init or self.bias_init,
            name="out",
        )
        return _layers.Attention(query, key, value, out, self.precision, self.implementation)


class SparseAttention(_MultiHead):
    """Multi-head attention over a pattern, with the parameters of `nn.MultiHeadAttention`.

    Its attributes mean what they do there. `implementation` is "native", "xla", or None for the
    faster.
    """

    @nn.compact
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
        """Maps `[..., queries, features]` to `[..., queries, out_features]`.

        `inputs_k` defaults to `inputs_q`, and `inputs_v` to `inputs_k`. The other arguments are
        those of `sparse_attention`, but `mask` may also be Flax's 0/1 floats. Padded queries give
        zeros.
        """
        x = _layers.read_tokens("inputs_q", inputs_q)
        return _layers.attend_over_pattern(
            self._attention(x.shape[-1]),
            x,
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

    It has the parameters of `nn.MultiHeadAttention` and the attributes of `SparseAttention`.
    `k`, `keep_first` and `keep_order` are those of `prune_tokens`.
    """

    k: int = dataclasses.field(kw_only=True)
    keep_first: bool = True
    keep_order: bool = True

    @nn.compact
    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, num_keep: ArrayLike | None = None
    ) -> Pruned:
        """Returns the kept rows of `x` and of attention's output as the pair `tokens`.

        Args:
          x: `[..., seq, features]`.
          mask: `[..., seq]`, or Flax's `[..., 1, 1, seq]`; zero for padding, in any dtype.
          num_keep: lowers `k` for an example. It may be traced.
        """
        tokens = _layers.read_tokens("x", x)
        return _layers.attend_and_prune(
            self._attention(tokens.shape[-1]),
            tokens,
            self.k,
            mask=mask,
            num_keep=num_keep,
            keep_first=self.keep_first,
            keep_order=self.keep_order,
        )


class RankAttention(nn.Module):
    """`rank_attention` with its `kernel [max_rank, max_rank, in_features, features]`."""

    features: int
    max_rank: int
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer = _layers.rank_kernel_init
    implementation: Implementation = None

    @nn.compact
    def __call__(self, x: ArrayLike, rank_offset: ArrayLike) -> Array:
        """Maps `[..., items, in_features]` to `[..., items, features]`. See `rank_offsets`."""
        items = _layers.read_tokens("x", x)
        shape = _layers.rank_kernel_shape(self.max_rank, items.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        options = self.dtype, self.precision, self.implementation
        return _layers.mix_ranks(items, rank_offset, kernel, *options)
