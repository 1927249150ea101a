# Every folder here with a CMakeLists.txt is built. The engine's own tests need nothing but the
# engine, so that they can be cross-compiled or carried to a machine with no packages.
set(engine_only_folders unit bench gpu)

file(GLOB folder_lists CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */CMakeLists.txt)
foreach(folder_list IN LISTS folder_lists)
  cmake_path(GET folder_list PARENT_PATH folder)
  if(NOT CONVD_ENGINE_ONLY OR folder IN_LIST engine_only_folders)
    add_subdirectory(${folder})
  endif()
endforeach()
