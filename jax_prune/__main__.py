"""`python -m jax_prune` prints what a bug report needs."""

import platform

import jax
import jaxlib.version

import jax_prune
from jax_prune._core import native


def main() -> None:
    print(f"jax_prune {jax_prune.__version__}")
    print(f"jax {jax.__version__}, jaxlib {jaxlib.version.__version__}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    for device in jax.devices():
        print(f"device {device.id}: {device.device_kind} ({device.platform})")
    for name in native.LOADED:
        library = native.library(name)
        if library.module is None:
            print(f"{name} kernels: unusable ({library.problem})")
        else:
            variant = f" ({library.module.instruction_set})" if name == "cpu" else ""
            print(f"{name} kernels{variant}: {', '.join(sorted(library.operations))}")


if __name__ == "__main__":
    main()
