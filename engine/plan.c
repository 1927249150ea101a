#include "engine/plan.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/device.h"
#include "engine/plan_search.h"

/* Either one stage that the plan runs itself, or a repeated range of a child's stages. */
struct step {
    task_function *run;
    int64_t task_count;
    struct plan *child;
    int64_t first, count, repeat_count;
    int64_t start; /* index of its first stage within its phase */
    struct binding bindings[BUFFER_GRAPH_OPERANDS];
};

/* As a binding's buffer: the end of the workspace, which the children use one at a time. */
enum { SHARED_WORKSPACE = BUFFER_COUNT };

struct plan *plan_create(struct device *device, const struct solver *solver, int variant,
                         const struct problem *problem)
{
    size_t header_bytes = (size_t)round_up(sizeof(struct plan), alignof(max_align_t));
    struct plan *plan = calloc(1, header_bytes + solver->state_size);
    if (!plan)
        return nullptr;
    plan->problem = *problem;
    plan->operand_views = plan->problem.view;
    plan->input_count = SLOT_OUT;
    plan->operand_count = SLOT_COUNT;
    plan->device = device;
    plan->solver = solver;
    plan->variant = variant;
    plan->state = (char *)plan + header_bytes;
    memccpy(plan->name, solver->name, 0, PLAN_NAME_SIZE - 1);
    atomic_init(&plan->reference_count, 1);
    return plan;
}

struct plan *plan_retain(struct plan *plan)
{
    atomic_fetch_add(&plan->reference_count, 1);
    return plan;
}

void plan_release(struct plan *plan)
{
    if (!plan || atomic_fetch_sub(&plan->reference_count, 1) > 1)
        return;
    if (plan->uses_contexts)
        cache_clear(&plan->execution_contexts);
    for (int i = 0; i < BATCH_SIZE_COUNT; i++)
        plan_release(plan->batch_plans[i]);
    if (plan->solver->destroy)
        plan->solver->destroy(plan);
    for (int phase = 0; phase < PHASE_COUNT; phase++) {
        for (int i = 0; i < plan->step_count[phase]; i++)
            plan_release(plan->steps[phase][i].child);
        free(plan->steps[phase]);
    }
    if (plan->operand_views != plan->problem.view)
        free(plan->operand_views);
    free(plan->packing_key);
    free(plan);
}

double plan_get_cost_ns(const struct plan *plan)
{
    return plan->cost_ns[PHASE_RUN] + (plan->problem.constant_b ? 0 : plan->cost_ns[PHASE_PREPARE]);
}

int64_t plan_get_job_bytes(const struct plan *plan)
{
    return plan->workspace_bytes + (plan->problem.constant_b ? 0 : plan->packed_bytes);
}

static void add_step(struct plan *plan, enum phase phase, const struct step *step)
{
    if (!step->count)
        return;
    struct step *steps =
        reallocarray(plan->steps[phase], (size_t)plan->step_count[phase] + 1, sizeof *steps);
    if (!steps) {
        plan->out_of_memory = true;
        return;
    }
    plan->steps[phase] = steps;
    steps[plan->step_count[phase]] = *step;
    steps[plan->step_count[phase]++].start = plan->stage_count[phase];
    plan->stage_count[phase] += step->count * step->repeat_count;
    if (!step->child)
        return;
    plan_retain(step->child);
    plan->max_task_ns = fmax(plan->max_task_ns, step->child->max_task_ns);
    if (phase == PHASE_RUN)
        plan->fallback_ns += (double)step->repeat_count * step->child->fallback_ns;
}

void plan_add_stage(struct plan *plan, enum phase phase, task_function *run, int64_t task_count)
{
    add_step(plan, phase,
             &(struct step){
                 .run = run, .task_count = task_count, .count = task_count > 0, .repeat_count = 1});
}

static void append_key_bytes(struct plan *plan, const void *bytes, size_t size)
{
    if (!size || !plan->problem.constant_b)
        return;
    unsigned char *key = realloc(plan->packing_key, plan->packing_key_size + size);
    if (!key) {
        plan->out_of_memory = true;
        return;
    }
    memcpy(key + plan->packing_key_size, bytes, size);
    plan->packing_key = key;
    plan->packing_key_size += size;
}

