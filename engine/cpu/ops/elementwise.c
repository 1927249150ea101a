/* Evaluates an expression over broadcast operands. The output is split into blocks that fit in the
 * L1 cache, and each instruction processes a whole block before the next starts. An operand that is
 * contiguous over the block and needs no conversion is accessed in place. */
#include "engine/cpu/ops/aux_ops.h"
#include "engine/cpu/ops/vector_instructions.h"
#include "engine/cpu/scalar_functions.h"
#include "engine/cpu/simd/load_store.h"

constexpr int BLOCK_BYTES = 4096;

/* The times for one element. */
constexpr double ARITHMETIC_NS = 0.1;
constexpr double TRANSCENDENTAL_NS = 1;
constexpr double SCALAR_NS = 4;
constexpr double MATH_LIBRARY_NS = 30;
/* The time of fmod on the least favorable doubles. */
constexpr double WORST_CASE_NS = 1000;

typedef vf block_buffer[BLOCK_BYTES / sizeof(vf)];

/* A rectangle in the last two axes. Its registers are stored row by row, without gaps. */
struct block {
    struct strided_matrix operand[SLOT_COUNT];
    int64_t row_count, length;
};

struct interpreter {
    const struct view *views;
    const struct expression *expression;
    uint32_t saved_results;
    /* By operand. */
    struct register_array values[OPERAND_IMMEDIATE];
    /* The block that `values` holds for each input, which a broadcast input can reuse. */
    struct loaded_block {
        const char *data;
        int64_t row_count, length;
    } loaded[SLOT_OUT];
    vf immediates[MAX_INSTRUCTIONS];
    block_buffer packed, inputs[SLOT_OUT], unsaved[2], saved[MAX_INSTRUCTIONS];
};

/* Sets `block_shape`, and `grid` to the number of blocks on each axis. Returns their total. */
static int64_t partition_output(const struct plan *plan, int64_t *block_shape, int64_t *grid)
{
    const struct view *views = plan->problem.view, *out = &views[SLOT_OUT];
    const struct expression *expression = &((const struct aux_op *)plan->state)->expression;
    int64_t register_size = 4, block_count = 1;
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        register_size = max64(register_size, get_register_size(views[slot].dtype));
    for (int i = 0; i < expression->instruction_count; i++)
        register_size =
            max64(register_size, get_register_size(expression->instructions[i].result_dtype));
    const int64_t capacity = BLOCK_BYTES / register_size,
                  length = min64(out->axis[out->rank - 1].size, capacity);
    for (int i = 0; i < out->rank; i++) {
        block_shape[i] = i == out->rank - 1 ? length : i == out->rank - 2 ? capacity / length : 1;
        block_count *= grid[i] = ceil_div(out->axis[i].size, block_shape[i]);
    }
    return block_count;
}

static bool is_packed(const struct block *block, enum slot slot, int64_t element_size)
{
    const struct strided_matrix *matrix = &block->operand[slot];
    return (block->length == 1 || matrix->column_stride == element_size) &&
           (block->row_count == 1 || matrix->row_stride == block->length * element_size);
}

static struct strided_matrix make_packed_matrix(const struct block *block, const void *data,
                                                int64_t element_size)
{
    return (struct strided_matrix){(char *)data, block->length * element_size, element_size};
}

static void copy_block(const struct block *block, struct strided_matrix to,
                       struct strided_matrix from, int64_t element_size)
{
    const int64_t row_count = block->row_count, length = block->length;
    if (element_size != sizeof(float) || length < LANES || to.column_stride != element_size ||
        (from.column_stride && from.column_stride != element_size)) {
        copy_strided_matrix(to, from, row_count, length, element_size);
        return;
    }
    for (int64_t row = 0; row < row_count; row++) {
        const float *source = (const float *)(from.data + row * from.row_stride);
        float *destination = (float *)(to.data + row * to.row_stride);
        /* The last vector overlaps the one before. Integer lanes preserve a signaling NaN. */
        const vf repeated = (vf)((vi){} + *(const int32_t *)source);
        for (int64_t i = 0; i < length - LANES; i += LANES)
            vf_store(destination + i, from.column_stride ? vf_load(source + i) : repeated);
        vf_store(destination + length - LANES,
                 from.column_stride ? vf_load(source + length - LANES) : repeated);
    }
}

