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

.PHONY: demo test test-architectures memcheck lint format build build-tests googletest
.NOTPARALLEL:

demo: build
	$(BIN)/needlefish bench

# The C++ tests have no PyTorch to lead them to its NVRTC.
test: build-tests
	NEEDLEFISH_NVRTC="$$($(BIN)/python -c \
		'import needlefish, torch; print(torch.ops.needlefish._describe_nvrtc()[1])')" \
		$(BIN)/ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error
	$(BIN)/python -m pytest

# These two need a GPU, and the second a CUDA toolkit.
test-architectures: build-tests
	NEEDLEFISH_CUDA_ARCH=sm_80 $(BIN)/python -m pytest -m gpu
	NEEDLEFISH_CUDA_ARCH=sm_86 $(BIN)/python -m pytest -m gpu

memcheck: build-tests
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
		$(BIN)/python -m pytest -m sanitize

lint: build-tests $(VENV)/.linters
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/run-clang-tidy.py -quiet -j $(JOBS) -p $(BUILD) -warnings-as-errors='*' \
		'^(?!$(abspath $(BUILD))/)'

format: $(VENV)/.linters
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff format

# One build serves the Python package, the C++ tests and clang-tidy.
install_package = $(INSTALL) --no-build-isolation --editable '$(1)' \
	--config-settings build-dir=$(BUILD) --config-settings cmake.define.NEEDLEFISH_BUILD_TESTS=$(2)

build: $(VENV)/.build-tools
	$(call install_package,.,OFF)

build-tests: $(VENV)/.build-tools googletest
	$(call install_package,.[dev],ON)
	$(BIN)/cmake --build $(BUILD)

$(VENV)/.build-tools: constraints.txt
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv $(VENV)
	@echo "Installing PyTorch and the build tools into $(VENV). The first time takes some minutes."
	$(INSTALL) cmake ninja scikit-build-core torch nvidia-cuda-runtime nvidia-cuda-nvrtc
	touch $@

$(VENV)/.linters: $(VENV)/.build-tools
	$(INSTALL) clang-format clang-tidy ruff
	touch $@

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
googletest:
	@$(CXX) -std=c++20 -E -x c++ -include gmock/gmock.h /dev/null >/dev/null 2>&1 || { \
		echo "Installing GoogleTest and GoogleMock. Without apt, install them yourself."; \
		$(SUDO) apt-get update && $(SUDO) apt-get install --yes libgtest-dev libgmock-dev; }
