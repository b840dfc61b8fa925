# Needs a C++20 compiler, make and Python. All else is installed into .venv and built in build/.
PYTHON ?= python3
JOBS ?= $(shell nproc)
VENV ?= .venv
BUILD ?= build
VLLM_VENV ?= .venv-vllm
EXECUTORCH_VENV ?= .venv-executorch
NEWEST_VENV ?= .venv-newest
CONSTRAINTS := constraints.txt
PRECOMPILE := NEEDLEFISH_PRECOMPILE_HEADERS=ON

BIN := $(abspath $(VENV))/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
INSTALL := $(PIP_INSTALL) --constraint $(CONSTRAINTS)
unexport PYTHONDONTWRITEBYTECODE # Caching what is imported is far quicker than compiling it all.
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

CXX_FILES = $(shell find benchmarks examples include kernels src tests \
	-name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# Under `make --jobs`, installing and pytest are the longest steps and use one core each. Steps
# that use every core give way to them, with nice.
.PHONY: demo test test-cpp test-python test-upstream test-sanitized test-arm test-old-x86 \
	test-architectures memcheck lint lint-cpp lint-python format build build-tests googletest \
	emulators test-vllm test-vllm-here test-wheel test-install wheel fuzz test-oldest-transformers \
	test-newest sweep-models written-checkpoints tune test-executorch test-executorch-here \
	lint-executorch lavapipe system-python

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

# The tests that use Transformers. They run with both ends of the versions that it may have.
MODEL_TESTS := $(addprefix tests/python/,files formats models fusion decoding loading saving \
	$(patsubst %,cli/test_cli_%.py,models check calibration folders))
OLDEST := $(abspath $(VENV))/oldest-transformers

# The newer huggingface-hub has a plugin for pytest, which the older one cannot run.
test-oldest-transformers: build-tests $(OLDEST)/.installed
	PYTHONPATH=$(OLDEST) OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -p no:cacheprovider \
		-p no:huggingface_hub $(MODEL_TESTS)

# It hides the environment's own Transformers, and shares its PyTorch.
$(OLDEST)/.installed: tests/oldest-transformers.txt | $(VENV)/.dependencies
	rm -rf $(OLDEST)
	$(PIP_INSTALL) --target $(OLDEST) --requirement $<
	touch $@

# The wheel with whatever pip chooses today, in an environment of about 7 GB.
test-newest: wheel
	tests/newest.sh $(BUILD)/dist/*.whl $(NEWEST_VENV) $(MODEL_TESTS)

sweep-models: build-tests
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(JOBS) \
		-m 'sweep or not sweep' -o tmp_path_retention_policy=failed \
		tests/python/models/test_model_sweep.py tests/python/decoding/test_generation_sweep.py

# Has the formats' own tools write tests/python/data/written again. They need their own PyTorch.
# The GGUF files also need LLAMA_CPP, a folder of its source, and its programs on the PATH.
written-checkpoints:
	$(PYTHON) -m venv $(BUILD)/writers
	$(BUILD)/writers/bin/python -m pip install --quiet --requirement tests/writers/requirements.txt
	HF_HUB_OFFLINE=1 $(BUILD)/writers/bin/python tests/writers/write_checkpoints.py
	$(if $(LLAMA_CPP),$(BUILD)/writers/bin/python tests/writers/write_gguf.py $(LLAMA_CPP))

# ExecuTorch's tests of linear layers, from a folder with a conftest.py that points them at `lower`.
test-upstream: build-tests
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -p no:cacheprovider \
		$(UPSTREAM)/test_edge_linear.py

# vLLM fixes its own PyTorch, so it has an environment and a build of its own, of about 9 GB.
test-vllm:
	$(MAKE) test-vllm-here VENV=$(VLLM_VENV) BUILD=$(BUILD)/vllm \
		CONSTRAINTS=tests/vllm/constraints.txt

test-vllm-here: build
	$(INSTALL) pytest vllm
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest tests/vllm

# So does ExecuTorch, in about 6 GB. Its tests also build and run applications in C++. That build is
# also the one that has Vulkan.
test-executorch: googletest lavapipe
	$(MAKE) test-executorch-here VENV=$(EXECUTORCH_VENV) BUILD=$(BUILD)/executorch \
		CONSTRAINTS=tests/executorch/constraints.txt

# Debian's compiler, headers and lavapipe have no cooperative matrices.
VULKAN_TOOLS ?= $(abspath $(VENV))/vulkan
$(VULKAN_TOOLS)/bin/glslangValidator: | $(VENV)/.build-tools
	micromamba create --quiet --yes --prefix $(VULKAN_TOOLS) --channel conda-forge \
		glslang=16.6 libvulkan-headers=1.4.341 mesa-lavapipe=26.2

# $(call on_lavapipe,its prefix,the size of its subgroups,the rest of its description,tests)
# Its cache of shaders does not tell those sizes apart.
on_lavapipe = VK_ICD_FILENAMES="$$(echo $(1)/share/vulkan/icd.d/lvp_icd*.json | tr ' ' :)" \
	MESA_SHADER_CACHE_DISABLE=true LP_NATIVE_VECTOR_WIDTH=$$((32 * $(2))) \
	NEEDLEFISH_EXPECTED_VULKAN=$(2)$(3) nice $(BUILD)/tests/cpp/vulkan/device/needlefish_vulkan_tests \
	--gtest_brief=1 --gtest_filter='$(4)'
# Compiling shaders is most of a run's time, and validation multiplies it. So all but one run on
# Debian's lavapipe leave out the larger shaders, unless this is set to *.
VULKAN_TESTS ?= *Validation*:*AnyShape*:*EveryActivation*:*Ties*:*CutsUp*
EXPORTING_PYTEST := PYTHONPATH=tests/executorch OMP_WAIT_POLICY=passive \
	$(BIN)/python -m pytest -p no:cacheprovider -p rare_collections

test-executorch-here: $(VENV)/.torch $(VULKAN_TOOLS)/bin/glslangValidator
	$(INSTALL) executorch pytest
	VULKAN_SDK=$(VULKAN_TOOLS) $(INSTALL) --no-build-isolation --editable '.[executorch]' \
		--config-settings build-dir=$(BUILD) --config-settings cmake.define.NEEDLEFISH_BUILD_CUDA=OFF \
		$(patsubst %,--config-settings cmake.define.NEEDLEFISH_BUILD_%=ON,EXECUTORCH VULKAN TESTS BENCHMARKS) \
		--config-settings cmake.define.$(PRECOMPILE) --config-settings \
		build.targets='needlefish_torch;needlefish_python_delegate;needlefish_vulkan_tests'
	$(call on_lavapipe,/usr,8,,*)
	$(call on_lavapipe,/usr,4,,$(VULKAN_TESTS))
	$(call on_lavapipe,/usr,32,,$(VULKAN_TESTS))
	NEEDLEFISH_VULKAN_VALIDATE=1 $(call on_lavapipe,/usr,8,,$(VULKAN_TESTS))
	$(call on_lavapipe,$(VULKAN_TOOLS),8,+matrices,VulkanMatrices.*)
	$(BIN)/cmake --install $(BUILD) --component library --prefix $(abspath $(BUILD))/prefix
	$(BIN)/cmake -S tests/executorch -B $(BUILD)/applications -G Ninja \
		-DCMAKE_PREFIX_PATH=$(abspath $(BUILD))/prefix \
		-Dexecutorch_ROOT="$$($(BIN)/python -c 'import executorch; print(*executorch.__path__)')"
	nice $(BIN)/cmake --build $(BUILD)/applications
	NEEDLEFISH_APPLICATIONS=$(BUILD)/applications \
		$(EXPORTING_PYTEST) tests/executorch tests/python/test_docs.py -k executorch
	$(if $(UPSTREAM),for device in cpu vulkan; do UPSTREAM_DELEGATE=$$device \
		$(EXPORTING_PYTEST) $(UPSTREAM)/test_edge_linear.py || exit; done)

# Writes a build's commands into its folder lint, without the precompiled headers. Clang cannot
# read GCC's, and they would hide a missing #include.
plain_commands = mkdir -p $(1)/lint && sed -E 's/ -include [^ ]*cmake_pch[^ ]*//' \
	$(1)/compile_commands.json >$(1)/lint/compile_commands.json

# These are the files that only that build has.
lint-executorch: test-executorch $(VENV)/.linters
	$(call plain_commands,$(BUILD)/executorch)
	nice $(BIN)/clang-tidy --quiet -p $(BUILD)/executorch/lint --warnings-as-errors='*' \
		src/executorch/*.cpp $(filter-out src/vulkan/pack%,$(wildcard src/vulkan/*.cpp)) \
		src/edge/vulkan_program.cpp tests/cpp/vulkan/device/*.cpp benchmarks/vulkan.cpp

test-wheel: wheel
	tests/install.sh borrow $(BUILD)/dist/*.whl $(BIN)/python

test-install: wheel
	tests/install.sh all $(BUILD)/dist/*.whl $(BIN)/python

wheel: build-tests
	rm -rf $(BUILD)/dist
	$(BIN)/python -m pip wheel --quiet --disable-pip-version-check --no-build-isolation --no-deps \
		--wheel-dir $(BUILD)/dist --config-settings build-dir=$(BUILD) .

FUZZ_CXX ?= clang++-19
FUZZ_SECONDS ?= 600
fuzz: | $(VENV)/.build-tools
	$(BIN)/cmake -B $(BUILD)/fuzz -G Ninja -DCMAKE_BUILD_TYPE=None -DNEEDLEFISH_BUILD_FUZZER=ON \
		-DCMAKE_CXX_COMPILER=$(FUZZ_CXX) -DCMAKE_CXX_FLAGS='-O1 -gline-tables-only \
		-D_GLIBCXX_ASSERTIONS -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all'
	$(BIN)/cmake --build $(BUILD)/fuzz
	mkdir -p $(BUILD)/fuzz/corpus
	cd $(BUILD)/fuzz && ./needlefish_fuzzer -max_total_time=$(FUZZ_SECONDS) -max_len=512 corpus

# The C++ tests without the GPU back end, in a folder of their own. More optimisation would take
# longer to compile than it saves. Files with the same flags are compiled as one, which reads their
# headers once. None of this waits for PyTorch.
build_cpu_tests = $(BIN)/cmake -B $(BUILD)/$(1) -G Ninja -Wno-deprecated -DCMAKE_BUILD_TYPE=None \
	-DNEEDLEFISH_BUILD_TESTS=ON -DNEEDLEFISH_BUILD_CUDA=OFF \
	-DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 $(2) && \
	nice $(BIN)/cmake --build $(BUILD)/$(1)
TESTS := tests/cpp/needlefish_tests --gtest_brief=1

test-sanitized: | $(VENV)/.build-tools googletest
	$(call build_cpu_tests,sanitized,-DCMAKE_CXX_FLAGS='-Og -D_GLIBCXX_ASSERTIONS \
		-fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all')
	nice $(BUILD)/sanitized/$(TESTS)

# $(call emulate,emulator,processor,its instruction sets,build folder,tests)
emulate = NEEDLEFISH_EXPECTED_SETS=$(3) nice qemu-$(1) -cpu $(2) $(4)/$(TESTS) --gtest_filter='$(5)'
# Emulation is slow, so it leaves out the large cases of the blocking, which every set shares. A
# death test would start a process that is not emulated.
EMULATED := -*AwkwardK*:*AnyM*:*NumberOfThreads*:*SeveralBands*:*DeathTest*:Formats.*
BRIEFLY := InstructionSets.*:*EveryHeightOfTile:*OwnRow*
ARM := aarch64 -L /usr/aarch64-linux-gnu
HASWELL := Haswell-v4,check=off # QEMU would warn, in each thread, of system features it lacks.

test-arm: | $(VENV)/.build-tools emulators
	$(call build_cpu_tests,arm,--toolchain $(CURDIR)/cmake/aarch64.cmake -DCMAKE_CXX_FLAGS=-O1 \
		-DNEEDLEFISH_GOOGLETEST_SOURCE=/usr/src/googletest)
	$(call emulate,$(ARM),max,neon-i8mm+neon-dotprod+portable,$(BUILD)/arm,$(EMULATED))
	$(call emulate,$(ARM),cortex-a76,neon-dotprod+portable,$(BUILD)/arm,$(BRIEFLY))
	$(call emulate,$(ARM),cortex-a53,portable,$(BUILD)/arm,$(BRIEFLY))

# The library as it ships, on the first x86-64 and on the first with AVX2.
test-old-x86: EMULATED := $(EMULATED):Shard/*:Chooser.*:Tuning.*:Gpu*:*EveryDecoder*
test-old-x86: build-tests emulators
	$(call emulate,x86_64,Opteron_G1,portable,$(BUILD),$(EMULATED))
	$(call emulate,x86_64,$(HASWELL),avx2+portable,$(BUILD),$(BRIEFLY))

# These two need a GPU, and the second a CUDA toolkit.
test-architectures: build-tests
	NEEDLEFISH_CUDA_ARCH=sm_80 $(BIN)/python -m pytest -m gpu
	NEEDLEFISH_CUDA_ARCH=sm_86 $(BIN)/python -m pytest -m gpu

memcheck: build-tests
	for tool in memcheck racecheck synccheck; do PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer \
		--tool $$tool --kernel-name kns=needlefish --error-exitcode 1 \
		$(BIN)/python -m pytest -m sanitize || exit; done

# Refits the cost model to this GPU. It needs a CUDA toolkit.
TUNE_POINTS ?= hopper
TUNE_SECONDS ?= 900
tune: | $(VENV)/.build-tools
	$(BIN)/cmake -B $(BUILD)/tune -G Ninja -DNEEDLEFISH_BUILD_BENCHMARKS=ON
	$(BIN)/cmake --build $(BUILD)/tune
	$(BIN)/python benchmarks/tuning/points.py $(TUNE_POINTS) >$(BUILD)/tune/points.txt
	cd $(BUILD)/tune && benchmarks/sweep $(TUNE_SECONDS) <points.txt >results.txt
	$(BUILD)/tune/benchmarks/tuning/fit_costs src/cuda/tuning/fitted_costs.h <$(BUILD)/tune/results.txt

lint: lint-python lint-cpp

lint-python: build-tests
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	nice $(BIN)/mypy

lint-cpp: build-tests
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(call plain_commands,$(BUILD))
	nice $(BIN)/run-clang-tidy.py -quiet -j $(JOBS) -p $(BUILD)/lint -warnings-as-errors='*' \
		'^(?!$(abspath $(BUILD))/)'

format: $(VENV)/.linters
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff format

# One build serves the Python package, the C++ tests and clang-tidy.
install_package = $(INSTALL) --no-build-isolation --editable '$(1)' \
	--config-settings build-dir=$(BUILD) --config-settings cmake.define.NEEDLEFISH_BUILD_TESTS=$(2) \
	--config-settings cmake.define.$(PRECOMPILE)

build: $(VENV)/.torch
	$(call install_package,.,OFF)

build-tests: $(VENV)/.dependencies $(BUILD)/build.ninja googletest
	$(call install_package,.[dev],ON)
	$(BIN)/cmake --build $(BUILD)

# Only the binding needs PyTorch, so a first build compiles the rest while that is being installed.
$(BUILD)/build.ninja: | $(VENV)/.build-tools googletest
	$(BIN)/cmake -B $(BUILD) -G Ninja -DNEEDLEFISH_BUILD_TESTS=ON -D$(PRECOMPILE)
	nice $(BIN)/cmake --build $(BUILD)

# Each of these waits for the one before, because pip does not lock its environment.
$(VENV)/.build-tools: $(CONSTRAINTS)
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
# The lock makes targets that run side by side take turns, since apt would fail rather than wait.
apt_install = $(SUDO) flock Makefile sh -c \
	'apt-get update && apt-get install --yes --no-install-recommends $(1)'

system-python:
	@{ $(PYTHON) -c 'import ensurepip' && $(PYTHON)-config --includes; } >/dev/null 2>&1 || { \
		echo "Installing Python's venv and headers, with apt."; \
		$(call apt_install,python3-dev python3-venv); }

googletest:
	@$(CXX) -std=c++20 -E -x c++ -include gmock/gmock.h /dev/null >/dev/null 2>&1 || { \
		echo "Installing GoogleTest and GoogleMock. Without apt, install them yourself."; \
		$(call apt_install,libgtest-dev libgmock-dev); }

emulators: googletest
	@{ command -v qemu-aarch64 && command -v aarch64-linux-gnu-g++ && \
		test -d /usr/src/googletest; } >/dev/null || { \
		echo "Installing QEMU and a compiler for Arm, with apt."; \
		$(call apt_install,g++-aarch64-linux-gnu googletest qemu-user); }

lavapipe:
	@ls /usr/share/vulkan/icd.d/lvp_icd*.json \
		/usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json >/dev/null 2>&1 || { \
		echo "Installing lavapipe and Vulkan's validation layer, with apt."; \
		$(call apt_install,libvulkan1 mesa-vulkan-drivers vulkan-validationlayers); }
