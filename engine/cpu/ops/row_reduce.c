/* Reductions, norms and softmax of contiguous rows. */
#include <math.h>

#include "engine/cpu/ops/lane_reduce.h"

enum summand { SUMMAND_IDENTITY, SUMMAND_SQUARE, SUMMAND_EXP };

/* A row is read this many vectors at a time, whose dependency chains overlap. */
constexpr int STEP_VECTORS = MAX_INTERLEAVED_VECTORS;

/* Returns the sum of `summand` of x - center over `count` vectors, which hold the first `length`
 * elements or are full. SUMMAND_EXP also stores the exponentials in `y`, unless that is NULL. */
KERNEL vf sum_vectors(const float *x, float *y, int count, int64_t length, vf center,
                      enum summand summand)
{
    vf v[STEP_VECTORS];
    UNROLLED_FOR (int i = 0; i < count; i++) {
        v[i] = vf_load_up_to(x + i * LANES, length) - center;
        v[i] = summand == SUMMAND_IDENTITY ? v[i] : summand == SUMMAND_SQUARE ? v[i] * v[i] : -v[i];
    }
    if (summand == SUMMAND_EXP)
        vf_exp_of_negative_interleaved(v, count);
    UNROLLED_FOR (int i = 0; i < count; i++) {
        if (summand == SUMMAND_EXP && y)
            vf_store_up_to(y + i * LANES, v[i], length);
        if (i)
            v[0] += v[i];
    }
    return vf_keep_first(v[0], length, 0);
}

KERNEL vf sum_row(const float *x, float *y, int64_t length, vf center, enum summand summand)
{
    constexpr int STEP = STEP_VECTORS * LANES;
    vf total = vf_splat(0), partial_sum = total;
    int64_t i = 0;
    for (int64_t step_count = 1; i + STEP <= length; i += STEP, step_count++) {
        partial_sum +=
            sum_vectors(x + i, y ? y + i : nullptr, STEP_VECTORS, LANES, center, summand);
        if (step_count % AUX_OP_MAX_PARTIAL_SUM_LENGTH == 0)
            vf_add_compensated(&total, &partial_sum);
    }
    for (; i < length; i += LANES)
        partial_sum += sum_vectors(x + i, y ? y + i : nullptr, 1, length - i, center, summand);
    return vf_reduce_lanes(total + partial_sum, false);
}

KERNEL vf find_maximum(const float *x, int64_t length)
{
    vf maximum = vf_splat(-INFINITY);
    int64_t i = 0;
    for (; i + 4 * LANES <= length; i += 4 * LANES) {
        const vf low = vf_max_propagate_nan(vf_load(x + i), vf_load(x + i + LANES)),
                 high =
                     vf_max_propagate_nan(vf_load(x + i + 2 * LANES), vf_load(x + i + 3 * LANES));
        maximum = vf_max_propagate_nan(maximum, vf_max_propagate_nan(low, high));
    }
    for (; i < length; i += LANES)
        maximum = vf_max_propagate_nan(
            maximum, vf_keep_first(vf_load_up_to(x + i, length - i), length - i, -INFINITY));
    return vf_reduce_lanes(maximum, true);
}

static inline enum aux_op_function get_function(const struct plan *plan)
{
    return ((const struct aux_op *)plan->state)->function;
}

/* A row takes up to three passes. The first computes its center: the mean, the maximum for
 * softmax, or 0 for an RMS norm. A reduction ends there. The second computes the normalization
 * factor, and the third writes the output. */
enum pass { PASS_CENTER, PASS_FACTOR, PASS_WRITE };

/* A longer row is split into parts of this length. Then each pass is a stage, and a stage between
 * two passes combines the results of each row's parts. */
constexpr int MAX_PART_LENGTH = 1 << 16;

struct row_state {
    float center, factor; /* a log-softmax subtracts `factor` */
};

/* Consecutive elements of one row. */
struct part {
    int64_t row, first, length;
};

