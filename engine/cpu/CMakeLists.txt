target_sources(convd_engine PRIVATE cpu.c host.c isa.c memory.c naive.c pool.c prefault.c)

file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.c)

# Compiles every kernel for one instruction set, with the flags that follow its name.
function(add_kernels isa)
  add_library(convd_kernels_${isa} OBJECT ${kernel_sources})
  target_compile_definitions(convd_kernels_${isa} PRIVATE ISA_HEADER="engine/cpu/isa/${isa}.h")
  # Only vf_fma fuses, so that an output's bits do not depend on which code path made it.
  target_compile_options(convd_kernels_${isa} PRIVATE -ffp-contract=off -fno-strict-aliasing ${ARGN})
  target_sources(convd_engine PRIVATE $<TARGET_OBJECTS:convd_kernels_${isa}>)
endfunction()

add_kernels(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_kernels(neon)
endif()
