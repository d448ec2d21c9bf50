"""Loads the native modules and registers their kernels with XLA."""

import dataclasses
import functools
import importlib
import warnings
from types import ModuleType

import jax

# JAX's name for each platform that has kernels, and XLA's.
_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}


def target_name(operation: str) -> str:
    return f"jax_prune_{operation}"


@dataclasses.dataclass(frozen=True)
class Library:
    """One platform's native module, or the reason why it cannot be used."""

    module: ModuleType | None = None
    operations: frozenset[str] = frozenset()
    problem: str | None = None


def _load(platform: str) -> Library:
    # The modules lie outside the package, so that a checkout cannot shadow them.
    try:
        module = importlib.import_module(f"_jax_prune_{platform}")
    except ImportError as error:
        return Library(problem=f"{type(error).__name__}: {error}")
    handlers = module.handlers()
    for operation, handler in handlers.items():
        target = target_name(operation)
        jax.ffi.register_ffi_target(target, handler, platform=_XLA_PLATFORMS[platform])
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return Library(module, frozenset(handlers))


LOADED = {platform: _load(platform) for platform in _XLA_PLATFORMS}


@functools.cache
def library(platform: str) -> Library:
    """The kernels for `platform`. The driver is asked here, because an import must not start it."""
    loaded = LOADED.get(platform, Library(problem=f"jax_prune has no kernels for {platform}"))
    if platform == "cuda" and loaded.module and (problem := loaded.module.device_problem()):
        return Library(problem=problem)
    return loaded


@functools.cache
def warn_once_if_unusable(platform: str) -> None:
    if platform in LOADED and (problem := library(platform).problem):
        warnings.warn(
            f"jax_prune cannot use its {platform} kernels and takes the slower XLA form: {problem}",
            RuntimeWarning,
            stacklevel=2,
        )
