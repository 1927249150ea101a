# One .deb for each component that was built.
set(CPACK_GENERATOR DEB)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The convd maintainers <root@localhost>" CACHE STRING
    "The Maintainer field of the packages")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "convolution, matmul and ONNX networks for many processes")
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE
    GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
set(same_version "(= ${PROJECT_VERSION})")

set(CPACK_DEBIAN_CLIENT_DESCRIPTION "convctl, and the C libraries with their headers.")
# libconvd loads OpenSSL only when it needs it, so dpkg-shlibdeps does not see it.
set(CPACK_DEBIAN_CLIENT_PACKAGE_DEPENDS "libssl3 | libssl3t64")
set(CPACK_DEBIAN_CLIENT_PACKAGE_RECOMMENDS ca-certificates)
# The shlibs file is for packages that link these libraries. The one that CPack generates would warn
# about every plug-in.
set(CPACK_DEBIAN_CLIENT_PACKAGE_CONTROL_EXTRA ${CMAKE_CURRENT_BINARY_DIR}/shlibs)
set(provider "${PROJECT_VERSION_MAJOR} convd-client (>= ${PROJECT_VERSION})")
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/shlibs "libconvd ${provider}\nlibconvd_onnx ${provider}\n")

set(CPACK_DEBIAN_DAEMON_PACKAGE_NAME convd)
set(CPACK_DEBIAN_DAEMON_DESCRIPTION "The daemon and its systemd units. By itself it serves on the CPU.")
string(JOIN ", " CPACK_DEBIAN_DAEMON_PACKAGE_DEPENDS "convd-client ${same_version}" init-system-helpers
       "systemd-standalone-sysusers | systemd" "systemd-standalone-tmpfiles | systemd")
set(CPACK_DEBIAN_DAEMON_PACKAGE_SUGGESTS "convd-cuda, convd-hip")
set(CPACK_DEBIAN_DAEMON_PACKAGE_CONTROL_EXTRA ${CMAKE_CURRENT_LIST_DIR}/postinst
    ${CMAKE_CURRENT_LIST_DIR}/prerm ${CMAKE_CURRENT_LIST_DIR}/postrm)

set(CPACK_DEBIAN_CUDA_DESCRIPTION "The plug-ins for NVIDIA GPUs. They use cuDNN and cuBLAS if present.")
set(CPACK_DEBIAN_CUDA_PACKAGE_DEPENDS "convd ${same_version}")
# NVIDIA's libraries are optional, and often come from outside dpkg.
set(CPACK_DEBIAN_CUDA_PACKAGE_SHLIBDEPS OFF)

set(CPACK_DEBIAN_HIP_DESCRIPTION "The plug-in for AMD GPUs.")
set(CPACK_DEBIAN_HIP_PACKAGE_DEPENDS "convd ${same_version}")

set(CPACK_COMPONENTS_ALL client daemon)
foreach(family cuda hip)
  if(TARGET convd_${family})
    list(APPEND CPACK_COMPONENTS_ALL ${family})
  endif()
endforeach()
include(CPack)
