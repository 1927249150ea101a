/* Winograd's input, output and filter transforms of a tile, vectorized over channels. */

#include "engine/cpu/ops/epilogue.h"
#include "engine/cpu/winograd/solver.h"

enum { CHUNK_CHANNELS = 256 };

static const alignas(64) float zeros[CHUNK_CHANNELS];

/* A tile's inputs: POINTS lines for a square tile, and one for a tile along one axis. A tile that
 * overlaps the padding has a pointer for each input; any other uses strides in x. */
struct tile_inputs {
    const float *const *pointers;
    const float *first;
    int64_t line_step, step;
    int64_t pair_offset; /* if not 0, the offset of a second part, which fills the next lanes */
};

KERNEL vf load_part_pair(const float *source, int64_t pair_offset, int64_t count)
{
    vi lanes = vi_lane_indices();
    return vf_permute_two(vf_load_first(source, (int)count),
                          vf_load_first(source + pair_offset, (int)count),
                          (lanes + ((lanes >= (int32_t)count) & (int32_t)(LANES - count))));
}

KERNEL void transform_input_vector(struct tile_inputs source, int64_t channel, int64_t count,
                                   int line_count, bool by_pointers,
                                   struct winograd_values destination)
{
    vf d[POINTS][POINTS];
    UNROLLED_FOR (int i = 0; i < line_count; i++) {
        const float *line = by_pointers ? nullptr : source.first + channel + i * source.line_step;
        UNROLLED_FOR (int j = 0; j < POINTS; j++)
            d[i][j] = !by_pointers && source.pair_offset
                          ? load_part_pair(line + j * source.step, source.pair_offset, count)
                          : vf_load_up_to(by_pointers ? source.pointers[i * POINTS + j] + channel
                                                      : line + j * source.step,
                                          count);
        transform_input_line(d[i]);
    }
    UNROLLED_FOR (int j = 0; j < POINTS; j++) {
        vf column[POINTS];
        UNROLLED_FOR (int i = 0; i < line_count; i++)
            column[i] = d[i][j];
        if (line_count > 1)
            transform_input_line(column);
        /* Lanes past the end overwrite later parts, which are written later, or the row's slack. */
        UNROLLED_FOR (int i = 0; i < line_count; i++)
            vf_store(destination.data + (i * POINTS + j) * destination.stride + channel, column[i]);
    }
}

KERNEL void transform_input_channels(struct tile_inputs source, int64_t channel_count,
                                     int line_count, bool by_pointers,
                                     struct winograd_values destination)
{
    int64_t channel = 0;
    for (; channel + LANES <= channel_count; channel += LANES)
        transform_input_vector(source, channel, LANES, line_count, by_pointers, destination);
    if (channel < channel_count)
        transform_input_vector(source, channel, channel_count - channel, line_count, by_pointers,
                               destination);
}

/* A tile's inputs along one axis, for one part. */
struct range {
    int64_t offset, step;
    unsigned in_bounds_mask; /* a bit for each that is not padding */
    bool is_interior;
};

KERNEL struct range find_input_range(const struct plan *plan, const struct winograd_tile *tile,
                                     int i, int64_t part)
{
    const struct problem *p = &plan->problem;
    const struct winograd_axis *axis = &((const struct winograd *)plan->state)->axis[i];
    int64_t input_index = tile->first[i] * p->stride[i] + part * p->dilation[i] - p->pad[i],
            step = p->stride[i] * axis->spacing;
    int64_t stride = p->view[SLOT_A].axis[AXIS_D + i].stride;
    struct range range = {input_index * stride, step * stride, (1U << axis->point_count) - 1,
                          input_index >= 0 &&
                              input_index + (axis->point_count - 1) * step < axis->input_count};
    for (int j = 0; j < axis->point_count && !range.is_interior; j++, input_index += step)
        range.in_bounds_mask ^= (unsigned)((uint64_t)input_index >= (uint64_t)axis->input_count)
                                << j;
    return range;
}

static void transform_at_edge(const float *image, int64_t offset, const struct range *lines,
                              const struct range *line, int64_t channel_count, int line_count,
                              struct winograd_values destination)
{
    const float *pointers[POINTS * POINTS];
    for (int i = 0; i < line_count; i++)
        UNROLLED_FOR (int j = 0; j < POINTS; j++)
            pointers[i * POINTS + j] = lines->in_bounds_mask >> i & line->in_bounds_mask >> j & 1
                                           ? image + (offset + i * lines->step + j * line->step)
                                           : zeros;
    if (line_count > 1)
        transform_input_channels((struct tile_inputs){.pointers = pointers}, channel_count, POINTS,
                                 true, destination);
    else
        transform_input_channels((struct tile_inputs){.pointers = pointers}, channel_count, 1, true,
                                 destination);
}

