/* Searches for the cheapest plan of a problem. A solver that has children re-enters the search for
 * them. */
#ifndef ENGINE_PLAN_SEARCH_H
#define ENGINE_PLAN_SEARCH_H

#include "engine/plan.h"

/* A bit for each solver, by its index in planner_get_solver. */
typedef uint64_t solver_set;

struct search {
    struct device *device;
    const struct plan_options *options;
    solver_set disabled;
    solver_set ancestors; /* excluded by the plans above this one */
    /* The forced names at this level, up to an unmatched ')' or the end; NULL allows any solver. */
    const char *forced;
    double best_cost_ns; /* 0 if there is no plan yet */
    bool out_of_memory;
    /* The last solver that rejected the problem, and its reason. */
    const char *rejecting_solver, *reason;
};

/* Returns an unforced search that excludes the disabled solvers. Defined in planner.c. */
struct search planner_begin_search(struct device *device, const struct plan_options *options);

/* Returns a new plan with the lowest estimated cost, or NULL if no solver supports `problem` or
 * memory ran out. */
struct plan *search_find_cheapest_plan(struct search *search, const struct problem *problem);

/* Checks the syntax of the plan name `name`, and that `device` has each solver in it. */
enum convd_error search_check_plan_name(const struct device *device, const char *name,
                                        struct error *error);

/* Returns the solvers in the comma-separated list `names`. Ignores those that `device` lacks. */
solver_set search_parse_solver_list(const struct device *device, const char *names);

/* Returns a new plan without stages, or NULL if memory ran out. Defined in plan.c. */
struct plan *plan_create(struct device *device, const struct solver *solver, int variant,
                         const struct problem *problem);

#endif
