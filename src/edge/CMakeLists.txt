target_sources(needlefish PRIVATE
  block_pool.cpp
  interpreter.cpp
  linear.cpp
  program.cpp
  tensors.cpp
  tokens.cpp
)
if(NEEDLEFISH_BUILD_VULKAN)
  target_sources(needlefish PRIVATE vulkan_program.cpp)
endif()
# PyTorch rounds the product before it adds a zero point.
set_source_files_properties(tokens.cpp TARGET_DIRECTORY needlefish
  PROPERTIES COMPILE_OPTIONS "-ffp-contract=off")
