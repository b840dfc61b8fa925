# These tests are a program of their own, because they run once for each driver and its settings.
add_executable(needlefish_vulkan_tests
  ../../support/support.cpp
  interface_test.cpp
  linear_test.cpp
  test_device.cpp)
target_link_libraries(needlefish_vulkan_tests PRIVATE needlefish::needlefish GTest::gtest_main)
add_test(NAME Vulkan.OnTheDefaultDevice COMMAND needlefish_vulkan_tests)
