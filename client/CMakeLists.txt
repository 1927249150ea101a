convd_list_sources(sources lib lib/base lib/jobs lib/memory lib/models lib/transport)
add_library(convd_client OBJECT ${sources})
target_link_libraries(convd_client PRIVATE convd_proto)
# Uses only OpenSSL's headers: the library is loaded when a URL requests TLS.
pkg_check_modules(OPENSSL REQUIRED libssl>=3)
target_include_directories(convd_client SYSTEM PRIVATE ${OPENSSL_INCLUDE_DIRS})

# Programs include <convd.h>, as they do once it is installed.
configure_file(include/convd.h ${PROJECT_BINARY_DIR}/include/convd.h COPYONLY)
configure_file(include/convd_graph.h ${PROJECT_BINARY_DIR}/include/convd_graph.h COPYONLY)

function(add_libconvd target kind)
  add_library(${target} ${kind} $<TARGET_OBJECTS:convd_client>)
  target_link_libraries(${target} PUBLIC $<BUILD_INTERFACE:convd_errors>
                        PRIVATE convd_proto convd_shape Threads::Threads ${CMAKE_DL_LIBS})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME convd)
endfunction()

# Installs the shared library `target` as convd::<exported>. The other arguments are its headers.
function(install_library target exported)
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${exported}
                        VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
  target_include_directories(${target} INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  install(TARGETS ${target} EXPORT convd COMPONENT client)
  install(FILES ${ARGN} TYPE INCLUDE COMPONENT client)
endfunction()

add_libconvd(libconvd_static STATIC)
# The wheel has only programs and the Python module, which are linked statically.
if(SKBUILD)
  add_library(libconvd ALIAS libconvd_static)
else()
  add_libconvd(libconvd SHARED)
  # A client's background thread may outlive convd_close by a moment, so dlclose must not unmap it.
  target_link_options(libconvd PRIVATE LINKER:-z,nodelete)
  install_library(libconvd convd include/convd.h include/convd_graph.h
                  ${PROJECT_BINARY_DIR}/include/convd_errors.h)
endif()

add_subdirectory(onnx)
add_subdirectory(python)
add_subdirectory(convctl)
if(CONVD_TESTS AND NOT CONVD_CLIENT_ONLY)
  add_subdirectory(examples)
endif()
