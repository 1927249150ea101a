/* Transforms for the outer-product solvers: from pixels of x and dy to transformed buffers, and
 * from partial sums back to taps. The direct pass uses them with tiles of one pixel. */
#include "engine/cpu/backward_filter/outer_product.h"

typedef uint64_t address_vector
    __attribute__((vector_size(GRADIENT_LIST_PADDING * sizeof(uint64_t))));

/* Never written. It is not const, so that it stays in .bss and takes no space in the file. */
static alignas(64) float zeros[GRADIENT_MAX_CHANNELS];

/* Addressing along one axis: point j of a tile is at position first * scale + shift + j * step, and
 * is padding unless that is below `limit`. `bytes` is the stride of one position. */
struct axis_addressing {
    uint64_t scale, shift, step, limit, bytes;
    int point_count;
};

static struct axis_addressing get_axis_addressing(const struct problem *p,
                                                  const struct gradient_pass *pass,
                                                  const struct gradient_subfilter *subfilter, int i)
{
    const struct gradient_axis *axis = &pass->axis[i];
    const struct axis *x = &problem_get_x(p)->axis[AXIS_D + i],
                      *y = &problem_get_y(p)->axis[AXIS_D + i];
    if (!subfilter)
        return (struct axis_addressing){
            1, 0, axis->spacing, y->size, y->stride * sizeof(float), axis->outputs};
    /* Treat inputs that no tap of the subfilter reads as padding, so that they add no rounding
     * error. */
    const int64_t last_tap = subfilter->first[i] + (subfilter->count[i] - 1) * axis->tap_step,
                  end = get_window_origin(p, i, y->size - 1) + last_tap * p->dilation[i] + 1;
    return (struct axis_addressing){p->stride[i],
                                    subfilter->first[i] * p->dilation[i] - p->pad[i],
                                    axis->spacing * p->stride[i],
                                    max64(min64(end, x->size), 0),
                                    x->stride * sizeof(float),
                                    axis->point_count};
}

/* Advances `*first` to the next tile along `axis`. After the last tile, resets it and returns
 * false. */
KERNEL bool step_tile(const struct gradient_axis *axis, int64_t size, int64_t *first)
{
    const bool same_span = axis->spacing > 1 && (*first + 1) % axis->spacing;
    *first += same_span ? 1 : 1 + (axis->outputs - 1) * axis->spacing;
    if (*first < size)
        return true;
    *first = 0;
    return false;
}

void gradient_list_pixels(const struct bound_stage *stage, const struct gradient_pass *pass,
                          const struct gradient_subfilter *subfilter, int64_t first, int64_t count,
                          const float **pixels)
{
    const struct problem *p = &stage->plan->problem;
    const enum slot slot = subfilter ? SLOT_A : SLOT_B;
    const struct axis *y = &problem_get_y(p)->axis[AXIS_D];
    const bool is_horizontal = pass->inner_axis == 2;
    const struct axis_addressing plane = get_axis_addressing(p, pass, subfilter, 0),
                                 line = get_axis_addressing(p, pass, subfilter, pass->inner_axis),
                                 lines = get_axis_addressing(p, pass, subfilter, pass->outer_axis);
    const uint64_t offset_from_zeros = (uintptr_t)stage->buffer[slot] - (uintptr_t)zeros,
                   image_bytes = p->view[slot].axis[AXIS_N].stride * sizeof(float);
    const address_vector steps = (address_vector){0, 1, 2, 3, 4, 5, 6, 7} * line.step,
                         offsets = steps * line.bytes;
    const struct gradient_tile tile = gradient_find_tile(pass, first);
    for (int64_t image = tile.image, d = tile.first[0], h = tile.first[1], w = tile.first[2];
         count > 0;) {
        /* Tiles of one pixel are listed several at a time, as if they formed a line. */
        const int64_t batch_size = pass->position_count > 1
                                       ? 1
                                       : min64(y[2].size - w, min64(count, GRADIENT_LIST_PADDING));
        const uint64_t slice = d * plane.scale + plane.shift,
                       column = (is_horizontal ? w : h) * line.scale + line.shift;
        uint64_t row = (is_horizontal ? h : w) * lines.scale + lines.shift;
        const address_vector positions = steps + column,
                             valid_mask = ((positions | (line.limit - 1 - positions)) >> 63) - 1,
                             start = offsets + (offset_from_zeros + image * image_bytes +
                                                slice * plane.bytes + column * line.bytes);
        for (int i = 0; i < lines.point_count;
             i++, row += lines.step, pixels += line.point_count * batch_size) {
            const uint64_t line_mask = -(uint64_t)((slice < plane.limit) & (row < lines.limit));
            const address_vector pointers =
                ((start + row * lines.bytes) & valid_mask & line_mask) + (uintptr_t)zeros;
            memcpy(pixels, &pointers, sizeof pointers);
        }
        count -= batch_size;
        w += batch_size - 1;
        image += !step_tile(&pass->axis[2], y[2].size, &w) &&
                 !step_tile(&pass->axis[1], y[1].size, &h) &&
                 !step_tile(&pass->axis[0], y[0].size, &d);
    }
}

