#include "engine/tuning/candidates.h"

#include <stdlib.h>
#include <string.h>

/* Scales the time of the planner's choice, so that another plan must be clearly faster. */
static constexpr double CHOSEN_PLAN_TIME_FACTOR = 0.97;

struct collector {
    struct candidate_list *list;
    bool out_of_memory;
};

static int find_plan(const struct candidate_list *list, const struct plan *plan)
{
    for (int i = 0; i < list->plan_count; i++)
        if (strcmp(list->candidates[i].plan->name, plan->name) == 0)
            return i;
    return -1;
}

static void insert_candidate(void *context, const char *solver, struct plan *plan,
                             const char *reason)
{
    struct collector *collector = context;
    struct candidate_list *list = collector->list;
    if (plan && find_plan(list, plan) >= 0)
        return;
    struct candidate *candidates =
        realloc(list->candidates, (list->count + 1) * sizeof *candidates);
    if (!candidates) {
        collector->out_of_memory = true;
        return;
    }
    int index = plan ? list->plan_count : list->count;
    while (plan && index > 0 &&
           plan_get_cost_ns(candidates[index - 1].plan) > plan_get_cost_ns(plan))
        index--;
    memmove(&candidates[index + 1], &candidates[index], (list->count - index) * sizeof *candidates);
    candidates[index] = (struct candidate){
        .solver = solver, .reason = reason, .plan = plan ? plan_retain(plan) : nullptr};
    list->candidates = candidates;
    list->count++;
    list->plan_count += plan != nullptr;
}

static enum convd_error insert_chosen_plan(struct collector *collector, struct device *device,
                                           const struct problem *problem,
                                           const struct plan_options *options, struct error *error)
{
    struct plan *plan;
    enum convd_error status = planner_get_plan(device, problem, options, &plan, error);
    if (status == CONVD_OK) {
        insert_candidate(collector, plan->solver->name, plan, nullptr);
        collector->list->chosen_index = find_plan(collector->list, plan);
        plan_release(plan);
    }
    return collector->out_of_memory
               ? error_set(error, CONVD_OUT_OF_MEMORY, "out of memory while listing plans")
               : status;
}

enum convd_error candidate_list_collect_chosen(struct candidate_list *list, struct device *device,
                                               const struct problem *problem,
                                               const struct plan_options *options,
                                               struct error *error)
{
    *list = (struct candidate_list){.chosen_index = -1};
    return insert_chosen_plan(&(struct collector){.list = list}, device, problem, options, error);
}

enum convd_error candidate_list_collect_all(struct candidate_list *list, struct device *device,
                                            const struct problem *problem,
                                            const struct plan_options *options, struct error *error)
{
    struct collector collector = {.list = list};
    *list = (struct candidate_list){.chosen_index = -1};
    enum convd_error status =
        planner_enumerate_plans(device, problem, options, insert_candidate, &collector, error);
    if (status == CONVD_OK)
        status = insert_chosen_plan(&collector, device, problem, options, error);
    struct plan *tuned = planner_find_tuned(device, problem, options, &list->tuned_plan_error);
    list->chosen_is_tuned = tuned != nullptr;
    plan_release(tuned);
    /* An unsupported job is not an error here: the list has the reasons. */
    return status == CONVD_UNSUPPORTED ? CONVD_OK : status;
}

int candidate_list_find_fastest(const struct candidate_list *list)
{
    int fastest_index = -1;
    double best_ns = 0;
    for (int i = 0; i < list->plan_count; i++) {
        double ns = list->candidates[i].measured_ns *
                    (i == list->chosen_index ? CHOSEN_PLAN_TIME_FACTOR : 1);
        if (ns > 0 && (fastest_index < 0 || ns < best_ns)) {
            fastest_index = i;
            best_ns = ns;
        }
    }
    return fastest_index;
}

void candidate_list_free(struct candidate_list *list)
{
    for (int i = 0; i < list->plan_count; i++)
        plan_release(list->candidates[i].plan);
    free(list->candidates);
    *list = (struct candidate_list){.chosen_index = -1};
}
