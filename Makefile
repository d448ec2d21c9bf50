PYTHON ?= python3
BIN := .venv/bin
ASAN := build/sanitize
SOURCES := pyproject.toml CMakeLists.txt $(shell find cpp -type f)

# JAX's CUDA plugin, where there is an NVIDIA driver. CUDA 13 needs version 580.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -om1 '^[0-9][0-9]*')
PLUGIN := $(if $(DRIVER),"jax[cuda$(shell [ $(DRIVER) -ge 580 ] && echo 13 || echo 12)]")

.PHONY: demo test lint sanitize test-install

demo: .venv/installed
	$(BIN)/python examples/quickstart.py

test: .venv/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find cpp -type f | xargs $(BIN)/clang-format --dry-run --Werror

# Python is not linked with the sanitizer, which must be loaded first and needs the C++ runtime.
sanitize: $(ASAN)/installed
	for isa in baseline avx2 avx512; do \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 JAX_PLATFORMS=cpu JAX_PRUNE_MAX_ISA=$$isa \
	  $(ASAN)/bin/python -m pytest -q --capture=sys -k native tests/test_bad_values.py || exit; \
	done

test-install: .venv/installed
	$(BIN)/python -m pytest -v -s .ci/test_install.py

.venv/installed: $(SOURCES)
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e ".[dev]" $(PLUGIN)
	touch $@

$(ASAN)/installed: $(SOURCES)
	test -d $(ASAN) || $(PYTHON) -m venv $(ASAN)
	CXX=$(CXX) $(ASAN)/bin/python -m pip install . pytest -C cmake.define.JAX_PRUNE_CUDA=OFF \
	  -C cmake.define.CMAKE_CXX_FLAGS=-fsanitize=address -C cmake.build-type=RelWithDebInfo \
	  -C install.strip=false
	touch $@