/* How a tile is transformed. All but `point_count` and `stored_line_count` are compile-time
 * constants. */
struct kernel_params {
    int length, lines; /* of the input pixels */
    bool is_x, is_full_vector;
    int point_count, stored_line_count;
};

KERNEL void transform_line(vf *line, struct kernel_params params)
{
    if (params.is_x)
        transform_input_line(line);
    else
        transform_filter_line(line, params.length);
}

KERNEL void transform_tile(const float *const *pixels, int64_t channel, int64_t lane_count,
                           struct kernel_params params, vf *destination, int64_t pitch)
{
    const int columns = params.length > 1 ? POINTS : 1, rows = params.lines > 1 ? POINTS : 1;
    vf d[POINTS][POINTS];
    UNROLLED_FOR (int i = 0; i < params.lines; i++) {
        UNROLLED_FOR (int j = 0; j < params.length; j++) {
            const float *address = pixels[i * params.length + j] + channel;
            d[i][j] =
                params.is_full_vector ? vf_load(address) : vf_load_first(address, (int)lane_count);
        }
        if (params.length > 1)
            transform_line(d[i], params);
    }
    UNROLLED_FOR (int j = 0; j < columns; j++) {
        if (j == POINTS - 1 && params.point_count < POINTS)
            break;
        vf column[POINTS];
        UNROLLED_FOR (int i = 0; i < params.lines; i++)
            column[i] = d[i][j];
        if (params.lines > 1)
            transform_line(column, params);
        UNROLLED_FOR (int i = 0; i < rows; i++) {
            if (i < POINTS - 1 || params.stored_line_count == POINTS)
                *destination = column[i];
            destination += pitch;
            OPAQUE(destination);
        }
    }
}

KERNEL void transform_tiles(struct gradient_source source, struct kernel_params params, vf *buffers)
{
    const int64_t pitch = gradient_get_pitch(source.tile_count),
                  buffer_vectors = pitch * (params.lines > 1    ? POINTS * POINTS
                                            : params.length > 1 ? POINTS
                                                                : 1);
    for (int64_t tile = 0; tile < source.tile_count; tile++) {
        vf *destination = buffers + tile;
        for (int64_t c = 0; c < source.channel_count; c += LANES, destination += buffer_vectors)
            transform_tile(source.pixels + tile * params.lines * params.length, source.channel + c,
                           source.channel_count, params, destination, pitch);
    }
}

KERNEL void transform_channels(const struct gradient_pass *pass, struct gradient_source source,
                               struct kernel_params params, vf *buffers)
{
    const int64_t tail_count = source.channel_count % LANES;
    if ((source.channel_count -= tail_count))
        transform_tiles(source, params, buffers);
    if (!tail_count)
        return;
    buffers +=
        source.channel_count / LANES * pass->position_count * gradient_get_pitch(source.tile_count);
    source.channel += source.channel_count;
    source.channel_count = tail_count;
    params.is_full_vector = false;
    transform_tiles(source, params, buffers);
}

KERNEL void transform_operand(const struct gradient_pass *pass,
                              const struct gradient_subfilter *subfilter,
                              struct gradient_source source, int length, bool is_x, vf *buffers)
{
    const int point_count = subfilter->point_count[pass->inner_axis],
              stored_line_count = subfilter->point_count[pass->outer_axis];
    if (length > 1 && stored_line_count > 1)
        transform_channels(
            pass, source,
            (struct kernel_params){length, length, is_x, true, point_count, stored_line_count},
            buffers);
    else
        transform_channels(
            pass, source,
            (struct kernel_params){length, 1, is_x, true, point_count, stored_line_count}, buffers);
}

