"""Times jax_prune beside its peers. See `python -m benchmarks --help`."""

import os

# PyTorch needs GPU memory too, and JAX would take most of it at start-up.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# JAX hands some calls on a CPU to another thread, which takes longer than a small workload.
os.environ.setdefault("JAX_CPU_ENABLE_ASYNC_DISPATCH", "false")
