cmake_minimum_required(VERSION 3.28)  # ExecuTorch's package has no targets for older ones.

# Unless CMAKE_PREFIX_PATH leads to another, this is the ExecuTorch that Python would import.
find_package(Python COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import executorch; print(*executorch.__path__, sep=';', end='')"
  OUTPUT_VARIABLE executorch_folders
  ERROR_QUIET)
find_package(executorch 1.6 REQUIRED HINTS ${executorch_folders})
set(executorch_VERSION ${executorch_VERSION} PARENT_SCOPE)

add_library(needlefish_delegate STATIC backend.cpp)
add_library(needlefish::delegate ALIAS needlefish_delegate)
set_target_properties(needlefish_delegate PROPERTIES
  EXPORT_NAME delegate
  POSITION_INDEPENDENT_CODE ON
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
)
target_link_libraries(needlefish_delegate PRIVATE needlefish $<COMPILE_ONLY:executorch::runtime>)

# Nothing names the delegate, which registers itself, so a linker would otherwise leave it out.
add_library(needlefish_executorch INTERFACE)
add_library(needlefish::executorch ALIAS needlefish_executorch)
set_target_properties(needlefish_executorch PROPERTIES EXPORT_NAME executorch)
target_link_libraries(needlefish_executorch INTERFACE
  $<LINK_LIBRARY:WHOLE_ARCHIVE,needlefish::delegate> executorch::runtime)

# What needlefish.executorch.load() opens. ExecuTorch has no stable ABI, so the name says which
# release it is for. Its targets would add the path of the build's environment to the search path.
if(NEEDLEFISH_BUILD_TORCH)
  add_library(needlefish_python_delegate MODULE $<TARGET_OBJECTS:needlefish_delegate>)
  set_target_properties(needlefish_python_delegate PROPERTIES
    OUTPUT_NAME needlefish_executorch-${executorch_VERSION})
  target_link_libraries(needlefish_python_delegate PRIVATE
    needlefish $<TARGET_FILE:executorch::runtime> $<TARGET_FILE:executorch::threadpool>)
  install(TARGETS needlefish_python_delegate LIBRARY DESTINATION needlefish)
endif()
