/* The parts of the elementwise kernel that need no SIMD instructions, and are compiled once. */
#ifndef ENGINE_CPU_SCALAR_LOOPS_H
#define ENGINE_CPU_SCALAR_LOOPS_H

#include "engine/expression.h"

/* Consecutive registers, as scalar_functions.h defines them, of 4 or 8 bytes each. */
struct register_array {
    const void *data;
    bool is_uniform; /* whether `data` is one vector of equal registers that stands for all */
};

static inline int64_t get_register_size(enum dtype dtype)
{
    return dtype_get_size(dtype) == 8 ? 8 : 4;
}

/* Applies `instruction` to `count` registers of each operand. */
void evaluate_registers(const struct instruction *instruction,
                        const struct register_array operands[MAX_INSTRUCTION_OPERANDS],
                        void *results, int64_t count);

/* A matrix whose strides are in bytes. */
struct strided_matrix {
    char *data;
    int64_t row_stride, column_stride;
};

void copy_strided_matrix(struct strided_matrix to, struct strided_matrix from, int64_t row_count,
                         int64_t column_count, int64_t element_size);

#endif
