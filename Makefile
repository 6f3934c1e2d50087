# The everyday commands. CONTRIBUTING.md describes them.

# oneDNN's CMake package asks for OpenCL, and so needs ocl-icd-opencl-dev.
PACKAGES = g++ cmake ninja-build ccache python3-dev python3-venv libfmt-dev libdnnl-dev ocl-icd-opencl-dev libhwy-dev \
           libprotobuf-dev protobuf-compiler libsnappy-dev libcli11-dev nlohmann-json3-dev libzip-dev libstb-dev \
           libcsv-dev libexif-dev libicu-dev libre2-dev libhdf5-dev libflatbuffers-dev flatbuffers-compiler libgtest-dev \
           zlib1g-dev libopenmpi-dev openmpi-bin graphviz
LINT_PACKAGES = clang-tidy libomp-dev

SANITIZE_PACKAGES = clang libclang-rt-dev libomp-dev llvm

SANITIZED_TESTS = tests/api/test_errors.py tests/api/test_graph.py tests/autodiff/test_control_flow.py \
                  tests/edit/test_edits.py tests/formats/onnx/test_reader.py tests/formats/onnx/write/test_same_model.py \
                  tests/ops/test_shapes.py tests/passes tests/train/test_optimizers.py

# TensorFlow's threads are not instrumented, so these must not use it.
RACE_TESTS = tests/backends/cpu/test_attention.py tests/backends/cpu/test_resampling.py
# TSan needs memory at fixed addresses, which a kernel that randomises much may take. A container may forbid the remedy.
WATCH = TSAN_OPTIONS="suppressions=tests/races/suppressions.txt halt_on_error=1" $(shell setarch -R echo setarch -R 2>/dev/null)

FUZZ_SECONDS ?= 600
WERROR ?= OFF
# The name that CMake would pick. scikit-build picks another, and the wheel would then miss ccache.
ifeq ($(origin CXX),default)
export CXX = c++
endif
BUILD = build/dev
VENV = build/venv
PYTHON = $(CURDIR)/$(VENV)/bin/python
RUN_PYTHON = PYTHONPATH=$(CURDIR)/$(BUILD)/python $(PYTHON)
CXX_FILES = $(shell find include src python tests examples -name '*.h' -o -name '*.cpp')

.PHONY: build deps venv demo test test-sanitized test-races test-pretrained test-cuda test-onednn3 wheel test-wheel \
        build-sanitized sanitize fuzz operators docs lint format bench

build: venv
	cmake -S . -B $(BUILD) -G Ninja -DREGRAFT_PYTHON=ON -DREGRAFT_TESTS=ON -DREGRAFT_WERROR=$(WERROR) \
	      -DPython_EXECUTABLE=$(PYTHON)
	cmake --build $(BUILD)

deps:
	@tools/install-packages $(PACKAGES)

venv: deps
	@tools/make-venv tests/requirements.txt $(VENV)

demo: deps
	cmake -S . -B build/demo -G Ninja -DREGRAFT_UNITY=ON
	cmake --build build/demo --target regraft_demo
	build/demo/bin/regraft_demo examples/shapes.onnx build/demo.png

test: build
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --progress
	OMP_WAIT_POLICY=passive $(RUN_PYTHON) -m pytest -q --numprocesses auto --dist loadfile

# A unity build, as the demo's is. Python is not instrumented, so it must load ASan first, and its leaks are not ours.
test-sanitized: venv
	cmake -S . -B build/asan -G Ninja -DREGRAFT_PYTHON=ON -DREGRAFT_SANITIZE=ON -DREGRAFT_UNITY=ON \
	      -DCMAKE_BUILD_TYPE=None -DPython_EXECUTABLE=$(PYTHON)
	cmake --build build/asan --target _core
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 OMP_WAIT_POLICY=passive PYTHONPATH=$(CURDIR)/build/asan/python \
	$(PYTHON) -m pytest -q --capture=sys --numprocesses auto --dist loadfile $(SANITIZED_TESTS)

