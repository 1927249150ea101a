/* Validates the operands of a graph's job, and derives the shapes of its outputs. */
#include <stdlib.h>

#include "engine/graph/compile.h"
#include "engine/shape/problem_builder.h"

static enum convd_error check_input(const struct node *node, const struct tensor_desc *input,
                                    struct error *error)
{
    const struct node_settings *expected = &node->settings;
    if (tensor_desc_check(input, "the input", error))
        return error->code;
    if (input->dtype != expected->dtype)
        return SET_INVALID_ERROR(error, "the input is %s, but must be %s",
                                 dtype_get_name(input->dtype), dtype_get_name(expected->dtype));
    bool matches = input->rank == expected->rank;
    for (int i = 0; matches && i < input->rank; i++)
        matches = expected->shape[i] < 0 || expected->shape[i] == input->shape[i];
    return matches ? CONVD_OK
                   : SET_INVALID_ERROR(error, "the input has shape %s, but needs %s",
                                       tensor_desc_format_shape(input).text,
                                       format_shape(expected->rank, expected->shape).text);
}

enum convd_error graph_check_operand_counts(const struct graph *graph, int input_count,
                                            int output_count, struct error *error)
{
    if (input_count != graph->input_count)
        return SET_INVALID_ERROR(error, "the graph takes %d input%s, but the job has %d",
                                 graph->input_count, graph->input_count == 1 ? "" : "s",
                                 input_count);
    if (output_count != graph->output_count && output_count != 1)
        return SET_INVALID_ERROR(error, "the graph has %d output%s, but the job has %d",
                                 graph->output_count, graph->output_count == 1 ? "" : "s",
                                 output_count);
    return CONVD_OK;
}

/* Adds the name of output `index` to the message, unless the job has only one. */
static enum convd_error add_output_to_error(const struct graph *graph,
                                            const struct operand_list *operands, int index,
                                            struct error *error)
{
    const struct error cause = *error;
    return operands->output_count == 1
               ? cause.code
               : error_set(error, cause.code, "output %d, \"%.100s\": %s", index + 1,
                           graph_get_output_name(graph, index), cause.message);
}

static enum convd_error check_output(const struct tensor_desc *output, struct error *error)
{
    return output->dtype ? tensor_desc_check(output, "out", error) : CONVD_OK;
}

static enum convd_error check_operands(const struct graph *graph,
                                       const struct operand_list *operands, struct error *error)
{
    for (int i = 0; i < operands->input_count; i++) {
        const struct node *node = &graph->nodes[graph->inputs[i]];
        if (check_input(node, &operands->arrays[i], error))
            return add_node_to_error(node, graph->inputs[i], error);
    }
    for (int i = 0; i < operands->output_count; i++)
        if (check_output(&operands->arrays[operands->input_count + i], error))
            return add_output_to_error(graph, operands, i, error);
    return CONVD_OK;
}

/* Checks the job's outputs against the `shapes` of the graph's, and fills in the absent ones. */
static enum convd_error complete_outputs(const struct graph *graph,
                                         const struct operand_list *operands,
                                         const struct tensor_desc *shapes, struct error *error)
{
    struct tensor_desc concatenated = {.dtype = shapes[0].dtype, .rank = 1};
    bool is_concatenated = operands->output_count < graph->output_count;
    for (int i = 0; is_concatenated && i < graph->output_count; i++) {
        concatenated.shape[0] += tensor_desc_count_elements(&shapes[i]);
        if (shapes[i].dtype != concatenated.dtype)
            return SET_INVALID_ERROR(
                error, "the graph's outputs are %s and %s, so the job needs one output for each",
                dtype_get_name(concatenated.dtype), dtype_get_name(shapes[i].dtype));
    }
    for (int i = 0; i < operands->output_count; i++) {
        struct tensor_desc *output = &operands->arrays[operands->input_count + i];
        struct job_spec spec = {.operand[SLOT_OUT] = *output};
        const struct tensor_desc *shape = is_concatenated ? &concatenated : &shapes[i];
        struct problem_builder builder = {
            .spec = &spec, .result = output, .error = error, .out_dtype = shape->dtype};
        bool has_other_type = output->dtype && output->dtype != shape->dtype;
        if (has_other_type)
            error_set(error, CONVD_INVALID_ARGUMENT, "out is %s, but the result is %s",
                      dtype_get_name(output->dtype), dtype_get_name(shape->dtype));
        if (has_other_type || !build_result(&builder, shape->rank, shape->shape))
            return add_output_to_error(graph, operands, i, error);
    }
    return CONVD_OK;
}

enum convd_error graph_check_job(struct graph *graph, struct operand_list *operands,
                                 bool *is_complete, struct error *error)
{
    /* A segment's operands are valid, because they are the job's or come from other segments. */
    enum convd_error code = graph->parent ? CONVD_OK : check_operands(graph, operands, error);
    struct plan *plan = code ? nullptr : graph_find_plan_for_inputs(graph, operands);
    *is_complete = plan != nullptr;
    if (plan)
        code = complete_outputs(graph, operands, graph_plan_get_outputs(plan), error);
    plan_release(plan);
    return code;
}

enum convd_error complete_lowered_outputs(const struct lowering *lowering)
{
    const struct graph *graph = lowering->graph;
    struct tensor_desc *shapes = calloc((size_t)graph->output_count, sizeof *shapes);
    if (!shapes)
        return SET_NO_MEMORY_ERROR(lowering->error);
    for (int i = 0; i < graph->output_count; i++)
        shapes[i] = lowering_get_output(lowering, i);
    enum convd_error code = complete_outputs(graph, lowering->operands, shapes, lowering->error);
    free(shapes);
    return code;
}
