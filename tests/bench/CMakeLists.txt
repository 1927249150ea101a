find_library(CJSON_LIBRARY cjson)
if(NOT CJSON_LIBRARY OR CMAKE_CROSSCOMPILING)
  message(STATUS "Benchmarks: not built, because they need cJSON and a native build")
  return()
endif()

add_library(convd_bench_support STATIC engine_run.c measure.c shapes.c worker.c)
target_link_libraries(convd_bench_support PUBLIC convd_test_support ${CJSON_LIBRARY})
set_source_files_properties(measure.c PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

add_executable(bench_engine bench_engine.c scaling.c)
target_link_libraries(bench_engine PRIVATE convd_bench_support)

# The workers that compare.py runs.
add_executable(engine_worker engine_worker.c)
target_link_libraries(engine_worker PRIVATE convd_bench_support)
add_library(python_case MODULE python_case.c)
target_link_libraries(python_case PRIVATE convd_bench_support)

set(CONVD_ONEDNN "" CACHE PATH "Where oneDNN 3 is installed, for the comparison with peers")
if(CONVD_ONEDNN)
  add_executable(onednn_worker onednn_worker.c)
  target_include_directories(onednn_worker SYSTEM PRIVATE ${CONVD_ONEDNN}/include)
  target_link_libraries(onednn_worker PRIVATE convd_bench_support ${CONVD_ONEDNN}/lib/libdnnl.so)
endif()

if(TARGET convd)
  pkg_check_modules(MICROHTTPD REQUIRED IMPORTED_TARGET libmicrohttpd)
  add_executable(http_round_trip http_round_trip.c)
  target_link_libraries(http_round_trip PRIVATE PkgConfig::MICROHTTPD)
endif()