/* Returns a vector with the register of the element `bits` in every lane. */
static vf repeat_element(enum dtype dtype, uint64_t bits)
{
    typedef uint64_t wide_lanes __attribute__((vector_size(sizeof(vf))));
    return dtype_get_size(dtype) == 8 ? (vf)((wide_lanes){} + bits)
                                      : (vf)((vu){} + (uint32_t)widen_element(dtype, bits));
}

KERNEL void widen_vectors(enum dtype dtype, const char *elements, vf *registers, int64_t count)
{
    for (int64_t i = 0; i < count; i++, elements += LANES * dtype_get_size(dtype)) {
        const vf lanes = dtype_get_size(dtype) == 1 ? vf_widen_to_i32((const int8_t *)elements)
                                                    : lanes_load_full(dtype, elements);
        registers[i] = dtype == DTYPE_BOOL ? (vf)(-((vi)lanes != 0))
                       : dtype == DTYPE_U8 ? (vf)((vi)lanes & UINT8_MAX)
                                           : lanes;
    }
}

KERNEL void narrow_vectors(enum dtype dtype, char *elements, const float *registers, int64_t count)
{
    for (int64_t i = 0; i < count; i++, elements += LANES * dtype_get_size(dtype))
        lanes_store_full(dtype_get_size(dtype) == 1 ? DTYPE_I8 : dtype, elements,
                         vf_load(registers + i * LANES));
}

/* Calls `function` with `dtype`, a type of 1 or 2 bytes, as a constant. */
#define CALL_WITH_NARROW_TYPE(function, dtype, ...)                                                \
    ((dtype) == DTYPE_F16    ? function(DTYPE_F16, __VA_ARGS__)                                    \
     : (dtype) == DTYPE_BF16 ? function(DTYPE_BF16, __VA_ARGS__)                                   \
     : (dtype) == DTYPE_I16  ? function(DTYPE_I16, __VA_ARGS__)                                    \
     : (dtype) == DTYPE_I8   ? function(DTYPE_I8, __VA_ARGS__)                                     \
     : (dtype) == DTYPE_U8   ? function(DTYPE_U8, __VA_ARGS__)                                     \
                             : function(DTYPE_BOOL, __VA_ARGS__))

static void load_input(struct interpreter *interpreter, const struct block *block, enum slot slot)
{
    const enum dtype dtype = interpreter->views[slot].dtype;
    const struct strided_matrix source = block->operand[slot];
    const int64_t size = dtype_get_size(dtype), count = block->row_count * block->length;
    const bool is_narrow = size < get_register_size(dtype);
    struct loaded_block *loaded = &interpreter->loaded[slot];
    if (loaded->data == source.data && loaded->length == block->length &&
        loaded->row_count >= block->row_count)
        return;
    *loaded = (struct loaded_block){source.data, block->row_count, block->length};

    vf *registers = interpreter->inputs[slot];
    struct register_array *value = &interpreter->values[slot];
    *value = (struct register_array){registers, !source.column_stride &&
                                                    (block->row_count == 1 || !source.row_stride)};
    if (value->is_uniform) {
        uint64_t bits = 0;
        memcpy(&bits, source.data, (size_t)size);
        *registers = repeat_element(dtype, bits);
        return;
    }
    const char *elements = source.data;
    if (!is_packed(block, slot, size) || (is_narrow && count % LANES)) {
        elements = (const char *)(is_narrow ? interpreter->packed : registers);
        copy_block(block, make_packed_matrix(block, elements, size), source, size);
    }
    if (is_narrow)
        CALL_WITH_NARROW_TYPE(widen_vectors, dtype, elements, registers, ceil_div(count, LANES));
    else
        value->data = elements;
}

static void store_output(struct interpreter *interpreter, const struct block *block,
                         const void *registers)
{
    const enum dtype dtype = interpreter->views[SLOT_OUT].dtype;
    const int64_t size = dtype_get_size(dtype), count = block->row_count * block->length;
    const void *elements = registers;
    if (size < get_register_size(dtype)) {
        char *narrow = is_packed(block, SLOT_OUT, size) && count % LANES == 0
                           ? block->operand[SLOT_OUT].data
                           : (char *)interpreter->packed;
        CALL_WITH_NARROW_TYPE(narrow_vectors, dtype, narrow, registers, ceil_div(count, LANES));
        elements = narrow;
    }
    if (elements != block->operand[SLOT_OUT].data)
        copy_block(block, block->operand[SLOT_OUT], make_packed_matrix(block, elements, size),
                   size);
}

