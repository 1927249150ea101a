include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  convd_report_backend(emulator "not built: no C++ compiler was found")
  # Clears the cached result, so that a compiler that is installed later is found.
  unset(CMAKE_CXX_COMPILER CACHE)
  return()
endif()
enable_language(CXX)
convd_report_backend(emulator built)

add_library(convd_emulator SHARED device.c kernels.cpp streams.c thread_block.c)
target_link_libraries(convd_emulator PRIVATE Threads::Threads m)
# The kernels need no C++ library, and neither should the programs that load them.
set_target_properties(convd_emulator PROPERTIES
  CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden LINKER_LANGUAGE C)
set_source_files_properties(thread_block.c PROPERTIES
  COMPILE_OPTIONS "-fno-sanitize=all;-fcf-protection=none")
set_source_files_properties(kernels.cpp PROPERTIES COMPILE_OPTIONS
  "-O2;-fno-exceptions;-fno-rtti;-fno-sanitize=thread;-Wno-missing-field-initializers;-Wno-shadow")
convd_install_plugin(convd_emulator daemon)