static void transform_part_pair(const float *first, int64_t line_step, int64_t step,
                                int64_t pair_offset, int64_t channel_count,
                                struct winograd_values destination)
{
    if (pair_offset)
        transform_input_vector((struct tile_inputs){nullptr, first, line_step, step, pair_offset},
                               0, channel_count, POINTS, false, destination);
}

void winograd_transform_input(const struct bound_stage *stage, const struct winograd_tile *tile,
                              int64_t group, struct winograd_values destination)
{
    const struct plan *plan = stage->plan;
    const struct winograd *state = plan->state;
    const float *image = (const float *)stage->buffer[SLOT_A] +
                         tile->image * plan->problem.view[SLOT_A].axis[AXIS_N].stride +
                         group * state->channel_count;
    int64_t chunk_length = state->is_compact ? COMPACT_CHANNELS : CHUNK_CHANNELS,
            width_part_count = state->axis[2].part_count, part[SPATIAL_RANK] = {};
    int64_t merged_count = state->has_contiguous_parts &&
                                   find_input_range(plan, tile, 2, 0).is_interior &&
                                   find_input_range(plan, tile, 2, width_part_count - 1).is_interior
                               ? width_part_count
                               : 1;
    int line_axis = state->axis[2].point_count > 1 ? 2 : 1,
        line_count = state->position_count > POINTS ? POINTS : 1;
    int64_t channel_count = merged_count * state->bundle_size * state->channel_count;
    int64_t pair_offset =
        merged_count == width_part_count && winograd_can_pair_parts(state)
            ? plan->problem.view[SLOT_A].axis[AXIS_H].stride * plan->problem.dilation[1]
            : 0;
    for (int64_t n = 0; n < state->part_count; n += merged_count) {
        struct range plane = find_input_range(plan, tile, 0, part[0]),
                     line = find_input_range(plan, tile, line_axis, part[line_axis]);
        struct range lines = find_input_range(plan, tile, 3 - line_axis, part[3 - line_axis]);
        lines.in_bounds_mask *= plane.is_interior;
        if (pair_offset && part[1] + 1 < state->axis[1].part_count && plane.is_interior &&
            lines.is_interior && line.is_interior &&
            find_input_range(plan, tile, 1, part[1] + 1).is_interior) {
            transform_part_pair(image + plane.offset + lines.offset + line.offset, lines.step,
                                line.step, pair_offset, channel_count, destination);
            destination.data += 2 * channel_count;
            n += merged_count;
            part[1]++;
        } else
            for (int64_t channel = 0; channel < channel_count; channel += chunk_length) {
                int64_t count = min64(channel_count - channel, chunk_length),
                        offset = plane.offset + lines.offset + line.offset + channel;
                if (!(plane.is_interior && lines.is_interior && line.is_interior))
                    transform_at_edge(image, offset, &lines, &line, count, line_count, destination);
                else if (line_count > 1)
                    transform_input_channels(
                        (struct tile_inputs){nullptr, image + offset, lines.step, line.step, 0},
                        count, POINTS, false, destination);
                else
                    transform_input_channels(
                        (struct tile_inputs){nullptr, image + offset, 0, line.step, 0}, count, 1,
                        false, destination);
                destination.data += state->is_compact ? COMPACT_CHUNK_FLOATS : count;
            }
        part[2] += merged_count - 1;
        for (int i = SPATIAL_RANK - 1; i >= 0 && ++part[i] == state->axis[i].part_count; i--)
            part[i] = 0;
    }
}

/* A tile's pixels: `rows` lines of `columns` each. A tile along one axis is a single line. */
struct tile_outputs {
    float *data;
    const float *residual;
    struct winograd_output_axis rows, columns;
    vf bias, low, high;
};

/* Transforms and stores one vector of channels. Returns the weighted sum of the squared products.
 */
