"""Four host devices stand in for four accelerators."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.subjects import every_subject, example, with_gradient
from tests.support import assert_trees_close


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("batch", "other"), (kind,) * 2, devices=jax.devices("cpu"))


@every_subject("cpu")
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_a_sharded_batch_is_never_gathered(rng, subject, implementation, axes, mode):
    function = jax.vmap(subject.bound(implementation), axes)
    batches = subject.draw(rng)
    arguments = [x if axis == 0 else example(x, 0) for x, axis in zip(batches, axes, strict=True)]
    expected = jax.jit(with_gradient(function))(*arguments)

    mesh = mesh_of(AxisType.Explicit if mode == "explicit" else AxisType.Auto)
    specs = tuple(P("batch") if axis == 0 else P() for axis in axes)
    arguments = [
        jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arguments, specs, strict=True)
    ]
    if mode == "shard_map":  # over one of the two axes, so that the partitioner runs too
        function = jax.shard_map(
            function, mesh=mesh, in_specs=specs, out_specs=P("batch"), axis_names={"batch"}
        )
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradient(function)).lower(*arguments).compile()
        found = compiled(*arguments)
    assert "all-gather" not in compiled.as_text()
    assert found[0].sharding.shard_shape(found[0].shape)[0] == 2
    assert_trees_close(found, expected)


@every_subject("cpu")
def test_any_other_sharding_gives_the_same_result(rng, subject, implementation):
    function = jax.jit(with_gradient(jax.vmap(subject.bound(implementation))))
    x, other = subject.draw(rng)
    even = next((a for a in range(x.ndim - 1, 0, -1) if x.shape[a] % 2 == 0), 0)
    sharding = NamedSharding(mesh_of(AxisType.Auto), P(*[None] * even, "other"))
    other = jax.tree.map(np.asarray, other)
    assert_trees_close(function(jax.device_put(x, sharding), other), function(x, other))
