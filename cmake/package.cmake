# Installs the library and its public headers for find_package(needlefish).
include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/needlefish")
set(version_file "${PROJECT_BINARY_DIR}/needlefishConfigVersion.cmake")
write_basic_package_version_file("${version_file}" COMPATIBILITY AnyNewerVersion)

set(component COMPONENT library)
if(SKBUILD)
  list(APPEND component EXCLUDE_FROM_ALL)  # A wheel holds the binding alone.
endif()

install(TARGETS needlefish EXPORT needlefishTargets ${component})
install(DIRECTORY include/needlefish TYPE INCLUDE ${component})
install(EXPORT needlefishTargets NAMESPACE needlefish:: DESTINATION "${package_dir}" ${component})
install(FILES cmake/needlefishConfig.cmake "${version_file}" DESTINATION "${package_dir}"
  ${component})
