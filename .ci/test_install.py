"""Installs by each route into a fresh environment outside the checkout: `make test-install`."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
OLDEST_JAX = "0.11.2"
# Compiling the CUDA kernels takes minutes, and the wheel shows that it works.
CPU_ONLY = "-Ccmake.define.JAX_PRUNE_CUDA=OFF"

# The tests that lean on JAX's extension API or on Flax, and one pass over every portable form.
TESTS_FOR_OLDEST_JAX = [
    "-k=test_results_follow_the_model or not xla",
    "tests/test_bad_values.py::test_results_follow_the_model",
    "tests/test_examples.py::test_code_blocks_run",
    "tests/test_flax.py",
    "tests/test_lowering.py",
    "tests/test_processes.py",
    "tests/test_sharding.py",
    "tests/test_transformations.py",
]


class Environment:
    """A virtual environment, and a working folder in which no source hides what is installed."""

    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)

    def run(self, *arguments):
        subprocess.run([self.folder / "venv/bin/python", *arguments], cwd=self.folder, check=True)

    def install(self, *arguments):
        self.run("-m", "pip", "install", "--quiet", *arguments)

    def run_quickstart(self):
        """The quickstart alone would also pass without kernels, in the portable form."""
        self.run("-m", "jax_prune")
        self.run(shutil.copy(ROOT / "examples/quickstart.py", self.folder))
        self.run("-c", "import _jax_prune_cpu")


@pytest.fixture(scope="module")
def wheel():
    """`make` builds it from the sdist, which shows that the sdist holds all sources."""
    (path,) = ROOT.glob("build/dist/*.whl")
    return path


@pytest.fixture(scope="module")
def oldest(wheel, tmp_path_factory):
    """`make test` takes the newest jax."""
    environment = Environment(tmp_path_factory.mktemp("oldest"))
    environment.install(f"{wheel}[flax]", f"jax=={OLDEST_JAX}", "pytest", "pytest-xdist", "scipy")
    return environment


def test_git_url_with_the_flax_extra(tmp_path):
    environment = Environment(tmp_path)
    environment.install(CPU_ONLY, f"jax_prune[flax] @ git+{ROOT.as_uri()}")
    environment.run_quickstart()
    environment.run("-c", "import jax_prune.linen, jax_prune.nnx")


def test_wheel_is_small_and_typed(wheel):
    print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB")
    assert wheel.stat().st_size < 30e6
    assert wheel.match("*-cp315-abi3-*")
    with zipfile.ZipFile(wheel) as archive:
        assert "jax_prune/py.typed" in archive.namelist()


def test_wheel_runs_the_quickstart(oldest):
    oldest.run_quickstart()


@pytest.mark.skipif(sys.platform != "linux", reason="CUDA kernels need Linux")
def test_wheel_has_cuda_kernels(oldest):
    oldest.run("-c", "import _jax_prune_cuda")


IMPORT = """
import sys, time, jax
start = time.perf_counter()
import jax_prune
print(f"import jax_prune: {1000 * (time.perf_counter() - start):.0f} ms after jax")
assert "flax" not in sys.modules
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
assert jax.device_count("cpu") == 3
"""


def test_import_starts_no_backend_and_no_flax(oldest):
    oldest.run("-c", IMPORT)


def test_suite_on_the_oldest_jax(oldest):
    ignore = shutil.ignore_patterns(".*", "build", "jax_prune", "__pycache__")
    shutil.copytree(ROOT, oldest.folder, ignore=ignore, dirs_exist_ok=True)
    workers = "-n", "auto", "--maxprocesses=8", "--dist=worksteal"
    oldest.run("-m", "pytest", "-q", "-rfEs", *workers, *TESTS_FOR_OLDEST_JAX)
