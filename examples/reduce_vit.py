"""Classifies photographs with ViT-B/16, and compares ways to reduce its tokens.

Needs huggingface_hub, safetensors, pillow and, for its photographs, scikit-image; none of them with
--random-weights.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import common
import jax
import jax.numpy as jnp
import numpy as np
import vit
from jax import Array

import jax_prune

_FILES = ["config.json", "model.safetensors"]
# These ship with scikit-image, whose documentation credits each.
_PHOTOGRAPHS = [
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "rocket.jpg",
    "motorcycle_left.png",
    "camera.png",
    "coins.png",
    "clock_motion.png",
]
_RANDOM_MODELS = {"tiny": vit.TINY, "base": vit.Config()}
_PICTURE_ROWS = 8


def positions_of(block: vit.Block) -> Array:
    """Where each token stood in the input; the class token is 0."""
    return jnp.indices(block.x.shape[:2])[1] if block.state is None else block.state


def pruning(score: Callable[[vit.Block], Array], grid: int | None = None) -> vit.Reduce:
    """With the side of the `grid` of patches, one patch of every 2 x 2 is forced to stay."""

    def prune(block: vit.Block, k: int) -> vit.Reduced:
        positions, forced = positions_of(block), None
        if grid:
            row, column = jnp.divmod(positions - 1, grid)
            forced = (row % 2 == 0) & (column % 2 == 0)
        pruned = jax_prune.prune_tokens((block.x, positions), score(block), k, keep=forced)
        return vit.Reduced(*pruned.tokens)

    return prune


def by_all_queries(block: vit.Block) -> Array:
    return jax_prune.token_scores_from_qk(block.query, block.key)


def by_class_token(block: vit.Block) -> Array:
    return jax_prune.token_scores_from_qk(block.query[:, :1], block.key)


def at_random(block: vit.Block) -> Array:
    return jax.random.uniform(jax.random.key(block.number), block.x.shape[:2])


def merge(block: vit.Block, k: int) -> vit.Reduced:
    merged = jax_prune.merge_tokens(block.x, block.key.mean(2), k, sizes=block.sizes)
    return vit.Reduced(merged.tokens, merged._replace(tokens=None), merged.sizes)


def merge_without_bias(block: vit.Block, k: int) -> vit.Reduced:
    """Sizes weigh the means, but attention does not learn of them."""
    sizes = None if block.state is None else block.state.sizes
    return merge(block._replace(sizes=sizes), k)._replace(sizes=None)


def methods(config: vit.Config) -> dict[str, vit.Reduce | None]:
    return {
        "full model": None,
        "attention": pruning(by_all_queries),
        "class token's attention": pruning(by_class_token),
        "attention and a grid": pruning(by_all_queries, config.grid),
        "random": pruning(at_random),
        "merging, without bias": merge_without_bias,
        "merging": merge,
    }


def load_model(arguments: argparse.Namespace) -> tuple[vit.Config, vit.Params]:
    if arguments.random_weights:
        config = _RANDOM_MODELS[arguments.random_weights]
        return config, vit.random_params(config, arguments.dtype)
    folder = common.model_folder(arguments.model, _FILES)
    settings = common.read_json(folder / "config.json")
    config = vit.Config(*(settings[field] for field in vit.Config._fields))
    return config, common.load_tensors(folder, arguments.dtype)


def load_images(arguments: argparse.Namespace, size: int) -> np.ndarray:
    """Squares in -1..1: each photograph's centre, and then crops at random places."""
    rng, paths = np.random.default_rng(0), arguments.photographs
    if arguments.random_weights and not paths:
        return rng.uniform(-1, 1, (arguments.crops, size, size, 3)).astype(np.float32)
    from PIL import Image, ImageOps

    if not paths:
        import skimage.data

        paths = [Path(skimage.data.data_dir, name) for name in _PHOTOGRAPHS]
    photographs = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths]
    crops = []
    for number in range(arguments.crops):
        for photograph in photographs:
            side = min(photograph.size) * (rng.uniform(0.55, 0.9) if number else 1)
            left, top = (np.array(photograph.size) - side) * (rng.random(2) if number else 0.5)
            box = (left, top, left + side, top + side)
            crops.append(photograph.resize((size, size), Image.Resampling.BILINEAR, box))
    return np.stack(crops).astype(np.float32) / 127.5 - 1


