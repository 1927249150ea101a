# <convd_errors.h>, which the client's public header includes.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/proto/convd.proto)
file(STRINGS ${PROJECT_SOURCE_DIR}/proto/convd.proto error_lines REGEX "^  ERROR_[A-Z_]+ = ")
foreach(line IN LISTS error_lines)
  string(REGEX MATCH "ERROR_([A-Z_]+) = ([0-9]+); +// (.*)" matched "${line}")
  string(TOLOWER ${CMAKE_MATCH_1} lower)
  string(APPEND error_map
         " \\\n    X(${CMAKE_MATCH_1}, ${CMAKE_MATCH_2}, \"${lower}\", \"${CMAKE_MATCH_3}\")")
  string(APPEND error_enum
         "\n    CONVD_${CMAKE_MATCH_1} = ${CMAKE_MATCH_2}, /* ${CMAKE_MATCH_3} */")
endforeach()
configure_file(convd_errors.h.in ${PROJECT_BINARY_DIR}/include/convd_errors.h @ONLY)
add_library(convd_errors INTERFACE)
target_include_directories(convd_errors INTERFACE ${PROJECT_BINARY_DIR}/include)

add_library(convd_common STATIC error.c fd_passing.c interval_tree.c operators.c setting_values.c
                                shared_mapping.c utf8.c)
target_link_libraries(convd_common PUBLIC convd_errors)

if(NOT CONVD_ENGINE_ONLY)
  pkg_check_modules(INIH REQUIRED IMPORTED_TARGET GLOBAL inih)
  add_library(convd_settings STATIC ini_reader.c model_config.c)
  target_link_libraries(convd_settings PUBLIC convd_common PRIVATE PkgConfig::INIH)
endif()
