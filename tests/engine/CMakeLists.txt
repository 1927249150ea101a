function(convd_add_test_program name)
  add_executable(${name} ${name}.c ${ARGN})
  target_link_libraries(${name} PRIVATE convd_test_support)
endfunction()

get_directory_property(instruction_sets DIRECTORY ${PROJECT_SOURCE_DIR}/engine/cpu
  DEFINITION instruction_sets)

set(CONVD_RANDOM_ARGUMENTS "--count;300" CACHE STRING
  "Arguments of test_random_problems under CTest, as a list")
convd_add_test_program(test_random_problems)
# A plan's partition into tasks depends on the thread count, so each set runs with two counts.
set(seed 0)
foreach(isa IN LISTS instruction_sets)
  foreach(threads 1 5)
    math(EXPR seed "${seed} + 1")
    add_test(NAME random_${isa}_${threads}_threads COMMAND test_random_problems
      --isa ${isa} --threads ${threads} --seed ${seed} ${CONVD_RANDOM_ARGUMENTS})
    set_tests_properties(random_${isa}_${threads}_threads PROPERTIES SKIP_RETURN_CODE 77)
  endforeach()
endforeach()

foreach(name accumulation_error jobs planner reference validator)
  convd_add_test_program(test_${name})
  add_test(NAME ${name} COMMAND test_${name})
endforeach()
# Starts the longest test first, so that the others run in parallel with it.
set_tests_properties(accumulation_error PROPERTIES COST 100)

# Sanitizers and emulation slow the kernels down by more than this test's margin.
convd_add_test_program(test_task_length)
if(NOT CONVD_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  add_test(NAME task_length COMMAND test_task_length)
endif()

foreach(name allocations graph_allocations)
  convd_add_test_program(test_${name})
  target_link_libraries(test_${name} PRIVATE failing_allocator)
  add_test(NAME ${name} COMMAND test_${name})
endforeach()
