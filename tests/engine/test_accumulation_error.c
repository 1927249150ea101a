/* Checks the error bounds of long reductions on adversarial data, which uniform random values do
 * not produce. */
#include <math.h>

#include "engine/cpu/device.h"
#include "tests/support/c/assertions.h"
#include "tests/support/c/reference.h"
#include "tests/support/c/test_case.h"

constexpr double REFERENCE_BUDGET = 1e8;

typedef void input_modifier(const struct operand *x, const struct operand *w);

/* Gives a huge input a zero weight. A transform would spread its rounding error over outputs that
 * it does not contribute to. */
static void add_zero_weight_spike(const struct operand *x, const struct operand *w)
{
    operand_set(x, 0, 1e9);
    operand_set(w, 0, 0);
}

/* Makes all terms equal, so that the rounding errors of a long sum have the same sign and
 * accumulate. */
static void make_terms_equal(const struct operand *x, const struct operand *w)
{
    for (int64_t i = 0; i < x->elements; i++)
        operand_set(x, i, 0.7);
    for (int64_t i = 0; i < w->elements; i++)
        operand_set(w, i, 0.3);
}

/* Keeps the results finite, but makes their squares and their spectrum overflow. */
static void scale_near_overflow(const struct operand *x, const struct operand *w)
{
    for (int64_t i = 0; i < x->elements; i++)
        operand_set(x, i, 1e37);
    for (int64_t i = 0; i < w->elements; i++)
        operand_set(w, i, 1e-6);
}

/* Makes the squares underflow, which the error estimate must not take for zero error. */
static void add_tiny_zero_weight_spike(const struct operand *x, const struct operand *w)
{
    add_zero_weight_spike(x, w);
    for (int64_t i = 0; i < x->elements; i++)
        operand_set(x, i, operand_get(x, i) * 1e-33);
}

/* Applies `modify_inputs`, and checks the plans that use `solver`, or all plans if it is nullptr.
 */
static void check_layer(struct device *device, struct layer_spec layer, const char *solver,
                        input_modifier *modify_inputs)
{
    struct test_case test_case;
    test_case_create(&test_case, &layer, device);
    const struct operand *operand = test_case.operand;
    guarded_buffer_set_writable(&operand[SLOT_A].memory, true);
    guarded_buffer_set_writable(&operand[SLOT_B].memory, true);
    modify_inputs(&operand[SLOT_A], &operand[SLOT_B]);
    struct reference reference = reference_create(&layer, operand, REFERENCE_BUDGET);

    struct plan_list list = test_case_list_plans(&test_case, device, nullptr);
    int run_count = 0;
    for (int i = 0; i < list.count; i++) {
        if (solver && !plan_has_solver(list.plan[i], solver))
            continue;
        operand_poison(&operand[SLOT_OUT]);
        test_case_run(&test_case, list.plan[i]);
        const char *mismatch = reference_find_mismatch(&reference, &operand[SLOT_OUT], 1);
        if (mismatch)
            fail("%s: %s", list.plan[i]->name, mismatch);
        run_count++;
    }
    REQUIRE(run_count > 0);
    plan_list_release(&list);
    reference_destroy(&reference);
    test_case_destroy(&test_case);
}

/* Zeroes all taps but the last, because Winograd's errors are largest for the outermost taps. */
static void keep_last_tap(const struct operand *, const struct operand *w)
{
    for (int64_t i = 0; i < w->elements - 1; i++)
        operand_set(w, i, 0);
}

static void check_convolution(struct device *device, struct shape x, struct shape w,
                              const char *solver, input_modifier *modify_inputs)
{
    struct layer_spec layer = layer_make_default(OPERATION_CONV);
    layer.x = x;
    layer.w = w;
    layer.layout = LAYOUT_NCHW;
    check_layer(device, layer, solver, modify_inputs);
}

/* Simulates a masked element: a huge `value` with a zero gradient. The first pixel of `x`
 * multiplies only the first pixel of `dy`. */
static void mask_first_pixel(const struct operand *x, const struct operand *dy, double value)
{
    const int64_t *shape = dy->array.shape;
    operand_set(x, 0, value);
    for (int64_t channel = 0; channel < shape[3]; channel++)
        operand_set(dy, channel * shape[1] * shape[2], 0);
}

static void mask_spike(const struct operand *x, const struct operand *dy)
{
    mask_first_pixel(x, dy, -1e9);
}

