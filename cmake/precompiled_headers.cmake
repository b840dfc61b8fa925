# Parsing other projects' headers is over a third of the time that most files take to compile.
set(standard_headers
  <algorithm> <array> <bit> <cmath> <cstddef> <cstdint> <cstring> <functional> <limits> <memory>
  <numeric> <optional> <span> <sstream> <stdexcept> <string> <string_view> <tuple> <utility>
  <vector>)

# The further arguments are the headers that the target has besides those.
function(precompile_headers target)
  target_precompile_headers(${target} PRIVATE ${standard_headers} ${ARGN})
  # A precompiled header serves only the flags that it was compiled with.
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    get_source_file_property(flags ${source} TARGET_DIRECTORY ${target} COMPILE_OPTIONS)
    if(flags)
      set_source_files_properties(${source} TARGET_DIRECTORY ${target}
        PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
    endif()
  endforeach()
endfunction()

precompile_headers(needlefish)
if(NEEDLEFISH_BUILD_TORCH)
  precompile_headers(needlefish_torch
    <torch/csrc/stable/library.h> <torch/csrc/stable/ops.h> <torch/csrc/stable/tensor.h>)
endif()
if(NEEDLEFISH_BUILD_TESTS)
  precompile_headers(needlefish_tests <gtest/gtest.h> <random>)
endif()
