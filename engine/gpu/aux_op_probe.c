#include "engine/gpu/aux_op_probe.h"

#include <math.h>

#include "engine/aux_op.h"
#include "engine/cpu/device.h"
#include "engine/graph/compile.h"

enum { SIDE = 6, MAX_CHANNELS = 8, OPERAND_CAPACITY = SIDE * SIDE * MAX_CHANNELS };
/* Relative to 1, or to the expected value if that is larger. */
constexpr float TOLERANCE = 1e-5F;

static const struct aux_op operators[] = {
    {.kind = AUX_OP_ELEMENTWISE,
     .expression =
         {8,
          {{AUX_OP_MULTIPLY, DTYPE_F32, DTYPE_F32, 0, 2, {SLOT_A, SLOT_B}, {}},
           {AUX_OP_TANH, DTYPE_F32, DTYPE_F32, 0, 1, {FIRST_RESULT}, {}},
           {AUX_OP_ACTIVATION, DTYPE_F32, DTYPE_F32, ACTIVATION_SILU, 1, {FIRST_RESULT + 1}, {}},
           {AUX_OP_CAST, DTYPE_F32, DTYPE_I8, 0, 1, {SLOT_A}, {}},
           {AUX_OP_LESS, DTYPE_I8, DTYPE_BOOL, 0, 2, {FIRST_RESULT + 3, OPERAND_IMMEDIATE}, {1}},
           {AUX_OP_CAST, DTYPE_F32, DTYPE_F16, 0, 1, {SLOT_B}, {}},
           {AUX_OP_CAST, DTYPE_F16, DTYPE_F32, 0, 1, {FIRST_RESULT + 5}, {}},
           {AUX_OP_WHERE,
            DTYPE_F32,
            DTYPE_F32,
            0,
            3,
            {FIRST_RESULT + 4, FIRST_RESULT + 2, FIRST_RESULT + 6},
            {}}}}},
    {.kind = AUX_OP_ELEMENTWISE,
     .expression = {5,
                    {{AUX_OP_CAST, DTYPE_F32, DTYPE_F64, 0, 1, {SLOT_A}, {}},
                     {AUX_OP_EXP, DTYPE_F64, DTYPE_F64, 0, 1, {FIRST_RESULT}, {}},
                     {AUX_OP_CAST, DTYPE_F64, DTYPE_I64, 0, 1, {FIRST_RESULT + 1}, {}},
                     {AUX_OP_DIVIDE,
                      DTYPE_I64,
                      DTYPE_I64,
                      0,
                      2,
                      {OPERAND_IMMEDIATE, FIRST_RESULT + 2},
                      {INT64_MAX}},
                     {AUX_OP_CAST, DTYPE_I64, DTYPE_F32, 0, 1, {FIRST_RESULT + 3}, {}}}}},
    {.kind = AUX_OP_POOL, .function = AUX_OP_MAXIMUM, .window = {1, 3, 3}, .pad_after = {0, 1, 1}},
    {.kind = AUX_OP_POOL, .function = AUX_OP_MEAN, .window = {1, 3, 3}, .pad_after = {0, 1, 1}},
    {.kind = AUX_OP_RESAMPLE, .function = AUX_OP_IDENTITY},
    {.kind = AUX_OP_ROW_REDUCTION, .function = AUX_OP_MEAN},
    {.kind = AUX_OP_ROW_REDUCTION, .function = AUX_OP_LAYER_NORM, .alpha = 0.1F},
    {.kind = AUX_OP_ROW_REDUCTION, .function = AUX_OP_SOFTMAX},
    {.kind = AUX_OP_ROW_REDUCTION, .function = AUX_OP_LOG_SOFTMAX},
    {.kind = AUX_OP_ROW_REDUCTION, .function = AUX_OP_RMS_NORM},
    {.kind = AUX_OP_ATTENTION,
     .attention = {.scale = 0.05F,
                   .has_band = true,
                   .min_distance = -3,
                   .max_distance = -1,
                   .guard = ATTENTION_GUARD_FULLY_MASKED}},
};

struct aux_op_probe {
    struct problem problem;
    float a[OPERAND_CAPACITY], b[OPERAND_CAPACITY];
    struct resample_entry table[1 + 2 * SIDE];
};

static struct view make_matrix_view(int64_t row_count, int64_t column_count)
{
    return (struct view){
        DTYPE_F32, 2, {make_axis(row_count, column_count), make_axis(column_count, 1)}};
}