static void mask_moderate_spike(const struct operand *x, const struct operand *dy)
{
    mask_first_pixel(x, dy, -3e4);
}

static void mask_tiny_spike(const struct operand *x, const struct operand *dy)
{
    mask_spike(x, dy);
    for (int64_t i = 0; i < x->elements; i++)
        operand_set(x, i, operand_get(x, i) * 1e-33);
}

static void check_gradient(struct device *device, int64_t channels, int64_t groups, int64_t taps,
                           int64_t stride, const char *solver)
{
    input_modifier *const modifiers[] = {mask_spike,       mask_moderate_spike, mask_tiny_spike,
                                         make_terms_equal, scale_near_overflow, keep_last_tap};
    struct layer_spec layer = layer_make_default(OPERATION_CONV_BACKWARD_FILTER);
    layer.x = (struct shape){4, {3, channels, 122, 122}};
    layer.w = (struct shape){4, {channels, channels / groups, taps, taps}};
    layer.groups = groups;
    layer.stride[0] = layer.stride[1] = stride;
    layer.layout = LAYOUT_NHWC;
    for (int i = 0; i < COUNT_OF(modifiers); i++) {
        set_failure_context("gradient with %d taps, input modifier %d\n", (int)taps, i);
        check_layer(device, layer, solver, modifiers[i]);
    }
}

enum { CHANNELS = 264, FILTERS = 72, SIDE = 9 };

static void scale_channel(const struct operand *operand, int64_t outer, int64_t channel,
                          double factor)
{
    int64_t inner_size = operand->elements / outer / CHANNELS;
    for (int64_t i = 0; i < outer * inner_size; i++) {
        int64_t index = (i / inner_size * CHANNELS + channel) * inner_size + i % inner_size;
        operand_set(operand, index, operand_get(operand, index) * factor);
    }
}

/* Keeps the products unchanged, but makes their factors differ in magnitude by up to 10^24. */
static void unbalance_channels(const struct operand *x, const struct operand *w)
{
    for (int64_t channel = 0; channel < CHANNELS; channel++) {
        double factor = pow(10, (double)(channel * 7 % 25 - 12));
        scale_channel(x, 1, channel, factor);
        scale_channel(w, FILTERS, channel, 1 / factor);
    }
}

static void zero_weight_large_channels(const struct operand *x, const struct operand *w)
{
    scale_channel(x, 1, 3, 1e36);
    scale_channel(w, FILTERS, 3, 0);
    scale_channel(x, 1, 5, 0);
    scale_channel(w, FILTERS, 5, 1e12);
    scale_channel(x, 1, 7, 1e37);
    scale_channel(w, FILTERS, 7, 1e-39);
}

static void zero_inputs_of_huge_weights(const struct operand *x, const struct operand *w)
{
    scale_channel(x, 1, 5, 0);
    scale_channel(w, FILTERS, 5, 1e30);
}

/* Makes one filter far larger than the others, except on the only nonzero input channel. */
static void zero_inputs_of_large_filter(const struct operand *x, const struct operand *w)
{
    int64_t filter = w->elements / FILTERS;
    for (int64_t i = filter / CHANNELS; i < filter; i++)
        operand_set(w, i, operand_get(w, i) * 1e6);
    for (int64_t channel = 1; channel < CHANNELS; channel++)
        scale_channel(x, 1, channel, 0);
}

/* Equal terms are added to a sum that outliers keep large. */
static void add_outliers_to_equal_terms(const struct operand *x, const struct operand *w)
{
    make_terms_equal(x, w);
    for (int64_t pixel = 0; pixel < SIDE * SIDE; pixel++) {
        operand_set(x, pixel, 3000);
        operand_set(x, (pixel + 10) * SIDE * SIDE + pixel, 3000);
    }
}

/* Replaces the values with ratios of random values, so that a few terms dominate each sum. */
static void make_heavy_tailed(const struct operand *x, const struct operand *w)
{
    for (const struct operand *operand = x; operand; operand = operand == x ? w : nullptr)
        for (int64_t i = 0; i + 1 < operand->elements; i++)
            operand_set(operand, i,
                        operand_get(operand, i) / (fabs(operand_get(operand, i + 1)) + 1e-7));
}

