"""A whole vision transformer on random weights, pruned by attention at blocks 3, 6 and 9."""

import dataclasses
import functools
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jax_prune
from benchmarks.case import Case, Workload, jax_peer, random_array
from benchmarks.qk_scores import scores_in_jax, stored_attention
from benchmarks.tokens import prune_in_jax
from examples import vit

_KEEP = 0.7
# Rounding swaps tokens whose scores nearly tie, which moves the logits a little.
_TOLERANCE = 0.1


@dataclasses.dataclass(frozen=True)
class PrunedViT(Workload):
    batch: int
    against: Literal["the unpruned model", "pruning in plain JAX"]
    voters: Literal["all queries", "the class token"] = "all queries"
    config: vit.Config = dataclasses.field(default_factory=vit.Config)
    dtype: DTypeLike = jnp.bfloat16

    @property
    def label(self) -> str:
        model = "ViT-B/16" if self.config == vit.Config() else "a small ViT"
        size = f"batch {self.batch} {jnp.dtype(self.dtype).name}"
        return f"{model}, {size}, keep {_KEEP} by {self.voters}, against {self.against}"

    def build(self) -> Case:
        size = self.config.image_size
        images = random_array((self.batch, size, size, 3), self.dtype)
        inputs = [vit.random_params(self.config, self.dtype), images]
        if self.against == "the unpruned model":
            unpruned = jax_peer("unpruned", self.logits, *inputs)
            peers = [dataclasses.replace(unpruned, same_result=False)]
        else:
            attentions = {"fused attention and XLA scores": vit.fused_attention}
            if self.voters == "all queries":
                attentions["XLA attention with scores"] = stored_attention
            in_jax = functools.partial(self.logits, reduce=self.reduce_in_jax)
            peers = [
                jax_peer(name, functools.partial(in_jax, attend_in_reducing_blocks=attend), *inputs)
                for name, attend in attentions.items()
            ]
        return Case(inputs, self.ours, peers, floor_us=0, tolerance=_TOLERANCE)

    def logits(self, params: vit.Params, images: Array, **options: Any) -> Array:
        return vit.classify(params, images, self.config, keep=_KEEP, **options)[0]

    def voting(self, block: vit.Block) -> Array:
        return block.query if self.voters == "all queries" else block.query[:, :1]

    def ours(self, params: vit.Params, images: Array, *, implementation: Any) -> Array:
        def reduce(block: vit.Block, k: int) -> vit.Reduced:
            how = {"implementation": implementation}
            scores = jax_prune.token_scores_from_qk(self.voting(block), block.key, **how)
            return vit.Reduced(jax_prune.prune_tokens(block.x, scores, k, **how).tokens)

        return self.logits(params, images, reduce=reduce)

    def reduce_in_jax(self, block: vit.Block, k: int) -> vit.Reduced:
        scores = scores_in_jax(self.voting(block), block.key)
        return vit.Reduced(prune_in_jax(block.x, scores, k)[0])
