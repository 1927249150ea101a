# Defines the targets convd::convd and convd::onnx.
include(${CMAKE_CURRENT_LIST_DIR}/convd-targets.cmake)