static void shrink_weights(const struct operand *x, const struct operand *w)
{
    for (int64_t channel = 0; channel < CHANNELS; channel++) {
        scale_channel(x, 1, channel, channel % 2 ? 1e-3 : 1e3);
        scale_channel(w, FILTERS, channel, channel % 2 ? 1e-30 : 1e-36);
    }
}

/* Only the first two taps reach the second pixel, and they are zero, as in a masked convolution. */
static void mask_border_spike(const struct operand *x, const struct operand *w, double value)
{
    int64_t filter = w->elements / w->array.shape[0];
    operand_set(x, 1, value);
    for (int64_t i = 0; i < w->elements; i += filter)
        for (int64_t tap = 0; tap < min64(filter / w->array.shape[1], 2); tap++)
            operand_set(w, i + tap, 0);
}

static void mask_huge_border_spike(const struct operand *x, const struct operand *w)
{
    mask_border_spike(x, w, 1e9);
}

static void mask_moderate_border_spike(const struct operand *x, const struct operand *w)
{
    mask_border_spike(x, w, 2e4);
}

static void check_dense(struct device *device, int64_t taps, enum layout layout, const char *solver)
{
    input_modifier *const modifiers[] = {unbalance_channels,
                                         zero_weight_large_channels,
                                         zero_inputs_of_huge_weights,
                                         zero_inputs_of_large_filter,
                                         add_outliers_to_equal_terms,
                                         make_heavy_tailed,
                                         shrink_weights,
                                         mask_huge_border_spike,
                                         mask_moderate_border_spike,
                                         make_terms_equal,
                                         scale_near_overflow};
    struct layer_spec layer = layer_make_default(OPERATION_CONV);
    layer.x = (struct shape){4, {1, CHANNELS, SIDE, SIDE}};
    layer.w = (struct shape){4, {FILTERS, CHANNELS, taps, taps}};
    layer.layout = layout;
    for (int i = 0; i < COUNT_OF(modifiers); i++) {
        set_failure_context("dense layer with %d taps, input modifier %d\n", (int)taps, i);
        check_layer(device, layer, solver, modifiers[i]);
    }
}

static void check_matmul(struct device *device, int64_t rows, int64_t columns)
{
    struct layer_spec layer = layer_make_default(OPERATION_MATMUL);
    layer.x = (struct shape){2, {rows, 32000}};
    layer.w = (struct shape){2, {32000, columns}};
    set_failure_context("matmul with %d columns\n", (int)columns);
    check_layer(device, layer, "unpacked", make_terms_equal);
}

/* Makes two corners infinite. The gradients of the taps that do not read them must stay finite. */
static void make_corners_infinite(const struct operand *x, const struct operand *)
{
    operand_set(x, 0, INFINITY);
    operand_set(x, x->elements - 1, -INFINITY);
}

/* Checks patches of every small size, with every combination of padded sides. */
static void check_patch_edges(struct device *device, enum dtype dtype, int64_t stride)
{
    struct layer_spec layer = layer_make_default(OPERATION_CONV_BACKWARD_FILTER);
    layer.groups = 35;
    layer.w = (struct shape){4, {layer.groups, 1, 3, 3}};
    layer.dtype = layer.out_dtype = dtype;
    layer.layout = LAYOUT_NHWC;
    for (int i = 0; i < 16 * 5; i++) {
        layer.x = (struct shape){4, {2, layer.groups}};
        for (int axis = 0; axis < 2; axis++) {
            layer.stride[axis] = stride;
            layer.pad_before[axis] = i >> 2 * axis & 1;
            layer.pad_after[axis] = i >> 2 * axis >> 1 & 1;
            layer.x.size[2 + axis] = 3 + i / 16 - layer.pad_before[axis] - layer.pad_after[axis];
        }
        set_failure_context("patch %d of %s, stride %d\n", i, dtype_names[dtype], (int)stride);
        check_layer(device, layer, "depthwise_gradient", make_corners_infinite);
    }
}

/* Makes the first term of some sums 1, and each later one `term`, which is too small to change 1.
 */
static void fill_one_then_terms(const struct operand *x, const struct operand *w, double term)
{
    for (int64_t i = 0; i < x->elements; i++)
        operand_set(x, i, i ? term : 1);
    for (int64_t i = 0; i < w->elements; i++)
        operand_set(w, i, 1);
}

static void make_terms_negligible(const struct operand *x, const struct operand *w)
{
    fill_one_then_terms(x, w, 0.99 * 0x1p-24);
}

