#include "client/convctl/parse/layer_spec.h"

#include <inttypes.h>
#include <string.h>

#include "client/convctl/error.h"

constexpr int CHANNEL_BLOCK_SIZE = 4;

static void move_axis_last(struct convd_ints *shape, int axis)
{
    int64_t size = shape->value[axis];
    memmove(&shape->value[axis], &shape->value[axis + 1], (shape->count - axis - 1) * sizeof size);
    shape->value[shape->count - 1] = size;
}

static bool split_channel_axis(struct convd_ints *shape, int axis, const char *name)
{
    if (shape->value[axis] % CHANNEL_BLOCK_SIZE != 0)
        return set_error("%s has %" PRId64 " channels, and a blocked layout needs a multiple of %d",
                         name, shape->value[axis], CHANNEL_BLOCK_SIZE);
    shape->value[axis] /= CHANNEL_BLOCK_SIZE;
    ints_append(shape, CHANNEL_BLOCK_SIZE);
    return true;
}

static bool check_rank(const struct convd_ints *shape, const char *name)
{
    return (shape->count >= 3 && shape->count <= 5) ||
           set_error("%s has %d axes, but needs 3 to 5, in PyTorch's order", name, shape->count);
}

static bool apply_activation_layout(struct convd_ints *x, enum convd_layout layout)
{
    if (layout != CONVD_LAYOUT_NHWC && layout != CONVD_LAYOUT_NCHW4)
        return true;
    if (!check_rank(x, "x"))
        return false;
    if (layout == CONVD_LAYOUT_NCHW4)
        return split_channel_axis(x, 1, "x");
    move_axis_last(x, 1);
    return true;
}

static bool apply_blocked_filter_layout(struct convd_ints *w)
{
    if (w->value[1] != 1)
        return split_channel_axis(w, 1, "w") && split_channel_axis(w, 0, "w");
    /* Channel-wise: [G, 1, ...] becomes [G/4, 1, 1, ..., 4]. */
    memmove(&w->value[2], &w->value[1], (w->count++ - 1) * sizeof *w->value);
    return split_channel_axis(w, 0, "w");
}

static bool apply_filter_layout(struct convd_ints *w, enum convd_filter_layout layout)
{
    if (!check_rank(w, "w"))
        return false;
    if (layout == CONVD_FILTER_OHWI || layout == CONVD_FILTER_HWIO)
        move_axis_last(w, 1);
    if (layout == CONVD_FILTER_HWIO)
        move_axis_last(w, 0);
    return layout != CONVD_FILTER_BLOCKED4 || apply_blocked_filter_layout(w);
}

static struct convd_array make_array(enum convd_dtype dtype, int rank, const int64_t *shape)
{
    struct convd_array array = {.dtype = dtype, .rank = rank};
    memcpy(array.shape, shape, rank * sizeof *shape);
    return array;
}

/* Replaces the forward operands of `job` with those of its backward operation. */
static bool set_backward_operands(struct convd_job *job, const struct convd_ints *x,
                                  const struct convd_ints *w)
{
    enum direction direction = get_direction(job->op);
    struct convd_job forward = *job;
    forward.op -= direction;
    forward.out_layout = CONVD_LAYOUT_DEFAULT;
    struct convd_array y;
    if (!check_status(convd_describe(&forward, &y)))
        return false;
    struct convd_array dy = make_array(job->a.dtype, y.rank, y.shape);
    if (direction == DIRECTION_BACKWARD_DATA) {
        job->a = dy;
        job->target = *x;
    } else {
        job->b = dy;
        job->target = *w;
    }
    return true;
}

static int64_t get_bias_length(const struct convd_job *job, const struct convd_array *out)
{
    enum convd_layout layout = job->out_layout ? job->out_layout : job->layout;
    if (out->rank < 2)
        return out->rank ? out->shape[0] : 1;
    if (job->op == CONVD_MATMUL || layout == CONVD_LAYOUT_NHWC)
        return out->shape[out->rank - 1];
    return out->shape[1] * (layout == CONVD_LAYOUT_NCHW4 ? CHANNEL_BLOCK_SIZE : 1);
}

bool layer_to_job(const struct layer_spec *layer, struct convd_job *job)
{
    *job = layer->job;
    bool has_filter = job->op != CONVD_BIAS_BACKWARD && job->op != CONVD_COPY;
    if (layer->x.count == 0 || (has_filter && layer->w.count == 0))
        return set_error("the shape of %s is missing", layer->x.count ? "w" : "x");

    struct convd_ints x = layer->x, w = layer->w;
    if (job->op != CONVD_MATMUL && (!apply_activation_layout(&x, job->layout) ||
                                    (has_filter && !apply_filter_layout(&w, job->filter_layout))))
        return false;
    enum convd_dtype dtype = layer->dtype ? layer->dtype : CONVD_F32;
    job->a = make_array(dtype, x.count, x.value);
    if (has_filter)
        job->b = make_array(dtype, w.count, w.value);
    if (get_direction(job->op) != DIRECTION_FORWARD && !set_backward_operands(job, &x, &w))
        return false;

    struct convd_array out;
    if (!check_status(convd_describe(job, &out)))
        return false;
    if (layer->with_bias)
        job->bias = CONVD_ARRAY(out.dtype, nullptr, get_bias_length(job, &out));
    if (layer->with_residual)
        job->residual = make_array(out.dtype, out.rank, out.shape);
    return check_status(convd_describe(job, &out));
}