def painted(image: np.ndarray, states: list, config: vit.Config) -> np.ndarray:
    """Dropped patches turn white, and merged ones take the mean colour of their group."""
    grid, size = config.grid, config.patch_size
    patches = image.reshape(grid, size, grid, size, 3).swapaxes(1, 2).reshape(-1, size, size, 3)
    patches, tokens = patches.copy(), np.arange(1, len(patches) + 1)
    if states and isinstance(states[0], jax_prune.Merged):
        groups = functools.reduce(lambda places, state: state.assignment[places], states, tokens)
        for group in np.flatnonzero(np.bincount(groups) > 1):
            patches[groups == group] = patches[groups == group].mean((0, 1, 2))
    elif states:
        patches[~np.isin(tokens, states[-1])] = 1
    return patches.reshape(grid, grid, size, size, 3).swapaxes(1, 2).reshape(image.shape)


def save_picture(path: Path, images: np.ndarray, states: list[list], config: vit.Config) -> None:
    """A row for each image, and a column for each method's states."""
    from PIL import Image

    def tile(row: int, of_method: list) -> np.ndarray:
        image = painted(images[row], jax.tree.map(lambda x: x[row], of_method), config)
        return np.pad(image, [(2, 2), (2, 2), (0, 0)], constant_values=-1)

    rows = [np.hstack([tile(row, each) for each in states]) for row in range(len(images))]
    Image.fromarray(np.rint((np.vstack(rows) + 1) * 127.5).astype(np.uint8)).save(path)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_model_argument(parser, "google/vit-base-patch16-224", _FILES)
    add = parser.add_argument
    add("photographs", nargs="*", type=Path, help="(default: eight from scikit-image)")
    add("--random-weights", choices=list(_RANDOM_MODELS), help="on noise; only times mean anything")
    add("--keep", type=float, default=0.7, help="the share of patches that a reduction passes on")
    add("--crops", type=int, default=3, help="for each photograph")
    # On a GPU, a small batch would only time the launches.
    on_cpu = jax.default_backend() == "cpu"
    add("--batch", type=int, default=8 if on_cpu else 256, help="the images repeat to fill it")
    add("--dtype", choices=["float32", "bfloat16"], default="float32" if on_cpu else "bfloat16")
    add("--picture", type=Path, help="(default: kept_patches.png, unless weights are random)")
    arguments = parser.parse_args()
    if not 0.5 <= arguments.keep <= 1 or min(arguments.batch, arguments.crops) < 1:
        parser.error("--keep must lie in [0.5, 1], and --batch and --crops must be at least 1")
    if missing := [str(path) for path in arguments.photographs if not path.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    if not arguments.random_weights:
        arguments.picture = arguments.picture or Path("kept_patches.png")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    config, params = load_model(arguments)
    images = load_images(arguments, config.image_size)
    count, batch = len(images), arguments.batch
    batches = [jnp.asarray(images[np.arange(i, i + batch) % count]) for i in range(0, count, batch)]
    device = jax.devices()[0].device_kind
    print(f"{count} images, keep rate {arguments.keep}, batch {batch}, {arguments.dtype}, {device}")
    print(f"\n{'':24}images/s  same top-1  mean KL from the full model")

    full, all_states = None, []
    for name, reduce in methods(config).items():
        options = {"config": config, "reduce": reduce, "keep": arguments.keep}
        classify = functools.partial(jax.jit(functools.partial(vit.classify, **options)), params)
        (logits, states), ms = common.timed(functools.partial(classify, batches[0]), repeats=3)
        logits = jnp.concatenate([logits, *(classify(x)[0] for x in batches[1:])])[:count]
        log_p = jax.nn.log_softmax(logits)
        full = log_p if full is None else full
        same = (log_p.argmax(1) == full.argmax(1)).sum()
        divergence = (jnp.exp(full) * (full - log_p)).sum(1).mean()
        print(f"{name:24}{batch / ms * 1000:8.1f}{f'{same}/{count}':>12}{divergence:9.3f}")
        all_states.append(states)

    if arguments.picture:
        save_picture(arguments.picture, images[: min(batch, _PICTURE_ROWS)], all_states, config)
        print(f"\n{arguments.picture} shows the patches kept, with a column for each row above.")


if __name__ == "__main__":
    main()
