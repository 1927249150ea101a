#include "engine/cpu/ops/aux_ops.h"

static void build(struct plan *plan, const struct aux_op *aux_op)
{
    static void (*const builders[])(struct plan *) = {[AUX_OP_ELEMENTWISE] = aux_op_add_elementwise,
                                                      [AUX_OP_ATTENTION] = aux_op_add_attention,
                                                      [AUX_OP_AXIS] = aux_op_add_axis_op,
                                                      [AUX_OP_POOL] = aux_op_add_pool,
                                                      [AUX_OP_RESAMPLE] = aux_op_add_resample,
                                                      [AUX_OP_ROW_REDUCTION] =
                                                          aux_op_add_row_reduction};
    *(struct aux_op *)plan->state = *aux_op;
    builders[aux_op->kind](plan);
}

static const struct solver solver = {.name = "glue", .state_size = sizeof(struct aux_op)};

const struct aux_op_backend ISA_NAME(cpu_aux_ops) = {.solver = &solver, .build = build};
