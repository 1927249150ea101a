#include "server/rpc/plan_encode.h"

#include <stdlib.h>

static void encode_candidate(Convd__PlanReport *report, const struct candidate *candidate)
{
    report->solver = (char *)candidate->solver;
    if (!candidate->plan) {
        report->declined = (char *)candidate->reason;
        return;
    }
    report->plan = candidate->plan->name;
    report->workspace_bytes = candidate->plan->workspace_bytes;
    report->estimated_ns = plan_get_cost_ns(candidate->plan);
    report->measured_ns = (double)candidate->measured_ns;
}

void reply_with_candidates(struct deferred_reply *deferred, const struct candidate_list *candidates,
                           const struct device *device, const struct problem *problem,
                           bool with_reasons, Convd__Layer *layer)
{
    Convd__Reply reply = CONVD__REPLY__INIT;
    reply.layer = layer;
    bool has_skipped_choice = candidates->tuned_plan_error.code == CONVD_UNSUPPORTED;
    reply.n_plans = with_reasons ? candidates->count + has_skipped_choice : candidates->plan_count;
    const struct candidate skipped = {.solver = "tuning",
                                      .reason = candidates->tuned_plan_error.message};
    reply.plans = calloc(reply.n_plans + 1, sizeof *reply.plans);
    Convd__PlanReport *reports = calloc(reply.n_plans + 1, sizeof *reports);
    if (reply.plans && reports) {
        for (int i = 0; i < (int)reply.n_plans; i++) {
            reply.plans[i] = &reports[i];
            convd__plan_report__init(&reports[i]);
            reports[i].device = (char *)device->name;
            reports[i].multiply_adds = problem_count_multiply_adds(problem);
            reports[i].chosen = i == candidates->chosen_index;
            reports[i].tuned =
                i == candidates->count || (reports[i].chosen && candidates->chosen_is_tuned);
            encode_candidate(&reports[i],
                             i < candidates->count ? &candidates->candidates[i] : &skipped);
        }
        deferred_reply_send(deferred, &reply);
    } else {
        struct error error;
        (void)SET_NO_MEMORY_ERROR(&error);
        deferred_reply_send_error(deferred, &error);
    }
    free(reply.plans);
    free(reports);
}
