"""What takes a second process: the persistent compilation cache, and `jax.distributed`."""

import json
import os
import pathlib
import socket
import subprocess
import sys

import pytest

pytestmark = pytest.mark.cpu_only


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", "tests.processes", *map(str, arguments)],
        cwd=pathlib.Path(__file__).parent.parent,
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def reports(*processes):
    """The last line that each has printed. None outlives a failure of another."""
    try:
        found = []
        for process in processes:
            printed, errors = process.communicate(timeout=600)
            assert process.returncode == 0, errors
            found.append(json.loads(printed.splitlines()[-1]))
        return found
    finally:
        for process in processes:
            process.kill()


def test_a_second_process_finds_every_function_in_the_cache(tmp_path):
    """The hash seeds differ, as the order of a set could leak into the program."""
    first, second = (reports(start("cache", tmp_path, PYTHONHASHSEED=seed))[0] for seed in "12")
    assert (first["hits"], second["hits"]) == (0, 1)
    assert first["results"] == second["results"]


def test_two_processes_share_a_batch():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    for report in reports(*(start("distributed", port, number) for number in range(2))):
        assert report == {"devices": 4, "local_devices": 2}
