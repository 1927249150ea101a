/* Depth-first fusion, which plans name "bands": runs a group of layers, each read only by the next,
 * one row tile at a time. A task computes its tile through all layers, so the intermediate tensors
 * stay in one core's cache and no thread waits for another. Rows that two tiles both need are
 * computed twice. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/cpu/device.h"
#include "engine/cpu/graph/passes.h"
#include "engine/plan_search.h"
#include "engine/planner.h"

enum { MAX_FUSED_LAYERS = 4, MAX_ROW_TILES = 128, IMAGE_RANK = 4, IMAGE_ROW_AXIS = 2 };
/* Planning a group costs as much as planning several layers, so the number tried per graph is
 * limited. */
enum { MAX_CANDIDATES = 2048 };
/* Layers shorter than this run on one thread, so no data moves between cores. */
constexpr double MIN_GROUP_NS = 16e3;
/* The cost of passing a layer's output to the next layer, in addition to the solvers' estimates. */
constexpr double LAYER_BOUNDARY_NS = 2000.0;
constexpr double LAYER_BOUNDARY_NS_PER_BYTE = 0.04;
constexpr double USABLE_L2_FRACTION = 0.9;

/* In a fused step's binding, denotes the thread's spare memory (CPU_SPARE_BYTES). */
enum { BUFFER_SPARE = BUFFER_PACKED };

/* The computation of one layer on one row tile. */
struct step {
    struct plan *plan;
    struct binding operand[SLOT_COUNT]; /* `advance` is the stride between images */
};

struct group {
    int layer_count;
    int64_t tile_count;
    struct step *steps; /* indexed by [row tile][layer] */
    void *packed[MAX_FUSED_LAYERS];
    /* Offsets in the spare memory: two buffers that layers write alternately, then the workspace.
     */
    int64_t intermediate_offsets[2], workspace_offset;
};

static void run_fused_step(const struct bound_stage *stage, const struct step *step, void *packed,
                           int64_t image, char *scratch)
{
    const struct group *group = stage->plan->state;
    char *spare = scratch + CPU_SCRATCH_BYTES;
    void *buffers[BUFFER_COUNT] = {[BUFFER_WORKSPACE] = spare + group->workspace_offset,
                                   [BUFFER_PACKED] = packed};
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        const struct binding *binding = &step->operand[slot];
        intptr_t base = binding->buffer == BUFFER_FIXED ? 0
                        : binding->buffer == BUFFER_SPARE
                            ? (intptr_t)spare
                            : (intptr_t)buffers_get_address(stage->buffer, binding->buffer);
        buffers[slot] = (void *)(base + binding->offset + image * binding->repeat_stride);
    }
    const int64_t *stages = step->plan->stage_count;
    plan_run_stages(step->plan, stages[PHASE_PREPARE], stages[PHASE_PREPARE] + stages[PHASE_RUN],
                    buffers, scratch);
}

static void run_row_tile(const struct bound_stage *stage, int64_t task, void *scratch)
{
    const struct group *group = stage->plan->state;
    const struct step *steps = group->steps + task % group->tile_count * group->layer_count;
    for (int i = 0; i < group->layer_count; i++)
        run_fused_step(stage, &steps[i], group->packed[i], task / group->tile_count, scratch);
}

static void destroy(struct plan *plan)
{
    struct group *group = plan->state;
    for (int64_t i = 0; group->steps && i < group->tile_count * group->layer_count; i++)
        plan_release(group->steps[i].plan);
    free(group->steps);
}

static const struct solver solver_bands = {
    .name = "bands", .destroy = destroy, .state_size = sizeof(struct group)};

