target_sources(needlefish PRIVATE pack.cpp packed_layout.cpp)
if(NOT NEEDLEFISH_BUILD_VULKAN)
  return()
endif()

find_path(NEEDLEFISH_VULKAN_INCLUDE_DIR vulkan/vulkan_core.h REQUIRED
  HINTS ENV VULKAN_SDK PATH_SUFFIXES include DOC "A folder that holds Vulkan's headers")
find_program(NEEDLEFISH_GLSLANG glslangValidator REQUIRED
  HINTS ENV VULKAN_SDK PATH_SUFFIXES bin DOC "The compiler of GLSL")

# Compiles shaders/SOURCE.comp to an array of words called NAME, which pipelines.cpp includes.
file(GLOB shader_headers CONFIGURE_DEPENDS shaders/*.glsl shaders/*.h)
set(spirv_folder ${CMAKE_CURRENT_BINARY_DIR}/spirv)
file(MAKE_DIRECTORY ${spirv_folder})
function(needlefish_add_shader name source)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/shaders/${source}.comp)
  add_custom_command(OUTPUT ${spirv_folder}/${name}.inc
    COMMAND ${NEEDLEFISH_GLSLANG} --quiet --target-env vulkan1.1 ${ARGN} --variable-name ${name}
      -o ${spirv_folder}/${name}.inc ${source}
    DEPENDS ${source} ${shader_headers})
  set(spirv ${spirv} ${spirv_folder}/${name}.inc PARENT_SCOPE)
endfunction()

needlefish_add_shader(prepare prepare)
needlefish_add_shader(add_parts add_parts)
foreach(product few_rows tiled)
  needlefish_add_shader(${product} ${product})
  needlefish_add_shader(${product}_int8 ${product} -DINT8_X)
  needlefish_add_shader(${product}_dot ${product} -DINT8_X -DHAS_DOT_PRODUCT)
endforeach()

if(NEEDLEFISH_VULKAN_MATRICES)
  file(STRINGS ${NEEDLEFISH_VULKAN_INCLUDE_DIR}/vulkan/vulkan_core.h has_matrices
    REGEX "define VK_KHR_cooperative_matrix ")
  if(NOT has_matrices)
    message(FATAL_ERROR "Cooperative matrices need Vulkan's headers 1.3.255 and glslang 13, or later. "
      "Set VULKAN_SDK to a folder that has them, or pass -DNEEDLEFISH_VULKAN_MATRICES=OFF.")
  endif()
  needlefish_add_shader(matrix matrix --target-env spirv1.5)
  target_compile_definitions(needlefish PRIVATE NEEDLEFISH_VULKAN_MATRICES)
endif()

add_custom_target(needlefish_spirv DEPENDS ${spirv})
add_dependencies(needlefish needlefish_spirv)
target_sources(needlefish PRIVATE
  call.cpp
  commands.cpp
  driver.cpp
  host_call.cpp
  linear.cpp
  own_device.cpp
  pipelines.cpp
  public_classes.cpp
  queue.cpp
  self_check.cpp
  tiling.cpp
)
target_include_directories(needlefish SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(needlefish SYSTEM PUBLIC
  "$<BUILD_INTERFACE:${NEEDLEFISH_VULKAN_INCLUDE_DIR}>")
target_compile_definitions(needlefish PUBLIC "$<BUILD_INTERFACE:NEEDLEFISH_HAS_VULKAN>")
target_link_libraries(needlefish PRIVATE ${CMAKE_DL_LIBS})