void plan_extend_packing_key(struct plan *plan, int64_t value)
{
    append_key_bytes(plan, &value, sizeof value);
}

bool plans_share_packing(const struct plan *a, const struct plan *b)
{
    return a->packed_bytes == b->packed_bytes && a->packing_key_size == b->packing_key_size &&
           (!a->packing_key_size || !memcmp(a->packing_key, b->packing_key, a->packing_key_size));
}

int64_t plan_reserve_workspace(struct plan *plan, int64_t bytes)
{
    int64_t offset = plan->workspace_bytes - plan->shared_workspace_bytes;
    plan->workspace_bytes += round_up(bytes, BUFFER_ALIGNMENT);
    return offset;
}

int64_t plan_reserve_packed(struct plan *plan, int64_t bytes)
{
    int64_t offset = plan->packed_bytes;
    const char *layout = plan->solver->packed_layout;
    const int64_t identity[] = {layout ? (intptr_t)layout : (intptr_t)plan->solver,
                                layout ? 0 : plan->variant, bytes};
    append_key_bytes(plan, identity, sizeof identity);
    append_key_bytes(plan, &plan->problem.view[SLOT_B], sizeof(struct view));
    plan->packed_bytes += round_up(bytes, BUFFER_ALIGNMENT);
    return offset;
}

void bindings_inherit(struct binding *bindings)
{
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        bindings[slot] = (struct binding){.buffer = slot};
}

void bindings_mark_unaligned(const struct plan *parent, const struct binding *bindings,
                             struct problem *child)
{
    child->unaligned_slots = 0;
    for (int slot = 0; slot < SLOT_COUNT && !parent->device->host_memory; slot++) {
        const struct binding *binding = &bindings[slot];
        bool is_operand = binding->buffer >= 0 && binding->buffer < SLOT_COUNT;
        if (problem_has_operand(child, slot) &&
            ((binding->offset | binding->repeat_stride) % VECTOR_ALIGNMENT ||
             (is_operand && !problem_is_aligned(&parent->problem, binding->buffer))))
            child->unaligned_slots |= 1U << slot;
    }
}

static void reserve_shared_workspace(struct plan *plan, int64_t bytes)
{
    int64_t growth = max64(bytes - plan->shared_workspace_bytes, 0);
    plan->shared_workspace_bytes += growth;
    plan->workspace_bytes += growth;
}

static struct step make_child_step(struct plan *child, const struct binding *bindings,
                                   int64_t repeat_count)
{
    struct step step = {.child = child, .repeat_count = repeat_count};
    memcpy(step.bindings, bindings, SLOT_COUNT * sizeof *bindings);
    step.bindings[BUFFER_WORKSPACE].buffer = SHARED_WORKSPACE;
    return step;
}

/* Adds both phases of the child in `step` to one `phase` of `plan`. */
static void add_child_in_one_phase(struct plan *plan, enum phase phase, struct step step)
{
    const struct plan *child = step.child;
    step.count = child->stage_count[PHASE_PREPARE] + child->stage_count[PHASE_RUN];
    step.bindings[BUFFER_PACKED] = (struct binding){SHARED_WORKSPACE, child->workspace_bytes, 0};
    reserve_shared_workspace(plan, child->workspace_bytes + child->packed_bytes);
    add_step(plan, phase, &step);
    plan->cost_ns[phase] +=
        (double)step.repeat_count * (child->cost_ns[PHASE_PREPARE] + child->cost_ns[PHASE_RUN]);
}

