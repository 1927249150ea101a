/* Lowers If, and decides which of a graph's branches are taken. */
#include "engine/graph/lowering/emit.h"

static bool read_condition(struct lowering *lowering, int node)
{
    const struct value *condition = &lowering->values[node];
    if (condition->array.dtype != DTYPE_BOOL ||
        tensor_desc_count_elements(&condition->array) != 1 || !is_known(lowering, condition))
        FAIL_LOWERING(
            lowering,
            "the condition of If is %s %s, but must be one bool that is known while planning",
            dtype_get_name(condition->array.dtype),
            tensor_desc_format_shape(&condition->array).text);
    return get_known_number(lowering, condition, 0) != 0;
}

bool is_branch_taken(struct lowering *lowering, int index)
{
    if (index == NO_BRANCH)
        return true;
    const struct branch *branch = &lowering->graph->branches[index];
    return is_branch_taken(lowering, branch->parent) &&
           read_condition(lowering, branch->condition) == branch->is_then;
}

struct value lower_if(struct lowering *lowering)
{
    return get_input(lowering, read_condition(lowering, lowering->node->inputs[0]) ? 1 : 2);
}