/* Accesses exactly `count` registers, since the operands and `results` may be the layer's own. */
static void run_instruction(const struct instruction *instruction, struct register_array *operands,
                            float *results, int64_t count)
{
    if (!evaluate_vectors(instruction, operands, results, count / LANES)) {
        evaluate_registers(instruction, operands, results, count);
        return;
    }
    const int tail_count = (int)(count % LANES);
    if (!tail_count)
        return;
    vf tails[MAX_INSTRUCTION_OPERANDS], result;
    for (int i = 0; i < MAX_INSTRUCTION_OPERANDS; i++) {
        const float *data = operands[i].data;
        tails[i] =
            vf_load_first(operands[i].is_uniform ? data : data + count - tail_count, tail_count);
        operands[i].data = &tails[i];
    }
    evaluate_vectors(instruction, operands, (float *)&result, 1);
    vf_store_first(results + count - tail_count, result, tail_count);
}

static struct register_array get_operand(const struct interpreter *interpreter, int index,
                                         int position)
{
    const struct instruction *instruction = &interpreter->expression->instructions[index];
    const int operand = instruction->operand[position < instruction->operand_count ? position : 0];
    return operand == OPERAND_IMMEDIATE
               ? (struct register_array){&interpreter->immediates[index], true}
               : interpreter->values[operand];
}

/* Returns the instruction after `index` if it has `function` and is the only reader of its result,
 * in exactly one operand. Otherwise returns NULL. */
static const struct instruction *match_reader(const struct interpreter *interpreter, int index,
                                              enum aux_op_function function)
{
    const struct instruction *next = &interpreter->expression->instructions[index + 1];
    const bool is_match = index + 1 < interpreter->expression->instruction_count &&
                          !(interpreter->saved_results >> index & 1) &&
                          next->function == function &&
                          (next->operand[0] == FIRST_RESULT + index) !=
                              (next->operand_count > 1 && next->operand[1] == FIRST_RESULT + index);
    return is_match ? next : nullptr;
}

/* Sets `instruction` and `operands` from instruction `index`, extended to a superinstruction of
 * evaluate_vectors where possible. Returns the index of the last instruction that it covers. */
static int decode_instruction(const struct interpreter *interpreter, int index,
                              struct instruction *instruction, struct register_array *operands)
{
    *instruction = interpreter->expression->instructions[index];
    for (int i = 0; i < MAX_INSTRUCTION_OPERANDS; i++)
        operands[i] = get_operand(interpreter, index, i);
    if (instruction->function != AUX_OP_MULTIPLY || !is_held_as_float(instruction->dtype))
        return index;
    const struct instruction *next = match_reader(interpreter, index, AUX_OP_ADD);
    if (!next)
        return index;
    operands[instruction->operand_count++] =
        get_operand(interpreter, index + 1, next->operand[0] == FIRST_RESULT + index);
    next = match_reader(interpreter, ++index, AUX_OP_ACTIVATION);
    if (!next || next->activation != ACTIVATION_RELU)
        return index;
    instruction->activation = ACTIVATION_RELU;
    return index + 1;
}

static void compute_block(struct interpreter *interpreter, const struct block *block)
{
    const struct expression *expression = interpreter->expression;
    const int64_t output_size = dtype_get_size(interpreter->views[SLOT_OUT].dtype);
    if (!expression->instruction_count) {
        copy_block(block, block->operand[SLOT_OUT], block->operand[SLOT_A], output_size);
        return;
    }
    for (int slot = SLOT_A; slot < SLOT_OUT; slot++)
        if (interpreter->views[slot].dtype)
            load_input(interpreter, block, slot);
    void *results = nullptr;
    for (int i = 0; i < expression->instruction_count; i++) {
        struct instruction instruction;
        struct register_array operands[MAX_INSTRUCTION_OPERANDS];
        i = decode_instruction(interpreter, i, &instruction, operands);
        if (i == expression->instruction_count - 1 && output_size >= 4 &&
            is_packed(block, SLOT_OUT, output_size))
            results = block->operand[SLOT_OUT].data;
        else
            results = interpreter->saved_results >> i & 1 ? interpreter->saved[i]
                                                          : interpreter->unsaved[i % 2];
        run_instruction(&instruction, operands, results, block->row_count * block->length);
        interpreter->values[FIRST_RESULT + i] = (struct register_array){results, false};
    }
    store_output(interpreter, block, results);
}

