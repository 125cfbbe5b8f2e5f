# `make demo` and `make test` need only Python 3.11+ and a C++ compiler.
SHELL := bash
.SHELLFLAGS := -o pipefail -c
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
RUN := PYTHONPATH=$(CURDIR) $(BIN)/python
NATIVE_SOURCES = $(shell find kernels lowering tests benchmarks -name '*.cc' -o -name '*.h' -o -name '*.cl')
CCACHE := $(shell command -v ccache)
# Makes paths relative, so that the checkout and the wheel of `test-install` share compiled objects.
export CCACHE_BASEDIR := $(CURDIR)
export CMAKE_CXX_COMPILER_LAUNCHER := $(CCACHE)
export PIP_DISABLE_PIP_VERSION_CHECK := 1
# Many tests start Python, which would otherwise compile JAX's sources anew each time.
unexport PYTHONDONTWRITEBYTECODE
# Neighbouring tests share compiled programs, so each worker takes a long stretch of them.
PARALLEL := -n auto --dist worksteal
WITH_SLOW := -m 'not peers and not large'
NEWEST := $(VENV)/newest
INTEL ?= $(abspath $(VENV))/intel
COMPILER_TESTS := tests/backends/test_gpu_compilers.py

.PHONY: demo test test-slow test-optimized test-newest test-peers test-install test-arm test-large
.PHONY: test-intel test-compilers fuzz fuzz-graphs sanitize benchmarks build wheel newest-jax lint format clean

demo: build
	@$(RUN) examples/five_operators.py $(if $(IMAGE),"$(IMAGE)")
	@$(RUN) examples/classify.py $(if $(IMAGE),"$(IMAGE)")
	@$(RUN) examples/detect.py $(if $(IMAGE),"$(IMAGE)")

test: build
	$(RUN) -m pytest $(PARALLEL)

test-slow: build
	$(RUN) -m pytest $(PARALLEL) -m 'slow and not peers and not large' --ignore $(COMPILER_TESTS)

# The other targets turn XLA's and PoCL's optimisers off, and this one leaves them on.
# It starts with an empty program cache, which then shows what was built.
test-optimized: export ACL_JAX_TEST_OPTIMIZED := 1
test-optimized: export ACL_JAX_CACHE_DIR := $(CURDIR)/build/optimized
test-optimized: build
	rm -rf build/optimized
	$(RUN) -m pytest $(PARALLEL) -m optimized
	$(RUN) -m tests.project.check_programs_built

# The same tests of the OpenCL kernels, on Intel's runtime for CPUs, which needs its own libstdc++.
test-intel: ON_INTEL := OCL_ICD_VENDORS=$(INTEL)/etc/OpenCL/vendors \
    LD_PRELOAD=$(INTEL)/lib/libstdc++.so.6 ACL_JAX_TEST_REQUIRE_DEVICES=1
test-intel: build $(INTEL)/etc/OpenCL/vendors
	$(ON_INTEL) $(RUN) -m acl_jax | grep 'opencl:0 .*Intel(R) OpenCL'
	$(ON_INTEL) $(RUN) -m pytest $(PARALLEL) -m optimized -k 'opencl or glue'

test-compilers: build
	$(RUN) -m pytest $(PARALLEL) -rs $(WITH_SLOW) $(COMPILER_TESTS)

test-newest: build newest-jax
	PYTHONPATH=$(CURDIR) $(NEWEST)/bin/python -m pytest $(PARALLEL) -rs $(WITH_SLOW) tests/graph tests/device

test-peers: build $(VENV)/peers.installed
	$(RUN) -m pytest $(PARALLEL) -m peers

wheel: $(VENV)/ready
	@bash scripts/build_wheel.sh $(BIN)

test-install: wheel
	bash tests/project/check_install.sh $(BIN)

# Cross-compiles the NEON kernels and runs them under qemu. Any file that tests values can be added.
ARM_TESTS ?= tests/arm/check_kernels.py tests/ops/quantized/test_int8_kernels.py
test-arm: build
	ACL_JAX_TEST_CPU_ONLY=1 $(RUN) -m pytest -p tests.arm.plugin -rs $(WITH_SLOW) $(ARM_TESTS)

test-large: build
	$(RUN) -m pytest -m large

SEED ?= 0
DURATION ?= 600
fuzz: build
	$(RUN) -m tests.fuzz --seed $(SEED) --seconds $(DURATION) $(if $(COUNT),--count $(COUNT))

BACKEND ?= cpu
fuzz-graphs: build
	$(RUN) -m tests.fuzz.graphs --seed $(SEED) --seconds $(DURATION) --backend $(BACKEND)

SLICE ?= full
SANITIZE_TESTS ?= tests/ops tests/backends/test_held_weights.py tests/backends/test_plans.py
sanitize: build
	ACL_JAX_TEST_CPU_ONLY=1 bash tests/sanitize/run.sh $(BIN) $(SLICE) $(WITH_SLOW) $(SANITIZE_TESTS)

benchmarks: build $(VENV)/benchmarks.installed
	$(RUN) -m benchmarks $(ONLY)

# Compiles into acl_jax/_native, so that the checkout itself can be imported.
build: $(VENV)/ready
	@test -f build/build.ninja || PATH=$(BIN):$$PATH cmake -S . -B build -G Ninja -DPython_EXECUTABLE=$(BIN)/python > /dev/null
	@$(BIN)/cmake --build build --parallel $$(getconf _NPROCESSORS_ONLN) | bash scripts/show_progress.sh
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
	@$(PYTHON) -m venv $(VENV)

# Installs an extra's dependencies; `build` does the compiling.
$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	@echo "Installing the packages of acl_jax[$*] into $(VENV)"
	@$(BIN)/python -m pip install --quiet --no-compile --config-settings=wheel.cmake=false --editable '.[$*]'
	@touch $@

$(VENV)/ready: $(VENV)/test.installed
	@$(BIN)/python -m pip install --quiet cmake ninja
	@$(BIN)/python -c 'import pyopencl; assert any(p.get_devices() for p in pyopencl.get_platforms())' 2> /dev/null \
	    || $(BIN)/python -m pip install --quiet 'pyopencl[pocl]' \
	    || echo "No OpenCL driver is installed, and PoCL has no wheel for this platform."
	@touch $@

$(INTEL)/etc/OpenCL/vendors: | $(BIN)/python
	micromamba create --quiet -y -p $(INTEL) -c conda-forge intel-opencl-rt

# The newest JAX needs a newer Python than the oldest that we support. One native build serves both.
newest-jax: $(VENV)/ready
	test -d $(NEWEST) || { python=$$(bash tests/project/find_python.sh $(BIN)/uv 3.12) \
	    && $(BIN)/uv venv --quiet --python "$$python" $(NEWEST); }
	$(BIN)/uv pip install --quiet --python $(NEWEST)/bin/python --upgrade -r pyproject.toml --extra test

.PRECIOUS: $(VENV)/%.installed
