/* Plans the copies that bring a filter and an input into the tensor-core kernel's layouts. */
#include <stdlib.h>

#include "engine/device.h"
#include "engine/gpu/solvers/loop_nest.h"
#include "engine/gpu/solvers/tensor_core/solver.h"

static int64_t get_chunk_elements(const struct problem *p)
{
    return CHUNK_BYTES / dtype_get_size(p->view[SLOT_A].dtype);
}

static int get_channel_axis(const struct problem *p)
{
    return p->op == OP_MATMUL ? p->view[SLOT_A].rank - 1 : AXIS_C;
}

static int64_t get_group_count(const struct problem *p)
{
    return p->op == OP_MATMUL ? 1 : problem_get_w(p)->axis[FILTER_G].size;
}

static bool is_input_chunked(const struct problem *p)
{
    const struct view *a = &p->view[SLOT_A];
    const struct axis *channels = &a->axis[get_channel_axis(p)];
    int64_t chunk_elements = get_chunk_elements(p);
    struct span span = view_get_span(a);
    bool is_chunked = problem_is_aligned(p, SLOT_A) && channels->stride == 1 &&
                      channels->size / get_group_count(p) % chunk_elements == 0 &&
                      span.end - span.begin <= (int64_t)INT32_MAX * CHUNK_BYTES;
    for (int i = 0; i < a->rank; i++)
        is_chunked &= &a->axis[i] == channels || a->axis[i].stride % chunk_elements == 0;
    return is_chunked;
}

static void run_pack_filter(const struct bound_stage *stage, int64_t, void *worker)
{
    const struct launch *launch = &((struct tensor_core_launches *)stage->plan->state)->pack_filter;
    launch_enqueue(worker, launch, stage->buffer, 0, launch->block_count);
}

static void run_pack_input(const struct bound_stage *stage, int64_t, void *worker)
{
    const struct launch *launch = &((struct tensor_core_launches *)stage->plan->state)->pack_input;
    launch_enqueue(worker, launch, stage->buffer, 0, launch->block_count);
}

/* Makes A of `packed` a copy with contiguous channels, each group's padded to whole chunks. */
static struct binding add_input_packing(struct plan *plan, int64_t chunk_count,
                                        struct problem *packed)
{
    const struct problem *p = &plan->problem;
    const struct view *source = &p->view[SLOT_A];
    struct view *copy = &packed->view[SLOT_A];
    struct launch *launch = &((struct tensor_core_launches *)plan->state)->pack_input;
    struct pack_input_arguments *arguments = &launch->arguments.pack_input;
    const int channel_axis = get_channel_axis(p);
    const int64_t group_count = get_group_count(p), chunk_elements = get_chunk_elements(p);
    const struct loop channels = {.size = source->axis[channel_axis].size / group_count,
                                  .stride[SLOT_A] = source->axis[channel_axis].stride};

    struct loop_nest pixels = EMPTY_LOOP_NEST;
    int64_t stride = group_count * chunk_count;
    copy->axis[channel_axis] = make_axis(stride * chunk_elements, 1);
    for (int i = source->rank - 1; i >= 0; i--) {
        /* A broadcast axis is copied once, and stays broadcast. */
        const struct axis *axis = &source->axis[i];
        if (i == channel_axis || !axis->stride)
            continue;
        loop_nest_append(&pixels,
                         (struct loop){.size = axis->size,
                                       .stride = {[SLOT_A] = axis->stride, [SLOT_OUT] = stride}});
        copy->axis[i].stride = stride * chunk_elements;
        stride *= axis->size;
    }
    loop_nest_sort(&pixels, SLOT_A);

    /* A warp advances along the source's innermost axis, and a block writes entire pixels if it
     * can. */
    *arguments = (struct pack_input_arguments){.threads = EMPTY_LOOP_NEST,
                                               .channels = channels,
                                               .channel_chunk_count = (int32_t)chunk_count};
    int leading_count = channels.size == 1 || loop_nest_get_inner_stride(&pixels, SLOT_A) <
                                                  llabs(channels.stride[SLOT_A]);
    leading_count = (int)min64(leading_count, pixels.rank);
    if (leading_count)
        loop_nest_append(&arguments->threads, pixels.loop[0]);
    loop_nest_append(&arguments->threads,
                     (struct loop){.size = ceil_div(chunk_count, PACK_INPUT_CHUNKS),
                                   .stride[SLOT_OUT] = PACK_INPUT_CHUNKS,
                                   .step = {PACK_INPUT_CHUNKS}});
    loop_nest_append(&arguments->threads,
                     (struct loop){.size = group_count,
                                   .stride = {[SLOT_A] = channels.size * channels.stride[SLOT_A],
                                              [SLOT_OUT] = chunk_count}});
    for (int i = leading_count; i < pixels.rank; i++)
        loop_nest_append(&arguments->threads, pixels.loop[i]);

