/* The solver "fold": convolution or deconvolution with so few output channels that most vector
 * lanes would be unused. A child matmul multiplies each input pixel by every tap, with taps and
 * channels side by side in the lanes. A col2im stage then sums the products that belong to each
 * output. */
#include "engine/cpu/conv_tiling.h"
#include "engine/cpu/gemm/gemm.h"
#include "engine/cpu/ops/epilogue.h"
#include "engine/cpu/simd/double_vector.h"
#include "engine/solvers/solvers.h"

enum { TILE_PIXELS = 256, MAX_TAPS = 256 };

struct col2im {
    int64_t channel_count, tap_count, tile_count;
    int64_t taps_per_run;    /* summed in float32; the runs are summed in double precision */
    int64_t products_offset; /* in the workspace: [input pixel][tap][channel] */
};

/* Returns the input index that `tap` connects to `output` on spatial axis `i`, or -1 if there is
 * none. */
static int64_t find_input(const struct problem *p, int i, int64_t output, int64_t tap)
{
    int64_t shift = tap * p->dilation[i] - p->pad[i], input = output * p->stride[i] + shift;
    if (p->op == OP_BACKWARD_DATA)
        input = (output - shift) % p->stride[i] ? -1 : (output - shift) / p->stride[i];
    return input >= 0 && input < p->view[SLOT_A].axis[AXIS_D + i].size ? input : -1;
}

/* The accumulators of one output tile, in scratch memory. */
struct tile_accumulators {
    vf run[TILE_PIXELS];
    vd totals[TILE_PIXELS][2];
    int64_t tap_count; /* in the run */
    bool has_totals;
};

/* Moves the run of the first `length` outputs into their totals. */
static void end_accumulation_run(struct tile_accumulators *accumulators, int64_t length)
{
    for (int64_t i = 0; i < length; i++) {
        vd halves[2];
        vd_widen(accumulators->run[i], halves);
        for (int half = 0; half < 2; half++)
            accumulators->totals[i][half] = accumulators->has_totals
                                                ? accumulators->totals[i][half] + halves[half]
                                                : halves[half];
        accumulators->run[i] = (vf){};
    }
    accumulators->tap_count = 0;
    accumulators->has_totals = true;
}

/* Adds the products of one input line and one row of taps to the outputs from `begin` to `end`. */
static void accumulate_line(const struct plan *plan, const float *line, int64_t begin, int64_t end,
                            struct tile_accumulators *accumulators)
{
    const struct problem *p = &plan->problem;
    const struct col2im *col2im = plan->state;
    bool is_forward = p->op == OP_FORWARD;
    int64_t input_width = p->view[SLOT_A].axis[AXIS_W].size, stride = p->stride[2],
            pitch = col2im->tap_count * col2im->channel_count;
    for (int64_t tap = 0; tap < p->view[SLOT_B].axis[FILTER_W].size;
         tap++, line += col2im->channel_count) {
        if (accumulators->tap_count == col2im->taps_per_run)
            end_accumulation_run(accumulators, end - begin);
        accumulators->tap_count++;
        /* The tap connects index y to index y * stride + shift of x. */
        int64_t shift = tap * p->dilation[2] - p->pad[2];
        int64_t y = max64(is_forward ? begin : 0,
                          ceil_div_nonnegative((is_forward ? 0 : begin) - shift, stride));
        int64_t y_end =
            min64(is_forward ? end : input_width,
                  ceil_div_nonnegative((is_forward ? input_width : end) - shift, stride));
        for (int64_t x = y * stride + shift; y < y_end; y++, x += stride)
            accumulators->run[(is_forward ? y : x) - begin] +=
                vf_load_first(line + (is_forward ? x : y) * pitch, (int)col2im->channel_count);
    }
}

