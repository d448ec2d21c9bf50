"""The fastest way to drop work from a JAX model."""

from jax_prune import paddle
from jax_prune.attention import sparse_attention, sparse_attention_weights
from jax_prune.attention_fn import make_attention_fn
from jax_prune.exporting import disabled_export_checks
from jax_prune.merging import Merged, merge_tokens
from jax_prune.packing import Packed, last_tokens, pack, unpack
from jax_prune.patterns import SparsePattern
from jax_prune.qk_scores import token_scores_from_qk
from jax_prune.quantiles import median, quantile
from jax_prune.ranking import rank_attention, rank_offsets
from jax_prune.rebuilding import Rebuilt, rebuild_padding
from jax_prune.restoring import restore_tokens
from jax_prune.selection import Selected, kthvalue, top_k, top_k_mask
from jax_prune.tokens import Pruned, prune_tokens, token_scores

__version__ = "0.7.3"

__all__ = [
    "Merged",
    "Packed",
    "Pruned",
    "Rebuilt",
    "Selected",
    "SparsePattern",
    "disabled_export_checks",
    "kthvalue",
    "last_tokens",
    "make_attention_fn",
    "median",
    "merge_tokens",
    "pack",
    "paddle",
    "prune_tokens",
    "quantile",
    "rank_attention",
    "rank_offsets",
    "rebuild_padding",
    "restore_tokens",
    "sparse_attention",
    "sparse_attention_weights",
    "token_scores",
    "token_scores_from_qk",
    "top_k",
    "top_k_mask",
    "unpack",
]
