#include "engine/planner.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "engine/device.h"
#include "engine/plan_search.h"

/* The plan cache is set-associative, so its size is bounded. Each set is ordered with the most
 * recently used entry first. */
enum { CACHE_SET_COUNT = 512, CACHE_WAY_COUNT = 8 };

struct plan_cache_entry {
    uint64_t hash;
    struct plan_options options;
    struct plan *plan;
};

struct planner {
    pthread_mutex_t lock;
    _Atomic solver_set disabled;
    tuned_plan_lookup *lookup;
    void *lookup_context;
    _Atomic int64_t generation; /* a plan whose search began in an earlier one is not cached */
    struct plan_cache_entry *sets[CACHE_SET_COUNT][CACHE_WAY_COUNT];
};

struct planner *planner_create(void)
{
    struct planner *planner = calloc(1, sizeof *planner);
    if (planner)
        pthread_mutex_init(&planner->lock, nullptr);
    return planner;
}

static void free_entry(struct plan_cache_entry **entry)
{
    if (*entry)
        plan_release((*entry)->plan);
    free(*entry);
    *entry = nullptr;
}

static void clear_cache(struct planner *planner)
{
    for (int set = 0; set < CACHE_SET_COUNT; set++)
        for (int way = 0; way < CACHE_WAY_COUNT; way++)
            free_entry(&planner->sets[set][way]);
    planner->generation++;
}

void planner_destroy(struct planner *planner)
{
    if (!planner)
        return;
    clear_cache(planner);
    pthread_mutex_destroy(&planner->lock);
    free(planner);
}

static uint64_t mix_hash(uint64_t hash, int64_t value)
{
    hash = (hash ^ (uint64_t)value) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 29;
}

static uint64_t hash_problem(const struct problem *p)
{
    uint64_t hash = mix_hash(p->op, p->activation.kind * 2 + p->constant_b);
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        const struct view *view = &p->view[slot];
        hash += view->dtype;
        for (int i = 0; i < view->rank; i++)
            hash = mix_hash(hash, view->axis[i].size + view->axis[i].stride * 65599);
    }
    for (int i = 0; i < SPATIAL_RANK; i++)
        hash = mix_hash(hash, p->stride[i] + p->dilation[i] * 257 + p->pad[i] * 65599);
    return hash;
}

static bool entry_has_problem(const struct plan_cache_entry *entry, uint64_t hash,
                              const struct problem *problem)
{
    // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): a problem has no padding
    return entry && entry->hash == hash && !memcmp(&entry->plan->problem, problem, sizeof *problem);
}

bool plan_options_equal(const struct plan_options *a, const struct plan_options *b)
{
    return a->workspace_limit == b->workspace_limit && a->direct == b->direct &&
           a->tf32 == b->tf32 && a->nondeterministic == b->nondeterministic &&
           !strncmp(a->forced, b->forced, PLAN_NAME_SIZE);
}

static void move_to_front(struct plan_cache_entry **set, int way)
{
    for (struct plan_cache_entry *entry = set[way]; way > 0; way--) {
        set[way] = set[way - 1];
        set[way - 1] = entry;
    }
}

struct plan *planner_cache_lookup(struct device *device, const struct problem *problem,
                                  const struct plan_options *options)
{
    struct planner *planner = device->planner;
    uint64_t hash = hash_problem(problem);
    struct plan_cache_entry **set = planner->sets[hash % CACHE_SET_COUNT];
    struct plan *plan = nullptr;
    pthread_mutex_lock(&planner->lock);
    for (int way = 0; way < CACHE_WAY_COUNT && !plan; way++) {
        if (entry_has_problem(set[way], hash, problem) &&
            plan_options_equal(&set[way]->options, options)) {
            plan = plan_retain(set[way]->plan);
            move_to_front(set, way);
        }
    }
    pthread_mutex_unlock(&planner->lock);
    return plan;
}

/* Caches `plan` unless the planner's generation is no longer `generation`. If memory runs out, the
 * plan is searched for again next time. */
static void cache_plan(struct planner *planner, struct plan *plan,
                       const struct plan_options *options, int64_t generation)
{
    struct plan_cache_entry *entry = malloc(sizeof *entry);
    if (!entry)
        return;
    *entry = (struct plan_cache_entry){hash_problem(&plan->problem), *options, plan_retain(plan)};
    struct plan_cache_entry **set = planner->sets[entry->hash % CACHE_SET_COUNT];
    pthread_mutex_lock(&planner->lock);
    if (generation == planner->generation) {
        int way = 0;
        while (way < CACHE_WAY_COUNT - 1 && set[way])
            way++;
        struct plan_cache_entry *evicted = set[way];
        set[way] = entry;
        move_to_front(set, way);
        entry = evicted;
    }
    pthread_mutex_unlock(&planner->lock);
    free_entry(&entry);
}

