# Installs the library and its public headers for find_package(needlefish).
include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/needlefish")
set(version_file "${PROJECT_BINARY_DIR}/needlefishConfigVersion.cmake")
write_basic_package_version_file("${version_file}" COMPATIBILITY AnyNewerVersion)
set(config_file "${PROJECT_BINARY_DIR}/needlefishConfig.cmake")
configure_file(cmake/needlefishConfig.cmake.in "${config_file}" @ONLY)

set(component COMPONENT library)
if(SKBUILD)
  list(APPEND component EXCLUDE_FROM_ALL)  # A wheel holds the binding alone.
endif()

install(TARGETS needlefish EXPORT needlefishTargets ${component})
install(DIRECTORY include/needlefish TYPE INCLUDE ${component})
install(EXPORT needlefishTargets NAMESPACE needlefish:: DESTINATION "${package_dir}" ${component})
install(FILES "${config_file}" "${version_file}" DESTINATION "${package_dir}" ${component})

if(NEEDLEFISH_BUILD_EXECUTORCH)
  install(TARGETS needlefish_delegate needlefish_executorch EXPORT needlefishDelegate ${component})
  install(EXPORT needlefishDelegate NAMESPACE needlefish:: DESTINATION "${package_dir}"
    ${component})
endif()
