#include "engine/gpu/solvers/contraction.h"

#include <stdlib.h>

#include "engine/gpu/solvers/loop_nest.h"

const char *contraction_check_support(const struct problem *p)
{
    enum dtype dtype = p->view[SLOT_A].dtype;
    if (p->op == OP_COPY)
        return "the job is a copy";
    if (dtype > DTYPE_I8 || (problem_has_operand(p, SLOT_B) && p->view[SLOT_B].dtype != dtype))
        return "the inputs differ in type";
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        if (view_is_blocked(&p->view[slot]))
            return "an axis is blocked";
    for (int i = 0; i < SPATIAL_RANK && problem_is_convolution(p); i++) {
        if (p->op == OP_BACKWARD_DATA && p->stride[i] > 1)
            return "backward data with a stride must first be split into phases";
        double extent = (double)problem_get_x(p)->axis[AXIS_D + i].size + (double)llabs(p->pad[i]) +
                        (double)problem_get_y(p)->axis[AXIS_D + i].size * (double)p->stride[i] +
                        (double)problem_get_w(p)->axis[FILTER_D + i].size * (double)p->dilation[i];
        double stride = (double)llabs(p->view[SLOT_A].axis[AXIS_D + i].stride);
        if (extent >= MAX_COORDINATE || extent * stride > 0x1p56)
            return "the extent of a spatial axis is 2^28 or more";
    }
    return nullptr;
}

/* Makes an iteration of `loop` advance by `step_count` along `axis` of `slot`. SLOT_OUT also sets
 * the epilogue's operands. */
static void set_loop_stride(struct loop *loop, const struct problem *p, enum slot slot, int axis,
                            int64_t step_count)
{
    for (int i = slot == SLOT_OUT ? SLOT_BIAS : (int)slot; i <= (int)slot; i++)
        loop->stride[i] = p->view[i].axis[axis].stride * step_count;
}

static void set_channel_loops(const struct problem *p, struct convolution_loops *loops)
{
    const struct axis *filter = problem_get_w(p)->axis;
    enum slot x = problem_get_x_slot(p), w = problem_get_w_slot(p), y = problem_get_y_slot(p);
    struct loop *inputs = x == SLOT_A ? &loops->a_channels : &loops->other_channels;
    struct loop *outputs = x == SLOT_A ? &loops->other_channels : &loops->a_channels;
    inputs->size = filter[FILTER_I].size;
    set_loop_stride(inputs, p, x, AXIS_C, 1);
    set_loop_stride(inputs, p, w, FILTER_I, 1);
    outputs->size = filter[FILTER_O].size;
    set_loop_stride(outputs, p, y, AXIS_C, 1);
    set_loop_stride(outputs, p, w, FILTER_O, 1);
    loops->groups.size = filter[FILTER_G].size;
    set_loop_stride(&loops->groups, p, x, AXIS_C, inputs->size);
    set_loop_stride(&loops->groups, p, y, AXIS_C, outputs->size);
    set_loop_stride(&loops->groups, p, w, FILTER_G, 1);
    loops->batch.size = problem_get_x(p)->axis[AXIS_N].size;
    set_loop_stride(&loops->batch, p, x, AXIS_N, 1);
    set_loop_stride(&loops->batch, p, y, AXIS_N, 1);
}

void convolution_loops_init(const struct problem *p, struct convolution_loops *loops)
{
    *loops = (struct convolution_loops){};
    set_channel_loops(p, loops);
    bool is_flipped = p->op == OP_BACKWARD_DATA;
    enum slot other = p->op == OP_BACKWARD_FILTER ? SLOT_B : SLOT_OUT;
    for (int i = 0; i < SPATIAL_RANK; i++) {
        struct loop *pixels = &loops->pixels[i], *taps = &loops->taps[i];
        const struct axis *a = &p->view[SLOT_A].axis[AXIS_D + i];
        const struct axis *filter = &problem_get_w(p)->axis[FILTER_D + i];
        pixels->size = p->view[other].axis[AXIS_D + i].size;
        pixels->step[i] = (int32_t)p->stride[i];
        set_loop_stride(pixels, p, SLOT_A, AXIS_D + i, p->stride[i]);
        set_loop_stride(pixels, p, other, AXIS_D + i, 1);
        taps->size = filter->size;
        taps->step[i] = (int32_t)p->dilation[i];
        set_loop_stride(taps, p, SLOT_A, AXIS_D + i, p->dilation[i]);
        set_loop_stride(taps, p, problem_get_w_slot(p), FILTER_D + i, is_flipped ? -1 : 1);

        int64_t origin = is_flipped ? p->pad[i] - (taps->size - 1) * p->dilation[i] : -p->pad[i];
        loops->bounds.origin[i] = (int32_t)origin;
        loops->bounds.size[i] = (int32_t)a->size;
        loops->origin[SLOT_A] += origin * a->stride;
        loops->origin[SLOT_B] += is_flipped ? (taps->size - 1) * filter->stride : 0;
    }
}