/* Returns the sum over `part`, or its maximum in the first pass of softmax. */
KERNEL float reduce_part(const struct bound_stage *stage, enum pass pass, struct part part,
                         struct row_state state)
{
    const enum aux_op_function function = get_function(stage->plan);
    const struct view *views = stage->plan->problem.view;
    const float *x =
        (const float *)stage->buffer[SLOT_A] + part.row * views[SLOT_A].axis[0].stride + part.first;
    if (pass == PASS_CENTER)
        return function == AUX_OP_RMS_NORM ? 0
               : ROW_NEEDS_MAXIMUM(function)
                   ? find_maximum(x, part.length)[0]
                   : sum_row(x, nullptr, part.length, vf_splat(0), SUMMAND_IDENTITY)[0];
    if (!ROW_NEEDS_MAXIMUM(function))
        return sum_row(x, nullptr, part.length, vf_splat(state.center), SUMMAND_SQUARE)[0];
    float *y =
        (float *)stage->buffer[SLOT_OUT] + part.row * views[SLOT_OUT].axis[0].stride + part.first;
    return sum_row(x, function == AUX_OP_SOFTMAX ? y : nullptr, part.length, vf_splat(state.center),
                   SUMMAND_EXP)[0];
}

/* Updates `state` from the `result` of a pass over a complete row. For a reduction, also writes the
 * output. */
KERNEL void finish_pass(const struct bound_stage *stage, enum pass pass, int64_t row, float result,
                        struct row_state *state)
{
    const struct aux_op *aux_op = stage->plan->state;
    const struct view *views = stage->plan->problem.view;
    const float length = (float)views[SLOT_A].axis[1].size;
    if (pass == PASS_CENTER)
        state->center = aux_op->function == AUX_OP_ADD || ROW_NEEDS_MAXIMUM(aux_op->function)
                            ? result
                            : result / length;
    else
        state->factor = aux_op->function == AUX_OP_LOG_SOFTMAX ? logf(result)
                        : aux_op->function == AUX_OP_SOFTMAX
                            ? 1 / result
                            : 1 / sqrtf(result / length + aux_op->alpha);
    if (ROW_HAS_ONE_OUTPUT(aux_op->function))
        ((float *)stage->buffer[SLOT_OUT])[row * views[SLOT_OUT].axis[0].stride] = state->center;
}

/* The operands of the last pass over a part. */
struct part_operands {
    const float *x, *scale, *bias;
    float *y;
};

KERNEL void write_vector(enum aux_op_function function, struct part_operands part, int64_t i,
                         int64_t count, struct row_state state)
{
    vf v = function == AUX_OP_SOFTMAX ? vf_load_up_to(part.y + i, count)
                                      : vf_load_up_to(part.x + i, count) - state.center;
    v = function == AUX_OP_LOG_SOFTMAX ? v - state.factor : v * state.factor;
    if (function == AUX_OP_LAYER_NORM && part.scale)
        v *= vf_load_up_to(part.scale + i, count);
    if (function == AUX_OP_LAYER_NORM && part.bias)
        v += vf_load_up_to(part.bias + i, count);
    vf_store_up_to(part.y + i, v, count);
}

KERNEL void write_vectors(enum aux_op_function function, struct part_operands operands,
                          struct part part, struct row_state state)
{
    const int64_t end = part.first + part.length;
    int64_t i = part.first;
    for (; i + LANES <= end; i += LANES)
        write_vector(function, operands, i, LANES, state);
    if (i < end)
        write_vector(function, operands, i, end - i, state);
}

KERNEL void write_part(const struct bound_stage *stage, struct part part, struct row_state state)
{
    const enum aux_op_function function = get_function(stage->plan);
    const struct view *views = stage->plan->problem.view;
    const struct part_operands operands = {
        (const float *)stage->buffer[SLOT_A] + part.row * views[SLOT_A].axis[0].stride,
        stage->buffer[SLOT_B], stage->buffer[SLOT_BIAS],
        (float *)stage->buffer[SLOT_OUT] + part.row * views[SLOT_OUT].axis[0].stride};
    if (function == AUX_OP_SOFTMAX)
        write_vectors(AUX_OP_SOFTMAX, operands, part, state);
    else if (function == AUX_OP_LOG_SOFTMAX)
        write_vectors(AUX_OP_LOG_SOFTMAX, operands, part, state);
    else
        write_vectors(AUX_OP_LAYER_NORM, operands, part, state);
}

static void run_full_rows(const struct bound_stage *stage, int64_t task, void *)
{
    const struct axis *a = stage->plan->problem.view[SLOT_A].axis;
    int64_t end = get_task_begin(task + 1, stage->task_count, a[0].size);
    for (int64_t row = get_task_begin(task, stage->task_count, a[0].size); row < end; row++) {
        const struct part full_row = {row, 0, a[1].size};
        struct row_state state = {};
        finish_pass(stage, PASS_CENTER, row, reduce_part(stage, PASS_CENTER, full_row, state),
                    &state);
        if (ROW_HAS_ONE_OUTPUT(get_function(stage->plan)))
            continue;
        finish_pass(stage, PASS_FACTOR, row, reduce_part(stage, PASS_FACTOR, full_row, state),
                    &state);
        write_part(stage, full_row, state);
    }
}

