# Installs the CMake package and the pkg-config files. Both are relocatable.
include(CMakePackageConfigHelpers)
write_basic_package_version_file(convd-config-version.cmake COMPATIBILITY SameMajorVersion)
set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/convd)
install(EXPORT convd NAMESPACE convd:: FILE convd-targets.cmake DESTINATION ${package_directory}
        COMPONENT client)
install(FILES convd-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/convd-config-version.cmake
        DESTINATION ${package_directory} COMPONENT client)

function(add_pkg_config library description requires)
  cmake_path(RELATIVE_PATH CMAKE_INSTALL_PREFIX
             BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig OUTPUT_VARIABLE pc_to_prefix)
  configure_file(convd.pc.in ${library}.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${library}.pc
          DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT client)
endfunction()

add_pkg_config(convd "The client library of the convd daemon" "")
add_pkg_config(convd_onnx "The ONNX importer for convd" convd)
