# Programs that use the installed package, as an application would.
cmake_minimum_required(VERSION 3.28)
project(needlefish_delegate_tests LANGUAGES CXX)

find_package(needlefish REQUIRED COMPONENTS executorch)
add_executable(run_file run_file.cpp)
target_link_libraries(run_file PRIVATE needlefish::executorch)
add_subdirectory(../../examples/executorch example)
