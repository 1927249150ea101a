#include "engine/gpu/solvers/solver_table.h"

const struct solver *const gpu_portable_solvers[PORTABLE_SOLVER_COUNT] = {
    &gpu_solver_copy,           &gpu_solver_transpose,        &gpu_solver_tiled,
    &gpu_solver_tiled_square,   &gpu_solver_tiled_narrow,     &gpu_solver_depthwise,
    &gpu_solver_depthwise_line, &gpu_solver_depthwise_vector, &gpu_solver_dot,
    &gpu_solver_naive};
