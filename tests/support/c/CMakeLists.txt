convd_list_sources(sources .)
list(FILTER sources EXCLUDE REGEX "/failing_allocator\\.c$")
add_library(convd_test_support STATIC ${sources})
target_link_libraries(convd_test_support PUBLIC convd_engine m)

add_library(failing_allocator OBJECT failing_allocator.c)
foreach(allocator malloc calloc realloc reallocarray aligned_alloc posix_memalign free
                  mmap munmap tsearch tdelete)
  target_link_options(failing_allocator INTERFACE LINKER:--wrap=${allocator})
endforeach()