static void make_partial_sums_negligible(const struct operand *x, const struct operand *w)
{
    fill_one_then_terms(x, w, 0.99 * 0x1p-24 / CPU_MAX_RUN_TERMS);
}

/* Checks that no term passes through so many additions that their errors exceed the bound. */
static void check_summation_depth(struct device *device)
{
    static const struct {
        enum operation operation;
        struct shape x, w;
        int64_t groups;
    } cases[] = {{OPERATION_MATMUL, {2, {7, 30000}}, {2, {30000, 17}}, 1},
                 {OPERATION_MATMUL, {2, {1, 30000}}, {2, {30000, 160}}, 1},
                 {OPERATION_CONV, {4, {1, 250, 4, 4}}, {4, {96, 250, 3, 3}}, 1},
                 {OPERATION_CONV, {4, {1, 200, 15, 15}}, {4, {2, 200, 15, 15}}, 1},
                 {OPERATION_CONV, {4, {1, 16, 20, 20}}, {4, {16, 1, 15, 15}}, 16},
                 {OPERATION_CONV, {4, {1, 1, 160, 160}}, {4, {1, 1, 159, 159}}, 1},
                 {OPERATION_CONV_BACKWARD_FILTER, {4, {2, 2, 130, 130}}, {4, {2, 2, 3, 3}}, 1},
                 {OPERATION_CONV_BACKWARD_FILTER, {4, {2, 16, 130, 130}}, {4, {16, 1, 3, 3}}, 16}};
    for (int i = 0; i < 2 * COUNT_OF(cases); i++) {
        struct layer_spec layer = layer_make_default(cases[i / 2].operation);
        layer.x = cases[i / 2].x;
        layer.w = cases[i / 2].w;
        layer.groups = cases[i / 2].groups;
        layer.layout = layer.operation == OPERATION_MATMUL ? LAYOUT_NCHW : LAYOUT_NHWC;
        set_failure_context("summation depth, case %d\n", i);
        check_layer(device, layer, nullptr,
                    i % 2 ? make_partial_sums_negligible : make_terms_negligible);
    }
}

int main(void)
{
    input_modifier *const modifiers[] = {add_zero_weight_spike, add_tiny_zero_weight_spike,
                                         make_terms_equal, scale_near_overflow, keep_last_tap};
    const struct shape signal = {3, {1, 1, 9000}}, taps = {3, {1, 1, 8000}};
    const struct shape image = {4, {1, 1, 70, 70}}, kernel = {4, {1, 1, 55, 55}};
    struct device *device = open_cpu(2);
    for (int i = 0; i < COUNT_OF(modifiers); i++) {
        set_failure_context("input modifier %d\n", i);
        check_convolution(device, signal, taps, "fft", modifiers[i]);
        check_convolution(device, signal, taps, "rowwise", modifiers[i]);
        check_convolution(device, image, kernel, "fft", modifiers[i]);
        check_convolution(device, image, kernel, "rowwise", modifiers[i]);
        check_convolution(device, image, kernel, "depthwise", modifiers[i]);
    }
    check_gradient(device, 4, 1, 3, 1, "winograd_gradient");
    check_gradient(device, 4, 1, 3, 2, "winograd_gradient");
    check_gradient(device, 4, 2, 4, 1, "winograd_gradient");
    check_gradient(device, 4, 1, 2, 1, "outer_gradient");
    check_gradient(device, 4, 1, 3, 1, "gradient_gemm");
    check_gradient(device, 4, 1, 3, 1, "plane_gradient");
    check_gradient(device, 4, 1, 3, 1, "window_gradient");
    check_gradient(device, 4, 4, 3, 1, "depthwise_gradient");
    for (int64_t stride = 1; stride <= 2; stride++) {
        check_gradient(device, 20, 20, 3, stride, "depthwise_gradient");
        check_patch_edges(device, DTYPE_F32, stride);
        check_patch_edges(device, DTYPE_F16, stride);
        check_patch_edges(device, DTYPE_BF16, stride);
    }
    check_dense(device, 1, LAYOUT_NCHW, "gemm");
    check_dense(device, 1, LAYOUT_NHWC, "indirect");
    check_dense(device, 3, LAYOUT_NHWC, "indirect");
    check_dense(device, 3, LAYOUT_NHWC, "winograd");
    check_summation_depth(device);
    check_matmul(device, 1, 20);
    check_matmul(device, 20, 1);
    device_close(device);
    return 0;
}
