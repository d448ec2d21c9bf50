"""Times jax_prune beside its peers. See `python -m benchmarks --help`."""

import os

# PyTorch needs GPU memory too, and JAX would take most of it at start-up.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
