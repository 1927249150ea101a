set(CONVD_CUDA_CODE native CACHE STRING
  "native, all, or a list of sm_N (machine code) and compute_N (PTX, for any later GPU)")
set(CONVD_CUDNN_DIR "" CACHE PATH "A directory with cuDNN's include/ and lib/, if not the toolkit's")

find_package(CUDAToolkit 12.8 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  convd_report_backend(cuda "not built: no CUDA toolkit of version 12.8 or later was found")
  return()
endif()

set(codes ${CONVD_CUDA_CODE})
if(codes STREQUAL "all")
  set(codes sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120 compute_80)
elseif(codes STREQUAL "native")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities RESULT_VARIABLE status ERROR_QUIET)
  set(codes "")
  if(status EQUAL 0)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" codes "${capabilities}")
  endif()
  list(TRANSFORM codes REPLACE "([0-9]+)\\.([0-9])" "sm_\\1\\2")
  list(REMOVE_DUPLICATES codes)
  list(APPEND codes compute_75)
endif()
convd_report_backend(cuda "built for ${codes}")

# Hopper's tensor-core instructions exist only in the architecture-specific target.
list(TRANSFORM codes REPLACE "^sm_90$" sm_90a)
foreach(code IN LISTS codes)
  string(REPLACE sm_ compute_ architecture ${code})
  list(APPEND targets -gencode arch=${architecture},code=${code})
endforeach()
convd_add_driver_plugin(cuda ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin --threads 0 ${targets}
  $<$<BOOL:${CONVD_WERROR}>:-Werror=all-warnings>)
target_link_libraries(convd_cuda PRIVATE CUDA::cudart_static)

# Each vendor library has a separate plug-in, so that the daemon runs on a machine that lacks it.
function(convd_add_library_plugin name header library)
  find_path(CONVD_${name}_HEADERS ${header} HINTS ${CONVD_CUDNN_DIR}/include ${CUDAToolkit_INCLUDE_DIRS})
  # Python's wheels have only the names with a version.
  find_library(CONVD_${name}_LIBRARY NAMES ${library} NAMES_PER_DIR
    HINTS ${CONVD_CUDNN_DIR} ${CUDAToolkit_BIN_DIR}/.. ${CUDAToolkit_LIBRARY_DIR}
    PATH_SUFFIXES lib64 lib)
  if(NOT CONVD_${name}_HEADERS OR NOT CONVD_${name}_LIBRARY)
    convd_report_backend(${name} "not built: ${header} or its library was not found")
    return()
  endif()
  convd_report_backend(${name} built)
  add_library(convd_${name}_code OBJECT ${ARGN})
  target_include_directories(convd_${name}_code SYSTEM PUBLIC
    ${CONVD_${name}_HEADERS} ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(convd_${name}_code PUBLIC convd_shape ${CONVD_${name}_LIBRARY})
  add_library(convd_${name} MODULE)
  target_link_libraries(convd_${name} PRIVATE convd_${name}_code)
  convd_install_plugin(convd_${name} cuda)
endfunction()

convd_add_library_plugin(cudnn cudnn_graph.h "cudnn;libcudnn.so.9" cudnn.c cudnn_graph.c)
convd_add_library_plugin(cublaslt cublasLt.h "cublasLt;libcublasLt.so.${CUDAToolkit_VERSION_MAJOR}"
  cublaslt.c)
