pkg_check_modules(PROTOBUF_C REQUIRED IMPORTED_TARGET GLOBAL libprotobuf-c)
find_program(PROTOC_C protoc-c REQUIRED)

set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
add_custom_command(
  OUTPUT ${generated}/proto/convd.pb-c.c ${generated}/proto/convd.pb-c.h
  COMMAND ${PROTOC_C} --proto_path=${PROJECT_SOURCE_DIR} --c_out=${generated}
          ${CMAKE_CURRENT_SOURCE_DIR}/convd.proto
  DEPENDS convd.proto)

add_library(convd_proto STATIC ${generated}/proto/convd.pb-c.c decode_arena.c frame.c)
target_include_directories(convd_proto SYSTEM PUBLIC ${generated})
target_link_libraries(convd_proto PUBLIC convd_common PkgConfig::PROTOBUF_C)
