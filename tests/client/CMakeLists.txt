add_executable(test_libconvd test_libconvd.c)
target_link_libraries(test_libconvd PRIVATE libconvd_static Threads::Threads)
target_link_options(test_libconvd PRIVATE
  LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=reallocarray,--wrap=strdup)
add_test(NAME libconvd COMMAND test_libconvd $<TARGET_FILE:convd>)

# Each public header must compile alone in the oldest language standards that it supports.
foreach(header convd convd_errors convd_graph convd_onnx)
  set(options -fsyntax-only -Wall -Wextra -Werror -pedantic-errors -I${PROJECT_BINARY_DIR}/include
    ${CMAKE_CURRENT_BINARY_DIR}/include_${header}.c)
  file(CONFIGURE OUTPUT include_${header}.c CONTENT "#include <${header}.h>\n")
  add_test(NAME header_${header}_c11 COMMAND ${CMAKE_C_COMPILER} -std=c11 ${options})
  add_test(NAME header_${header}_cxx11 COMMAND ${CMAKE_C_COMPILER} -x c++ -std=c++11 ${options})
endforeach()

foreach(benchmark round_trip feature_matrix)
  add_executable(${benchmark} ../bench/${benchmark}.c)
  target_link_libraries(${benchmark} PRIVATE libconvd)
endforeach()
