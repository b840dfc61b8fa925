include(${PROJECT_SOURCE_DIR}/cmake/cuda_headers.cmake)
include(${PROJECT_SOURCE_DIR}/cmake/embed_headers.cmake)

set(embedded_headers ${CMAKE_CURRENT_BINARY_DIR}/embedded_headers.cpp)
needlefish_embed_headers(${embedded_headers})

target_sources(needlefish PRIVATE
  architecture.cpp
  cache_eviction.cpp
  compiler.cpp
  device.cpp
  driver.cpp
  kernel_cache.cpp
  module.cpp
  nvrtc_library.cpp
  ${embedded_headers})
target_include_directories(needlefish SYSTEM PRIVATE ${NEEDLEFISH_CUDA_INCLUDE_DIR})
target_link_libraries(needlefish PRIVATE ${CMAKE_DL_LIBS})
