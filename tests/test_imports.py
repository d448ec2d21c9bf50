"""Imports point down the table in docs/architecture.md."""

import ast
import graphlib
import pathlib
import re

import pytest

import jax_prune

pytestmark = pytest.mark.cpu_only

PACKAGE = pathlib.Path(jax_prune.__file__).parent
# From the bottom up. A module belongs to the first that matches, and else to the public functions.
LAYERS = {
    r"_core\b.*": 0,
    r"_ops\b.*": 1,
    r"paddle|nnx|linen|_paddle_attention|_flat_csr|_layers|_dense_attention": 3,
    r"__init__|__main__|exporting": 4,
}
EXTENSION_API = "jax.extend", "jax.interpreters", "jax.ffi"


def _imports(path):
    """Each imported name in full, whether it is a module or something in one."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): set(_imports(path))
    for path in PACKAGE.rglob("*.py")
}
OWN_IMPORTS = {
    module: {other for other in IMPORTS if f"jax_prune.{other}" in names}
    for module, names in IMPORTS.items()
}


def _layer(module):
    return next((n for pattern, n in LAYERS.items() if re.fullmatch(pattern, module)), 2)


def test_imports_point_down_and_form_no_cycle():
    pairs = [(module, other) for module, others in OWN_IMPORTS.items() for other in others]
    assert ("paddle", "selection") in pairs
    assert not [(module, other) for module, other in pairs if _layer(other) > _layer(module)]
    graphlib.TopologicalSorter(OWN_IMPORTS).prepare()


def test_only_the_core_extends_jax_and_nothing_uses_its_private_modules():
    def users(*prefixes):
        return {m for m, names in IMPORTS.items() if any(n.startswith(prefixes) for n in names)}

    assert {_layer(module) for module in users(*EXTENSION_API)} == {0}
    assert not users("jax._src")
