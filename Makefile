# `make demo` and `make test` need only Python 3.11+ and a C++ compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
RUN := PYTHONPATH=$(CURDIR) $(BIN)/python
NATIVE_SOURCES = $(shell find kernels lowering tests benchmarks -name '*.cc' -o -name '*.h' -o -name '*.cl')
CCACHE := $(shell command -v ccache)
# Makes paths relative, so that the checkout and the wheel of `test-install` share compiled objects.
export CCACHE_BASEDIR := $(CURDIR)

.PHONY: demo test test-slow test-peers test-install test-arm test-large fuzz sanitize benchmarks build lint format clean

demo: build
	$(RUN) examples/five_operators.py $(if $(IMAGE),"$(IMAGE)")
	$(RUN) examples/classify.py $(if $(IMAGE),"$(IMAGE)")

test: build
	$(RUN) -m pytest -n auto

test-slow: build
	$(RUN) -m pytest -n auto -m 'slow and not peers and not large'

test-peers: build $(VENV)/peers.installed
	$(RUN) -m pytest -n auto -m peers

test-install: $(VENV)/ready
	bash tests/project/check_install.sh $(BIN)

# Cross-compiles the NEON kernels and runs them under qemu. Any file that tests values can be added.
ARM_TESTS ?= tests/arm/check_kernels.py tests/ops/quantized/test_int8_kernels.py
test-arm: build
	$(RUN) -m pytest -p tests.arm.plugin -rs $(ARM_TESTS)

test-large: build
	$(RUN) -m pytest -m large

SEED ?= 0
DURATION ?= 600
fuzz: build
	$(RUN) -m tests.fuzz --seed $(SEED) --seconds $(DURATION) $(if $(COUNT),--count $(COUNT))

SLICE ?= full
SANITIZE_TESTS ?= tests/ops tests/backends/test_held_weights.py tests/backends/test_plans.py
sanitize: build
	bash tests/sanitize/run.sh $(BIN) $(SLICE) $(SANITIZE_TESTS)

benchmarks: build $(VENV)/benchmarks.installed
	$(RUN) -m benchmarks $(ONLY)

# Compiles into acl_jax/_native, so that the checkout itself can be imported.
build: $(VENV)/ready
	@test -f build/build.ninja || PATH=$(BIN):$$PATH cmake -S . -B build -G Ninja \
	    -DPython_EXECUTABLE=$(BIN)/python -DCMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE)
	@$(BIN)/cmake --build build --parallel $$(getconf _NPROCESSORS_ONLN)
	@$(BIN)/cmake --install build --prefix $(CURDIR) > /dev/null

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/mypy

format: $(VENV)/lint.installed
	$(BIN)/clang-format -i $(NATIVE_SOURCES)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

clean:
	rm -rf build dist out acl_jax/_native

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "acl_jax needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# Installs an extra's dependencies; `build` does the compiling.
$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --config-settings=wheel.cmake=false --editable '.[$*]'
	@touch $@

$(VENV)/ready: $(VENV)/test.installed
	$(BIN)/python -m pip install --quiet cmake ninja
	@$(BIN)/python -c 'import pyopencl; assert any(p.get_devices() for p in pyopencl.get_platforms())' 2> /dev/null \
	    || $(BIN)/python -m pip install --quiet 'pyopencl[pocl]' \
	    || echo "No OpenCL driver is installed, and PoCL has no wheel for this platform."
	@touch $@

.PRECIOUS: $(VENV)/%.installed
