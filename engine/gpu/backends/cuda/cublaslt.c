/* Matmul through cuBLASLt. Its matrices are column-major, so it sees each row-major matrix
 * transposed. The plug-in therefore requests OUT' = B' A' + RESIDUAL', with the bias indexed by
 * row. */
#include <cublasLt.h>
#include <stdlib.h>

#include "engine/gpu/backends/backend.h"

/* The size that NVIDIA recommends for Hopper. */
constexpr int64_t MAX_WORKSPACE_BYTES = INT64_C(32) << 20;
constexpr int MAX_BATCH_COUNT = 65535;

struct library_session {
    cublasLtHandle_t handle;
    cudaStream_t stream;
};

/* A batch of column-major matrices, as stored in memory. */
struct matrix {
    enum dtype dtype;
    int64_t row_count, column_count, leading_dimension, batch_count, batch_stride;
    bool is_transposed;
};

struct library_plan {
    struct matrix matrix[SLOT_COUNT];
    bool has_bias, has_residual, tf32;
    cublasLtMatmulHeuristicResult_t heuristic_result;
};

struct descriptors {
    cublasLtMatmulDescOpaque_t matmul;
    cublasLtMatrixLayoutOpaque_t layout[SLOT_COUNT];
};

static const enum slot matrix_slots[] = {SLOT_A, SLOT_B, SLOT_RESIDUAL, SLOT_OUT};
constexpr int MATRIX_COUNT = sizeof matrix_slots / sizeof matrix_slots[0];

/* Fills `matrix` from the last two axes of `view`. Returns false if cuBLASLt cannot address it. */
static bool convert_view(const struct view *view, struct matrix *matrix)
{
    const struct axis *outer = &view->axis[view->rank - 2], *inner = outer + 1;
    struct axis batch;
    bool is_transposed = !axis_has_stride(inner, 1);
    if (is_transposed) {
        inner = outer;
        outer = inner + 1;
    }
    if (!view_merge_axes(view, 0, view->rank - 3, &batch))
        return false;
    *matrix = (struct matrix){.dtype = view->dtype,
                              .row_count = inner->size,
                              .column_count = outer->size,
                              .leading_dimension = outer->size > 1 ? outer->stride : inner->size,
                              .batch_count = batch.size,
                              .batch_stride = batch.stride,
                              .is_transposed = is_transposed};
    return axis_has_stride(inner, 1) && matrix->leading_dimension >= matrix->row_count &&
           batch.stride >= 0 && matrix->leading_dimension <= INT32_MAX &&
           matrix->column_count <= INT32_MAX && batch.size <= MAX_BATCH_COUNT;
}

static const char *check_support(const struct problem *p)
{
    if (p->op != OP_MATMUL)
        return "the job is not a matmul";
    enum dtype input_dtype = p->view[SLOT_A].dtype, out = p->view[SLOT_OUT].dtype;
    if (dtype_is_integer(input_dtype) || p->view[SLOT_B].dtype != input_dtype ||
        (out != input_dtype && out != DTYPE_F32))
        return "the inputs are not of one floating-point type, or the output is neither that type "
               "nor float32";
    struct matrix matrix;
    if (!convert_view(&p->view[SLOT_A], &matrix) || !convert_view(&p->view[SLOT_B], &matrix) ||
        !convert_view(&p->view[SLOT_OUT], &matrix) || matrix.is_transposed)
        return "an operand is not a batch of evenly spaced matrices with contiguous rows";
    return nullptr;
}

static struct library_session *open_session(struct stream *stream)
{
    struct library_session *session = calloc(1, sizeof *session);
    if (!session || cublasLtCreate(&session->handle)) {
        free(session);
        return nullptr;
    }
    session->stream = (cudaStream_t)stream;
    return session;
}

static void close_session(struct library_session *session)
{
    cublasLtDestroy(session->handle);
    free(session);
}

