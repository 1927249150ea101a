#include "engine/tuning/problem_key.h"

#include <inttypes.h>
#include <stdio.h>

static char *write_view(char *end, const char *name, const struct view *view)
{
    if (view->dtype == DTYPE_NONE)
        return end;
    end += sprintf(end, " %s=%s[", name, dtype_get_name(view->dtype));
    for (int i = 0; i < view->rank; i++) {
        const struct axis *axis = &view->axis[i];
        end += sprintf(end, "%s%" PRId64 ":%" PRId64, i ? "," : "", axis->size, axis->stride);
        if (axis->blocked)
            end += sprintf(end, ":%" PRId64, axis->inner_stride);
    }
    return end + sprintf(end, "]");
}

static char *write_axes(char *end, const char *name, const int64_t *values)
{
    return end + sprintf(end, " %s=%" PRId64 ",%" PRId64 ",%" PRId64, name, values[0], values[1],
                         values[2]);
}

void problem_format_key(const struct problem *problem, char *key)
{
    static const char *const op_names[] = {
        [OP_FORWARD] = "forward",
        [OP_BACKWARD_DATA] = "backward_data",
        [OP_BACKWARD_FILTER] = "backward_filter",
        [OP_BIAS_BACKWARD] = "bias_backward",
        [OP_MATMUL] = "matmul",
        [OP_COPY] = "copy",
    };
    char *end = key + sprintf(key, "%s", op_names[problem->op]);
    end = write_view(end, "a", &problem->view[SLOT_A]);
    end = write_view(end, problem->constant_b ? "resident_b" : "b", &problem->view[SLOT_B]);
    end = write_view(end, "out", &problem->view[SLOT_OUT]);
    if (problem_is_convolution(problem)) {
        end = write_axes(end, "stride", problem->stride);
        end = write_axes(end, "dilation", problem->dilation);
        write_axes(end, "pad", problem->pad);
    }
}
