add_executable(test_server_allocations test_failing_allocations.c)
target_link_libraries(test_server_allocations PRIVATE convd_server convd_test_support failing_allocator)
add_test(NAME server_allocations COMMAND test_server_allocations)

foreach(subject framed_socket health interval_tree memory_budget)
  add_executable(test_${subject} test_${subject}.c)
  target_link_libraries(test_${subject} PRIVATE convd_server convd_test_support)
  add_test(NAME ${subject} COMMAND test_${subject})
endforeach()