/* Adds each phase of the child in `step` to the same phase of `plan`. */
static void add_child_by_phase(struct plan *plan, struct step step)
{
    const struct plan *child = step.child;
    struct binding b = step.bindings[SLOT_B];
    const int64_t repeat_count[PHASE_COUNT] = {b.repeat_stride ? step.repeat_count : 1,
                                               step.repeat_count};
    step.bindings[BUFFER_PACKED] = (struct binding){BUFFER_PACKED, plan->packed_bytes,
                                                    b.repeat_stride ? child->packed_bytes : 0};
    /* A parent that passes B on unchanged adds nothing to the key, and so shares its child's packed
     * buffer. */
    const int64_t b_location[] = {b.buffer, b.offset, b.repeat_stride, repeat_count[PHASE_PREPARE],
                                  plan->packed_bytes};
    if (b.buffer != SLOT_B || b.offset || b.repeat_stride || plan->packed_bytes)
        append_key_bytes(plan, b_location, sizeof b_location);
    append_key_bytes(plan, child->packing_key, child->packing_key_size);
    plan->packed_bytes += repeat_count[PHASE_PREPARE] * child->packed_bytes;
    reserve_shared_workspace(plan, child->workspace_bytes);
    for (int phase = 0; phase < PHASE_COUNT; phase++) {
        step.first = phase == PHASE_RUN ? child->stage_count[PHASE_PREPARE] : 0;
        step.count = child->stage_count[phase];
        step.repeat_count = repeat_count[phase];
        add_step(plan, phase, &step);
        plan->cost_ns[phase] += (double)step.repeat_count * child->cost_ns[phase];
    }
}

/* Appends `child` to the plan's name unless it is already listed, as in
 * "phases(indirect,winograd)". Returns false if the name does not fit. */
static bool append_child_name(struct plan *plan, const char *child)
{
    size_t length = strlen(child), name_length = strlen(plan->name);
    char *first = strchr(plan->name, '(');
    for (char *separator = first; separator; separator = strchr(separator + 1, ','))
        if (!strncmp(separator + 1, child, length) && strchr(",)", separator[length + 1]))
            return true;
    name_length -= first != nullptr;
    size_t capacity = PLAN_NAME_SIZE - name_length;
    return (size_t)snprintf(plan->name + name_length, capacity, "%c%s)", first ? ',' : '(', child) <
           capacity;
}

bool plan_add_child(struct search *search, struct plan *plan, const struct problem *problem,
                    const struct binding *bindings, int64_t repeat_count)
{
    const struct binding *b = &bindings[SLOT_B];
    bool derived_from_b = b->buffer == SLOT_B || b->buffer == BUFFER_PACKED;
    struct problem child_problem = *problem;
    child_problem.constant_b = derived_from_b && plan->problem.constant_b;
    bindings_mark_unaligned(plan, bindings, &child_problem);
    struct plan *child = search_find_cheapest_plan(search, &child_problem);
    if (!child)
        return false;
    if (child_problem.constant_b || (derived_from_b && repeat_count > 1 && !b->repeat_stride))
        add_child_by_phase(plan, make_child_step(child, bindings, repeat_count));
    else
        add_child_in_one_phase(plan, PHASE_RUN, make_child_step(child, bindings, repeat_count));
    bool name_fits = append_child_name(plan, child->name);
    plan_release(child);
    return name_fits;
}

bool plan_add_auxiliary_step(struct search *search, struct plan *plan, enum phase phase,
                             const struct problem *problem, const struct binding *bindings)
{
    struct search unforced = *search;
    unforced.forced = nullptr;
    struct problem child_problem = *problem;
    bindings_mark_unaligned(plan, bindings, &child_problem);
    struct plan *child = search_find_cheapest_plan(&unforced, &child_problem);
    search->out_of_memory = unforced.out_of_memory;
    if (!child)
        return false;
    if (phase == PHASE_PREPARE)
        append_key_bytes(plan, &problem->view[SLOT_OUT], sizeof(struct view));
    add_child_in_one_phase(plan, phase, make_child_step(child, bindings, 1));
    plan_release(child);
    return true;
}

void plan_add_all_stages(struct plan *plan, struct plan *child, const struct binding *bindings)
{
    add_child_in_one_phase(plan, PHASE_RUN, make_child_step(child, bindings, 1));
}