void bind_fused_layer(struct plan *fused_plan, int index, const struct binding *bindings,
                      void *packed)
{
    struct group *group = fused_plan->state;
    group->packed[index] = packed;
    for (int64_t tile = 0; tile < group->tile_count; tile++) {
        struct binding *operand = group->steps[tile * group->layer_count + index].operand;
        for (int slot = 0; slot < SLOT_COUNT; slot++) {
            if (operand[slot].buffer == BUFFER_SPARE)
                continue;
            operand[slot].buffer = bindings[slot].buffer;
            operand[slot].offset += bindings[slot].offset;
        }
    }
}

struct fusion_candidate {
    struct graph_compiler *assembly;
    const struct layer *layers;
    const struct planned_layer *planned;
    int layer_count;
    struct search search; /* on one thread */
};

static const struct tensor_desc *get_output(const struct layer *layer)
{
    return &layer->operand[SLOT_OUT].array;
}

static int64_t get_row_bytes(const struct layer *layer)
{
    const int64_t *shape = get_output(layer)->shape;
    return shape[AXIS_C] * shape[IMAGE_ROW_AXIS + 1] * dtype_get_size(get_output(layer)->dtype);
}

static bool can_tile_rows(const struct layer *layer, const struct plan *plan)
{
    const struct problem *p = &plan->problem;
    /* Winograd does its own cache blocking, and row tiles would only truncate its tiles. */
    return !plan->solver->uses_fast_algorithm && get_output(layer)->rank == IMAGE_RANK &&
           !problem_is_empty(p) &&
           (p->op == OP_FORWARD ? p->constant_b
                                : p->op == OP_AUX && layer->aux_op.kind <= AUX_OP_POOL);
}

/* Returns whether only the next layer reads the output of `layer`, and its rows are contiguous. */
static bool feeds_only_next_layer(const struct lowering *lowering, const struct layer *layer,
                                  const int *use_counts)
{
    const struct value *out = &layer->operand[SLOT_OUT], *in = &layer[1].operand[SLOT_A];
    return lowering->buffers[out->buffer].storage == STORAGE_WORKSPACE &&
           use_counts[out->buffer] == 2 && in->buffer == out->buffer && in->offset == out->offset &&
           tensor_desc_equal(&in->array, &out->array) &&
           lowering->buffers[out->buffer].element_count ==
               tensor_desc_count_elements(&out->array) &&
           out->array.strides[IMAGE_ROW_AXIS] * dtype_get_size(out->array.dtype) ==
               get_row_bytes(layer);
}

/* Returns the rows of A that `rows` of OUT need. Sets `pad` to the padding rows before them. */
static struct span get_input_rows(const struct layer *layer, const struct problem *p,
                                  struct span rows, int64_t *pad)
{
    const int axis = AXIS_H - AXIS_D;
    *pad = 0;
    if (layer_is_elementwise(layer))
        return rows;
    int64_t tap_count =
        p->op == OP_AUX ? layer->aux_op.window[axis] : problem_get_w(p)->axis[FILTER_H].size;
    int64_t begin = rows.begin * p->stride[axis] - p->pad[axis];
    int64_t end =
        (rows.end - 1) * p->stride[axis] - p->pad[axis] + (tap_count - 1) * p->dilation[axis] + 1;
    *pad = max64(-begin, 0);
    return (struct span){max64(begin, 0), min64(end, p->view[SLOT_A].axis[AXIS_H].size)};
}

/* Returns the problem of layer `index` restricted to `*rows` of one image. Sets `*rows` to the rows
 * that it reads, and the bindings of `step`. */
