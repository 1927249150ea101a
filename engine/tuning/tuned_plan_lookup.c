#include "engine/tuning/tuned_plan_lookup.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/device.h"
#include "engine/plan_search.h"
#include "engine/planner.h"
#include "engine/tuning/problem_key.h"

static constexpr size_t MAX_SOLVER_COUNT = sizeof(solver_set) * CHAR_BIT;

struct key_text {
    char solvers[2048], problem[PROBLEM_KEY_SIZE];
};

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* Writes the sorted names of the enabled solvers to `text`, separated by commas. */
static void list_solvers(const struct device *device, char *text, size_t size)
{
    solver_set disabled =
        planner_begin_search((struct device *)device, &(struct plan_options){}).disabled;
    const char *names[MAX_SOLVER_COUNT];
    size_t count = 0, length = 0;
    for (int i = 0; planner_get_solver(device, i); i++)
        if (!(disabled >> i & 1))
            names[count++] = planner_get_solver(device, i)->name;
    qsort(names, count, sizeof *names, compare_names);
    text[0] = '\0';
    for (size_t i = 0; i < count && length < size; i++)
        length += snprintf(text + length, size - length, "%s%s", i ? "," : "", names[i]);
}

static struct tuning_key make_tuning_key(const struct device *device, const struct problem *problem,
                                         struct key_text *text)
{
    list_solvers(device, text->solvers, sizeof text->solvers);
    problem_format_key(problem, text->problem);
    return (struct tuning_key){device->model, text->solvers, text->problem};
}

static bool look_up_tuned_plan(void *store, const struct device *device,
                               const struct problem *problem, int index, char *name)
{
    if (tuning_store_is_empty(store))
        return false;
    struct key_text text;
    struct tuning_key key = make_tuning_key(device, problem, &text);
    return tuning_store_find(store, &key, index, name);
}

void attach_tuning_store(struct tuning_store *store, struct device *device)
{
    planner_set_tuned_plan_lookup(device, look_up_tuned_plan, store);
}

enum convd_error store_tuned_plan(struct tuning_store *store, const struct plan *plan,
                                  int64_t time_ns, struct error *error)
{
    struct key_text text;
    struct tuning_key key = make_tuning_key(plan->device, &plan->problem, &text);
    return tuning_store_put(store, &key, plan->name, time_ns, error);
}