# Only regraft may start threads in Python.
test-races: build
	cmake --build $(BUILD) --target regraft_races regraft_watched
	$(WATCH) $(BUILD)/bin/regraft_races --gtest_filter='Sweep.*'
	$(WATCH) env LD_PRELOAD="$$($(CXX) -print-file-name=libtsan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	LD_LIBRARY_PATH=$(BUILD)/tests/races OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive REGRAFT_THREADS=7 \
	$(RUN_PYTHON) -m pytest -q --capture=sys $(RACE_TESTS)

test-pretrained: build
	$(PYTHON) -m pip install --quiet --requirement tests/pretrained/requirements.txt
	$(RUN_PYTHON) -m pytest -q tests/pretrained

test-cuda: build
	test -d build/cuda || $(PYTHON) -m pip install --quiet --no-deps --target build/cuda $(shell grep -o 'jax-cuda[^"]*' pyproject.toml)
	PYTHONPATH=$(CURDIR)/$(BUILD)/python:$(CURDIR)/build/cuda $(PYTHON) -m pytest -q --capture=no tests/cuda

# It needs only the first group of the requirements, and so is spared gigabytes of oracles.
wheel: deps
	@mkdir -p build && sed -n '/^# Building/,/^$$/p' tests/requirements.txt >build/wheel-requirements.txt
	@tools/make-venv build/wheel-requirements.txt build/wheel-venv
	build/wheel-venv/bin/python tools/make-wheel.py dist --verbose

# Not a unity build, so that it finds the objects of `make build` in ccache.
test-wheel: venv
	tools/check-wheel $(PYTHON) -Ccmake.define.REGRAFT_WERROR=$(WERROR) -Ccmake.define.REGRAFT_UNITY=OFF

# Debian 12 has oneDNN 2.6. This tests the kernels against version 3, from conda-forge, and needs micromamba.
test-onednn3: venv
	test -d build/onednn3 || micromamba create --quiet --yes --prefix $(CURDIR)/build/onednn3 -c conda-forge 'onednn=3.*=omp*'
	cmake -S . -B build/dev3 -G Ninja -DREGRAFT_PYTHON=ON -DPython_EXECUTABLE=$(PYTHON) \
	      -Ddnnl_DIR=$(CURDIR)/build/onednn3/lib/cmake/dnnl
	cmake --build build/dev3 --target _core
	LD_LIBRARY_PATH=$(CURDIR)/build/onednn3/lib PYTHONPATH=$(CURDIR)/build/dev3/python $(PYTHON) -m pytest -q \
	      tests/ops/test_products.py tests/passes/test_random_networks.py tests/backends/cpu/test_tuned_kernels.py

build-sanitized: deps
	@tools/install-packages $(SANITIZE_PACKAGES)
	cmake -S . -B build/sanitized -G Ninja -DCMAKE_CXX_COMPILER=clang++ -DREGRAFT_SANITIZE=ON -DREGRAFT_FUZZ=ON \
	      -DREGRAFT_TESTS=ON
	cmake --build build/sanitized --target regraft_tests regraft_fuzz

sanitize: build-sanitized
	LSAN_OPTIONS=suppressions=tests/leaks.supp build/sanitized/bin/regraft_tests

fuzz: build build-sanitized
	$(RUN_PYTHON) tests/fuzz/run.py --seconds $(FUZZ_SECONDS)

# clang-tidy reads the build's commands, its generated headers and its lists of includes.
lint: build
	@tools/install-packages $(LINT_PACKAGES)
	@$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy
	$(PYTHON) .ci/tidy.py $(BUILD)

format: venv
	@$(VENV)/bin/clang-format -i $(CXX_FILES)
	$(PYTHON) -m ruff check --select I --fix --quiet
	$(PYTHON) -m ruff format

operators: build
	PYTHONPATH=$(CURDIR)/$(BUILD)/python:$(CURDIR)/tests $(PYTHON) tools/list-operators.py

docs: build
	$(RUN_PYTHON) tools/make-site.py build/site

bench: build
	$(PYTHON) -m pip install --quiet --requirement bench/requirements.txt
	$(RUN_PYTHON) bench/speed.py --picture build/speed.png