static struct strided_row get_channel_row(const struct bound_stage *stage, enum slot slot,
                                          const int64_t *index)
{
    const struct view *view = &stage->plan->problem.view[slot];
    int64_t offset = 0;
    for (int i = 0; i < view->rank; i++)
        offset += axis_get_offset(&view->axis[i], index[i]);
    return (struct strided_row){
        view->dtype ? (char *)stage->buffer[slot] + offset * dtype_get_size(view->dtype) : nullptr,
        view->dtype, view->axis[AXIS_W].stride};
}

static void compute_tile(const struct bound_stage *stage, int64_t tile,
                         struct tile_accumulators *accumulators)
{
    const struct problem *p = &stage->plan->problem;
    const struct col2im *col2im = stage->plan->state;
    const struct axis *in = p->view[SLOT_A].axis, *filter = p->view[SLOT_B].axis,
                      *out = p->view[SLOT_OUT].axis;
    int64_t tiles_per_row = ceil_div(out[AXIS_W].size, TILE_PIXELS), line = tile / tiles_per_row;
    int64_t index[ACTIVATION_RANK] = {line / out[AXIS_H].size / out[AXIS_D].size, 0,
                                      line / out[AXIS_H].size % out[AXIS_D].size,
                                      line % out[AXIS_H].size, tile % tiles_per_row * TILE_PIXELS};
    int64_t length = min64(out[AXIS_W].size - index[AXIS_W], TILE_PIXELS);
    const float *products =
        (const float *)((const char *)stage->buffer[BUFFER_WORKSPACE] + col2im->products_offset);
    memset(accumulators->run, 0, (size_t)length * sizeof *accumulators->run);
    accumulators->tap_count = 0;
    accumulators->has_totals = false;
    for (int64_t row = 0; row < filter[FILTER_D].size * filter[FILTER_H].size; row++) {
        int64_t d = find_input(p, 0, index[AXIS_D], row / filter[FILTER_H].size),
                h = find_input(p, 1, index[AXIS_H], row % filter[FILTER_H].size);
        int64_t pixel =
            ((index[AXIS_N] * in[AXIS_D].size + d) * in[AXIS_H].size + h) * in[AXIS_W].size;
        if (d >= 0 && h >= 0)
            accumulate_line(stage->plan,
                            products + (pixel * col2im->tap_count + row * filter[FILTER_W].size) *
                                           col2im->channel_count,
                            index[AXIS_W], index[AXIS_W] + length, accumulators);
    }
    if (accumulators->has_totals) {
        end_accumulation_run(accumulators, length);
        for (int64_t i = 0; i < length; i++)
            accumulators->run[i] =
                vd_narrow(accumulators->totals[i][0], accumulators->totals[i][1]);
    }
    for (; index[AXIS_C] < col2im->channel_count; index[AXIS_C]++)
        epilogue_apply_row(&(struct epilogue_operands){
            &p->activation,
            length,
            {(float *)accumulators->run + index[AXIS_C], DTYPE_F32, LANES},
            get_channel_row(stage, SLOT_BIAS, index),
            get_channel_row(stage, SLOT_RESIDUAL, index),
            get_channel_row(stage, SLOT_OUT, index)});
}

static void run_task(const struct bound_stage *stage, int64_t task, void *scratch)
{
    const struct col2im *col2im = stage->plan->state;
    for (int64_t tile = get_task_begin(task, stage->task_count, col2im->tile_count);
         tile < get_task_begin(task + 1, stage->task_count, col2im->tile_count); tile++)
        compute_tile(stage, tile, scratch);
}

static const char *check_support(const struct device *, const struct problem *p)
{
    const struct view *in = &p->view[SLOT_A], *w = &p->view[SLOT_B];
    if ((p->op != OP_FORWARD && p->op != OP_BACKWARD_DATA) || w->axis[FILTER_G].size > 1)
        return "the operation is not an ungrouped convolution or deconvolution";
    if (p->view[SLOT_OUT].axis[AXIS_C].size > LANES / 2 || in->axis[AXIS_C].size < LANES / 2)
        return "there are too many output channels or too few input channels";
    if (count_filter_taps(p) > MAX_TAPS)
        return "the filter has more than 256 taps";
    struct axis pixels;
    return in->dtype == DTYPE_F32 && !view_is_blocked(in) &&
                   view_merge_axes(in, AXIS_D, AXIS_W, &pixels)
               ? nullptr
               : "the input is not float32 with evenly spaced pixels";
}

