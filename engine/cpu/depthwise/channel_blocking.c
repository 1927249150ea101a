#include "engine/cpu/depthwise/channel_blocking.h"

#include "engine/cpu/simd/load_store.h"

struct channel_blocking channel_blocking_create(const struct view *filter)
{
    const int64_t group_count = filter->axis[FILTER_G].size;
    const int64_t input_count = filter->axis[FILTER_I].size,
                  output_count = filter->axis[FILTER_O].size;
    struct channel_blocking blocks = {.group_count = group_count,
                                      .groups_per_block = LANES,
                                      .rotation_count = 1,
                                      .x = {input_count, input_count, 1, input_count},
                                      .y = {output_count, output_count, 1, output_count}};
    if (input_count == output_count && (input_count & (input_count - 1)) == 0) {
        blocks.rotation_count = min64(input_count, LANES);
        blocks.groups_per_block = LANES / blocks.rotation_count;
        blocks.x = blocks.y =
            (struct channel_mapping){input_count, input_count / blocks.rotation_count, LANES, 1};
    }
    blocks.count = ceil_div(group_count, blocks.groups_per_block);
    return blocks;
}

static int count_used_lanes(const struct channel_blocking *blocks)
{
    return (int)(min64(blocks->group_count, blocks->groups_per_block) * blocks->rotation_count);
}

struct lane_offsets get_channel_lane_offsets(const struct view *view,
                                             const struct channel_blocking *blocks,
                                             const struct channel_mapping *mapping, int64_t block,
                                             int64_t plane)
{
    const struct axis *channels = &view->axis[AXIS_C];
    const int64_t first = block_get_first_group(blocks, block) * mapping->channels_per_group +
                          plane * mapping->plane_step;
    struct lane_offsets lanes = {.dtype = view->dtype,
                                 .count = count_used_lanes(blocks),
                                 .contiguous =
                                     mapping->lane_step == 1 && axis_has_stride(channels, 1)};
    for (int l = 0; l < (lanes.contiguous ? 1 : lanes.count); l++)
        lanes.offset[l] = axis_get_offset(channels, first + l * mapping->lane_step);
    return lanes;
}

struct lane_offsets get_filter_lane_offsets(const struct view *filter,
                                            const struct channel_blocking *blocks, int64_t block,
                                            int64_t index)
{
    const int64_t rotation_count = blocks->rotation_count,
                  group = block_get_first_group(blocks, block);
    const int64_t input = index % blocks->x.plane_count * rotation_count;
    const int64_t rotation = index / blocks->x.plane_count % rotation_count;
    const int64_t output = index / blocks->x.plane_count / rotation_count * rotation_count;
    const int shift = __builtin_ctzll((uint64_t)rotation_count);
    struct lane_offsets lanes = {.dtype = filter->dtype, .count = count_used_lanes(blocks)};
    for (int l = 0; l < lanes.count; l++)
        lanes.offset[l] =
            axis_get_offset(&filter->axis[FILTER_G], group + (l >> shift)) +
            axis_get_offset(&filter->axis[FILTER_O],
                            output + ((l + rotation + 1) & (rotation_count - 1))) +
            axis_get_offset(&filter->axis[FILTER_I], input + (l & (rotation_count - 1)));
    return lanes;
}

/* A run of `count` pixels that start at element `offset` and are `step` elements apart. */
struct run {
    int64_t offset, step, count;
};

KERNEL void gather_run(vf *staged, const void *base, enum dtype dtype,
                       const struct lane_offsets *lanes, struct run run)
{
    if (lanes->contiguous) {
        const int lane_count = lanes->count;
        const int64_t extra_vector_count = lanes->extra_vector_count, pitch = lanes->pitch;
        int64_t offset = run.offset + lanes->offset[0];
        for (int64_t i = 0; i < run.count; i++, offset += run.step) {
            /* Prefetch the adjacent cache lines, which a later block reads. */
            if (!extra_vector_count)
                __builtin_prefetch((const char *)base + offset * dtype_get_size(dtype) + 128, 0, 2);
            staged[i] = lanes_load(dtype, base, offset, 1, lane_count);
            for (int64_t v = 1; v <= extra_vector_count; v++)
                staged[i + v * pitch] = lanes_load(dtype, base, offset + v * LANES, 1, LANES);
        }
    } else if (run.step == 1) {
        for (int64_t i = 0; i < run.count; i += LANES) {
            const int64_t remaining = run.count - i;
            vf matrix[LANES];
            UNROLLED_FOR (int l = 0; l < LANES; l++)
                matrix[l] =
                    l < lanes->count
                        ? lanes_load(dtype, base, run.offset + lanes->offset[l] + i, 1, remaining)
                        : (vf){0};
            vf_transpose(matrix);
            UNROLLED_FOR (int l = 0; l < LANES; l++)
                if (l < remaining)
                    staged[i + l] = matrix[l];
        }
    } else {
        for (int64_t i = 0; i < run.count; i++) {
            staged[i] = (vf){0};
            for (int l = 0; l < lanes->count; l++)
                staged[i][l] =
                    element_load_float(dtype, base, run.offset + lanes->offset[l] + i * run.step);
        }
    }
}

