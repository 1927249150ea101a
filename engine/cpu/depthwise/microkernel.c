#include "engine/cpu/depthwise/microkernel.h"

#include "engine/cpu/simd/load_store.h"

extern const struct depthwise_kernel_set ISA_NAME(depthwise_kernels_f32),
    ISA_NAME(depthwise_kernels_f16), ISA_NAME(depthwise_kernels_bf16),
    ISA_NAME(depthwise_kernels_i16), ISA_NAME(depthwise_kernels_i32);

const struct depthwise_kernel_set *depthwise_get_kernels(enum dtype output)
{
    static const struct depthwise_kernel_set *const sets[DTYPE_COUNT] = {
        [DTYPE_F32] = &ISA_NAME(depthwise_kernels_f32),
        [DTYPE_F16] = &ISA_NAME(depthwise_kernels_f16),
        [DTYPE_BF16] = &ISA_NAME(depthwise_kernels_bf16),
        [DTYPE_I16] = &ISA_NAME(depthwise_kernels_i16),
        [DTYPE_I32] = &ISA_NAME(depthwise_kernels_i32),
    };
    return sets[output];
}

vf depthwise_load_channels(enum dtype vector_dtype, const void *base, enum dtype dtype,
                           int64_t offset, const struct axis *channels, int64_t first,
                           int64_t count, int64_t skipped)
{
    typedef int16_t int16_vector __attribute__((vector_size(sizeof(vf))));
    if (count == 1) {
        offset += axis_get_offset(channels, first);
        if (vector_dtype == DTYPE_F32)
            return vf_splat(element_load_float(dtype, base, offset));
        const int32_t value = element_load_integer(dtype, base, offset);
        return vector_dtype == DTYPE_I16 ? (vf)((int16_vector){0} + (int16_t)value)
                                         : (vf)((vi){0} + value);
    }
    const int64_t lane_count = VECTOR_BYTES / dtype_get_size(vector_dtype);
    if (dtype == vector_dtype && count - skipped >= lane_count && axis_has_stride(channels, 1))
        return vf_load((const float *)((const char *)base +
                                       (offset + first + skipped) * dtype_get_size(vector_dtype)));
    vf vector;
    for (int64_t lane = 0, channel = skipped; lane < lane_count; lane++) {
        const int64_t index = offset + axis_get_offset(channels, first + channel);
        if (vector_dtype == DTYPE_F32)
            element_store_float(vector_dtype, &vector, lane,
                                element_load_float(dtype, base, index));
        else
            element_store_integer(vector_dtype, &vector, lane,
                                  element_load_integer(dtype, base, index));
        channel = channel + 1 == count ? 0 : channel + 1;
    }
    return vector;
}

void depthwise_convolve_region(depthwise_microkernel *microkernel, struct depthwise_args *args,
                               const struct problem *p, int axis, const struct region *x,
                               const struct region *y)
{
    const char *const x_start = args->x, *const residual_start = args->residual;
    char *const y_start = args->y;
    const int64_t x_step = args->x_column, y_step = args->y_step.column;
    const int64_t residual_step = args->residual_step.column;

    /* With dilation, a tile's outputs are `spacing` apart, so that they share their inputs. */
    const int64_t dilation = p->dilation[axis];
    const int64_t divisor = dilation == 1 ? 1 : gcd64(dilation, p->stride[axis]);
    const int64_t spacing = ceil_div_nonnegative(dilation, divisor);
    args->stride = ceil_div_nonnegative(p->stride[axis], divisor);
    args->x_column *= dilation;
    args->y_step.column *= spacing;
    args->residual_step.column *= spacing;

    for (int64_t phase = 0; phase < min64(spacing, y->size[axis]); phase++) {
        int64_t output = phase;
        for (int64_t remaining = ceil_div_nonnegative(y->size[axis] - phase, spacing);
             remaining > 0;) {
            const int64_t origin =
                get_window_origin(p, axis, y->first[axis] + output) - x->first[axis];
            args->first_column = ceil_div_nonnegative(-origin, dilation);
            args->end_column = ceil_div_nonnegative(x->size[axis] - origin, dilation);
            args->x = x_start + origin * x_step;
            args->y = y_start + output * y_step;
            args->residual = residual_start ? residual_start + output * residual_step : nullptr;
            const int64_t width = microkernel(args, remaining);
            remaining -= width;
            output += width * spacing;
        }
    }
    args->x_column = x_step;
    args->y_step.column = y_step;
    args->residual_step.column = residual_step;
}

static void scatter_rows(depthwise_microkernel *microkernel, struct depthwise_args *args,
                         const struct problem *p, const struct region *x, const struct region *y)
{
    const char *const x_start = args->x;
    for (int64_t output = 0; output < y->size[2];) {
        /* Twice the input column whose last tap is added to this output. */
        const int64_t position = y->first[2] + output + p->pad[2] - (args->taps - 1);
        const int64_t column = (position + (position & 1)) / 2 - x->first[2];
        args->stride = position & 1 ? SCATTER_FROM_PENULTIMATE_TAP : SCATTER_FROM_LAST_TAP;
        args->first_column = -column;
        args->end_column = x->size[2] - column;
        args->x = x_start + column * args->x_column;
        /* A wider tile would read columns that do not exist. */
        const int64_t max_width =
            args->first_column > (args->taps + 1) / 2 ? 1 : max64(2 * args->end_column + 1, 1);
        const int64_t width = microkernel(args, min64(y->size[2] - output, max_width));
        output += width;
        args->y += width * args->y_step.column;
        if (args->residual)
            args->residual += width * args->residual_step.column;
    }
}

void depthwise_scatter_region(depthwise_microkernel *microkernel, const struct depthwise_args *args,
                              const struct problem *p, const struct region *x,
                              const struct region *y)
{
    /* Write row by row if the reduction is short, because sequential writes to main memory are
     * fastest. */
    const int64_t rows_per_call =
        args->prefetch_line_count && args->line_group_count == 1 ? 1 : args->row_count;
    for (int64_t row = 0; row < args->row_count; row += rows_per_call) {
        struct depthwise_args part = *args;
        part.rows += row;
        part.row_count = rows_per_call;
        part.forward_row_count = min64(part.forward_row_count, rows_per_call);
        part.y += row * args->y_step.row;
        if (args->residual)
            part.residual += row * args->residual_step.row;
        scatter_rows(microkernel, &part, p, x, y);
    }
}