struct search planner_begin_search(struct device *device, const struct plan_options *options)
{
    return (struct search){
        .device = device, .options = options, .disabled = device->planner->disabled};
}

static enum convd_error set_search_error(const struct search *search, struct error *error)
{
    if (search->out_of_memory)
        return error_set(error, CONVD_OUT_OF_MEMORY, "out of memory while planning");
    if (search->forced && search->reason)
        return error_set(
            error, CONVD_UNSUPPORTED,
            "the forced plan %.100s does not support this job: %s declines, because %s",
            search->forced, search->rejecting_solver, search->reason);
    return error_set(
        error, CONVD_UNSUPPORTED,
        "no enabled solver supports this job on %s; convctl explain lists each solver's reason",
        search->device->name);
}

struct plan *planner_find_tuned(struct device *device, const struct problem *problem,
                                const struct plan_options *options, struct error *skip_reason)
{
    struct planner *planner = device->planner;
    pthread_mutex_lock(&planner->lock);
    tuned_plan_lookup *lookup = options->forced[0] ? nullptr : planner->lookup;
    void *context = planner->lookup_context;
    pthread_mutex_unlock(&planner->lock);

    skip_reason->code = CONVD_OK;
    char name[PLAN_NAME_SIZE];
    for (int i = 0; lookup && lookup(context, device, problem, i, name); i++) {
        struct search search = planner_begin_search(device, options);
        search.forced = name;
        struct error cause;
        if (!search_check_plan_name(device, name, &cause)) {
            struct plan *plan = search_find_cheapest_plan(&search, problem);
            if (plan)
                return plan;
            if (search.out_of_memory) {
                set_search_error(&search, skip_reason);
                break;
            }
            error_set(&cause, CONVD_UNSUPPORTED, "%s declines, because %s", search.rejecting_solver,
                      search.reason);
        }
        if (i == 0)
            error_set(skip_reason, CONVD_UNSUPPORTED,
                      "the tuned choice %.100s no longer applies: %s", name, cause.message);
    }
    return nullptr;
}

enum convd_error planner_get_plan(struct device *device, const struct problem *problem,
                                  const struct plan_options *options, struct plan **plan,
                                  struct error *error)
{
    if ((*plan = planner_cache_lookup(device, problem, options)))
        return CONVD_OK;
    if (options->forced[0] && search_check_plan_name(device, options->forced, error))
        return error->code;

    int64_t generation = planner_get_generation(device);
    struct error skip_reason;
    *plan = planner_find_tuned(device, problem, options, &skip_reason);
    if (skip_reason.code == CONVD_OUT_OF_MEMORY)
        return (*error = skip_reason).code;
    struct search search = planner_begin_search(device, options);
    search.forced = options->forced[0] ? options->forced : nullptr;
    if (!*plan && !(*plan = search_find_cheapest_plan(&search, problem)))
        return set_search_error(&search, error);
    cache_plan(device->planner, *plan, options, generation);
    return CONVD_OK;
}

void planner_set_tuned_plan_lookup(struct device *device, tuned_plan_lookup *lookup, void *context)
{
    struct planner *planner = device->planner;
    pthread_mutex_lock(&planner->lock);
    planner->lookup = lookup;
    planner->lookup_context = context;
    clear_cache(planner);
    pthread_mutex_unlock(&planner->lock);
}

void planner_cache_invalidate(struct device *device, const struct problem *problem)
{
    struct planner *planner = device->planner;
    uint64_t hash = hash_problem(problem);
    struct plan_cache_entry **set = planner->sets[hash % CACHE_SET_COUNT];
    pthread_mutex_lock(&planner->lock);
    for (int way = 0; way < CACHE_WAY_COUNT; way++)
        if (entry_has_problem(set[way], hash, problem))
            free_entry(&set[way]);
    planner->generation++;
    pthread_mutex_unlock(&planner->lock);
}

int64_t planner_get_generation(const struct device *device)
{
    return device->planner->generation;
}

void planner_set_disabled_solvers(struct device *device, const char *names)
{
    struct planner *planner = device->planner;
    solver_set disabled = search_parse_solver_list(device, names);
    pthread_mutex_lock(&planner->lock);
    if (atomic_exchange(&planner->disabled, disabled) != disabled)
        clear_cache(planner);
    pthread_mutex_unlock(&planner->lock);
}
