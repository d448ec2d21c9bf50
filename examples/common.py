"""What several examples share. The packages that load a model are imported only on use."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax import Array
from jax.typing import DTypeLike


def timed(call: Callable[[], Any], repeats: int = 5) -> tuple[Any, float]:
    """The call's result on the host, and its median time in milliseconds once it is compiled."""
    result = jax.device_get(call())
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready(call())
        seconds.append(time.perf_counter() - start)
    return result, statistics.median(seconds) * 1000


def add_model_argument(parser: argparse.ArgumentParser, default: str, files: Sequence[str]) -> None:
    help_text = f"a name on the Hugging Face Hub, or a folder with {', '.join(files)}"
    parser.add_argument("--model", default=default, help=help_text)


def model_folder(name_or_folder: str, files: Sequence[str]) -> Path:
    if Path(name_or_folder).is_dir():
        return Path(name_or_folder)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name_or_folder, allow_patterns=list(files)))


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def load_tensors(folder: Path, dtype: DTypeLike) -> dict[str, Array]:
    from safetensors.flax import load_file

    return {name: x.astype(dtype) for name, x in load_file(folder / "model.safetensors").items()}


def make_tokenizer(settings: dict[str, Any]) -> Any:
    """From the contents of `tokenizer.json`."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(json.dumps(settings))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
