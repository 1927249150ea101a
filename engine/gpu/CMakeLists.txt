convd_list_sources(sources . execution memory solvers solvers/tensor_core)
target_sources(convd_engine PRIVATE ${sources})
target_link_libraries(convd_engine PUBLIC ${CMAKE_DL_LIBS})

set(CONVD_GPU_PLUGINS ON CACHE STRING
  "ON (each plug-in whose toolkit is present), native (only for this machine's GPUs), or OFF")
# Not a cached option, so that it follows CONVD_TESTS when an existing build is reconfigured.
if(NOT DEFINED CONVD_EMULATOR)
  set(CONVD_EMULATOR ${CONVD_TESTS})
endif()
set(CONVD_REQUIRED_BACKENDS "" CACHE STRING
  "Plug-ins whose absence is an error, of cuda, cudnn, cublaslt, hip and emulator")
file(WRITE ${PROJECT_BINARY_DIR}/backends.txt "")

# Prints whether a back end is built, and lists it in backends.txt for the quick start.
function(convd_report_backend name status)
  string(REPLACE ";" ", " status "${status}")
  message(STATUS "Back end ${name}: ${status}")
  file(APPEND ${PROJECT_BINARY_DIR}/backends.txt "${name}: ${status}\n")
endfunction()

get_directory_property(instruction_sets DIRECTORY ../cpu DEFINITION instruction_sets)
convd_report_backend(cpu "built for ${instruction_sets}")
if(CMAKE_CROSSCOMPILING)
  return()
endif()

# Installs the plug-in `target`. Programs load plug-ins from ../lib, relative to themselves.
function(convd_install_plugin target component)
  target_link_libraries(${target} PRIVATE convd_errors)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS ${target} LIBRARY DESTINATION lib COMPONENT ${component})
endfunction()

# Adds the plug-in convd_<name>. The remaining arguments are the command that compiles the kernels
# into the image that cuda_hip.c embeds.
function(convd_add_driver_plugin name)
  set(gpu ${PROJECT_SOURCE_DIR}/engine/gpu)
  set(image ${CMAKE_CURRENT_BINARY_DIR}/kernels.image)
  file(GLOB kernel_sources ${gpu}/kernels/* ${gpu}/backends/${name}/*.cuh ${gpu}/../shape/*.h
    ${gpu}/../axis_ops/*.h
    ${gpu}/../aux_op.h ${gpu}/../expression.h ${gpu}/../cpu/scalar_*.h)
  add_custom_command(OUTPUT ${image} DEPENDS ${kernel_sources}
    COMMAND ${ARGN} -std=c++17 -I${PROJECT_SOURCE_DIR} -I${PROJECT_BINARY_DIR}/include
            ${gpu}/kernels/kernels.cu -o ${image}
    COMMENT "Compiling the ${name} kernels" VERBATIM COMMAND_EXPAND_LISTS)
  add_library(convd_${name} MODULE ${gpu}/backends/cuda_hip.c ${image})
  target_compile_definitions(convd_${name} PRIVATE
    DRIVER_HEADER="engine/gpu/backends/${name}/driver.h" KERNEL_IMAGE="${image}")
  set_source_files_properties(${gpu}/backends/cuda_hip.c PROPERTIES OBJECT_DEPENDS ${image})
  # A compiler cache would not see that the embedded file has changed.
  set_target_properties(convd_${name} PROPERTIES C_COMPILER_LAUNCHER "")
  convd_install_plugin(convd_${name} ${name})
endfunction()

# Any one of these files shows that the vendor's driver is loaded. /dev/dxg is WSL's GPU device.
set(driver_files_cuda /dev/nvidiactl /proc/driver/nvidia/version /dev/dxg)
set(driver_files_hip /dev/kfd /dev/dxg)
if(CONVD_GPU_PLUGINS)
  foreach(name cuda hip)
    file(GLOB present_files ${driver_files_${name}})
    if(CONVD_GPU_PLUGINS STREQUAL "native" AND NOT present_files)
      convd_report_backend(${name} "not built: this machine has no driver for such a GPU")
    else()
      add_subdirectory(backends/${name})
    endif()
  endforeach()
endif()
if(CONVD_EMULATOR)
  add_subdirectory(backends/emulator)
endif()
foreach(name IN LISTS CONVD_REQUIRED_BACKENDS)
  if(NOT TARGET convd_${name})
    message(FATAL_ERROR "CONVD_REQUIRED_BACKENDS names ${name}, which cannot be built here")
  endif()
endforeach()
