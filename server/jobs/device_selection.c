#include "server/jobs/device_selection.h"

#include "engine/planner.h"

static constexpr double BUS_BYTES_PER_NS = 10.0;

/* Returns the time to copy the resident inputs of `job` to `device`. Omits an operator's B, because
 * a filter is copied once and then used for many jobs. */
static double estimate_transfer_ns(const struct decoded_job *job, const struct device *device)
{
    double bytes = 0;
    for (int i = 0; i < decoded_job_get_operands(job).input_count; i++) {
        const struct tensor *tensor = decoded_job_get_sources(job)[i].tensor;
        if ((job->graph || i != SLOT_B) && tensor && tensor->buffer->device != device)
            bytes += (double)tensor->buffer->bytes;
    }
    return bytes / BUS_BYTES_PER_NS;
}

struct plan *select_fastest_plan(const struct server *server, const struct decoded_job *job,
                                 struct plan *const *candidate_plans)
{
    struct plan *best = nullptr;
    double best_finish_ns = 0;
    for (int i = 0; i < server->device_count; i++) {
        if (!candidate_plans[i])
            continue;
        const struct device *device = server->devices[i];
        double finish_ns = (double)(device->backlog_ns + server->schedulers[i].waiting_ns) +
                           plan_get_cost_ns(candidate_plans[i]) + estimate_transfer_ns(job, device);
        if (best && finish_ns >= best_finish_ns) {
            plan_release(candidate_plans[i]);
            continue;
        }
        plan_release(best);
        best = candidate_plans[i];
        best_finish_ns = finish_ns;
    }
    return best;
}

enum convd_error select_job_plan(const struct server *server, const struct decoded_job *job,
                                 bool may_block, struct plan **plan, struct error *error)
{
    struct plan *candidate_plans[MAX_DEVICES] = {};
    struct error device_error = {};
    bool needs_planning = false;
    for (int i = 0;
         i < server->device_count && !needs_planning && device_error.code != CONVD_DEVICE_LOST;
         i++) {
        struct device *device = server->devices[i];
        if (job->device && job->device != device)
            continue;
        if (job->graph && server->starved_compilation && !device->host_memory)
            needs_planning = true; /* so that it waits behind that compilation */
        else if (job->graph)
            needs_planning = !(candidate_plans[i] = graph_cache_lookup(
                                   job->graph, device, &job->graph_operands, &job->options));
        else if (may_block || device->host_memory)
            planner_get_plan(device, &job->problem, &job->options, &candidate_plans[i],
                             &device_error);
        else
            needs_planning =
                !(candidate_plans[i] = planner_cache_lookup(device, &job->problem, &job->options));
    }
    *plan = select_fastest_plan(server, job, candidate_plans);
    if (!needs_planning)
        return *plan ? CONVD_OK : (*error = device_error).code;
    plan_release(*plan);
    *plan = nullptr;
    return CONVD_OK;
}
