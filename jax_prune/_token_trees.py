"""Reads pytrees of tokens."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_prune import _arguments as args
from jax_prune._core.batch import Shape


def read_tokens(
    name: str,
    tree: Any,
    shape: Shape,
    what: str,
    convert: Callable[[str, Any], args.Input] = args.array,
) -> Any:
    """An array or a pytree of arrays, each of which begins with `shape`."""

    def read_leaf(path: Any, leaf: Any) -> args.Input:
        full_name = name + jax.tree_util.keystr(path)
        leaf = convert(full_name, leaf)
        if leaf.shape[: len(shape)] != shape:
            raise ValueError(f"{full_name} must begin with {what} {shape}, got {leaf.shape}")
        return leaf

    return jax.tree.map_with_path(read_leaf, tree, is_leaf=_is_list_of_numbers)


def _is_list_of_numbers(node: Any) -> bool:
    """Such a list is an array as people type it, not a pytree of scalars."""
    return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))
