# Finds PyTorch without importing it, and without its CMake package, which wants a CUDA toolkit.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0], end='')"
  OUTPUT_VARIABLE torch_folder
  COMMAND_ERROR_IS_FATAL ANY)

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# The binding uses PyTorch 2.11's stable ABI, whichever release provides the headers.
add_compile_definitions(TORCH_TARGET_VERSION=0x020B000000000000)
include_directories(SYSTEM ${torch_folder}/include)

add_library(needlefish_torch MODULE
  arguments.cpp
  blocks.cpp
  bound_rows.cpp
  calibration.cpp
  cuda_schemas.cpp
  edge_linear.cpp
  embedding.cpp
  experts.cpp
  fields.cpp
  formats.cpp
  instruction_sets.cpp
  linear.cpp
  marlin_orders.cpp
  pack.cpp
  schemes.cpp
  stored_codes.cpp
  vulkan.cpp
  weights.cpp)
# The installed library needs no search path: importing torch has already loaded libtorch_cpu.
target_link_libraries(needlefish_torch PRIVATE
  needlefish ${torch_folder}/lib/libtorch_cpu${CMAKE_SHARED_LIBRARY_SUFFIX})

if(NEEDLEFISH_BUILD_CUDA)
  target_sources(needlefish_torch PRIVATE
    cuda/configurations.cpp
    cuda/diagnostics.cpp
    cuda/expand.cpp
    cuda/foreign.cpp
    cuda/streams.cpp)
  target_include_directories(needlefish_torch SYSTEM PRIVATE ${NEEDLEFISH_CUDA_INCLUDE_DIR})
  target_link_libraries(needlefish_torch PRIVATE ${CMAKE_DL_LIBS})
  if(NEEDLEFISH_BUILD_TESTS)
    # This is the only file of the binding that a build without CUDA has and this one lacks.
    add_library(needlefish_torch_without_cuda OBJECT without_cuda.cpp)
    target_link_libraries(needlefish_torch_without_cuda PRIVATE needlefish)
  endif()
else()
  target_sources(needlefish_torch PRIVATE without_cuda.cpp)
endif()

install(TARGETS needlefish_torch LIBRARY DESTINATION needlefish)
