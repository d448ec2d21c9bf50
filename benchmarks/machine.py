"""What this machine offers, and the speeds from which floors are reckoned."""

import gc
import importlib
import importlib.util
import os
import platform
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

torch: Any = importlib.import_module("torch") if importlib.util.find_spec("torch") else None

# An H100 80GB HBM3.
_BYTES_PER_US = 3.0e6
_HALF_PRECISION_FLOP_PER_US = 790e6
_LONE_KERNEL_US = 1.3


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def describe() -> str:
    versions = f"jax {jax.__version__}" + (f", torch {torch.__version__}" if torch else "")
    if on_gpu():
        return (
            f"{jax.devices()[0].device_kind}, {versions}. Microseconds of kernel time, with L2 "
            "flushed. Floors and targets are those of an H100."
        )
    return f"{platform.machine()} CPU, {os.cpu_count()} cores, {versions}. Milliseconds."


def floor_us(moved_bytes: float, flop: float = 0, dtype: DTypeLike = jnp.bfloat16) -> float:
    """The least time for this much traffic and arithmetic. Float32 products count as TF32."""
    flop_per_us = _HALF_PRECISION_FLOP_PER_US * 2 / jnp.dtype(dtype).itemsize
    return max(moved_bytes / _BYTES_PER_US, flop / flop_per_us, _LONE_KERNEL_US)


def release_memory() -> None:
    gc.collect()
    if torch and on_gpu():
        torch.cuda.empty_cache()
