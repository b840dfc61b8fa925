cmake_minimum_required(VERSION 3.25)
project(needlefish_example LANGUAGES CXX)

find_package(needlefish 0.1 REQUIRED)
add_executable(example main.cpp)
target_link_libraries(example PRIVATE needlefish::needlefish)
