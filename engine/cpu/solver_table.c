/* Lists the CPU's solvers for one instruction set. If two plans have the same estimated cost, the
 * planner chooses the one whose solver is listed first. */
#include "engine/cpu/simd/simd.h"
#include "engine/plan.h"

// clang-format off
#define VECTOR_SOLVERS(X) \
    X(solver_gemm) \
    X(solver_unpacked) \
    X(solver_indirect) \
    X(solver_winograd) \
    X(solver_fold) \
    X(solver_sparse) \
    X(solver_gradient_gemm) \
    X(solver_window_gradient) \
    X(solver_outer_gradient) \
    X(solver_plane_gradient) \
    X(solver_winograd_gradient) \
    X(solver_bias_gradient) \
    X(solver_depthwise) \
    X(solver_depthwise_gradient) \
    X(solver_fft) \
    X(solver_rowwise) \
    X(solver_copy)

// clang-format on

#define DECLARE(name) extern const struct solver ISA_NAME(name);
#define LIST(name) &ISA_NAME(name),

VECTOR_SOLVERS(DECLARE)
extern const struct solver solver_naive;

const struct solver *const ISA_NAME(cpu_solvers)[] = {VECTOR_SOLVERS(LIST) & solver_naive, nullptr};
