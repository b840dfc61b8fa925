find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
list(FILTER test_sources EXCLUDE REGEX "/runtime_[^/]*$")
add_executable(needlefish_tests ${test_sources})
target_link_libraries(needlefish_tests PRIVATE needlefish::needlefish GTest::gtest_main)
gtest_discover_tests(needlefish_tests DISCOVERY_MODE PRE_TEST)

include(runtime_tests.cmake)