static cudaDataType get_cuda_type(enum dtype dtype)
{
    return dtype == DTYPE_F32 ? CUDA_R_32F : dtype == DTYPE_F16 ? CUDA_R_16F : CUDA_R_16BF;
}

static bool init_layout(const struct matrix *matrix, cublasLtMatrixLayout_t layout)
{
    int32_t batch = (int32_t)matrix->batch_count;
    return !cublasLtMatrixLayoutInit(layout, get_cuda_type(matrix->dtype),
                                     (uint64_t)matrix->row_count, (uint64_t)matrix->column_count,
                                     matrix->leading_dimension) &&
           !cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch,
                                             sizeof batch) &&
           !cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                             &matrix->batch_stride, sizeof matrix->batch_stride);
}

static bool set_matmul_attribute(cublasLtMatmulDesc_t matmul, cublasLtMatmulDescAttributes_t name,
                                 int32_t value)
{
    return !cublasLtMatmulDescSetAttribute(matmul, name, &value, sizeof value);
}

/* Fills `descriptors` for one call. They cannot be cached, because they hold the address `bias`. */
static bool init_descriptors(const struct library_plan *plan, const void *bias,
                             struct descriptors *descriptors)
{
    for (int i = 0; i < MATRIX_COUNT; i++)
        if (!init_layout(&plan->matrix[matrix_slots[i]], &descriptors->layout[matrix_slots[i]]))
            return false;
    if (cublasLtMatmulDescInit(&descriptors->matmul,
                               plan->tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                               CUDA_R_32F))
        return false;
    return set_matmul_attribute(&descriptors->matmul, CUBLASLT_MATMUL_DESC_TRANSA,
                                plan->matrix[SLOT_B].is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N) &&
           set_matmul_attribute(&descriptors->matmul, CUBLASLT_MATMUL_DESC_TRANSB,
                                plan->matrix[SLOT_A].is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N) &&
           (!plan->has_bias ||
            (set_matmul_attribute(&descriptors->matmul, CUBLASLT_MATMUL_DESC_EPILOGUE,
                                  CUBLASLT_EPILOGUE_BIAS) &&
             !cublasLtMatmulDescSetAttribute(
                 &descriptors->matmul, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias, sizeof bias)));
}

/* Returns false if cuBLASLt cannot apply the epilogue of `p`. Its activations are not used, because
 * they are not documented to propagate NaN. */
static bool convert_operands(const struct problem *p, struct library_plan *plan)
{
    const struct view *bias = &p->view[SLOT_BIAS], *out = &p->view[SLOT_OUT];
    plan->has_bias = problem_has_operand(p, SLOT_BIAS);
    plan->has_residual = problem_has_operand(p, SLOT_RESIDUAL);
    for (int i = 0; i < MATRIX_COUNT; i++) {
        enum slot slot = matrix_slots[i];
        if (!convert_view(problem_has_operand(p, slot) ? &p->view[slot] : out, &plan->matrix[slot]))
            return false;
    }
    const struct matrix *residual = &plan->matrix[SLOT_RESIDUAL];
    return !p->activation.kind && residual->dtype == out->dtype && !residual->is_transposed &&
           (!plan->has_bias ||
            (bias->dtype == out->dtype && axis_has_stride(&bias->axis[bias->rank - 1], 1)));
}

static bool set_preference(cublasLtMatmulPreference_t preference,
                           cublasLtMatmulPreferenceAttributes_t name, uint32_t value)
{
    return !cublasLtMatmulPreferenceSetAttribute(preference, name, &value, sizeof value);
}

/* Returns the alignment in bytes that every column of every matrix in the batch has. */
static uint32_t get_column_alignment(const struct matrix *matrix)
{
    int64_t elements = gcd64(matrix->leading_dimension, matrix->batch_stride);
    return (uint32_t)gcd64(VECTOR_ALIGNMENT, elements * dtype_get_size(matrix->dtype));
}

