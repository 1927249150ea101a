#include "engine/cpu/scalar_loops.h"

#include "engine/cpu/scalar_functions.h"

static uint64_t load_register(struct register_array array, bool is_wide, int64_t index)
{
    index = array.is_uniform ? 0 : index;
    return is_wide ? ((const uint64_t *)array.data)[index] : ((const uint32_t *)array.data)[index];
}

void evaluate_registers(const struct instruction *instruction,
                        const struct register_array operands[MAX_INSTRUCTION_OPERANDS],
                        void *results, int64_t count)
{
    const bool is_wide = get_register_size(instruction->dtype) == 8,
               is_first_wide = is_wide && instruction->function != AUX_OP_WHERE,
               is_result_wide = get_register_size(instruction->result_dtype) == 8;
    const int operand_count = instruction->operand_count;
    for (int64_t i = 0; i < count; i++) {
        const uint64_t result =
            evaluate_instruction(*instruction, load_register(operands[0], is_first_wide, i),
                                 operand_count > 1 ? load_register(operands[1], is_wide, i) : 0,
                                 operand_count > 2 ? load_register(operands[2], is_wide, i) : 0);
        if (is_result_wide)
            ((uint64_t *)results)[i] = result;
        else
            ((uint32_t *)results)[i] = (uint32_t)result;
    }
}

[[gnu::always_inline]] static inline void copy_elements(struct strided_matrix to,
                                                        struct strided_matrix from,
                                                        int64_t row_count, int64_t column_count,
                                                        size_t element_size)
{
    for (int64_t row = 0; row < row_count; row++)
        for (int64_t column = 0; column < column_count; column++)
            memcpy(to.data + row * to.row_stride + column * to.column_stride,
                   from.data + row * from.row_stride + column * from.column_stride, element_size);
}

static struct strided_matrix transpose_matrix(struct strided_matrix matrix)
{
    return (struct strided_matrix){matrix.data, matrix.column_stride, matrix.row_stride};
}

void copy_strided_matrix(struct strided_matrix to, struct strided_matrix from, int64_t row_count,
                         int64_t column_count, int64_t element_size)
{
    constexpr int MIN_ROW_LENGTH = 8;
    if (column_count < MIN_ROW_LENGTH && row_count > column_count)
        copy_strided_matrix(transpose_matrix(to), transpose_matrix(from), column_count, row_count,
                            element_size);
    else if (to.column_stride == element_size && from.column_stride == element_size)
        copy_elements(to, from, row_count, 1, (size_t)(column_count * element_size));
    else if (element_size == 1)
        copy_elements(to, from, row_count, column_count, 1);
    else if (element_size == 2)
        copy_elements(to, from, row_count, column_count, 2);
    else if (element_size == 4)
        copy_elements(to, from, row_count, column_count, 4);
    else
        copy_elements(to, from, row_count, column_count, 8);
}
