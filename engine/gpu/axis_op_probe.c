/* Compares each axis kernel of a GPU with the CPU's. All operands are small whole numbers, so the
 * results must be equal. */
#include "engine/gpu/aux_op_probe.h"

#include <inttypes.h>

#include "engine/graph/compile.h"

enum { LINE_COUNT = 3, LENGTH = 8, CAPACITY = LINE_COUNT * 4 * LENGTH };

/* Each operand's type and line length. The lines are dense. */
static const struct axis_probe {
    struct axis_op op;
    struct {
        enum dtype dtype;
        int length;
    } operands[SLOT_COUNT];
} probes[] = {
#define FLOATS {DTYPE_F32, LENGTH}
#define INDICES {DTYPE_I64, LENGTH}
    {{.kernel = AXIS_CHECK_INDICES, .size = LENGTH - 2}, {INDICES, INDICES, [SLOT_OUT] = INDICES}},
    {{.kernel = AXIS_GATHER}, {FLOATS, INDICES, [SLOT_OUT] = FLOATS}},
    {{.kernel = AXIS_SCATTER, .combiner = COMBINER_SUM},
     {FLOATS, INDICES, FLOATS, [SLOT_OUT] = FLOATS}},
    {{.kernel = AXIS_REDUCE,
      .combiner = COMBINER_SUM,
      .term = TERM_SQUARE,
      .chunk_length = LENGTH / 2},
     {FLOATS, [SLOT_OUT] = {DTYPE_F16, 2}}},
    {{.kernel = AXIS_SCAN, .combiner = COMBINER_SUM, .chunk_length = LENGTH, .uses_integers = true},
     {INDICES, [SLOT_OUT] = INDICES}},
    {{.kernel = AXIS_SELECT, .chunk_length = LENGTH, .size = 3},
     {FLOATS, [SLOT_OUT] = {DTYPE_I64, 3}}},
    {{.kernel = AXIS_MERGE, .chunk_length = 2, .size = 2}, {FLOATS, INDICES, [SLOT_OUT] = INDICES}},
    {{.kernel = AXIS_SEARCH}, {INDICES, {DTYPE_I64, 2}, [SLOT_OUT] = INDICES}},
    {{.kernel = AXIS_SUPPRESS, .size = LENGTH},
     {{DTYPE_F32, 4 * LENGTH},
      INDICES,
      {DTYPE_BOOL, LENGTH},
      {DTYPE_F32, 1},
      {DTYPE_I32, LENGTH + 1}}},
#undef FLOATS
#undef INDICES
};

static enum convd_error run_probe(struct device *device, const struct axis_probe *probe,
                                  int64_t *output, struct error *error)
{
    float floats[CAPACITY], thresholds[LINE_COUNT] = {0.0625F, 0.25F, 0.5F};
    int64_t indices[CAPACITY], divisors[2 * LINE_COUNT] = {1, LENGTH, 2, 3, 1, 2};
    uint8_t flags[CAPACITY];
    for (int i = 0; i < CAPACITY; i++) {
        floats[i] = (float)((i * i + (int)probe->op.kernel) % 11 - 5);
        /* Each line ascends, and has duplicates. */
        indices[i] = i % LENGTH * (LENGTH - 1 - i / LENGTH % 3) / (LENGTH - 1);
        flags[i] = i % 5 != 0;
    }
    struct problem problem = {.op = OP_AUX};
    struct job job = {};
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        const enum dtype dtype = probe->operands[slot].dtype;
        const int length = probe->operands[slot].length;
        if (!dtype)
            continue;
        problem.view[slot] =
            (struct view){dtype, 2, {make_axis(LINE_COUNT, length), make_axis(length, 1)}};
        job.operand[slot].host = slot == SLOT_OUT        ? (void *)output
                                 : slot == SLOT_RESIDUAL ? (void *)thresholds
                                 : length == 2           ? (void *)divisors
                                 : dtype == DTYPE_F32    ? (void *)floats
                                 : dtype == DTYPE_I64    ? (void *)indices
                                                         : flags;
    }
    job.plan = create_aux_op_plan(device, &problem,
                                  &(struct aux_op){.kind = AUX_OP_AXIS, .axis_op = probe->op});
    if (!job.plan)
        return SET_NO_MEMORY_ERROR(error);
    job_run(&job);
    plan_release(job.plan);
    *error = job.error;
    return error->code;
}

enum convd_error probe_axis_ops(struct device *gpu, struct device *cpu, struct error *error)
{
    for (size_t i = 0; i < sizeof probes / sizeof *probes; i++) {
        int64_t actual[CAPACITY] = {}, expected[CAPACITY] = {};
        if (run_probe(gpu, &probes[i], actual, error) ||
            run_probe(cpu, &probes[i], expected, error))
            return error->code;
        for (int word = 0; word < CAPACITY; word++)
            if (actual[word] != expected[word])
                return error_set(
                    error, CONVD_DEVICE_FAILED,
                    "in the probe of axis kernel %d, word %d of the output is %#" PRIx64
                    ", but the CPU gives %#" PRIx64,
                    (int)probes[i].op.kernel, word, (uint64_t)actual[word],
                    (uint64_t)expected[word]);
    }
    return CONVD_OK;
}