static struct problem make_tile_problem(const struct fusion_candidate *candidate, int index,
                                        struct span *rows, struct step *step)
{
    const struct layer *layer = &candidate->layers[index];
    struct problem p = candidate->planned[index].plan->problem;
    int64_t pad;
    struct span output_rows = *rows;
    *rows = get_input_rows(layer, &p, output_rows, &pad);
    p.pad[AXIS_H - AXIS_D] = pad;
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        struct view *view = &p.view[slot];
        if (layer_is_elementwise(layer))
            *view = view_from_tensor_desc(&layer->operand[slot].array);
        if (!view->dtype || (slot == SLOT_B && p.op == OP_FORWARD))
            continue;
        struct span operand_rows = slot == SLOT_A ? *rows : output_rows;
        struct axis *row_axis = &view->axis[view->rank - 2];
        int64_t size = dtype_get_size(view->dtype);
        step->operand[slot] =
            (struct binding){.offset = operand_rows.begin * row_axis->stride * size,
                             .repeat_stride = view->axis[AXIS_N].stride * size};
        *row_axis = make_axis(operand_rows.end - operand_rows.begin, row_axis->stride);
        view->axis[AXIS_N] = make_axis(1, 0);
    }
    if (layer_is_elementwise(layer))
        simplify_elementwise_problem(&p);
    return p;
}

/* Plans `p` with the solver of layer `index`, which may have been tuned, and with the same packed
 * weights. Returns NULL if that is impossible. */
static struct plan *plan_tile_step(struct fusion_candidate *candidate, int index,
                                   const struct problem *p)
{
    const struct plan *original = candidate->planned[index].plan;
    if (p->op == OP_AUX) {
        struct plan *plan =
            create_aux_op_plan(candidate->search.device, p, &candidate->layers[index].aux_op);
        candidate->search.out_of_memory |= !plan;
        return plan;
    }
    candidate->search.forced = original->name;
    struct plan *plan = search_find_cheapest_plan(&candidate->search, p);
    if (plan && plans_share_packing(plan, original))
        return plan;
    plan_release(plan);
    return nullptr;
}

/* Returns a new reference to an earlier tile's plan for the same problem, or NULL. Most tiles have
 * equal problems. */
static struct plan *find_equal_plan(const struct group *group, int64_t tile, int index,
                                    const struct problem *p)
{
    while (tile--) {
        struct plan *plan = group->steps[tile * group->layer_count + index].plan;
        /* A problem has no padding bytes. */
        if (!memcmp(&plan->problem, p, sizeof *p))
            return plan_retain(plan);
    }
    return nullptr;
}

/* Plans one row tile. Returns its time in nanoseconds, or 0 if it cannot be planned or may be too
 * long for a task. */
static double plan_row_tile(struct fusion_candidate *candidate, struct group *group, int64_t tile)
{
    int64_t height =
        get_output(&candidate->layers[candidate->layer_count - 1])->shape[IMAGE_ROW_AXIS];
    struct span rows = {get_task_begin(tile, group->tile_count, height),
                        get_task_begin(tile + 1, group->tile_count, height)};
    double ns = 0, fallback_ns = 0;
    for (int i = candidate->layer_count - 1; i >= 0; i--) {
        struct step *step = &group->steps[tile * candidate->layer_count + i];
        struct problem p = make_tile_problem(candidate, i, &rows, step);
        if (rows.end <= rows.begin ||
            (!(step->plan = find_equal_plan(group, tile, i, &p)) &&
             !(step->plan = plan_tile_step(candidate, i, &p))) ||
            group->workspace_offset + step->plan->workspace_bytes > CPU_SPARE_BYTES)
            return 0;
        if (i > 0)
            step->operand[SLOT_A] =
                (struct binding){BUFFER_SPARE, group->intermediate_offsets[(i - 1) % 2], 0};
        if (i < candidate->layer_count - 1)
            step->operand[SLOT_OUT] =
                (struct binding){BUFFER_SPARE, group->intermediate_offsets[i % 2], 0};
        ns += plan_get_cost_ns(step->plan);
        fallback_ns += step->plan->fallback_ns;
    }
    return ns + fallback_ns <= PLAN_MAX_TASK_NS ? ns : 0;
}