void gradient_transform_x(const struct gradient_pass *pass,
                          const struct gradient_subfilter *subfilter, struct gradient_source source,
                          vf *buffer)
{
    if (pass->position_count > 1)
        transform_operand(pass, subfilter, source, POINTS, true, buffer);
    else
        transform_operand(pass, subfilter, source, 1, true, buffer);
}

void gradient_transform_dy(const struct gradient_pass *pass,
                           const struct gradient_subfilter *subfilter,
                           struct gradient_source source, vf *buffer)
{
    switch (pass->axis[pass->inner_axis].outputs) {
    case 1:
        transform_operand(pass, subfilter, source, 1, false, buffer);
        break;
    case 3:
        transform_operand(pass, subfilter, source, 3, false, buffer);
        break;
    case 4:
        transform_operand(pass, subfilter, source, 4, false, buffer);
        break;
    default:
        transform_operand(pass, subfilter, source, MAX_TILE_OUTPUTS, false, buffer);
    }
}

/* Transforms `row` back to taps and stores them. `taps` is the size of a full
 * subfilter along a transformed axis, and 1 in the direct pass. Returns false if the guard's bound
 * is exceeded. */
KERNEL bool write_taps(const struct gradient_pass *pass, const struct gradient_subfilter *subfilter,
                       struct gradient_row row, int taps, bool is_2d)
{
    const int inner_count = subfilter->count[pass->inner_axis],
              outer_count = subfilter->count[pass->outer_axis];
    const int point_count = taps > 1 ? POINTS : 1, lines = is_2d ? POINTS : 1,
              rows = is_2d ? taps : 1;
    vi rejected = {};
    for (int64_t filter = 0; filter < row.filter_count; filter += LANES) {
        const vf scale =
            taps > 1 ? row.inverse_x_scales * vf_load(row.inverse_dy_scales + filter) : (vf){0};
        vf sum_of_squares = {};
        vf m[POINTS][POINTS];
        const vf *source = row.partial_sums + filter / LANES;
        UNROLLED_FOR (int j = 0; j < point_count; j++) {
            vf column[POINTS], squares[2] = {};
            UNROLLED_FOR (int i = 0; i < lines; i++, source += row.pitch) {
                const bool skipped = (j == POINTS - 1 && inner_count < taps) ||
                                     (i == POINTS - 1 && outer_count < taps);
                column[i] = skipped ? (vf){0} : *source;
                OPAQUE(source);
                const vf scaled = column[i] * scale;
                squares[is_far_point(i)] = vf_fma(scaled, scaled, squares[is_far_point(i)]);
            }
            squares[0] = scale_and_add(get_far_weight(taps), squares[1], squares[0]);
            sum_of_squares = scale_and_add(is_far_point(j) ? get_far_weight(taps) : 1, squares[0],
                                           sum_of_squares);
            if (is_2d)
                transform_output_line(column, taps);
            UNROLLED_FOR (int i = 0; i < rows; i++)
                m[i][j] = column[i];
        }
        UNROLLED_FOR (int i = 0; i < rows; i++) {
            if (i >= outer_count)
                continue;
            if (taps > 1)
                transform_output_line(m[i], taps);
            UNROLLED_FOR (int j = 0; j < taps; j++) {
                if (j >= inner_count)
                    continue;
                vf_store_up_to(row.destination + i * row.outer_step + j * row.inner_step + filter,
                               m[i][j], row.filter_count - filter);
            }
        }
        if (taps > 1)
            rejected |= ~(sum_of_squares <= row.max_sum_of_squares) &
                        (vi_lane_indices() < (int32_t)(row.filter_count - filter));
    }
    return taps == 1 || !vi_any(rejected);
}

KERNEL bool write_taps_for_size(const struct gradient_pass *pass,
                                const struct gradient_subfilter *subfilter,
                                const struct gradient_row *row, int taps)
{
    if (taps > 1 && pass->position_count > POINTS)
        return write_taps(pass, subfilter, *row, taps, true);
    return write_taps(pass, subfilter, *row, taps, false);
}

bool gradient_write_taps(const struct gradient_pass *pass,
                         const struct gradient_subfilter *subfilter, const struct gradient_row *row)
{
    switch (pass->axis[pass->inner_axis].taps) {
    case 1:
        return write_taps_for_size(pass, subfilter, row, 1);
    case 2:
        return write_taps_for_size(pass, subfilter, row, 2);
    case 3:
        return write_taps_for_size(pass, subfilter, row, 3);
    default:
        return write_taps_for_size(pass, subfilter, row, 4);
    }
}
