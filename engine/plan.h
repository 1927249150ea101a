/* Defines solvers, and the plans that they build.
 *
 * A plan is a sequence of stages. A stage is a set of short, independent tasks, and starts when the
 * previous stage has finished. A job's progress is only a stage index and a task index, so a device
 * can preempt it between any two tasks. On a GPU, a task enqueues a kernel.
 *
 * Stages that depend only on operand B form the prepare phase and write the packed buffer, which a
 * resident tensor caches. */
#ifndef ENGINE_PLAN_H
#define ENGINE_PLAN_H

#include <stdatomic.h>
#include <stddef.h>

#include "engine/cache.h"
#include "engine/shape/problem.h"

constexpr int PLAN_NAME_SIZE = 128;
/* Alignment of workspaces, packed buffers and every reservation in them, in bytes. */
constexpr int BUFFER_ALIGNMENT = 256;

/* The search rejects a plan whose `max_task_ns` is larger, because a task is never preempted. */
constexpr double PLAN_MAX_TASK_NS = 1e6;

struct device;
struct plan_options;
struct search;

/* A plan's buffers are its problem's operands, by slot, and then these. BUFFER_GRAPH_OPERANDS is
 * the table of the addresses of a graph's operands, which every child plan inherits. */
enum { BUFFER_WORKSPACE = SLOT_COUNT, BUFFER_PACKED, BUFFER_GRAPH_OPERANDS, BUFFER_COUNT };
enum phase { PHASE_PREPARE, PHASE_RUN, PHASE_COUNT };

struct bound_stage;
/* Runs task number `task` of a stage. `context` is the thread's scratch memory on the CPU, and the
 * stream on a GPU. */
typedef void task_function(const struct bound_stage *bound, int64_t task, void *context);

/* One stage with the addresses of its buffers. Operands are aligned only to their element size.
 * Workspace and scratch memory hold stale data of other jobs, which must never reach an output. */
struct bound_stage {
    const struct plan *plan; /* the plan that added the stage */
    task_function *run;
    int64_t stage; /* index among that plan's stages of the same phase */
    int64_t task_count;
    void *buffer[BUFFER_COUNT];
};

/* As a binding's buffer: device memory that the plan keeps alive. The offset is its address. */
constexpr int BUFFER_FIXED = -1;
/* As a binding's buffer: BUFFER_FIRST_GRAPH_OPERAND + i is entry i of BUFFER_GRAPH_OPERANDS. */
constexpr int BUFFER_FIRST_GRAPH_OPERAND = BUFFER_COUNT + 1;

/* Returns the address of a binding's `buffer`, which must not be BUFFER_FIXED. */
static inline void *buffers_get_address(void *const *buffers, int buffer)
{
    return buffer < BUFFER_FIRST_GRAPH_OPERAND
               ? buffers[buffer]
               : ((void **)buffers[BUFFER_GRAPH_OPERANDS])[buffer - BUFFER_FIRST_GRAPH_OPERAND];
}

/* Locates a child's operand in one of its parent's buffers. Offsets are in bytes. */
struct binding {
    int buffer;
    int64_t offset;
    int64_t repeat_stride; /* added to `offset` for each repetition */
};

static inline struct binding make_fixed_binding(const void *memory)
{
    return (struct binding){BUFFER_FIXED, (intptr_t)memory, 0};
}

struct solver {
    const char *name;
    /* Returns NULL if the solver supports `problem`, and otherwise the reason. Is called for a
     * problem with an empty operand only if `supports_empty_operands` is set. */
    const char *(*check_support)(const struct device *device, const struct problem *problem);
    /* Optional: returns NULL if the solver supports `options`, and otherwise the reason. */
    const char *(*check_options)(const struct problem *problem, const struct plan_options *options);
    /* Adds stages or children to `plan`, and sets its cost. Returns false to reject the problem. */
    bool (*build)(struct search *search, struct plan *plan);
    /* Optional: frees what `plan->state` points to. Also called after a failed build. */
    void (*destroy)(struct plan *plan);
    size_t state_size; /* zeroed bytes at `plan->state` */
    /* Optional: the name of a packed layout that all its variants, and other solvers, share. */
    const char *packed_layout;
    int variant_count; /* if above 1, `build` is tried with each `plan->variant` below this */
    bool supports_empty_operands;
    bool needs_forcing;       /* selected only by tuning, or by a job that names it */
    bool uses_fast_algorithm; /* Winograd or FFT, which a job may forbid */
    bool is_recursive;        /* may be its own descendant, since its child is smaller */
    /* Its children exclude the shared solvers, which keeps searches short. */
    bool has_only_device_children;
};

struct plan_options {
    /* A plan to force, such as "repeat(gemm)"; children that it omits are searched. */
    char forced[PLAN_NAME_SIZE];
    int64_t workspace_limit; /* 0 for none */
    bool direct, tf32, nondeterministic;
};

bool plan_options_equal(const struct plan_options *a, const struct plan_options *b);

constexpr int BATCH_SIZE_COUNT = 7;

