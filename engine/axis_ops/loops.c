#include "engine/axis_ops/loops.h"

#include <stdlib.h>

/* The steps of one exponential and one logarithm, and of one comparison in a sort or of boxes. */
constexpr int LOG_SUM_EXP_STEPS = 16;
constexpr int COMPARISON_STEPS = 3;

static bool try_merge_loops(struct line_loop *inner, const struct line_loop *outer)
{
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        if (outer->stride[slot] != inner->size * inner->stride[slot])
            return false;
    inner->size *= outer->size;
    return true;
}

struct axis_loops make_axis_loops(const struct problem *problem, const struct axis_op *op)
{
    struct axis_loops loops = {.op = *op, .loop[0].size = 1, .line_count = 1};
    const int last_axis = problem->view[SLOT_OUT].rank - 1;
    /* The loops follow the layout of the operand with the most accesses. */
    const enum slot main_slot = op->kernel <= AXIS_SCATTER ? SLOT_OUT : SLOT_A;
    struct line_loop sorted[MAX_RANK];
    int count = 0;
    for (int axis = last_axis; axis >= 0; axis--) {
        struct line_loop loop = {.size = problem->view[SLOT_OUT].axis[axis].size};
        for (int slot = 0; slot < SLOT_COUNT; slot++) {
            const struct view *view = &problem->view[slot];
            loop.stride[slot] = view->axis[axis].stride * dtype_get_size(view->dtype);
            if (axis == last_axis)
                loops.lines[slot] =
                    (struct line){nullptr, view->axis[axis].size, loop.stride[slot], view->dtype};
        }
        if (axis == last_axis || loop.size == 1)
            continue;
        int i = count++;
        for (; i && llabs(sorted[i - 1].stride[main_slot]) > llabs(loop.stride[main_slot]); i--)
            sorted[i] = sorted[i - 1];
        sorted[i] = loop;
        loops.line_count *= loop.size;
    }
    for (int i = 0; i < count; i++)
        if (!i || !try_merge_loops(&loops.loop[loops.rank - 1], &sorted[i]))
            loops.loop[loops.rank++] = sorted[i];
    loops.rank += !count;
    /* The adjacent items of a suppression share most of their work. */
    const struct line *main_line = &loops.lines[main_slot];
    loops.has_inner_columns = count && op->kernel != AXIS_SUPPRESS &&
                              (main_line->length == 1 ||
                               llabs(loops.loop[0].stride[main_slot]) < llabs(main_line->stride));
    return loops;
}

int64_t count_axis_passes(const struct axis_loops *loops)
{
    const int64_t index_count = loops->lines[SLOT_B].length;
    switch (loops->op.kernel) {
    case AXIS_SCATTER:
        return 1 + ceil_div(index_count, SCATTER_PASS_LENGTH);
    case AXIS_SUPPRESS:
        return 2 * ceil_div(index_count, SUPPRESSION_BLOCK_LENGTH);
    default:
        return 1;
    }
}

struct axis_pass get_axis_pass(const struct axis_loops *loops, int64_t index)
{
    const struct axis_op *op = &loops->op;
    const int64_t index_count = loops->lines[SLOT_B].length;
    struct axis_pass pass = {index, loops->lines[SLOT_OUT].length, 1};
    switch (op->kernel) {
    case AXIS_SCATTER:
        if (index)
            pass = (struct axis_pass){index, 1, min64(index_count, SCATTER_PASS_LENGTH)};
        break;
    case AXIS_REDUCE:
    case AXIS_SCAN:
        pass.item_count = ceil_div(loops->lines[SLOT_A].length, op->chunk_length);
        pass.steps_per_item =
            op->chunk_length * (op->combiner == COMBINER_LOG_SUM_EXP ? LOG_SUM_EXP_STEPS : 1);
        break;
    case AXIS_SELECT:
        pass.item_count = ceil_div(pass.item_count, op->size);
        pass.steps_per_item = op->chunk_length * (1 + op->size / 4);
        break;
    case AXIS_MERGE:
    case AXIS_SEARCH:
        pass.steps_per_item = COMPARISON_STEPS;
        break;
    case AXIS_SUPPRESS:
        if (!index)
            break;
        pass.item_count = index % 2 ? 1 : index_count - index / 2 * SUPPRESSION_BLOCK_LENGTH;
        pass.steps_per_item = (int64_t)COMPARISON_STEPS * SUPPRESSION_BLOCK_LENGTH *
                              (index % 2 ? SUPPRESSION_BLOCK_LENGTH / 2 : 1);
        break;
    default:
        break;
    }
    return pass;
}
