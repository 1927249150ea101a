#include "engine/plan_search.h"

#include <math.h>
#include <string.h>

#include "engine/device.h"
#include "engine/planner.h"
#include "engine/solvers/solvers.h"

static const struct solver *const shared_solvers[] = {&solver_convert, &solver_repeat,
                                                      &solver_phases};
static constexpr int SHARED_SOLVER_COUNT = sizeof shared_solvers / sizeof *shared_solvers;

const struct solver *planner_get_solver(const struct device *device, int index)
{
    return index < SHARED_SOLVER_COUNT ? shared_solvers[index]
                                       : device->solvers[index - SHARED_SOLVER_COUNT];
}

const struct plan_options *search_get_options(const struct search *search)
{
    return search->options;
}

double search_get_best_cost_ns(const struct search *search)
{
    return search->best_cost_ns > 0 ? search->best_cost_ns : INFINITY;
}

/* Returns the index of the solver that the first `length` bytes of `name` name, or -1. */
static int find_solver(const struct device *device, const char *name, size_t length)
{
    const struct solver *solver;
    for (int i = 0; (solver = planner_get_solver(device, i)); i++)
        if (!strncmp(solver->name, name, length) && !solver->name[length])
            return i;
    return -1;
}

solver_set search_parse_solver_list(const struct device *device, const char *names)
{
    solver_set set = 0;
    while (names && *(names += strspn(names, ", "))) {
        size_t length = strcspn(names, ", ");
        int index = find_solver(device, names, length);
        set |= index < 0 ? 0 : (solver_set)1 << index;
        names += length;
    }
    return set;
}

enum convd_error search_check_plan_name(const struct device *device, const char *name,
                                        struct error *error)
{
    int depth = 0;
    for (const char *cursor = name;; cursor++) {
        size_t length = strspn(cursor, "abcdefghijklmnopqrstuvwxyz0123456789_-");
        if (!length || !strchr("(),", cursor[length]))
            break;
        if (find_solver(device, cursor, length) < 0)
            return error_set(error, CONVD_INVALID_ARGUMENT, "%s has no solver named %.*s",
                             device->name, (int)length, cursor);
        cursor += length;
        if (*cursor == '(') {
            depth++;
            continue;
        }
        for (; *cursor == ')' && depth; cursor++)
            depth--;
        if (!*cursor && !depth)
            return CONVD_OK;
        if (*cursor != ',')
            break;
    }
    return error_set(error, CONVD_INVALID_ARGUMENT,
                     "invalid plan name \"%.100s\": expected a form such as gemm or repeat(gemm)",
                     name);
}

/* Returns why solver `index` cannot be used for `problem`, or NULL if it can. */
static const char *get_rejection_reason(const struct search *search, int index,
                                        const struct problem *problem)
{
    const struct solver *solver = planner_get_solver(search->device, index);
    if (search->ancestors >> index & 1)
        return "a parent plan excludes it as a child";
    /* Copies are never disabled, because uploads need them. */
    if (search->disabled >> index & 1 && problem->op != OP_COPY)
        return "it is disabled";
    if (search->device->failed_solvers >> index & 1)
        return "it failed its probe on this device; the daemon's log has the details";
    if (solver->uses_fast_algorithm && search->options->direct)
        return "the job requires direct sums";
    if (!solver->supports_empty_operands && problem_is_empty(problem))
        return "an operand is empty";
    const char *reason = solver->check_support(search->device, problem);
    return reason || !solver->check_options ? reason
                                            : solver->check_options(problem, search->options);
}

static struct plan *build_variant(struct search *search, const struct solver *solver, int variant,
                                  const struct problem *problem)
{
    struct plan *plan = plan_create(search->device, solver, variant, problem);
    if (!plan) {
        search->out_of_memory = true;
        return nullptr;
    }
    plan->options = *search->options;
    bool built = solver->build(search, plan);
    int64_t workspace_limit = search->options->workspace_limit;
    search->out_of_memory |= plan->out_of_memory;
    const char *reason = !built ? "it has no plan for this job"
                         : plan->max_task_ns > PLAN_MAX_TASK_NS
                             ? "its tasks would exceed the maximum duration"
                         : workspace_limit > 0 && plan_get_job_bytes(plan) > workspace_limit
                             ? "its workspace would exceed the job's max_workspace"
                         : search->forced && !strchr(plan->name, '(')
                             ? "it has no child plan, but the forced name specifies one"
                             : nullptr;
    if (!reason)
        return plan;
    /* Keeps a forced child's reason, which is more specific. */
    if (built || !search->forced || !search->reason) {
        search->rejecting_solver = solver->name;
        search->reason = reason;
    }
    plan_release(plan);
    return nullptr;
}

/* Builds each variant of solver `index`, and keeps the cheapest plan so far in `best`. */
static void try_solver(struct search *search, int index, const char *forced_children,
                       const struct problem *problem, struct plan **best)
{
    const struct solver *solver = planner_get_solver(search->device, index);
    const char *reason = get_rejection_reason(search, index, problem);
    if (reason) {
        search->rejecting_solver = solver->name;
        search->reason = reason;
        return;
    }
    const char *forced = search->forced;
    solver_set ancestors = search->ancestors;
    search->forced = forced_children;
    search->ancestors |= solver->is_recursive ? 0 : (solver_set)1 << index;
    search->ancestors |=
        solver->has_only_device_children ? ((solver_set)1 << SHARED_SOLVER_COUNT) - 1 : 0;
    for (int variant = 0; variant < solver->variant_count || !variant; variant++) {
        search->best_cost_ns = *best ? plan_get_cost_ns(*best) : 0;
        struct plan *plan = build_variant(search, solver, variant, problem);
        if (plan && (!*best || plan_get_cost_ns(plan) < plan_get_cost_ns(*best))) {
            plan_release(*best);
            *best = plan;
        } else {
            plan_release(plan);
        }
    }
    search->forced = forced;
    search->ancestors = ancestors;
}

/* Returns the next name at the nesting level of `cursor`, or NULL. */
static const char *find_next_alternative(const char *cursor)
{
    for (int depth = 0; *cursor && depth >= 0; cursor++) {
        if (*cursor == ',' && !depth)
            return cursor + 1;
        depth += (*cursor == '(') - (*cursor == ')');
    }
    return nullptr;
}

struct plan *search_find_cheapest_plan(struct search *search, const struct problem *problem)
{
    struct plan *best = nullptr;
    solver_set tried = 0;
    /* Tries each solver once per level, so that no forced name can make the search slow. */
    for (const char *cursor = search->forced; cursor; cursor = find_next_alternative(cursor)) {
        size_t length = strcspn(cursor, "(),");
        int index = find_solver(search->device, cursor, length);
        if (index < 0 || tried >> index & 1)
            continue;
        tried |= (solver_set)1 << index;
        try_solver(search, index, cursor[length] == '(' ? cursor + length + 1 : nullptr, problem,
                   &best);
    }
    for (int i = 0; !search->forced && planner_get_solver(search->device, i); i++)
        if (!planner_get_solver(search->device, i)->needs_forcing)
            try_solver(search, i, nullptr, problem, &best);
    if (!search->out_of_memory)
        return best;
    plan_release(best);
    return nullptr;
}
