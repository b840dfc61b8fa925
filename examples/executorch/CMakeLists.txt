cmake_minimum_required(VERSION 3.28)
project(needlefish_generate LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(needlefish 0.1 REQUIRED COMPONENTS executorch)
add_executable(generate generate.cpp)
target_compile_features(generate PRIVATE cxx_std_20)
target_link_libraries(generate PRIVATE
  needlefish::executorch executorch::backend_xnnpack executorch::kernels_optimized)
