# Needs a C++20 compiler, make and Python. All else is installed into .venv and built in build/.
PYTHON ?= python3
JOBS ?= $(shell nproc)
VENV ?= .venv
BUILD ?= build

BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile \
	--constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE # Caching what is imported is far quicker than compiling it all.
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

CXX_FILES = $(shell find benchmarks include kernels src tests \
	-name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# Under `make --jobs`, installing and pytest are the longest steps and use one core each. Steps
# that use every core give way to them, with nice.
.PHONY: demo test test-cpp test-python test-architectures memcheck lint lint-cpp lint-python \
	format build build-tests googletest

demo: build
	$(BIN)/needlefish bench

test: test-cpp test-python

# The C++ tests have no PyTorch to lead them to its NVRTC.
test-cpp: build-tests
	NEEDLEFISH_NVRTC="$$($(BIN)/python -c \
		'import needlefish, torch; print(torch.ops.needlefish._describe_nvrtc()[1])')" \
		nice $(BIN)/ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure \
		--no-tests=error

# PyTorch's idle threads would otherwise spin on cores that other steps need.
test-python: build-tests
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest

# These two need a GPU, and the second a CUDA toolkit.
test-architectures: build-tests
	NEEDLEFISH_CUDA_ARCH=sm_80 $(BIN)/python -m pytest -m gpu
	NEEDLEFISH_CUDA_ARCH=sm_86 $(BIN)/python -m pytest -m gpu

memcheck: build-tests
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
		$(BIN)/python -m pytest -m sanitize

lint: lint-python lint-cpp

lint-python: build-tests
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	nice $(BIN)/mypy

lint-cpp: build-tests
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	nice $(BIN)/run-clang-tidy.py -quiet -j $(JOBS) -p $(BUILD) -warnings-as-errors='*' \
		'^(?!$(abspath $(BUILD))/)'

format: $(VENV)/.linters
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff format

# One build serves the Python package, the C++ tests and clang-tidy.
install_package = $(INSTALL) --no-build-isolation --editable '$(1)' \
	--config-settings build-dir=$(BUILD) --config-settings cmake.define.NEEDLEFISH_BUILD_TESTS=$(2)

build: $(VENV)/.torch
	$(call install_package,.,OFF)

build-tests: $(VENV)/.dependencies $(BUILD)/build.ninja googletest
	$(call install_package,.[dev],ON)
	$(BIN)/cmake --build $(BUILD)

# Only the binding needs PyTorch, so a first build compiles the rest while that is being installed.
$(BUILD)/build.ninja: | $(VENV)/.build-tools googletest
	$(BIN)/cmake -B $(BUILD) -G Ninja -DNEEDLEFISH_BUILD_TESTS=ON
	nice $(BIN)/cmake --build $(BUILD)

# Each of these waits for the one before, because pip does not lock its environment.
$(VENV)/.build-tools: constraints.txt
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv $(VENV)
	$(INSTALL) cmake ninja scikit-build-core nvidia-cuda-runtime nvidia-cuda-nvrtc
	touch $@

$(VENV)/.torch: $(VENV)/.build-tools
	@echo "Installing PyTorch into $(VENV). The first time takes some minutes."
	$(INSTALL) torch
	touch $@

$(VENV)/.linters: $(VENV)/.torch
	$(INSTALL) clang-format clang-tidy ruff
	touch $@

# What the package and its tests import, without waiting for the C++ build.
$(VENV)/.dependencies: $(VENV)/.linters
	$(INSTALL) --no-build-isolation --editable '.[dev]' --config-settings wheel.cmake=false
	touch $@

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
googletest:
	@$(CXX) -std=c++20 -E -x c++ -include gmock/gmock.h /dev/null >/dev/null 2>&1 || { \
		echo "Installing GoogleTest and GoogleMock. Without apt, install them yourself."; \
		$(SUDO) apt-get update && $(SUDO) apt-get install --yes libgtest-dev libgmock-dev; }