static void init_probe(struct aux_op_probe *probe, const struct aux_op *aux_op, int channel_count)
{
    const struct view matrix = make_matrix_view(SIDE, SIDE * channel_count);
    const struct view image = {DTYPE_F32,
                               ACTIVATION_RANK,
                               {make_axis(1, 0), make_axis(channel_count, 1), make_axis(1, 0),
                                make_axis(SIDE, SIDE * channel_count),
                                make_axis(SIDE, channel_count)}};
    const bool is_image = aux_op->kind == AUX_OP_POOL || aux_op->kind == AUX_OP_RESAMPLE;
    struct problem *problem = &probe->problem;
    *problem = (struct problem){
        .op = OP_AUX, .stride = {1, 1, 1}, .dilation = {1, 1, 1}, .pad = {0, 1, 1}};
    problem->view[SLOT_A] = problem->view[SLOT_OUT] = is_image ? image : matrix;
    if (aux_op->kind == AUX_OP_ELEMENTWISE)
        problem->view[SLOT_B] = matrix;
    if (aux_op->kind == AUX_OP_RESAMPLE)
        problem->view[SLOT_B] =
            (struct view){DTYPE_F32, 1, {make_axis(sizeof probe->table / (sizeof(float)), 1)}};
    if (aux_op->kind == AUX_OP_ROW_REDUCTION && aux_op->function == AUX_OP_MEAN)
        problem->view[SLOT_OUT] = make_matrix_view(SIDE, 1);
    if (aux_op->kind == AUX_OP_ATTENTION) {
        problem->view[SLOT_KEY] = problem->view[SLOT_VALUE] = matrix;
        problem->view[SLOT_MASK] = make_matrix_view(SIDE, SIDE);
    }
    /* A scalar elementwise kernel needs more than an odd channel count. */
    if (channel_count % 2)
        problem->unaligned_slots = 1U << SLOT_A;

    /* Each probe has its own values, so that pooled memory cannot already hold its output. */
    const float phase = (float)(aux_op - operators) + 0.1F * (float)channel_count;
    for (int i = 0; i < OPERAND_CAPACITY; i++) {
        probe->a[i] = 2 * sinf(1.7F * (float)i + phase);
        probe->b[i] = cosf(0.9F * (float)i + phase);
    }
    probe->table[0] = (struct resample_entry){};
    for (int i = 0; i < 2 * SIDE; i++)
        probe->table[1 + i] = (struct resample_entry){i % (SIDE - 1), 0.25F * (float)(i % 4)};
}

static enum convd_error run_operator(struct device *device, const struct aux_op *aux_op,
                                     struct aux_op_probe *probe, float *output, struct error *error)
{
    struct job job = {.plan = create_aux_op_plan(device, &probe->problem, aux_op),
                      .operand = {[SLOT_A].host = probe->a, [SLOT_OUT].host = output}};
    if (problem_has_operand(&probe->problem, SLOT_B))
        job.operand[SLOT_B].host =
            aux_op->kind == AUX_OP_RESAMPLE ? (void *)probe->table : probe->b;
    if (aux_op->kind == AUX_OP_ATTENTION) {
        job.operand[SLOT_VALUE].host = probe->a;
        job.operand[SLOT_MASK].host = probe->b;
    }
    if (!job.plan)
        return SET_NO_MEMORY_ERROR(error);
    job_run(&job);
    plan_release(job.plan);
    *error = job.error;
    return error->code;
}

static enum convd_error compare_devices(struct device *gpu, struct device *cpu,
                                        const struct aux_op *aux_op, int channel_count,
                                        struct error *error)
{
    struct aux_op_probe probe;
    float actual[OPERAND_CAPACITY] = {}, expected[OPERAND_CAPACITY] = {};
    init_probe(&probe, aux_op, channel_count);
    if (run_operator(gpu, aux_op, &probe, actual, error) ||
        run_operator(cpu, aux_op, &probe, expected, error))
        return error->code;
    for (int i = 0; i < OPERAND_CAPACITY; i++)
        if (!(fabsf(actual[i] - expected[i]) <= TOLERANCE * fmaxf(fabsf(expected[i]), 1)))
            return error_set(
                error, CONVD_DEVICE_FAILED,
                "in probe %d with %d channels, output %d is %.9g, but the CPU gives %.9g",
                (int)(aux_op - operators), channel_count, i, actual[i], expected[i]);
    return CONVD_OK;
}

enum convd_error probe_aux_ops(struct device *gpu, struct error *error)
{
    struct device *cpu;
    enum convd_error code = cpu_open(&(struct device_options){.threads = 1}, &cpu, error);
    if (code)
        return code;
    for (size_t i = 0; !code && i < sizeof operators / sizeof *operators; i++)
        if (!(code = compare_devices(gpu, cpu, &operators[i], MAX_CHANNELS, error)))
            code = compare_devices(gpu, cpu, &operators[i], 3, error);
    code = code ? code : probe_axis_ops(gpu, cpu, error);
    cpu->ops->close(cpu);
    return code;
}