/* Clears the coordinate steps of loops that never reach padding, so that they can be merged. */
static void drop_unpadded_coordinates(struct convolution_loops *loops)
{
    for (int i = 0; i < SPATIAL_RANK; i++) {
        struct loop *pixels = &loops->pixels[i], *taps = &loops->taps[i];
        int64_t first = loops->bounds.origin[i];
        int64_t last =
            first + (pixels->size - 1) * pixels->step[i] + (taps->size - 1) * taps->step[i];
        if (first >= 0 && last < loops->bounds.size[i])
            loops->bounds.origin[i] = pixels->step[i] = taps->step[i] = 0;
    }
}

static void contract_convolution(const struct problem *p, struct contraction *c)
{
    struct convolution_loops loops;
    convolution_loops_init(p, &loops);
    drop_unpadded_coordinates(&loops);
    struct loop_nest *pixel_loops = p->op == OP_BACKWARD_FILTER ? &c->terms : &c->rows;
    struct loop_nest *window_loops = p->op == OP_BACKWARD_FILTER ? &c->rows : &c->terms;
    for (int i = SPATIAL_RANK - 1; i >= 0; i--) {
        loop_nest_append(pixel_loops, loops.pixels[i]);
        loop_nest_append(window_loops, loops.taps[i]);
    }
    loop_nest_append(pixel_loops, loops.batch);
    loop_nest_append(window_loops, loops.a_channels);
    loop_nest_append(&c->batches, loops.groups);
    c->columns = loops.other_channels;
    c->bounds = loops.bounds;
    c->origin[SLOT_A] = loops.origin[SLOT_A];
    c->origin[SLOT_B] = loops.origin[SLOT_B];
}

static void contract_matmul(const struct problem *p, struct contraction *c)
{
    const struct view *out = &p->view[SLOT_OUT];
    int last = out->rank - 1;
    for (int axis = last - 1; axis >= 0; axis--) {
        struct loop loop = {.size = out->axis[axis].size};
        set_loop_stride(&loop, p, SLOT_A, axis, 1);
        set_loop_stride(&loop, p, SLOT_B, axis, axis < last - 1);
        set_loop_stride(&loop, p, SLOT_OUT, axis, 1);
        /* Matrices that share B are more rows of one product. */
        loop_nest_append(loop.stride[SLOT_B] ? &c->batches : &c->rows, loop);
    }
    struct loop terms = {.size = p->view[SLOT_A].axis[last].size};
    set_loop_stride(&terms, p, SLOT_A, last, 1);
    set_loop_stride(&terms, p, SLOT_B, last - 1, 1);
    loop_nest_append(&c->terms, terms);
    c->columns.size = out->axis[last].size;
    set_loop_stride(&c->columns, p, SLOT_B, last, 1);
    set_loop_stride(&c->columns, p, SLOT_OUT, last, 1);
}

static void contract_bias_gradient(const struct problem *p, struct contraction *c)
{
    for (int axis = 0; axis < ACTIVATION_RANK; axis++) {
        struct loop loop = {.size = p->view[SLOT_A].axis[axis].size};
        set_loop_stride(&loop, p, SLOT_A, axis, 1);
        set_loop_stride(&loop, p, SLOT_OUT, 0, axis == AXIS_C);
        loop_nest_append(axis == AXIS_C ? &c->rows : &c->terms, loop);
    }
}

void contraction_init_unsorted(const struct problem *p, struct contraction *c)
{
    *c = (struct contraction){.batches = EMPTY_LOOP_NEST,
                              .rows = EMPTY_LOOP_NEST,
                              .terms = EMPTY_LOOP_NEST,
                              .columns.size = 1,
                              .bounds.size = {1, 1, 1}};
    if (p->op == OP_MATMUL)
        contract_matmul(p, c);
    else if (p->op == OP_BIAS_BACKWARD)
        contract_bias_gradient(p, c);
    else
        contract_convolution(p, c);
}

void contraction_init(const struct problem *p, struct contraction *c)
{
    contraction_init_unsorted(p, c);
    loop_nest_sort(&c->batches, SLOT_OUT);
    loop_nest_sort(&c->rows, SLOT_A);
    loop_nest_sort(&c->terms, SLOT_A);
}

void launch_set_origin(struct launch *launch, const int64_t *origin)
{
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        launch->bindings[slot].offset =
            origin[slot] * dtype_get_size(launch->arguments.operands.dtype[slot]);
}
