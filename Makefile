PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt $(shell find cpp -type f)

# JAX's CUDA plugin, where there is an NVIDIA driver. CUDA 13 needs version 580.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -om1 '^[0-9][0-9]*')
PLUGIN := $(if $(DRIVER),"jax[cuda$(shell [ $(DRIVER) -ge 580 ] && echo 13 || echo 12)]")

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/python examples/quickstart.py

test: .venv/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find cpp -type f | xargs $(BIN)/clang-format --dry-run --Werror

.venv/installed: $(SOURCES)
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e ".[dev]" $(PLUGIN)
	touch $@