/* Immutable once built, and shared by any number of jobs. */
struct plan {
    struct problem problem;
    /* The operands of its jobs: inputs, then outputs. By default these are the problem's slots. */
    struct view *operand_views;
    int input_count, operand_count;
    struct device *device;
    const struct solver *solver;
    int variant;
    void *state;
    char name[PLAN_NAME_SIZE];
    struct plan_options options; /* the options that it was built with */
    int64_t workspace_bytes, packed_bytes;
    double cost_ns[PHASE_COUNT]; /* estimated time on an idle device */
    int64_t stage_count[PHASE_COUNT];
    /* On the CPU, one core's estimated time for the longest task, and for the stages that run only
     * on unusual data and are not in `cost_ns`. Both include the children. */
    double max_task_ns, fallback_ns;

    /* Plans with equal keys can share one packed buffer. */
    unsigned char *packing_key;
    size_t packing_key_size;

    /* For GPUs. These are the only fields that change after the plan is built. */
    bool uses_contexts; /* its stages only enqueue kernels, so that they can be captured */
    struct cache execution_contexts;
    struct plan *_Atomic batch_plans[BATCH_SIZE_COUNT];
    unsigned requested_batch_sizes; /* a bit for each; owned by the thread that batches jobs */

    /* Private to plan.c. */
    struct step *steps[PHASE_COUNT];
    int step_count[PHASE_COUNT];
    int64_t shared_workspace_bytes;
    bool out_of_memory;
    atomic_int reference_count;
};

/* Functions for solvers. A failed allocation sets `plan->out_of_memory`, which fails the search. */

void plan_add_stage(struct plan *plan, enum phase phase, task_function *run, int64_t task_count);

/* Each function reserves `bytes` in its buffer, and returns their offset. */
int64_t plan_reserve_workspace(struct plan *plan, int64_t bytes);
int64_t plan_reserve_packed(struct plan *plan, int64_t bytes);

/* Appends `value` to the packing key, which by default covers only B's view and the solver. A
 * solver must add every other value that its packing depends on, such as a tile size or a
 * stride. */
void plan_extend_packing_key(struct plan *plan, int64_t value);

/* Searches for the cheapest plan for `problem`, and adds `repeat_count` runs of it to `plan`, with
 * its cost and memory. `bindings` has SLOT_COUNT entries. Returns false if no allowed plan supports
 * `problem`. */
bool plan_add_child(struct search *search, struct plan *plan, const struct problem *problem,
                    const struct binding *bindings, int64_t repeat_count);

/* Adds a child plan for `problem`, such as a copy, that is not part of the plan's name and cannot
 * be forced. Returns false if no allowed plan supports `problem`. */
bool plan_add_auxiliary_step(struct search *search, struct plan *plan, enum phase phase,
                             const struct problem *problem, const struct binding *bindings);

/* Adds both phases of `child`, and their cost, to the run phase of `plan`. */
void plan_add_all_stages(struct plan *plan, struct plan *child, const struct binding *bindings);

/* Adds `count` stages of `child`, from stage `first`, to the run phase of `plan`, with `packed` as
 * the child's packed buffer. Does not add their cost. */
void plan_add_stage_range(struct plan *plan, struct plan *child, int64_t first, int64_t count,
                          const struct binding *bindings, void *packed);

/* Adds `count` stages of `child`, from stage `first`, to the run phase of `plan`, with the buffers
 * of `plan` itself. Does not add their cost. */
void plan_inline_stage_range(struct plan *plan, struct plan *child, int64_t first, int64_t count);

/* Allocates the operand list of a graph's plan, which replaces its problem's slots. Returns the
 * zeroed views for the caller to fill, or NULL if memory ran out. */
struct view *plan_create_operand_views(struct plan *plan, int input_count, int operand_count);

/* Marks the operands of `child` that `bindings` may leave unaligned, given those of `parent`. Does
 * nothing on a device with host memory, whose kernels need no alignment. */
void bindings_mark_unaligned(const struct plan *parent, const struct binding *bindings,
                             struct problem *child);

/* Sets SLOT_COUNT bindings so that a child has its parent's operands. */
void bindings_inherit(struct binding *bindings);

/* Returns the cost of the cheapest plan so far for the problem being built, or infinity. A solver
 * whose build is slow may decline if it cannot be cheaper. */
double search_get_best_cost_ns(const struct search *search);

const struct plan_options *search_get_options(const struct search *search);

/* Functions for running plans. */

/* Binds stage number `stage` to `buffers`, which has BUFFER_COUNT entries. Stages are numbered from
 * 0, through the prepare phase and then the run phase. Each has at least one task. */
void plan_bind_stage(const struct plan *plan, int64_t stage, void *const *buffers,
                     struct bound_stage *bound);

int64_t plan_get_task_count(const struct plan *plan, int64_t stage);

/* Runs every task of the stages from `first` up to `end`, in order, from within another task. */
void plan_run_stages(const struct plan *plan, int64_t first, int64_t end, void *const *buffers,
                     void *context);

/* Returns whether `a` and `b` can use the same packed buffer. */
bool plans_share_packing(const struct plan *a, const struct plan *b);

/* Returns the estimated time of one job, without the packing of a constant B. */
double plan_get_cost_ns(const struct plan *plan);

/* Returns the memory of one job, without its operands and the packed buffer of a constant B. */
int64_t plan_get_job_bytes(const struct plan *plan);

struct plan *plan_retain(struct plan *plan);
void plan_release(struct plan *plan);

#endif
