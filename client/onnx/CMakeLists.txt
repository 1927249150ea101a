set(generated ${PROJECT_BINARY_DIR}/generated/client/onnx)
add_custom_command(
  OUTPUT ${generated}/onnx.pb-c.c ${generated}/onnx.pb-c.h
  COMMAND ${PROTOC_C} --proto_path=${PROJECT_SOURCE_DIR} --c_out=${PROJECT_BINARY_DIR}/generated
          ${CMAKE_CURRENT_SOURCE_DIR}/onnx.proto
  DEPENDS onnx.proto)

convd_list_sources(sources .)
add_library(convd_importer OBJECT ${generated}/onnx.pb-c.c ${sources})
target_link_libraries(convd_importer PRIVATE convd_proto)
configure_file(../include/convd_onnx.h ${PROJECT_BINARY_DIR}/include/convd_onnx.h COPYONLY)

function(add_libconvd_onnx target kind)
  add_library(${target} ${kind} $<TARGET_OBJECTS:convd_importer>)
  target_link_libraries(${target} PUBLIC $<BUILD_INTERFACE:convd_errors> PRIVATE convd_proto m)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME convd_onnx)
endfunction()

add_libconvd_onnx(libconvd_onnx_static STATIC)
if(NOT SKBUILD)
  add_libconvd_onnx(libconvd_onnx SHARED)
  target_link_libraries(libconvd_onnx INTERFACE libconvd)
  install_library(libconvd_onnx onnx ../include/convd_onnx.h)
endif()
