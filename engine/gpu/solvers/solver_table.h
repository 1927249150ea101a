/* Declares the GPU solvers: the portable ones, the tensor-core ones and those of vendor
 * libraries. */
#ifndef ENGINE_GPU_SOLVERS_SOLVER_TABLE_H
#define ENGINE_GPU_SOLVERS_SOLVER_TABLE_H

#include <pthread.h>

#include "engine/gpu/backends/backend.h"

extern const struct solver gpu_solver_naive, gpu_solver_copy, gpu_solver_transpose, gpu_solver_dot,
    gpu_solver_tiled, gpu_solver_tiled_square, gpu_solver_tiled_narrow, gpu_solver_depthwise,
    gpu_solver_depthwise_line, gpu_solver_depthwise_vector;

extern const struct aux_op_backend gpu_aux_ops;

/* Makes `plan`, whose state is a struct launch, evaluate `expression` on its operands. */
void gpu_build_elementwise(struct plan *plan, const struct expression *expression);

/* Four tile sizes, each with and without split-K. */
constexpr int TENSOR_CORE_SOLVER_COUNT = 8;
extern const struct tensor_core_solver {
    struct solver solver;
    enum kernel f32_kernel;
    int tile_rows, tile_columns;
    bool splits_k;
} tensor_core_solvers[TENSOR_CORE_SOLVER_COUNT];

bool tensor_core_solver_is_available(const struct gpu_properties *properties,
                                     const struct tensor_core_solver *solver);

constexpr int PORTABLE_SOLVER_COUNT = 10;
extern const struct solver *const gpu_portable_solvers[PORTABLE_SOLVER_COUNT];

struct gpu;

/* A vendor's library on one GPU, with a solver for each of its best engines. */
struct vendor {
    struct vendor_solver {
        struct solver solver;
        struct vendor *vendor;
    } solvers[GPU_MAX_ENGINES];
    const struct gpu_library *library;
    struct library_session *planning_session;
    pthread_mutex_t planning_lock;
};

/* Initializes `gpu->vendors[index]` for `library`. Returns false if it cannot open a session. */
bool vendor_open(struct gpu *gpu, int index, const struct gpu_library *library);
void vendor_close(struct vendor *vendor); /* accepts a zeroed one */

#endif
