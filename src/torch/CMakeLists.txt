# Finds PyTorch without importing it, and without its CMake package, which wants a CUDA toolkit.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0], end='')"
  OUTPUT_VARIABLE torch_folder
  COMMAND_ERROR_IS_FATAL ANY)

add_library(needlefish_torch MODULE
  arguments.cpp
  bound_rows.cpp
  captures.cpp
  configurations.cpp
  diagnostics.cpp
  edge_linear.cpp
  edge_tokens.cpp
  experts.cpp
  fields.cpp
  foreign.cpp
  formats.cpp
  linear.cpp
  marlin_orders.cpp
  pack.cpp
  weights.cpp)
# PyTorch rounds the product before it adds a zero point.
set_source_files_properties(edge_tokens.cpp PROPERTIES COMPILE_OPTIONS "-ffp-contract=off")
set_target_properties(needlefish_torch PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON)
# PyTorch 2.11's stable ABI, whichever release provides the headers.
target_compile_definitions(needlefish_torch PRIVATE TORCH_TARGET_VERSION=0x020B000000000000)
target_include_directories(needlefish_torch SYSTEM PRIVATE
  ${torch_folder}/include ${NEEDLEFISH_CUDA_INCLUDE_DIR})
# The installed library needs no search path: importing torch has already loaded libtorch_cpu.
target_link_libraries(needlefish_torch PRIVATE
  needlefish ${torch_folder}/lib/libtorch_cpu.so ${CMAKE_DL_LIBS})

install(TARGETS needlefish_torch LIBRARY DESTINATION needlefish)
