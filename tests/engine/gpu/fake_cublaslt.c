/* A fake of the cuBLASLt calls that need a GPU. It reads the real descriptors and computes what
 * NVIDIA's documentation specifies for them, which tests convd's mapping of arguments. */
#include <cublasLt.h>
#include <stdlib.h>

#include "engine/gpu/backends/emulator/device.h"
#include "engine/scalar_convert.h"

constexpr int WORKSPACE_BYTES = 512;

struct matrix {
    enum dtype dtype;
    int64_t row_count, column_count, row_stride, column_stride, batch_stride;
    int32_t batch_count;
};

#define READ(kind, descriptor, name, value)                                                        \
    (cublasLt##kind##GetAttribute(descriptor, name, &(value), sizeof(value), &(size_t){0})         \
         ? abort()                                                                                 \
         : (void)0)

/* Returns the matrix that `layout` describes, after applying `transform`. */
static struct matrix read_matrix(cublasLtMatrixLayout_t layout, int32_t transform)
{
    struct matrix m = {.row_stride = 1};
    uint32_t type;
    READ(MatrixLayout, layout, CUBLASLT_MATRIX_LAYOUT_TYPE, type);
    READ(MatrixLayout, layout, CUBLASLT_MATRIX_LAYOUT_ROWS, m.row_count);
    READ(MatrixLayout, layout, CUBLASLT_MATRIX_LAYOUT_COLS, m.column_count);
    READ(MatrixLayout, layout, CUBLASLT_MATRIX_LAYOUT_LD, m.column_stride);
    READ(MatrixLayout, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, m.batch_count);
    READ(MatrixLayout, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, m.batch_stride);
    if (m.column_stride < m.row_count)
        abort();
    m.dtype = type == CUDA_R_32F ? DTYPE_F32 : type == CUDA_R_16F ? DTYPE_F16 : DTYPE_BF16;
    if (transform == CUBLAS_OP_N)
        return m;
    return (struct matrix){m.dtype, m.column_count, m.row_count,  m.column_stride,
                           1,       m.batch_stride, m.batch_count};
}

static int64_t get_offset(const struct matrix *m, int64_t batch, int64_t row, int64_t column)
{
    return batch * m->batch_stride + row * m->row_stride + column * m->column_stride;
}

static double load_element(const struct matrix *m, const void *data, int64_t batch, int64_t row,
                           int64_t column)
{
    return element_load_float(m->dtype, data, get_offset(m, batch, row, column));
}

cublasStatus_t __wrap_cublasLtCreate(cublasLtHandle_t *handle)
{
    *handle = malloc(1);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t __wrap_cublasLtDestroy(cublasLtHandle_t handle)
{
    free(handle);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t
__wrap_cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t matmul,
                                      cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                      cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                      cublasLtMatmulPreference_t preference, int requested_count,
                                      cublasLtMatmulHeuristicResult_t *results, int *result_count)
{
    uint32_t schemes;
    READ(MatmulPreference, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, schemes);
    if (!handle || !matmul || !a || !b || !c || !d || requested_count < 1 ||
        schemes != CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)
        abort();
    *results = (cublasLtMatmulHeuristicResult_t){.workspaceSize = WORKSPACE_BYTES};
    *result_count = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t __wrap_cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t matmul,
                                     const float *alpha, const void *a_data,
                                     cublasLtMatrixLayout_t a_layout, const void *b_data,
                                     cublasLtMatrixLayout_t b_layout, const float *beta,
                                     const void *c_data, cublasLtMatrixLayout_t c_layout,
                                     void *d_data, cublasLtMatrixLayout_t d_layout,
                                     const cublasLtMatmulAlgo_t *algorithm, void *workspace,
                                     size_t workspace_bytes, cudaStream_t stream)
{
    int32_t a_transform, b_transform, compute;
    uint32_t epilogue;
    const void *bias;
    READ(MatmulDesc, matmul, CUBLASLT_MATMUL_DESC_TRANSA, a_transform);
    READ(MatmulDesc, matmul, CUBLASLT_MATMUL_DESC_TRANSB, b_transform);
    READ(MatmulDesc, matmul, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, compute);
    READ(MatmulDesc, matmul, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
    READ(MatmulDesc, matmul, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    struct matrix a = read_matrix(a_layout, a_transform), b = read_matrix(b_layout, b_transform);
    struct matrix c = read_matrix(c_layout, CUBLAS_OP_N), d = read_matrix(d_layout, CUBLAS_OP_N);
    if (!handle || !algorithm || workspace_bytes < WORKSPACE_BYTES ||
        a.column_count != b.row_count || a.row_count != d.row_count ||
        b.column_count != d.column_count || c.row_count != d.row_count ||
        c.column_count != d.column_count || c.dtype != d.dtype || a.batch_count != d.batch_count ||
        b.batch_count != d.batch_count || c.batch_count != d.batch_count)
        return CUBLAS_STATUS_INVALID_VALUE;

    if (!emulator_synchronize_stream((struct stream *)stream))
        return CUBLAS_STATUS_EXECUTION_FAILED;
    memset(workspace, 0xff, WORKSPACE_BYTES);
    /* Simulates TF32 by an error of TF32's magnitude. */
    double scale = *alpha * (compute == CUBLAS_COMPUTE_32F ? 1 : 1.0005);
    for (int64_t i = 0; i < d.batch_count * d.column_count * d.row_count; i++) {
        int64_t batch = i / d.row_count / d.column_count, column = i / d.row_count % d.column_count,
                row = i % d.row_count;
        double sum = 0;
        for (int64_t k = 0; k < a.column_count; k++)
            sum += load_element(&a, a_data, batch, row, k) *
                   load_element(&b, b_data, batch, k, column);
        sum = scale * sum + (*beta ? *beta * load_element(&c, c_data, batch, row, column) : 0);
        if (epilogue == CUBLASLT_EPILOGUE_BIAS)
            sum += element_load_float(d.dtype, bias, row);
        element_store_float(d.dtype, d_data, get_offset(&d, batch, row, column), (float)sum);
    }
    return CUBLAS_STATUS_SUCCESS;
}
