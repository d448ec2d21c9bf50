"""Embeds a padded batch of passages with MiniLM, with and without token pruning."""

import argparse
import functools

import common
import jax
import minilm
import numpy as np
from passages import PASSAGES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    minilm.add_model_argument(parser)
    add = parser.add_argument
    add("--keep", type=float, default=0.8, help="the share of tokens that each layer passes on")
    # On a GPU, a small batch would only time the launches.
    batch = len(PASSAGES) if jax.default_backend() == "cpu" else 512
    add("--batch", type=int, default=batch, help="the passages repeat to fill it")
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    if not 0 < arguments.keep <= 1 or arguments.batch < 1:
        parser.error("--keep must lie in (0, 1], and --batch must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    model = minilm.load(arguments.model, arguments.dtype)
    texts = [PASSAGES[row % len(PASSAGES)] for row in range(arguments.batch)]
    ids, mask = model.tokenize(texts)

    embed = jax.jit(model.encoder.apply, static_argnames="keep")
    call = functools.partial(embed, model.params, ids, mask)
    (full, real), full_ms = common.timed(call)
    (pruned, kept), pruned_ms = common.timed(functools.partial(call, keep=arguments.keep))

    print("tokens  dropped  cosine  passage")
    dropped = real & ~kept
    for row, text in enumerate(texts[: len(PASSAGES)]):
        cosine = full[row] @ pruned[row]
        print(f"{real[row].sum():6}  {dropped[row].sum():7}  {cosine:6.3f}  {text[:50]}...")

    print("\nThe first passage, with dropped tokens in brackets:")
    tokens = map(model.tokenizer.id_to_token, np.asarray(ids)[0, real[0]].tolist())
    print(*(f"({t})" if gone else t for t, gone in zip(tokens, dropped[0], strict=False)))

    device = jax.devices()[0].device_kind
    print(f"\n{len(texts)} passages padded to {ids.shape[1]} tokens, {arguments.dtype}, {device}")
    print(f"dropped:  {dropped.sum()} of {real.sum()} tokens ({dropped.sum() / real.sum():.0%})")
    print(f"cosine:   {(full * pruned).sum(-1).mean():.3f} on average")
    print(f"unpruned: {full_ms:.1f} ms")
    print(f"pruned:   {pruned_ms:.1f} ms ({full_ms / pruned_ms:.2f}x)")


if __name__ == "__main__":
    main()
