pkg_check_modules(SERVER_LIBRARIES REQUIRED IMPORTED_TARGET GLOBAL libuv libcjson libxxhash)
pkg_check_modules(NANOMSG REQUIRED IMPORTED_TARGET GLOBAL nanomsg)
pkg_check_modules(SYSTEMD REQUIRED IMPORTED_TARGET libsystemd)
pkg_check_modules(MICROHTTPD REQUIRED IMPORTED_TARGET libmicrohttpd)

# Everything but the entry point and the endpoints, so that a test can drive the request path.
convd_list_sources(sources config inference jobs monitoring rpc state transport util)
list(FILTER sources EXCLUDE REGEX "/(command_line|relay)\\.c$")
add_library(convd_server STATIC server.c ${sources})
target_link_libraries(convd_server PUBLIC convd_tuning convd_proto convd_settings
                                          PkgConfig::SERVER_LIBRARIES m)

convd_list_sources(sources . endpoints)
list(FILTER sources EXCLUDE REGEX "/server\\.c$")
add_executable(convd config/command_line.c transport/relay.c ${sources})
target_link_libraries(convd PRIVATE convd_server PkgConfig::NANOMSG PkgConfig::SYSTEMD
                                    PkgConfig::MICROHTTPD)
install(TARGETS convd DESTINATION bin COMPONENT daemon)
