/* Computes small values while planning, with the CPU's kernels: the arithmetic on shapes that
 * exporters leave in a network, and operators on small constants. */
#include <math.h>
#include <stdlib.h>

#include "engine/graph/compile.h"
#include "engine/graph/lowering/emit.h"
#include "engine/scalar_convert.h"

/* Bounds the time of a folded layer whose inputs are larger than its output. */
static constexpr int64_t MAX_FOLDED_INPUT_ELEMENTS = 16 * MAX_FOLDED_ELEMENTS;

bool is_known(const struct lowering *lowering, const struct value *value)
{
    return value->array.dtype && lowering->buffers[value->buffer].storage == STORAGE_HOST;
}

double get_known_number(const struct lowering *lowering, const struct value *value, int64_t index)
{
    int64_t offset = value->offset;
    for (int i = value->array.rank - 1; i >= 0; index /= value->array.shape[i--])
        offset += index % value->array.shape[i] * value->array.strides[i];
    const void *data = lowering->buffers[value->buffer].host;
    enum dtype dtype = value->array.dtype;
    return dtype == DTYPE_F64        ? ((const double *)data)[offset]
           : dtype == DTYPE_I64      ? (double)((const int64_t *)data)[offset]
           : dtype == DTYPE_U8       ? ((const uint8_t *)data)[offset]
           : dtype == DTYPE_BOOL     ? ((const uint8_t *)data)[offset] != 0
           : dtype_is_integer(dtype) ? (double)element_load_integer(dtype, data, offset)
                                     : element_load_float(dtype, data, offset);
}

bool is_known_in_range(const struct lowering *lowering, const struct value *value, double low,
                       double high)
{
    constexpr int64_t MAX_SCANNED_ELEMENTS = 1 << 15;
    const int64_t count = tensor_desc_count_elements(&value->array);
    bool is_in_range = is_known(lowering, value) && count <= MAX_SCANNED_ELEMENTS;
    for (int64_t i = 0; is_in_range && i < count; i++) {
        const double number = get_known_number(lowering, value, i);
        is_in_range = number >= low && number <= high;
    }
    return is_in_range;
}

bool is_known_to_equal(const struct lowering *lowering, const struct value *value, double number)
{
    return !value_has_elements(value) || is_known_in_range(lowering, value, number, number);
}

void store_number(enum dtype dtype, void *data, int64_t index, double number)
{
    int64_t integer = number >= 0x1p63 ? INT64_MAX : (int64_t)fmax(number, -0x1p63);
    if (dtype == DTYPE_F64)
        ((double *)data)[index] = number;
    else if (dtype == DTYPE_I64)
        ((int64_t *)data)[index] = integer;
    else if (dtype == DTYPE_U8 || dtype == DTYPE_BOOL)
        ((uint8_t *)data)[index] = dtype == DTYPE_U8 ? (uint8_t)integer : number != 0;
    else if (dtype_is_integer(dtype))
        element_store_integer(dtype, data, index, (int32_t)integer);
    else
        element_store_float(dtype, data, index, (float)number);
}

static bool is_foldable(const struct lowering *lowering, const struct layer *layer)
{
    const struct buffer *out = &lowering->buffers[layer->operand[SLOT_OUT].buffer];
    bool is_possible =
        (layer->operation == OPERATION_COUNT || layer->operation == OPERATION_COPY) &&
        out->storage != STORAGE_OPERAND && out->last_writer == NO_LAYER &&
        out->element_count <= MAX_FOLDED_ELEMENTS;
    for (int slot = 0; is_possible && slot < SLOT_OUT; slot++) {
        const struct value *input = &layer->operand[slot];
        int64_t count = input->array.dtype ? tensor_desc_count_elements(&input->array) : 0;
        is_possible = !count || (is_known(lowering, input) && count <= MAX_FOLDED_INPUT_ELEMENTS);
    }
    return is_possible;
}

/* Runs `plan` on `buffers`, which has its operands. Returns false if memory ran out. */
static bool run_plan(struct lowering *lowering, const struct plan *plan, void **buffers)
{
    if (!lowering->scratch && posix_memalign(&lowering->scratch, 4096, FOLDING_SCRATCH_BYTES))
        return false;
    if (plan->workspace_bytes &&
        posix_memalign(&buffers[BUFFER_WORKSPACE], BUFFER_ALIGNMENT, (size_t)plan->workspace_bytes))
        return false;
    plan_run_stages(plan, 0, plan->stage_count[PHASE_RUN], buffers, lowering->scratch);
    free(buffers[BUFFER_WORKSPACE]);
    return true;
}

bool fold_layer(struct lowering *lowering, const struct layer *layer)
{
    if (!is_foldable(lowering, layer))
        return false;
    struct buffer *out = &lowering->buffers[layer->operand[SLOT_OUT].buffer];
    if (!out->host)
        out->host = lowering_allocate(lowering, buffer_count_bytes(out), 1);
    out->storage = STORAGE_HOST;
    out->is_constant = true;

    struct layer aux_layer = *layer;
    if (layer->operation == OPERATION_COPY)
        aux_layer = make_identity_layer(layer->operand[SLOT_A], layer->operand[SLOT_OUT]);
    void *buffers[BUFFER_COUNT] = {};
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        const struct value *value = &aux_layer.operand[slot];
        if (is_known(lowering, value))
            buffers[slot] = (char *)lowering->buffers[value->buffer].host +
                            value->offset * dtype_get_size(value->array.dtype);
    }
    struct problem problem;
    build_layer_problem(lowering, &aux_layer, &problem, nullptr);
    struct plan *plan = create_aux_op_plan(get_folding_device(), &problem, &aux_layer.aux_op);
    bool has_run = plan && run_plan(lowering, plan, buffers);
    plan_release(plan);
    if (!has_run) {
        fail_out_of_memory(lowering->error);
        abort_lowering(lowering);
    }
    return true;
}