/* Lays out the spare memory for the group's current tile count. */
static void assign_intermediate_offsets(const struct fusion_candidate *candidate,
                                        struct group *group)
{
    int64_t height =
                get_output(&candidate->layers[candidate->layer_count - 1])->shape[IMAGE_ROW_AXIS],
            max_bytes[2] = {}, pad;
    for (int64_t tile = 0; tile < group->tile_count; tile++) {
        struct span rows = {get_task_begin(tile, group->tile_count, height),
                            get_task_begin(tile + 1, group->tile_count, height)};
        for (int i = candidate->layer_count - 2; i >= 0; i--) {
            rows = get_input_rows(&candidate->layers[i + 1],
                                  &candidate->planned[i + 1].plan->problem, rows, &pad);
            max_bytes[i % 2] = max64(max_bytes[i % 2], (rows.end - rows.begin) *
                                                           get_row_bytes(&candidate->layers[i]));
        }
    }
    group->intermediate_offsets[1] = round_up(max_bytes[0], BUFFER_ALIGNMENT);
    group->workspace_offset =
        group->intermediate_offsets[1] + round_up(max_bytes[1], BUFFER_ALIGNMENT);
}

/* Sets the smallest tile count that keeps every thread busy, each task short, and its data in L2.
 * Returns false if there is none. */
static bool choose_tile_count(const struct fusion_candidate *candidate, struct group *group)
{
    const struct device *device = candidate->assembly->plan->device;
    const int64_t *shape = get_output(&candidate->layers[candidate->layer_count - 1])->shape;
    double work_ns = 0,
           available_bytes = USABLE_L2_FRACTION * (double)cpu_get_properties(device)->l2_bytes;
    for (int i = 0; i < candidate->layer_count; i++) {
        work_ns += plan_get_cost_ns(candidate->planned[i].plan) * device->worker_count;
        available_bytes -= (double)candidate->planned[i].plan->packed_bytes;
    }
    int64_t multiple = device->worker_count / gcd64(device->worker_count, shape[AXIS_N]);
    for (group->tile_count = multiple;
         group->tile_count <= min64(shape[IMAGE_ROW_AXIS], MAX_ROW_TILES);
         group->tile_count += max64(multiple, group->tile_count / 8 / multiple * multiple)) {
        assign_intermediate_offsets(candidate, group);
        if ((double)group->workspace_offset <= available_bytes &&
            group->workspace_offset <= CPU_SPARE_BYTES &&
            work_ns <= CPU_TARGET_TASK_NS * (double)(group->tile_count * shape[AXIS_N]))
            return true;
    }
    return false;
}

static bool build_fused_plan(struct fusion_candidate *candidate, struct plan *plan)
{
    struct group *group = plan->state;
    group->layer_count = candidate->layer_count;
    if (!choose_tile_count(candidate, group))
        return false;
    if (!(group->steps =
              calloc((size_t)(group->tile_count * candidate->layer_count), sizeof *group->steps))) {
        candidate->search.out_of_memory = true;
        return false;
    }
    double work_ns = 0, max_tile_ns = 0;
    for (int64_t tile = 0; tile < group->tile_count; tile++) {
        double ns = plan_row_tile(candidate, group, tile);
        if (ns == 0)
            return false;
        work_ns += ns;
        max_tile_ns = fmax(max_tile_ns, ns);
    }
    int64_t image_count = get_output(candidate->layers)->shape[AXIS_N],
            task_count = image_count * group->tile_count;
    work_ns = fmax(work_ns * (double)image_count, max_tile_ns * plan->device->worker_count);
    cpu_add_stage(plan, PHASE_RUN, run_row_tile, task_count, work_ns);
    for (int i = 0; i < candidate->layer_count; i++) {
        size_t used = strlen(plan->name);
        snprintf(plan->name + used, sizeof plan->name - used, "%c%s%s", i ? ',' : '(',
                 candidate->planned[i].plan->name, i == candidate->layer_count - 1 ? ")" : "");
    }
    candidate->search.out_of_memory |= plan->out_of_memory;
    return true;
}

