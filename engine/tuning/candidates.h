/* Lists the candidate plans for one problem on one device, for explaining and tuning. */
#ifndef ENGINE_TUNING_CANDIDATES_H
#define ENGINE_TUNING_CANDIDATES_H

#include "engine/planner.h"

/* A plan, or a solver's reason for having none. */
struct candidate {
    const char *solver, *reason;
    struct plan *plan;
    int64_t measured_ns; /* fastest run; 0 if it has not been timed */
};

/* Holds the plans by ascending estimated cost, followed by the solvers that have none. */
struct candidate_list {
    struct candidate *candidates;
    int count, plan_count;
    int chosen_index; /* the planner's choice, or -1 if no plan supports the job */
    /* Set by candidate_list_collect_all only. */
    bool chosen_is_tuned;
    struct error tuned_plan_error; /* why the tuned plan does not apply, or CONVD_OK */
};

/* Fills `list` with every plan and every solver's reason for having none. May be slow. The caller
 * calls candidate_list_free even after an error. */
enum convd_error candidate_list_collect_all(struct candidate_list *list, struct device *device,
                                            const struct problem *problem,
                                            const struct plan_options *options,
                                            struct error *error);

/* Fills `list` with only the planner's choice. May be slow. The caller calls candidate_list_free
 * even after an error. */
enum convd_error candidate_list_collect_chosen(struct candidate_list *list, struct device *device,
                                               const struct problem *problem,
                                               const struct plan_options *options,
                                               struct error *error);

/* Returns the index of the fastest measured plan, or -1. The planner's choice wins a near tie,
 * because another plan would change the result's rounding. */
int candidate_list_find_fastest(const struct candidate_list *list);

void candidate_list_free(struct candidate_list *list);

#endif