/* Returns the result of each part. In the workspace, they follow one struct row_state per row. */
static float *get_part_results(const struct bound_stage *stage)
{
    return (float *)((struct row_state *)stage->buffer[BUFFER_WORKSPACE] +
                     stage->plan->problem.view[SLOT_A].axis[0].size);
}

static void run_pass_on_parts(const struct bound_stage *stage, int64_t task, void *)
{
    const enum pass pass = (enum pass)(stage->stage / 2);
    const struct axis *a = stage->plan->problem.view[SLOT_A].axis;
    const struct row_state *states = stage->buffer[BUFFER_WORKSPACE];
    const int64_t part_count = ceil_div(a[1].size, MAX_PART_LENGTH), count = a[0].size * part_count;
    for (int64_t i = get_task_begin(task, stage->task_count, count);
         i < get_task_begin(task + 1, stage->task_count, count); i++) {
        const int64_t first = i % part_count * MAX_PART_LENGTH;
        const struct part part = {i / part_count, first, min64(a[1].size - first, MAX_PART_LENGTH)};
        if (pass == PASS_WRITE)
            write_part(stage, part, states[part.row]);
        else
            get_part_results(stage)[i] = reduce_part(stage, pass, part, states[part.row]);
    }
}

static void combine_parts(const struct bound_stage *stage, int64_t task, void *)
{
    const enum pass pass = (enum pass)(stage->stage / 2);
    const struct axis *a = stage->plan->problem.view[SLOT_A].axis;
    const bool is_maximum = pass == PASS_CENTER && ROW_NEEDS_MAXIMUM(get_function(stage->plan));
    const int64_t part_count = ceil_div(a[1].size, MAX_PART_LENGTH),
                  end = get_task_begin(task + 1, stage->task_count, a[0].size);
    for (int64_t row = get_task_begin(task, stage->task_count, a[0].size); row < end; row++) {
        const float *results = get_part_results(stage) + row * part_count;
        const vf result =
            is_maximum ? find_maximum(results, part_count)
                       : sum_row(results, nullptr, part_count, vf_splat(0), SUMMAND_IDENTITY);
        finish_pass(stage, pass, row, result[0],
                    (struct row_state *)stage->buffer[BUFFER_WORKSPACE] + row);
    }
}

void aux_op_add_row_reduction(struct plan *plan)
{
    const struct view *a = &plan->problem.view[SLOT_A];
    const enum aux_op_function function = get_function(plan);
    const int64_t row_count = a->axis[0].size,
                  part_count = row_count * ceil_div(a->axis[1].size, MAX_PART_LENGTH);
    const double exponentials_ns =
        function != AUX_OP_SOFTMAX && function != AUX_OP_LOG_SOFTMAX
            ? 0
            : (double)view_count_elements(a) *
                  cpu_estimate_activation_ns(plan->device,
                                             &(struct activation){.kind = ACTIVATION_SIGMOID});
    const double work = 20 * (double)row_count +
                        cpu_estimate_stream_ns(2 * (double)view_count_bytes(a)) + exponentials_ns;
    if (part_count <= row_count) {
        cpu_add_stage(plan, PHASE_RUN, run_full_rows,
                      cpu_count_tasks(plan->device, work, row_count), work);
        return;
    }
    plan_reserve_workspace(plan, row_count * (int64_t)sizeof(struct row_state) +
                                     part_count * (int64_t)sizeof(float));
    const double combining_ns =
        20 * (double)row_count + cpu_estimate_stream_ns((double)part_count * sizeof(float));
    for (enum pass pass = PASS_CENTER;
         pass <= (ROW_HAS_ONE_OUTPUT(function) ? PASS_CENTER : PASS_WRITE); pass++) {
        cpu_add_stage(plan, PHASE_RUN, run_pass_on_parts,
                      cpu_count_tasks(plan->device, work, part_count), work / 2);
        if (pass != PASS_WRITE)
            cpu_add_stage(plan, PHASE_RUN, combine_parts,
                          cpu_count_tasks(plan->device, combining_ns, row_count), combining_ns);
    }
}
