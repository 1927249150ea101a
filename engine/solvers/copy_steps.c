/* Adds the auxiliary steps around a solver's own stages: copies, epilogues and zero fills. */
#include "engine/solvers/solvers.h"

bool plan_add_copy(struct search *search, struct plan *plan, enum phase phase,
                   const struct view *from, struct binding source, const struct view *to,
                   struct binding target)
{
    struct problem copy = {.op = OP_COPY, .view = {[SLOT_A] = *from, [SLOT_OUT] = *to}};
    struct binding bindings[SLOT_COUNT] = {[SLOT_A] = source, [SLOT_OUT] = target};
    return plan_add_auxiliary_step(search, plan, phase, &copy, bindings);
}

bool plan_add_epilogue(struct search *search, struct plan *plan, const struct problem *p,
                       const struct view *accumulators, struct binding source)
{
    struct problem copy = {
        .op = OP_COPY, .view = {[SLOT_A] = *accumulators}, .activation = p->activation};
    for (int slot = SLOT_BIAS; slot <= SLOT_OUT; slot++)
        copy.view[slot] = p->view[slot];
    struct binding bindings[SLOT_COUNT];
    bindings_inherit(bindings);
    bindings[SLOT_A] = source;
    return plan_add_auxiliary_step(search, plan, PHASE_RUN, &copy, bindings);
}

bool plan_add_zeros(struct search *search, struct plan *plan, int64_t count, struct binding target)
{
    /* Every device writes zeros for a matmul with K = 0. */
    const struct axis one = make_axis(1, 0), none = make_axis(0, 0), row = make_axis(count, 1);
    struct problem empty = {.op = OP_MATMUL,
                            .view = {[SLOT_A] = {DTYPE_F32, 3, {one, one, none}},
                                     [SLOT_B] = {DTYPE_F32, 3, {one, none, row}},
                                     [SLOT_OUT] = {DTYPE_F32, 3, {one, one, row}}}};
    struct binding bindings[SLOT_COUNT] = {[SLOT_OUT] = target};
    return plan_add_auxiliary_step(search, plan, PHASE_RUN, &empty, bindings);
}
