pkg_check_modules(CJSON REQUIRED IMPORTED_TARGET libcjson)

# The parsers of untrusted files are a separate library, so that the fuzz targets can link them.
convd_list_sources(parser_sources npy parse)
add_library(convctl_formats STATIC error.c output/atomic_file.c ${parser_sources})
target_link_libraries(convctl_formats PUBLIC libconvd convd_proto convd_settings convd_shape
                                             PkgConfig::CJSON)

convd_list_sources(sources . commands output)
list(FILTER sources EXCLUDE REGEX "/(error|atomic_file)\\.c$")
add_executable(convctl ${sources})
target_link_libraries(convctl PRIVATE convctl_formats libconvd_onnx_static m)
if(SKBUILD)
  install(TARGETS convctl DESTINATION ${SKBUILD_SCRIPTS_DIR})
  if(NOT CONVD_CLIENT_ONLY)
    # The daemon loads its configured models with the convctl beside it.
    install(TARGETS convctl DESTINATION bin)
  endif()
else()
  set_target_properties(convctl PROPERTIES INSTALL_RPATH $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
  install(TARGETS convctl COMPONENT client)
endif()