/* Returns the fused plan of `candidate`, or NULL if there is none. */
static struct plan *create_fused_plan(struct fusion_candidate *candidate)
{
    const struct plan *original = candidate->assembly->plan;
    struct plan *plan = plan_create(original->device, &solver_bands, 0, &original->problem);
    candidate->search.out_of_memory |= !plan;
    if (plan && build_fused_plan(candidate, plan))
        return plan;
    plan_release(plan);
    return nullptr;
}

/* Chooses the group starting at layer `first` that saves the most time. saved_ns[i] is the best
 * saving from layer i on; this sets saved_ns[first] from the later entries. */
static void choose_group(struct fusion_candidate *candidate, int first, const int *use_counts,
                         double *saved_ns, int *candidate_count)
{
    const struct lowering *lowering = &candidate->assembly->lowering;
    struct planned_layer *head = &candidate->assembly->layers[first];
    candidate->layers = &lowering->layers[first];
    candidate->planned = head;
    saved_ns[first] = saved_ns[first + 1];
    double unfused_ns = plan_get_cost_ns(head->plan);
    for (int i = 1; i < MAX_FUSED_LAYERS && first + i < lowering->layer_count; i++) {
        const struct layer *previous = &candidate->layers[i - 1];
        if (!can_tile_rows(previous, head[i - 1].plan) ||
            !can_tile_rows(previous + 1, head[i].plan) ||
            !feeds_only_next_layer(lowering, previous, use_counts) ||
            ++*candidate_count > MAX_CANDIDATES)
            return;
        double bytes = (double)tensor_desc_count_elements(get_output(previous)) *
                       (double)dtype_get_size(DTYPE_F32);
        unfused_ns += plan_get_cost_ns(head[i].plan) + LAYER_BOUNDARY_NS +
                      LAYER_BOUNDARY_NS_PER_BYTE * bytes / head->plan->device->worker_count;
        candidate->layer_count = i + 1;
        struct plan *plan = unfused_ns - i * LAYER_BOUNDARY_NS < MIN_GROUP_NS
                                ? nullptr
                                : create_fused_plan(candidate);
        double total_saved_ns =
            plan ? unfused_ns - plan_get_cost_ns(plan) + saved_ns[first + i + 1] : 0;
        if (total_saved_ns > saved_ns[first]) {
            saved_ns[first] = total_saved_ns;
            head->last = first + i;
            plan_release(head->fused_plan);
            head->fused_plan = plan;
        } else {
            plan_release(plan);
        }
    }
}

bool fuse_layers_depth_first(struct graph_compiler *assembly)
{
    const struct lowering *lowering = &assembly->lowering;
    struct device *device = assembly->plan->device;
    struct fusion_candidate candidate = {
        assembly, .search = planner_begin_search(device, &assembly->plan->options)};
    candidate.search.device = device->single_thread_device;
    int *use_counts = calloc((size_t)lowering->buffer_count, sizeof *use_counts),
        candidate_count = 0;
    double *saved_ns = calloc((size_t)lowering->layer_count + 1, sizeof *saved_ns);
    bool ok = use_counts && saved_ns;
    for (int i = 0; ok && i < lowering->layer_count; i++)
        for (int slot = 0; slot < SLOT_COUNT; slot++)
            use_counts[lowering->layers[i].operand[slot].buffer] +=
                lowering->layers[i].operand[slot].array.dtype != 0;
    for (int i = lowering->layer_count - 1; ok && i >= 0; i--) {
        choose_group(&candidate, i, use_counts, saved_ns, &candidate_count);
        ok = !candidate.search.out_of_memory;
    }
    struct planned_layer *layers = assembly->layers;
    for (int i = 1; ok && i < lowering->layer_count; i++) {
        if (layers[i - 1].last >= i) {
            layers[i].first = layers[i - 1].first;
            layers[i].last = layers[i - 1].last;
        }
    }
    free(use_counts);
    free(saved_ns);
    return ok || fail_out_of_memory(lowering->error);
}