KERNEL void scatter_run(const vf *staged, void *base, enum dtype dtype,
                        const struct lane_offsets *lanes, struct run run)
{
    if (lanes->contiguous) {
        const int lane_count = lanes->count;
        const int64_t extra_vector_count = lanes->extra_vector_count, pitch = lanes->pitch;
        int64_t offset = run.offset + lanes->offset[0];
        for (int64_t i = 0; i < run.count; i++, offset += run.step) {
            lanes_store(dtype, base, offset, 1, lane_count, staged[i]);
            for (int64_t v = 1; v <= extra_vector_count; v++)
                lanes_store(dtype, base, offset + v * LANES, 1, LANES, staged[i + v * pitch]);
        }
    } else if (run.step == 1) {
        for (int64_t i = 0; i < run.count; i += LANES) {
            const int64_t remaining = run.count - i;
            vf matrix[LANES];
            UNROLLED_FOR (int l = 0; l < LANES; l++)
                matrix[l] = l < remaining ? staged[i + l] : (vf){0};
            vf_transpose(matrix);
            UNROLLED_FOR (int l = 0; l < LANES; l++)
                if (l < lanes->count)
                    lanes_store(dtype, base, run.offset + lanes->offset[l] + i, 1, remaining,
                                matrix[l]);
        }
    } else {
        for (int64_t i = 0; i < run.count; i++)
            for (int l = 0; l < lanes->count; l++)
                element_store_float(dtype, base, run.offset + lanes->offset[l] + i * run.step,
                                    staged[i][l]);
    }
}

/* A region, merged into as few runs as its strides in the operand and in the staging buffer
 * allow. */
struct runs {
    struct run first;
    int64_t slice_count, row_count, slice_step, row_step;
};

static struct runs merge_runs(const struct view *view, const struct region *region,
                              int64_t row_pitch, int64_t slice_pitch)
{
    const struct axis *axis = &view->axis[view->rank - SPATIAL_RANK];
    struct runs runs = {
        .first = {axis_get_offset(&view->axis[0], region->image),
                  region->size[2] > 1 ? axis[2].stride : axis[1].stride, region->size[2]},
        .slice_count = region->size[0],
        .row_count = region->size[1],
        .slice_step = axis[0].stride,
        .row_step = axis[1].stride,
    };
    struct run *run = &runs.first;
    for (int a = 0; a < SPATIAL_RANK; a++)
        run->offset += region->first[a] * axis[a].stride;
    if (row_pitch == run->count && runs.row_step == run->count * run->step) {
        run->count *= runs.row_count;
        runs.row_count = 1;
    }
    if (runs.row_count == 1 && slice_pitch == run->count &&
        runs.slice_step == run->count * run->step) {
        run->count *= runs.slice_count;
        runs.slice_count = 1;
    }
    return runs;
}

static struct run get_run(const struct runs *runs, int64_t slice, int64_t row)
{
    struct run run = runs->first;
    run.offset += slice * runs->slice_step + row * runs->row_step;
    return run;
}

void block_gather(vf *staged, int64_t row_pitch, int64_t slice_pitch, const void *base,
                  const struct view *view, const struct lane_offsets *lanes,
                  const struct region *region)
{
    const struct runs runs = merge_runs(view, region, row_pitch, slice_pitch);
    for (int64_t d = 0; d < runs.slice_count; d++) {
        for (int64_t h = 0; h < runs.row_count; h++) {
            vf *destination = staged + d * slice_pitch + h * row_pitch;
            if (lanes->dtype == DTYPE_F32)
                gather_run(destination, base, DTYPE_F32, lanes, get_run(&runs, d, h));
            else if (lanes->dtype == DTYPE_F16)
                gather_run(destination, base, DTYPE_F16, lanes, get_run(&runs, d, h));
            else
                gather_run(destination, base, DTYPE_BF16, lanes, get_run(&runs, d, h));
        }
    }
}

void block_scatter(const vf *staged, int64_t row_pitch, int64_t slice_pitch, void *base,
                   const struct view *view, const struct lane_offsets *lanes,
                   const struct region *region)
{
    const struct runs runs = merge_runs(view, region, row_pitch, slice_pitch);
    for (int64_t d = 0; d < runs.slice_count; d++) {
        for (int64_t h = 0; h < runs.row_count; h++) {
            const vf *source = staged + d * slice_pitch + h * row_pitch;
            if (lanes->dtype == DTYPE_F32)
                scatter_run(source, base, DTYPE_F32, lanes, get_run(&runs, d, h));
            else if (lanes->dtype == DTYPE_F16)
                scatter_run(source, base, DTYPE_F16, lanes, get_run(&runs, d, h));
            else
                scatter_run(source, base, DTYPE_BF16, lanes, get_run(&runs, d, h));
        }
    }
}

double block_estimate_copy_ns(const struct view *view, const struct channel_mapping *mapping)
{
    if (mapping->lane_step == 1 && axis_has_stride(&view->axis[AXIS_C], 1))
        return 0.4;
    return axis_has_stride(&view->axis[AXIS_W], 1) ? 1 : 0.35 * LANES;
}
