#include "engine/graph/index_checks.h"

#include <inttypes.h>
#include <math.h>

#include "engine/graph/compile.h"

bool plan_checks_indices(const struct plan *plan)
{
    const struct compiled_graph *graph = find_compiled_graph(plan);
    return graph && graph->checks_indices;
}

/* Returns the layer of `plan` that reports faults with `check_id`, or NULL. */
static const struct compiled_layer *find_check(const struct plan *plan, int64_t check_id)
{
    const struct compiled_graph *graph = find_compiled_graph(plan);
    for (int i = 0; graph && i < graph->layer_count; i++)
        if (graph->layers[i].aux_op.axis_op.check_id == check_id)
            return &graph->layers[i];
    return nullptr;
}

void set_index_error(struct error *error, double index, int64_t size)
{
    error_set(error, CONVD_INVALID_ARGUMENT,
              "index is %.0f%s, but the axis has size %" PRId64 ", so it must be from %" PRId64
              " to %" PRId64,
              index, fabs(index) == (double)INDEX_FAULT_MAX_INDEX ? " or beyond" : "", size, -size,
              size - 1);
}

void job_report_index_fault(struct job *job)
{
    if (!job->index_fault || job->error.code)
        return;
    const int64_t check_id = job->index_fault & (INDEX_FAULT_ID_COUNT - 1),
                  index = (job->index_fault - check_id) / INDEX_FAULT_ID_COUNT;
    const struct compiled_layer *check = find_check(job->plan, check_id);
    if (!check) {
        error_set(&job->error, CONVD_INVALID_ARGUMENT, "index %" PRId64 " is out of range", index);
        return;
    }
    struct error cause;
    set_index_error(&cause, (double)index, check->aux_op.axis_op.size);
    error_set(&job->error, cause.code, "%s: %s", check->label, cause.message);
}
