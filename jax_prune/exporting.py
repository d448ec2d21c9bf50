"""What `jax.export` must be told about our kernels and pytrees."""

import json

import jax

from jax_prune import paddle
from jax_prune._core import native
from jax_prune.merging import Merged
from jax_prune.packing import Packed
from jax_prune.patterns import SparsePattern
from jax_prune.rebuilding import Rebuilt
from jax_prune.selection import Selected
from jax_prune.tokens import Pruned


def disabled_export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts our kernels, and no others.

    JAX refuses custom calls that it does not keep compatible itself. Run the exported program in a
    process that has imported the same release of `jax_prune`.
    """
    operations = {name for library in native.LOADED.values() for name in library.operations}
    targets = map(native.target_name, sorted(operations))
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]


def _register_pytrees() -> None:
    """Lets `Exported.serialize` write functions that take or return our types."""
    results = Merged, Packed, Pruned, Rebuilt, Selected
    for result in (*results, paddle.Attended, paddle.Ranked, paddle.Slimmed):
        name = f"jax_prune.{result.__name__}"
        jax.export.register_namedtuple_serialization(result, serialized_name=name)
    jax.export.register_pytree_node_serialization(
        SparsePattern,
        serialized_name="jax_prune.SparsePattern",
        serialize_auxdata=lambda fields: json.dumps(fields).encode(),
        deserialize_auxdata=lambda data: tuple(map(tuple, json.loads(data))),
    )


_register_pytrees()
