"""The programs that `test_processes.py` starts. Each prints its report as JSON."""

import hashlib
import json
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_prune as jp
from tests.subjects import BOTH, SEQ, SUBJECTS
from tests.support import available
from tests.transforms import assert_matches, with_gradient


def cache(directory):
    """Compiles all subjects as one program, with gradients for those that have kernels here."""
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update(
        "jax_persistent_cache_min_compile_time_secs", 1e9
    )  # not what drawing compiles

    def everything(arguments):
        return {name: form(SUBJECTS[name])(*pair) for name, pair in arguments.items()}

    def form(subject):
        is_native = subject.kernels and "native" in available(subject.kernels)
        function = subject.bound(None)
        return with_gradient(function) if is_native and not subject.is_adapter else function

    arguments = {name: subject.arguments() for name, subject in SUBJECTS.items()}
    lowered = jax.jit(everything).lower(arguments)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    results = jax.tree.leaves(lowered.compile()(arguments))
    return {
        "hits": events.count("/jax/compilation_cache/cache_hits"),
        "results": hashlib.sha256(b"".join(np.asarray(y).tobytes() for y in results)).hexdigest(),
    }


def distributed(port, number):
    """Each process checks its own shards against what one of its devices computes alone."""
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(number),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Auto,))

    def spread(tree, axis):
        sharding = NamedSharding(mesh, P() if axis is None else P("batch"))
        place = lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
        return jax.tree.map(place, tree)

    def check_shards(found, wanted):
        for shard in found.addressable_shards:
            assert_matches(shard.data, np.asarray(wanted)[shard.index])

    for name in ("top_k", "sparse_attention-pattern", "sparse_attention-query"):
        subject = SUBJECTS[name]
        axes = subject.direct[0]
        function = jax.jit(with_gradient(subject.bound(available(subject.kernels)[-1])))
        arguments = subject.arguments(axes)
        sharded = tuple(map(spread, arguments, axes))
        compiled = function.lower(*sharded).compile()
        assert "all-gather" not in compiled.as_text()
        jax.tree.map(check_shards, compiled(*sharded), function(*arguments))

    # No process can read the whole of these arrays, so a constructor must not try to.
    csr = SUBJECTS["SparsePattern.from_csr"].arguments(BOTH)
    pattern = jp.SparsePattern.from_csr(*spread(csr, 0), (SEQ, SEQ))
    jax.tree.map(check_shards, pattern, jp.SparsePattern.from_csr(*csr, (SEQ, SEQ)))
    assert "capacity" in repr(pattern)
    return {"devices": jax.device_count(), "local_devices": jax.local_device_count()}


if __name__ == "__main__":
    program = {"cache": cache, "distributed": distributed}[sys.argv[1]]
    print(json.dumps(program(*sys.argv[2:])))
