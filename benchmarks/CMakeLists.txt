if(NEEDLEFISH_BUILD_VULKAN)
  add_executable(vulkan_benchmark vulkan.cpp)
  target_link_libraries(vulkan_benchmark PRIVATE needlefish)
endif()
if(NOT NEEDLEFISH_BUILD_CUDA)
  return()
endif()

if(NOT TARGET needlefish_tuning) # The tests may have added it.
  add_subdirectory(tuning)
endif()

enable_language(CUDA)
add_executable(sweep sweep.cu)
set_target_properties(sweep PROPERTIES CUDA_ARCHITECTURES 80) # With PTX, for later GPUs.
set_property(TARGET sweep PROPERTY COMPILE_OPTIONS -std=c++20 --expt-relaxed-constexpr)
target_link_libraries(sweep PRIVATE needlefish_tuning)
