# Every test here has the label gpu. Those that run only with `ctest -C full` are slow, or plan with
# NVIDIA's libraries.
function(convd_add_gpu_test name settings)
  add_test(NAME ${name} ${ARGN})
  set_tests_properties(${name} PROPERTIES
    LABELS gpu TIMEOUT 900 ENVIRONMENT CONVD_EMULATOR=${settings})
endfunction()

add_library(convd_gpu_fixture STATIC fixture.c)
target_link_libraries(convd_gpu_fixture PUBLIC convd_test_support)
foreach(program test_plugins test_gpu_faults test_gpu_graphs test_gpu_layer test_gpu_limits)
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} PRIVATE convd_gpu_fixture)
endforeach()

if(TARGET convd_bench_support)
  add_executable(bench_kernels bench_kernels.c)
  target_link_libraries(bench_kernels PRIVATE convd_bench_support)
endif()

foreach(plugin cuda hip cudnn cublaslt)
  if(TARGET convd_${plugin})
    convd_add_gpu_test(plugin_${plugin} "" COMMAND test_plugins ${plugin})
  endif()
endforeach()

if(NOT TARGET convd_emulator)
  return()
endif()

set(random COMMAND test_random_problems --device emulator --no-large)
convd_add_gpu_test(gpu_faults "" COMMAND test_gpu_faults)
convd_add_gpu_test(gpu_graphs "" COMMAND test_gpu_graphs)
convd_add_gpu_test(gpu_layer "" COMMAND test_gpu_layer)
convd_add_gpu_test(gpu_long_sums "" COMMAND test_gpu_limits)
convd_add_gpu_test(gpu_huge memory_mib=4096 CONFIGURATIONS full COMMAND test_gpu_limits --huge)
set(problem_count 60)
if(CONVD_SANITIZE)
  # Sanitizers slow the emulator about sixfold.
  set(problem_count 30)
endif()
foreach(wave 32 64)
  convd_add_gpu_test(gpu_random_wave${wave} wave=${wave}
    ${random} --seed ${wave} --count ${problem_count} --budget 5e4 --plans 5)
  convd_add_gpu_test(gpu_random_large_gpu_wave${wave} wave=${wave},large_card=1 CONFIGURATIONS full
    ${random} --seed 1${wave} --count 60 --budget 2e5)
endforeach()

convd_add_gpu_test(gpu_random_mma_sync tensor_cores=1 ${random} --seed 80 --count 25 --budget 5e4 --plans 4)

# Tests the plug-in for the library `name`, with the calls that need a GPU redirected to a fake.
function(convd_add_library_model name problems)
  add_library(convd_${name}_model MODULE fake_${name}.c)
  target_link_libraries(convd_${name}_model PRIVATE convd_${name}_code convd_emulator)
  list(TRANSFORM ARGN PREPEND LINKER:--wrap=)
  target_link_options(convd_${name}_model PRIVATE ${ARGN})
  convd_add_gpu_test(${name}_mapping vendor_models=1 CONFIGURATIONS full
    ${random} --solver ${name} ${problems} --count 100 --budget 1e5 --plans 2)
endfunction()

if(TARGET convd_cudnn AND TARGET convd_cublaslt AND TARGET convd_bench_support)
  convd_add_library_model(cublaslt --family=matmul
    cublasLtCreate cublasLtDestroy cublasLtMatmulAlgoGetHeuristic cublasLtMatmul)
  convd_add_library_model(cudnn --seed=1
    cudnnCreate cudnnDestroy cudnnSetStream cudnnBackendSetAttribute
    cudnnBackendDestroyDescriptor cudnnBackendExecute)
  target_compile_definitions(convd_cudnn_model PRIVATE
    DEVICE_PROPERTIES_PATH="${PROJECT_SOURCE_DIR}/tests/data/h100-properties.json")

  add_executable(test_cudnn_plans test_cudnn_plans.c)
  target_link_libraries(test_cudnn_plans PRIVATE convd_bench_support)
  convd_add_gpu_test(cudnn_plans "" CONFIGURATIONS full
    COMMAND test_cudnn_plans ${PROJECT_SOURCE_DIR}/tests/shapes.jsonl)
endif()