KERNEL vf transform_output_vector(const struct tile_outputs *out, struct winograd_values source,
                                  int64_t count, int line_count, int line_outputs, int row_outputs)
{
    const int output_row_count = line_count > 1 ? MAX_TILE_OUTPUTS : 1;
    vf m[POINTS][POINTS], sum_of_squares = {};
    UNROLLED_FOR (int j = 0; j < POINTS; j++) {
        vf column[POINTS], squares[2] = {};
        UNROLLED_FOR (int i = 0; i < line_count; i++) {
            column[i] = vf_load(source.data + (i * POINTS + j) * source.stride);
            squares[is_far_point(i)] = vf_fma(column[i], column[i], squares[is_far_point(i)]);
        }
        if (line_count > 1)
            squares[0] = scale_and_add(get_far_weight(row_outputs), squares[1], squares[0]);
        sum_of_squares = is_far_point(j) ? scale_and_add(get_far_weight(line_outputs), squares[0],
                                                         sum_of_squares)
                                         : sum_of_squares + squares[0];
        if (line_count > 1)
            transform_output_line(column, row_outputs);
        UNROLLED_FOR (int i = 0; i < output_row_count; i++)
            m[i][j] = column[i];
    }
    UNROLLED_FOR (int i = 0; i < MAX_TILE_OUTPUTS; i++) {
        if (i >= output_row_count || i >= row_outputs || i >= out->rows.count)
            break;
        transform_output_line(m[i], line_outputs);
        UNROLLED_FOR (int j = 0; j < MAX_TILE_OUTPUTS; j++) {
            if (j >= line_outputs || j >= out->columns.count)
                break;
            vf sum = m[i][j] + out->bias;
            if (out->residual)
                sum += vf_load_up_to(out->residual + i * out->rows.residual_step +
                                         j * out->columns.residual_step,
                                     count);
            vf_store_up_to(out->data + i * out->rows.step + j * out->columns.step,
                           vf_min(out->high, vf_max(out->low, sum)), count);
        }
    }
    return sum_of_squares;
}

void winograd_transform_products(const struct winograd_outputs *destination, int64_t channel_count,
                                 struct winograd_values source, vf *sums_of_squares)
{
    int line_axis = destination->axis[2].size > 1 ? 2 : 1;
    struct tile_outputs out = {.rows = destination->axis[3 - line_axis],
                               .columns = destination->axis[line_axis],
                               .low = vf_splat(destination->low),
                               .high = vf_splat(destination->high)};
    for (int64_t channel = 0; channel < channel_count; channel += LANES, source.data += LANES) {
        int64_t count = channel_count - channel;
        out.bias =
            destination->bias ? vf_load_up_to(destination->bias + channel, count) : vf_splat(0);
        out.data = destination->data + channel;
        out.residual = destination->residual ? destination->residual + channel : nullptr;
        if (out.rows.size == 1)
            *sums_of_squares++ =
                transform_output_vector(&out, source, count, 1, out.columns.size, 1);
        else if (out.rows.size == 4 && out.columns.size == 4 && count >= LANES)
            *sums_of_squares++ = transform_output_vector(&out, source, LANES, POINTS, 4, 4);
        else if (out.rows.size == 3 && out.columns.size == 3 && count >= LANES)
            *sums_of_squares++ = transform_output_vector(&out, source, LANES, POINTS, 3, 3);
        else
            *sums_of_squares++ = transform_output_vector(&out, source, count, POINTS,
                                                         out.columns.size, out.rows.size);
    }
}

KERNEL void transform_taps(const float *const *source, int64_t length, int height, int width,
                           struct winograd_values destination)
{
    const int row_count = height > 1 ? POINTS : 1, column_count = width > 1 ? POINTS : 1;
    for (int64_t offset = 0; offset < length; offset += LANES) {
        vf g[MAX_TILE_OUTPUTS][POINTS] = {};
        UNROLLED_FOR (int i = 0; i < MAX_TILE_OUTPUTS; i++) {
            if (i >= height)
                break;
            UNROLLED_FOR (int j = 0; j < MAX_TILE_OUTPUTS; j++)
                if (j < width && source[i * POINTS + j])
                    g[i][j] = vf_load_up_to(source[i * POINTS + j] + offset, length - offset);
            transform_filter_line(g[i], width);
        }
        UNROLLED_FOR (int j = 0; j < POINTS; j++) {
            if (j >= column_count)
                break;
            vf column[POINTS] = {};
            UNROLLED_FOR (int i = 0; i < MAX_TILE_OUTPUTS; i++)
                column[i] = g[i][j];
            transform_filter_line(column, height);
            UNROLLED_FOR (int i = 0; i < POINTS; i++)
                if (i < row_count)
                    vf_store(destination.data + (i * column_count + j) * destination.stride +
                                 offset,
                             column[i]);
        }
    }
}

void winograd_transform_taps(const float *const *source, int64_t length, int height, int width,
                             struct winograd_values destination)
{
    if (height == 3 && width == 3)
        transform_taps(source, length, 3, 3, destination);
    else if (height == 4 && width == 4)
        transform_taps(source, length, 4, 4, destination);
    else
        transform_taps(source, length, height, width, destination);
}
