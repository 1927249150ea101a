option(CONVD_FUZZ "Link the fuzz targets with libFuzzer, which needs clang; see run.sh" OFF)

# Without libFuzzer the targets are still compiled, so that an interface change cannot break them
# unnoticed.
function(convd_add_fuzz_target name)
  if(CONVD_FUZZ)
    add_executable(fuzz_${name} ${name}.c)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${name} OBJECT ${name}.c)
  endif()
  target_link_libraries(fuzz_${name} PRIVATE ${ARGN})
endfunction()

convd_add_fuzz_target(descriptors convctl_formats)
convd_add_fuzz_target(npy convctl_formats)
convd_add_fuzz_target(onnx libconvd_onnx_static)

add_library(fuzz_daemon STATIC daemon.c)
target_link_libraries(fuzz_daemon PUBLIC convd_server)
convd_add_fuzz_target(frames fuzz_daemon)
convd_add_fuzz_target(http fuzz_daemon)
convd_add_fuzz_target(requests fuzz_daemon)

# The kernels compile much faster without optimization, and their coverage would only divert the
# fuzzer from the parsers. The sanitizers still check them.
foreach(isa generic avx2 avx512 neon)
  if(CONVD_FUZZ AND TARGET convd_kernels_${isa})
    target_compile_options(convd_kernels_${isa} PRIVATE -O0 -fno-sanitize=fuzzer-no-link)
  endif()
endforeach()
