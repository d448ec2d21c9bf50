"""Sparse attention inside Flax's own attention layers. Flax itself is not imported."""

from collections.abc import Callable
from typing import Any

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_prune import _arguments as args
from jax_prune import _eager as eager
from jax_prune import _flax_arguments as from_flax
from jax_prune.attention import sparse_attention
from jax_prune.patterns import SparsePattern


def make_attention_fn(pattern: SparsePattern) -> Callable[..., Array]:
    """An `attention_fn` for the `MultiHeadAttention` of linen or NNX that attends over `pattern`.

    The layer keeps its parameters. Its `mask`, `is_causal`, grouped heads, `dtype` and `precision`
    mean what they do in Flax, except that a query that sees no key gives zeros, not the mean of all
    values. Active dropout, `bias`, `input_positions`, `sow_weights` and custom einsums raise
    `ValueError`, and so does cached decoding, whose single query does not fit the pattern.

    Args:
      pattern: the pairs, as `sparse_attention` takes them. It may be traced.
    """

    # Linen drops every argument that the signature does not name, so `**kwargs` would lose `mask`.
    def attention_fn(
        query: Array,
        key: Array,
        value: Array,
        bias: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        *,
        is_causal: bool = False,
        dtype: DTypeLike | None = None,
        precision: Any = None,
        promote_dtype: Callable[..., tuple[Array, ...]] = from_flax.promote_dtype,
        force_fp32_for_softmax: bool = False,  # ours never has less
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dropout_rng: Array | None = None,
        broadcast_dropout: bool = True,
        module: Any = None,
        input_positions: ArrayLike | None = None,
        einsum_dot_general: Callable[..., Array] | None = None,
        qk_attn_weights_einsum: Callable[..., Array] | None = None,
        attn_weights_value_einsum: Callable[..., Array] | None = None,
    ) -> Array:
        if not deterministic and dropout_rate > 0:
            raise ValueError(
                f"sparse attention has no dropout, got dropout_rate={dropout_rate}; "
                "set it to 0, or pass deterministic=True"
            )
        _refuse("only a mask can be applied to the logits", bias=bias)
        _refuse("use jax_prune.sparse_attention_weights", sow_weights=module)
        _refuse(
            "encode them in query and key, in a function that wraps this one",
            input_positions=input_positions,
        )
        _refuse(
            "both products run inside one kernel",
            einsum_dot_general=einsum_dot_general,
            qk_attn_weights_einsum=qk_attn_weights_einsum,
            attn_weights_value_einsum=attn_weights_value_einsum,
        )

        query, key, value = promote_dtype((query, key, value), dtype=dtype)
        return _attend(query, key, value, pattern, mask, is_causal, precision)

    return attention_fn


@eager.jit
def _attend(
    query: Array,
    key: Array,
    value: Array,
    pattern: SparsePattern,
    mask: ArrayLike | None,
    is_causal: bool,
    precision: Any,
) -> Array:
    return sparse_attention(
        query,
        key,
        value,
        pattern,
        is_causal=is_causal,
        query_offset=0 if is_causal else None,  # NNX aligns the first query with the first key
        precision=precision,
        **_mask_options(mask, query.ndim),
    )


def _refuse(advice: str, **options: Any) -> None:
    for name, given in options.items():
        if given is not None:
            raise ValueError(f"sparse attention does not support {name}; {advice}")


def _mask_options(mask: ArrayLike | None, ndim: int) -> dict[str, Any]:
    """Flax's mask, which broadcasts against `[..., heads, queries, keys]`, as one of ours."""
    if mask is None:
        return {}
    keeps = args.with_ndim(from_flax.mask(mask), ndim)
    if from_flax.is_padding(keeps, ndim):  # which the kernels can skip by whole tiles
        return {"key_mask": keeps[..., 0, 0, :]}
    return {"mask": keeps}