/* Leaves the block buffers uninitialized. */
static void init_interpreter(struct interpreter *interpreter, const struct plan *plan)
{
    const struct expression *expression = &((const struct aux_op *)plan->state)->expression;
    interpreter->views = plan->problem.view;
    interpreter->expression = expression;
    interpreter->saved_results = expression_find_saved_results(expression);
    memset(interpreter->loaded, 0, sizeof interpreter->loaded);
    for (int i = 0; i < expression->instruction_count; i++)
        interpreter->immediates[i] = repeat_element(expression->instructions[i].dtype,
                                                    expression->instructions[i].immediate);
}

static void compute_blocks(const struct bound_stage *stage, int64_t task, void *)
{
    const struct view *views = stage->plan->problem.view, *out = &views[SLOT_OUT];
    const int row_axis = out->rank - 2, column_axis = out->rank - 1;
    struct interpreter interpreter;
    init_interpreter(&interpreter, stage->plan);
    int64_t block_shape[MAX_RANK] = {}, grid[MAX_RANK], first[MAX_RANK] = {};
    const int64_t block_count = partition_output(stage->plan, block_shape, grid),
                  begin = get_task_begin(task, stage->task_count, block_count),
                  end = get_task_begin(task + 1, stage->task_count, block_count);
    for (int64_t i = column_axis, index = begin; i >= 0; index /= grid[i--])
        first[i] = index % grid[i] * block_shape[i];

    for (int64_t index = begin; index < end; index++) {
        struct block block;
        block.row_count = min64(block_shape[row_axis], out->axis[row_axis].size - first[row_axis]);
        block.length =
            min64(block_shape[column_axis], out->axis[column_axis].size - first[column_axis]);
        for (int slot = 0; slot < SLOT_COUNT; slot++) {
            if (!views[slot].dtype)
                continue;
            const struct axis *axes = views[slot].axis;
            const int64_t size = dtype_get_size(views[slot].dtype);
            int64_t offset = 0;
            for (int i = 0; i < out->rank; i++)
                offset += first[i] * axes[i].stride;
            block.operand[slot] = (struct strided_matrix){
                (char *)stage->buffer[slot] + offset * size, axes[row_axis].stride * size,
                axes[column_axis].stride * size};
        }
        compute_block(&interpreter, &block);
        for (int i = column_axis; i >= 0 && (first[i] += block_shape[i]) >= out->axis[i].size; i--)
            first[i] = 0;
    }
}

static double estimate_instruction_ns(const struct device *device,
                                      const struct instruction *instruction)
{
    const bool is_transcendental =
        instruction->function == AUX_OP_POWER || instruction->function == AUX_OP_ACTIVATION ||
        (instruction->function >= AUX_OP_SQRT && instruction->function <= AUX_OP_ATANH);
    float unused[1];
    if (!evaluate_vectors(instruction, (struct register_array[MAX_INSTRUCTION_OPERANDS]){}, unused,
                          0))
        return is_transcendental ? MATH_LIBRARY_NS : SCALAR_NS;
    if (instruction->function == AUX_OP_ACTIVATION)
        return ARITHMETIC_NS + cpu_estimate_activation_ns(
                                   device, &(struct activation){.kind = instruction->activation});
    return is_transcendental ? TRANSCENDENTAL_NS : ARITHMETIC_NS;
}

void aux_op_add_elementwise(struct plan *plan)
{
    const struct view *out = &plan->problem.view[SLOT_OUT];
    const struct expression *expression = &((const struct aux_op *)plan->state)->expression;
    /* One simple instruction overlaps with the memory accesses. */
    double element_ns = 2.0 / (double)out->axis[out->rank - 1].size -
                        (expression->instruction_count ? ARITHMETIC_NS : 0),
           extra_ns = 0;
    for (int i = 0; i < expression->instruction_count; i++) {
        const struct instruction *instruction = &expression->instructions[i];
        element_ns += estimate_instruction_ns(plan->device, instruction);
        if (instruction->function == AUX_OP_REMAINDER || instruction->function == AUX_OP_MODULO)
            extra_ns += dtype_is_integer(instruction->dtype) ? 0 : WORST_CASE_NS;
    }
    const double elements = (double)view_count_elements(out), bytes = (double)view_count_bytes(out),
                 work_ns = cpu_estimate_stream_ns(2 * bytes) + elements * element_ns;
    int64_t block_shape[MAX_RANK], grid[MAX_RANK];
    cpu_add_stage(
        plan, PHASE_RUN, compute_blocks,
        cpu_count_tasks_for_worst_case(plan->device, work_ns,
                                       cpu_estimate_cold_stream_ns(bytes) + elements * extra_ns,
                                       partition_output(plan, block_shape, grid)),
        work_ns);
}