static bool build(struct search *search, struct plan *plan)
{
    const struct problem *p = &plan->problem;
    const struct view *in = &p->view[SLOT_A], *out = &p->view[SLOT_OUT];
    struct col2im *col2im = plan->state;
    struct axis pixels;
    view_merge_axes(in, AXIS_D, AXIS_W, &pixels);
    int64_t image_count = in->axis[AXIS_N].size, depth = in->axis[AXIS_C].size,
            output_pixel_count = view_count_elements(out) / out->axis[AXIS_C].size;
    col2im->channel_count = out->axis[AXIS_C].size;
    col2im->tap_count = count_filter_taps(p);
    /* A run may use the part of CPU_MAX_SUM_DEPTH that the child's reduction leaves. */
    col2im->taps_per_run =
        max64(CPU_MAX_SUM_DEPTH - min64(depth, CPU_MAX_RUN_TERMS) - depth / CPU_MAX_RUN_TERMS, 1);
    col2im->tile_count =
        output_pixel_count / out->axis[AXIS_W].size * ceil_div(out->axis[AXIS_W].size, TILE_PIXELS);
    int64_t column_count = col2im->tap_count * col2im->channel_count;
    col2im->products_offset = plan_reserve_workspace(
        plan, image_count * pixels.size * column_count * (int64_t)sizeof(float));

    struct view matrix =
        view_make_dense(&p->view[SLOT_B], DTYPE_F32, p->op == OP_FORWARD ? FILTER_O : FILTER_I);
    struct problem matmul = {
        .op = OP_MATMUL,
        .view = {
            [SLOT_A] = {DTYPE_F32, 3, {in->axis[AXIS_N], pixels, in->axis[AXIS_C]}},
            [SLOT_B] = {DTYPE_F32,
                        3,
                        {make_axis(image_count, 0), make_axis(depth, column_count),
                         make_axis(column_count, 1)}},
            [SLOT_OUT] = {DTYPE_F32,
                          3,
                          {make_axis(image_count, pixels.size * column_count),
                           make_axis(pixels.size, column_count), make_axis(column_count, 1)}}}};
    struct binding bindings[SLOT_COUNT] = {
        [SLOT_A] = {.buffer = SLOT_A},
        [SLOT_B] = {BUFFER_PACKED, plan_reserve_packed(plan, view_count_bytes(&matrix)), 0},
        [SLOT_OUT] = {BUFFER_WORKSPACE, col2im->products_offset, 0}};
    if (!plan_add_copy(search, plan, PHASE_PREPARE, &p->view[SLOT_B],
                       (struct binding){.buffer = SLOT_B}, &matrix, bindings[SLOT_B]) ||
        !plan_add_child(search, plan, &matmul, bindings, 1))
        return false;

    double product_count = (double)image_count * (double)pixels.size * (double)col2im->tap_count;
    double bytes = product_count * (double)col2im->channel_count * sizeof(float);
    double work_ns = 0.7 * product_count + cpu_estimate_stream_ns(bytes) * (bytes > 8e6 ? 2.5 : 1) +
                     1.5 * (double)view_count_elements(out) + 100 * (double)col2im->tile_count +
                     cpu_estimate_epilogue_ns(plan);
    cpu_add_stage(plan, PHASE_RUN, run_task,
                  cpu_count_tasks(plan->device, work_ns, col2im->tile_count), work_ns);
    return true;
}

const struct solver ISA_NAME(solver_fold) = {.name = "fold",
                                             .check_support = check_support,
                                             .build = build,
                                             .state_size = sizeof(struct col2im),
                                             .has_only_device_children = true};