    launch_prepare(launch, p, chunk_elements == 4 ? KERNEL_pack_input_32 : KERNEL_pack_input_16,
                   ceil_div(arguments->threads.iteration_count, BLOCK_THREADS));
    launch->bindings[SLOT_OUT] =
        (struct binding){BUFFER_WORKSPACE, plan_reserve_workspace(plan, stride * CHUNK_BYTES), 0};
    plan_add_stage(plan, PHASE_RUN, run_pack_input, 1);
    plan->cost_ns[PHASE_RUN] +=
        plan->device->stage_ns +
        gpu_estimate_transfer_ns(plan->device, 2.0 * (double)stride * CHUNK_BYTES);
    return launch->bindings[SLOT_OUT];
}

static void add_nest_to_key(struct plan *plan, const struct loop_nest *nest)
{
    plan_extend_packing_key(plan, nest->rank);
    for (int i = 0; i < nest->rank; i++) {
        plan_extend_packing_key(plan, nest->loop[i].size);
        plan_extend_packing_key(plan, nest->loop[i].stride[SLOT_B]);
    }
}

static void add_filter_packing(struct plan *plan, const struct tensor_core_product *product)
{
    const struct problem *p = &plan->problem;
    const struct contraction *loops = &product->loops;
    struct tensor_core_launches *state = plan->state;
    struct launch *launch = &state->pack_filter;
    int64_t column_count = round_up(loops->columns.size, MIN_TILE_COLUMNS);
    int64_t row_count = loops->batches.iteration_count * product->k_tile_count * column_count;
    launch->arguments.pack_filter = (struct pack_filter_arguments){
        .batches = loops->batches,
        .taps = loops->terms,
        .channels = product->channels,
        .columns = loops->columns,
        .channel_chunk_count = (int32_t)product->channel_chunk_count,
        .k_tile_count = (int32_t)product->k_tile_count,
        .padded_column_count = (int32_t)column_count,
        .precision = product->precision,
        .is_column_fastest = llabs(loops->columns.stride[SLOT_B]) == 1};
    launch_prepare(launch, p,
                   get_chunk_elements(p) == 4 ? KERNEL_pack_filter_32 : KERNEL_pack_filter_16,
                   row_count / MIN_TILE_COLUMNS);
    launch->bindings[SLOT_B].offset = loops->origin[SLOT_B] * dtype_get_size(p->view[SLOT_B].dtype);

    /* A wide tile reads past the last column; those sums are never stored. */
    int64_t bytes =
        (row_count * get_plane_count(product->precision) + MAX_TILE_COLUMNS - MIN_TILE_COLUMNS) *
        K_TILE_BYTES;
    launch->bindings[SLOT_OUT] =
        (struct binding){BUFFER_PACKED, plan_reserve_packed(plan, bytes), 0};
    plan_extend_packing_key(plan, product->precision);
    plan_extend_packing_key(plan, p->op);
    add_nest_to_key(plan, &loops->batches);
    plan_add_stage(plan, PHASE_PREPARE, run_pack_filter, 1);
    plan->cost_ns[PHASE_PREPARE] +=
        plan->device->stage_ns + gpu_estimate_transfer_ns(plan->device, 2.5 * (double)bytes);
}

void tensor_core_add_packing(struct plan *plan, struct tensor_core_product *product)
{
    struct problem padded = plan->problem;
    struct view *b = &padded.view[SLOT_B];
    struct axis *channels = &b->axis[padded.op == OP_MATMUL    ? b->rank - 2
                                     : padded.op == OP_FORWARD ? FILTER_I
                                                               : FILTER_O];
    product->channels = (struct loop){.size = channels->size, .stride[SLOT_B] = channels->stride};
    product->channel_chunk_count = ceil_div(channels->size, get_chunk_elements(&padded));
    product->input = is_input_chunked(&padded)
                         ? (struct binding){.buffer = SLOT_A}
                         : add_input_packing(plan, product->channel_chunk_count, &padded);
    channels->size = product->channel_chunk_count * get_chunk_elements(&padded);

    struct contraction *loops = &product->loops;
    contraction_init_unsorted(&padded, loops);
    loops->terms.iteration_count /= loops->terms.loop[--loops->terms.rank].size;
    loop_nest_sort(&loops->batches, SLOT_OUT);
    loop_nest_sort(&loops->rows, SLOT_OUT);
    product->k_tile_count =
        ceil_div(loops->terms.iteration_count * product->channel_chunk_count, CHUNKS_PER_K_TILE);
    add_filter_packing(plan, product);
}
