/* Transforms and packs the filter of a Winograd convolution. */
#include "engine/cpu/winograd/guard.h"

/* Transforms a panel of the untransformed filter into one panel for each position. */
static void transform_panel(const struct plan *plan, const float *untransformed, int64_t row_length,
                            struct winograd_values destination)
{
    const struct problem *p = &plan->problem;
    const struct winograd *state = plan->state;
    const struct winograd_axis *height_axis = &state->axis[1], *width_axis = &state->axis[2];
    int64_t height = p->view[SLOT_B].axis[FILTER_H].size,
            width = p->view[SLOT_B].axis[FILTER_W].size;
    int64_t length = state->channel_count * row_length;
    for (int64_t part = 0; part < state->part_count; part++) {
        int64_t left = part % width_axis->part_count,
                top = part / width_axis->part_count % height_axis->part_count,
                plane = part / width_axis->part_count / height_axis->part_count;
        const float *taps[POINTS * POINTS];
        for (int i = 0; i < POINTS * POINTS; i++) {
            int64_t y = top + i / POINTS * height_axis->part_count,
                    x = left + i % POINTS * width_axis->part_count;
            taps[i] = y < height && x < width
                          ? untransformed + ((plane * height + y) * width + x) * length
                          : nullptr;
        }
        winograd_transform_taps(
            taps, length, height_axis->tap_count, width_axis->tap_count,
            (struct winograd_values){destination.data + part * length, destination.stride});
    }
}

void winograd_load_panel(const struct bound_stage *stage, int64_t group, int64_t column,
                         int64_t column_count, vf *untransformed)
{
    const struct gemm *gemm = &((const struct winograd *)stage->plan->state)->fallback_gemm;
    const char *matrix = (const char *)stage->buffer[SLOT_B] +
                         axis_get_offset(&gemm->b.batch, group) * dtype_get_size(gemm->b.dtype);
    pack_panel(&gemm->b, K_PACK_F32, matrix, column, column_count, 0, gemm->depth, untransformed);
}

static void pack_filter_panel(const struct bound_stage *stage, int64_t group, int64_t column,
                              void *scratch)
{
    const struct winograd *state = stage->plan->state;
    int64_t column_count = min64(state->filter_count - column, PANEL_COLUMNS),
            row_length = round_up(column_count, LANES);
    void *panel =
        (char *)stage->buffer[BUFFER_PACKED] + winograd_get_panel_offset(state, group, column);
    winograd_load_panel(stage, group, column, column_count, scratch);
    winograd_check_filters(stage, group, column, scratch);
    if (state->is_compact)
        winograd_pack_compact_filter(state, scratch, row_length / LANES, panel);
    else
        transform_panel(
            stage->plan, scratch, row_length,
            (struct winograd_values){panel, winograd_get_position_row_count(state) * row_length});
}

void winograd_pack_filter(const struct bound_stage *stage, int64_t task, void *scratch)
{
    const struct winograd *state = stage->plan->state;
    int64_t panel_count = ceil_div(state->filter_count, PANEL_COLUMNS),
            item_count = state->group_count * panel_count;
    for (int64_t i = get_task_begin(task, stage->task_count, item_count);
         i < get_task_begin(task + 1, stage->task_count, item_count); i++)
        pack_filter_panel(stage, i / panel_count, i % panel_count * PANEL_COLUMNS, scratch);
}