static bool select_algorithm(struct library_session *session, struct library_plan *plan,
                             int64_t workspace_limit)
{
    /* The heuristic looks only at this address's alignment. */
    static const alignas(2 * VECTOR_ALIGNMENT) char dummy_bias[2 * VECTOR_ALIGNMENT];
    const struct matrix *m = plan->matrix;
    uint64_t workspace = (uint64_t)(workspace_limit ? min64(workspace_limit, MAX_WORKSPACE_BYTES)
                                                    : MAX_WORKSPACE_BYTES);
    struct descriptors descriptors;
    cublasLtMatmulPreferenceOpaque_t preference;
    int result_count = 0;
    return init_descriptors(plan, dummy_bias + VECTOR_ALIGNMENT, &descriptors) &&
           !cublasLtMatmulPreferenceInit(&preference) &&
           !cublasLtMatmulPreferenceSetAttribute(&preference,
                                                 CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                 &workspace, sizeof workspace) &&
           set_preference(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                          CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) &&
           set_preference(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                          get_column_alignment(&m[SLOT_B])) &&
           set_preference(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                          get_column_alignment(&m[SLOT_A])) &&
           set_preference(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                          get_column_alignment(&m[SLOT_RESIDUAL])) &&
           set_preference(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
                          get_column_alignment(&m[SLOT_OUT])) &&
           !cublasLtMatmulAlgoGetHeuristic(session->handle, &descriptors.matmul,
                                           &descriptors.layout[SLOT_B], &descriptors.layout[SLOT_A],
                                           &descriptors.layout[SLOT_RESIDUAL],
                                           &descriptors.layout[SLOT_OUT], &preference, 1,
                                           &plan->heuristic_result, &result_count) &&
           result_count && !plan->heuristic_result.state;
}

static struct library_plan *create_plan(struct library_session *session, const struct problem *p,
                                        const struct plan_options *options, int,
                                        int64_t *workspace_bytes)
{
    struct library_plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return nullptr;
    plan->tf32 = options->tf32 && p->view[SLOT_A].dtype == DTYPE_F32;
    if (!convert_operands(p, plan) || !select_algorithm(session, plan, options->workspace_limit)) {
        free(plan);
        return nullptr;
    }
    *workspace_bytes = (int64_t)plan->heuristic_result.workspaceSize;
    return plan;
}

static void destroy_plan(struct library_plan *plan)
{
    free(plan);
}

static enum convd_error run_plan(struct library_session *session, struct library_plan *plan,
                                 void *const *buffers, struct error *error)
{
    const float alpha = 1, beta = plan->has_residual;
    struct descriptors descriptors;
    cublasStatus_t status = CUBLAS_STATUS_INVALID_VALUE;
    if (init_descriptors(plan, buffers[SLOT_BIAS], &descriptors))
        status = cublasLtMatmul(
            session->handle, &descriptors.matmul, &alpha, buffers[SLOT_B],
            &descriptors.layout[SLOT_B], buffers[SLOT_A], &descriptors.layout[SLOT_A], &beta,
            buffers[plan->has_residual ? SLOT_RESIDUAL : SLOT_OUT],
            &descriptors.layout[SLOT_RESIDUAL], buffers[SLOT_OUT], &descriptors.layout[SLOT_OUT],
            &plan->heuristic_result.algo, buffers[BUFFER_WORKSPACE],
            plan->heuristic_result.workspaceSize, session->stream);
    return status ? error_set(error, CONVD_DEVICE_FAILED, "cublasLtMatmul failed: %s",
                              cublasLtGetStatusString(status))
                  : CONVD_OK;
}

PLUGIN_EXPORT const struct gpu_library convd_library = {.version = CONVD_VERSION,
                                                        .solver_names = {"cublaslt"},
                                                        .get_version = cublasLtGetVersion,
                                                        .check_support = check_support,
                                                        .open = open_session,
                                                        .close = close_session,
                                                        .plan = create_plan,
                                                        .destroy = destroy_plan,
                                                        .run = run_plan};