void plan_add_stage_range(struct plan *plan, struct plan *child, int64_t first, int64_t count,
                          const struct binding *bindings, void *packed)
{
    struct step step = make_child_step(child, bindings, 1);
    step.bindings[BUFFER_PACKED] = make_fixed_binding(packed);
    step.first = first;
    step.count = count;
    reserve_shared_workspace(plan, child->workspace_bytes);
    add_step(plan, PHASE_RUN, &step);
}

void plan_inline_stage_range(struct plan *plan, struct plan *child, int64_t first, int64_t count)
{
    struct step step = {.child = child, .first = first, .count = count, .repeat_count = 1};
    for (int i = 0; i < BUFFER_GRAPH_OPERANDS; i++)
        step.bindings[i] = (struct binding){.buffer = i};
    add_step(plan, PHASE_RUN, &step);
}

struct view *plan_create_operand_views(struct plan *plan, int input_count, int operand_count)
{
    struct view *views = calloc((size_t)operand_count, sizeof *views);
    if (!views)
        return nullptr;
    plan->input_count = input_count;
    plan->operand_count = operand_count;
    return plan->operand_views = views;
}

/* Returns the step that contains `stage`, and makes `stage` relative to that step. */
static const struct step *find_step(const struct plan *plan, int64_t *stage)
{
    bool is_run_phase = *stage >= plan->stage_count[PHASE_PREPARE];
    enum phase phase = is_run_phase ? PHASE_RUN : PHASE_PREPARE;
    const struct step *step = plan->steps[phase];
    if (is_run_phase)
        *stage -= plan->stage_count[PHASE_PREPARE];
    /* Binary search, because a graph has thousands of steps. */
    for (int remaining_count = plan->step_count[phase]; remaining_count > 1;
         remaining_count -= remaining_count / 2)
        if (step[remaining_count / 2].start <= *stage)
            step += remaining_count / 2;
    *stage -= step->start;
    return step;
}

static char *offset_or_null(void *base, int64_t offset)
{
    return base ? (char *)base + offset : nullptr;
}

void plan_bind_stage(const struct plan *plan, int64_t stage, void *const *buffers,
                     struct bound_stage *bound)
{
    memcpy(bound->buffer, buffers, sizeof bound->buffer);
    const struct step *step;
    while ((step = find_step(plan, &stage))->child) {
        void *parent[BUFFER_COUNT + 1];
        memcpy(parent, bound->buffer, sizeof bound->buffer);
        parent[SHARED_WORKSPACE] = offset_or_null(
            parent[BUFFER_WORKSPACE], plan->workspace_bytes - plan->shared_workspace_bytes);
        plan = step->child;
        for (int i = 0; i < BUFFER_GRAPH_OPERANDS; i++) {
            const struct binding *binding = &step->bindings[i];
            if (binding->buffer == BUFFER_FIXED) {
                // NOLINTNEXTLINE(performance-no-int-to-ptr)
                bound->buffer[i] = (void *)(intptr_t)binding->offset;
                continue;
            }
            void *base = i >= SLOT_COUNT || problem_has_operand(&plan->problem, i)
                             ? buffers_get_address(parent, binding->buffer)
                             : nullptr;
            bound->buffer[i] = offset_or_null(base, binding->offset + stage / step->count *
                                                                          binding->repeat_stride);
        }
        stage = step->first + stage % step->count;
    }
    bound->plan = plan;
    bound->run = step->run;
    bound->stage = step->start;
    bound->task_count = step->task_count;
}

int64_t plan_get_task_count(const struct plan *plan, int64_t stage)
{
    const struct step *step;
    for (; (step = find_step(plan, &stage))->child; plan = step->child)
        stage = step->first + stage % step->count;
    return step->task_count;
}

void plan_run_stages(const struct plan *plan, int64_t first, int64_t end, void *const *buffers,
                     void *context)
{
    for (int64_t stage = first; stage < end; stage++) {
        struct bound_stage bound;
        plan_bind_stage(plan, stage, buffers, &bound);
        for (int64_t task = 0; task < bound.task_count; task++)
            bound.run(&bound, task, context);
    }
}
