# These tests are a program of their own, because each forks a process that must not yet have opened
# the driver or NVRTC.
add_library(needlefish_mock_driver SHARED mock_driver.cpp)
set_target_properties(needlefish_mock_driver PROPERTIES
  OUTPUT_NAME cuda
  SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/mock_driver)
target_include_directories(needlefish_mock_driver PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(needlefish_mock_driver SYSTEM PRIVATE ${NEEDLEFISH_CUDA_INCLUDE_DIR})

add_library(needlefish_mock_nvrtc SHARED mock_nvrtc.cpp)
target_include_directories(needlefish_mock_nvrtc SYSTEM PRIVATE ${NEEDLEFISH_CUDA_INCLUDE_DIR})

add_executable(needlefish_runtime_tests
  cache_test.cpp
  compiler_test.cpp
  driver_test.cpp
  warm_test.cpp)
target_include_directories(needlefish_runtime_tests SYSTEM PRIVATE ${NEEDLEFISH_CUDA_INCLUDE_DIR})
target_compile_definitions(needlefish_runtime_tests PRIVATE
  NEEDLEFISH_MOCK_DRIVER="$<TARGET_FILE:needlefish_mock_driver>"
  NEEDLEFISH_MOCK_NVRTC="$<TARGET_FILE:needlefish_mock_nvrtc>")
target_link_libraries(needlefish_runtime_tests PRIVATE
  needlefish::needlefish GTest::gmock GTest::gtest_main ${CMAKE_DL_LIBS})
add_dependencies(needlefish_runtime_tests needlefish_mock_driver needlefish_mock_nvrtc)
gtest_discover_tests(needlefish_runtime_tests DISCOVERY_MODE PRE_TEST)
