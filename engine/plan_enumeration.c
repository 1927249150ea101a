/* Lists every plan for a problem, by forcing each chain of solvers in turn. */
#include <stdio.h>
#include <string.h>

#include "engine/plan_search.h"
#include "engine/planner.h"

static constexpr int MAX_DEPTH = 4;

struct enumeration {
    struct search search;
    const struct problem *problem;
    plan_visitor *visit;
    void *context;
};

static bool has_several_children(const struct plan *plan)
{
    return strchr(plan->name, ',') != nullptr;
}

/* Visits the plans whose name starts with `parents`: an unclosed chain of `depth` solvers, such as
 * "convert(repeat(". */
static void enumerate_children(struct enumeration *enumeration, const char *parents, int depth)
{
    struct search *search = &enumeration->search;
    const struct solver *solver;
    for (int i = 0; (solver = planner_get_solver(search->device, i)) && !search->out_of_memory;
         i++) {
        char name[PLAN_NAME_SIZE];
        snprintf(name, sizeof name, "%s%s%.*s", parents, solver->name, depth, "))))");
        search->forced = name;
        struct plan *plan = search_find_cheapest_plan(search, enumeration->problem);
        if (!plan) {
            if (!depth && !search->out_of_memory)
                enumeration->visit(enumeration->context, solver->name, nullptr, search->reason);
            continue;
        }
        bool is_complete = !strcmp(plan->name, name), is_deepest = depth + 1 == MAX_DEPTH;
        /* No chain names a plan with different children, so it is visited when the search finds
         * it. */
        if (is_complete || is_deepest ||
            (solver->has_only_device_children && has_several_children(plan)))
            enumeration->visit(enumeration->context, plan->solver->name, plan, nullptr);
        plan_release(plan);
        if (!is_complete && !is_deepest) {
            snprintf(name, sizeof name, "%s%s(", parents, solver->name);
            enumerate_children(enumeration, name, depth + 1);
        }
    }
}

enum convd_error planner_enumerate_plans(struct device *device, const struct problem *problem,
                                         const struct plan_options *options, plan_visitor *visit,
                                         void *context, struct error *error)
{
    struct enumeration enumeration = {planner_begin_search(device, options), problem, visit,
                                      context};
    enumerate_children(&enumeration, "", 0);
    if (enumeration.search.out_of_memory)
        return error_set(error, CONVD_OUT_OF_MEMORY, "out of memory while listing plans");
    return CONVD_OK;
}
