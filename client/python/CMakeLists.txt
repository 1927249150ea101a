# `pip install .` builds the module into a wheel. An ordinary build leaves an importable package in
# build/python, for the interpreter that -DPython_EXECUTABLE names or else the first on PATH.
set(Python_FIND_UNVERSIONED_NAMES FIRST)
find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  if(SKBUILD)
    message(FATAL_ERROR "Python's headers are missing: install python3-dev")
  endif()
  message(STATUS "Not building the Python package: no headers for Python 3.10 or later")
  return()
endif()

convd_list_sources(sources native)
Python_add_library(pyconvd MODULE WITH_SOABI ${sources})
target_link_libraries(pyconvd PRIVATE libconvd_onnx_static libconvd_static)
set(package ${PROJECT_BINARY_DIR}/python/convd)
set_target_properties(pyconvd PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})

if(SKBUILD)
  install(TARGETS pyconvd DESTINATION .)
else()
  foreach(file __init__.py _client.py _future.py _native.pyi _operators.py _types.py py.typed
               _graph.py _model.py _spawn.py torch.py)
    configure_file(convd/${file} ${package}/${file} COPYONLY)
  endforeach()
  file(CREATE_LINK ../../bin ${package}/bin SYMBOLIC)
endif()
