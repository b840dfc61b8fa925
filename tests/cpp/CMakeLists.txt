set(NEEDLEFISH_GOOGLETEST_SOURCE "" CACHE PATH "GoogleTest's source, if none is installed for the target")
if(NEEDLEFISH_GOOGLETEST_SOURCE)
  add_subdirectory(${NEEDLEFISH_GOOGLETEST_SOURCE} googletest EXCLUDE_FROM_ALL SYSTEM)
else()
  find_package(GTest REQUIRED)
endif()
include(GoogleTest)

if(NEEDLEFISH_BUILD_CUDA)
  add_subdirectory("${PROJECT_SOURCE_DIR}/benchmarks/tuning" tuning)
endif()

# Compiling the tests takes far longer than running them.
add_compile_options(-O1)

file(GLOB test_sources CONFIGURE_DEPENDS */*_test.cpp)
if(NOT NEEDLEFISH_BUILD_CUDA)
  list(FILTER test_sources EXCLUDE REGEX "/cuda/[^/]*$")
endif()
add_executable(needlefish_tests fuzz/fuzz_targets.cpp support/support.cpp ${test_sources})
target_link_libraries(needlefish_tests PRIVATE needlefish::needlefish GTest::gtest_main)
gtest_discover_tests(needlefish_tests DISCOVERY_MODE PRE_TEST)

set(prefix "${CMAKE_CURRENT_BINARY_DIR}/prefix")
add_test(NAME Package.Installs COMMAND "${CMAKE_COMMAND}"
  --install "${PROJECT_BINARY_DIR}" --component library --prefix "${prefix}")
add_test(NAME Package.BuildsAndRunsTheExample COMMAND "${CMAKE_CTEST_COMMAND}"
  --build-and-test "${PROJECT_SOURCE_DIR}/examples/cpp" "${CMAKE_CURRENT_BINARY_DIR}/example"
  --build-generator "${CMAKE_GENERATOR}"
  --build-makeprogram "${CMAKE_MAKE_PROGRAM}"
  --build-options "-DCMAKE_PREFIX_PATH=${prefix}" "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
                  "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}"
  --test-command example)
set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP package)
set_tests_properties(Package.BuildsAndRunsTheExample PROPERTIES FIXTURES_REQUIRED package)

if(NEEDLEFISH_BUILD_CUDA)
  target_link_libraries(needlefish_tests PRIVATE needlefish_tuning)
  set_source_files_properties(cuda/tuning_test.cpp PROPERTIES COMPILE_DEFINITIONS
    NEEDLEFISH_FITTED_COSTS="${PROJECT_SOURCE_DIR}/src/cuda/tuning/fitted_costs.h")
  add_subdirectory(cuda/runtime)
endif()

if(NEEDLEFISH_BUILD_VULKAN)
  add_subdirectory(vulkan/device)
endif()
