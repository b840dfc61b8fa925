cmake_minimum_required(VERSION 3.25)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+(\\.[0-9]+)*" version "${version_line}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)
project(needlefish VERSION ${version} LANGUAGES CXX)

option(NEEDLEFISH_BUILD_CUDA "Build the GPU back end, which needs cuda.h and nvrtc.h" ${LINUX})
option(NEEDLEFISH_BUILD_VULKAN "Build the Vulkan back end, which needs its headers and glslang" OFF)
option(NEEDLEFISH_VULKAN_MATRICES "Give that back end cooperative matrices" ON)
option(NEEDLEFISH_BUILD_TORCH "Build the PyTorch binding" OFF)
option(NEEDLEFISH_BUILD_EXECUTORCH "Build the delegate for ExecuTorch 1.6 or later" OFF)
option(NEEDLEFISH_BUILD_TESTS "Build the C++ tests, which need GoogleTest" OFF)
option(NEEDLEFISH_BUILD_FUZZER "Build the fuzzer, which needs Clang" OFF)
option(NEEDLEFISH_BUILD_BENCHMARKS "Build the C++ benchmarks" OFF)
option(NEEDLEFISH_PRECOMPILE_HEADERS "Precompile other projects' headers, to build sooner" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Type of build" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wno-missing-field-initializers)
# A switch that leaves out an enumerator is an error, so the compiler lists what a new one needs.
add_compile_options(-Werror=switch)
if(CMAKE_UNITY_BUILD)
  add_compile_options(-Wno-shadow)  # One file's local names would shadow the constants of another.
endif()

include(GNUInstallDirs)

add_library(needlefish STATIC
  src/api/backend.cpp
  src/api/checks.cpp
  src/api/experts.cpp
  src/api/layout_text.cpp
  src/api/pack.cpp
  src/api/run.cpp
  src/core/bit_packing.cpp
  src/core/checks.cpp
  src/core/column_plan.cpp
  src/core/dequantize.cpp
  src/core/errors.cpp
  src/core/feedback_rounding.cpp
  src/core/float_bits.cpp
  src/core/grids.cpp
  src/core/names.cpp
  src/core/parallel.cpp
  src/core/prune.cpp
  src/core/quantize.cpp
  src/core/quantized_weight.cpp
  src/core/scales.cpp
  src/core/scheme.cpp
  src/core/sparsity.cpp
  src/core/superblocks.cpp
  src/formats/blocks.cpp
  src/formats/formats.cpp
  src/formats/marlin.cpp
  src/formats/sparse_formats.cpp
  src/formats/storage.cpp
  src/formats/stored_codes.cpp
  src/formats/words.cpp
)
# GCC vectorises a choice between floats only if no comparison may trap.
set_source_files_properties(src/core/feedback_rounding.cpp
  PROPERTIES COMPILE_OPTIONS "-fno-trapping-math")
add_library(needlefish::needlefish ALIAS needlefish)
target_compile_features(needlefish PUBLIC cxx_std_20)
set_target_properties(needlefish PROPERTIES
  POSITION_INDEPENDENT_CODE ON
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
)
# The binding, tests and benchmarks see the private headers too. An installed package does not.
target_include_directories(needlefish PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>"
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>"
)

add_subdirectory(src/cpu)
add_subdirectory(src/edge)
add_subdirectory(src/vulkan)
if(NEEDLEFISH_BUILD_CUDA)
  add_subdirectory(src/cuda)
  target_compile_definitions(needlefish PUBLIC "$<BUILD_INTERFACE:NEEDLEFISH_HAS_CUDA>")
elseif(NEEDLEFISH_BUILD_BENCHMARKS AND NOT NEEDLEFISH_BUILD_VULKAN)
  message(FATAL_ERROR "The benchmarks need NEEDLEFISH_BUILD_CUDA or NEEDLEFISH_BUILD_VULKAN")
endif()

if(NEEDLEFISH_BUILD_TORCH)
  add_subdirectory(src/torch)
endif()
if(NEEDLEFISH_BUILD_EXECUTORCH)
  add_subdirectory(src/executorch)
endif()
if(NEEDLEFISH_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(NEEDLEFISH_BUILD_FUZZER)
  add_executable(needlefish_fuzzer tests/cpp/fuzz/fuzz_targets.cpp)
  target_link_libraries(needlefish_fuzzer PRIVATE needlefish -fsanitize=fuzzer)
endif()
if(NEEDLEFISH_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
if(NEEDLEFISH_PRECOMPILE_HEADERS)
  include(cmake/precompiled_headers.cmake)
endif()

include(cmake/package.cmake)
