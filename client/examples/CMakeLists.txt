# Links the generated messages, and none of convd's own code.
add_executable(stock_nanomsg stock_nanomsg.c)
target_include_directories(stock_nanomsg SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/generated/proto)
target_link_libraries(stock_nanomsg PRIVATE convd_proto PkgConfig::NANOMSG)

add_executable(first_conv first_conv.c)
target_link_libraries(first_conv PRIVATE libconvd)
