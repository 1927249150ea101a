add_subdirectory(shape)

convd_list_sources(sources . axis_ops graph graph/lowering graph/operators graph/passes solvers)
add_library(convd_engine STATIC ${sources})
target_link_libraries(convd_engine PUBLIC convd_shape Threads::Threads m)

add_subdirectory(cpu)
if(NOT CONVD_ENGINE_ONLY)
  add_subdirectory(tuning)
endif()
add_subdirectory(gpu)
