PYTHON ?= python3
BIN := .venv/bin
ASAN := build/sanitize
DIST := build/dist
SOURCES := pyproject.toml CMakeLists.txt $(shell find cpp -type f)

# JAX's CUDA plugin, where there is an NVIDIA driver. CUDA 13 needs version 580.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -om1 '^[0-9][0-9]*')
PLUGIN := $(if $(DRIVER),"jax[cuda$(shell [ $(DRIVER) -ge 580 ] && echo 13 || echo 12)]")

.PHONY: demo test lint sanitize test-install

demo: .venv/installed
	$(BIN)/python examples/quickstart.py

test: .venv/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: .venv/tools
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

test-install: .venv/tools $(DIST)/built
	$(BIN)/python -m pytest -v -s .ci/test_install.py

.venv/tools: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e ".[dev]" -C wheel.cmake=false -C wheel.py-api=py3 $(PLUGIN)
	touch $@

# An sdist, and a wheel from it.
$(DIST)/built: $(SOURCES) $(shell find jax_prune -name '*.py') | .venv/tools
	rm -rf $(DIST)
	$(BIN)/python -m build -o $(DIST)
	touch $@

# The wheel's kernels serve the checkout too, so that they are compiled once.
# It is no prerequisite, or a change to Python would compile them again.
.venv/installed: $(SOURCES) .venv/tools
	$(MAKE) $(DIST)/built
	$(BIN)/python -m zipfile -e $(DIST)/*.whl $(DIST)/unpacked
	mv $(DIST)/unpacked/_jax_prune_* .venv/lib/python3*/site-packages
	touch $@

$(ASAN)/installed: $(SOURCES)
	test -d $(ASAN) || $(PYTHON) -m venv $(ASAN)
	CXX=$(CXX) $(ASAN)/bin/python -m pip install . pytest -C cmake.define.JAX_PRUNE_CUDA=OFF \
	  -C cmake.define.CMAKE_CXX_FLAGS=-fsanitize=address -C cmake.build-type=RelWithDebInfo \
	  -C install.strip=false
	touch $@
