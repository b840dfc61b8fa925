# Installs the library and its public headers for find_package(needlefish).
include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/needlefish")
set(version_file "${PROJECT_BINARY_DIR}/needlefishConfigVersion.cmake")
write_basic_package_version_file("${version_file}" COMPATIBILITY AnyNewerVersion)

install(TARGETS needlefish EXPORT needlefishTargets COMPONENT library)
install(DIRECTORY include/needlefish TYPE INCLUDE COMPONENT library)
install(EXPORT needlefishTargets NAMESPACE needlefish:: DESTINATION "${package_dir}"
  COMPONENT library)
install(FILES cmake/needlefishConfig.cmake "${version_file}" DESTINATION "${package_dir}"
  COMPONENT library)
