/* The tasks of the `outer_gradient` and `winograd_gradient` solvers: the loops over chunks, packs,
 * subfilters and channel blocks around the microkernel. */
#include "engine/cpu/backward_filter/outer_product.h"
#include "engine/cpu/simd/compensated_sum.h"
#include "engine/cpu/work_partition.h"

/* One unit of work. `blocks` indexes a pack's channel blocks as [subfilter][block]. */
struct unit {
    const struct bound_stage *stage;
    const struct outer_product_gradient *state;
    const struct gradient_pass *pass;
    struct range packs, vectors, blocks, subfilters;
    struct gradient_subfilter largest_subfilter;
    int64_t position_count; /* of the largest subfilter */
    float *result;
    vi group_lanes;
    float max_sum_of_squares; /* of one partition, in the Winograd pass */

    /* Scratch buffers. With a single chunk, each block's sums are written out immediately, so all
     * blocks share one buffer. */
    vf *x, *y, *partial_sums;
    int64_t partial_sums_pitch, partial_sums_step;
    const float **y_pixels, **x_pixels;
};

static int64_t get_length(struct range range)
{
    return range.end - range.begin;
}

static float *get_result(const struct bound_stage *stage)
{
    const struct outer_product_gradient *state = stage->plan->state;
    return (float *)((char *)stage->buffer[state->result.buffer] + state->result.offset);
}

static float *get_partition(const struct bound_stage *stage, int64_t partition)
{
    const struct outer_product_gradient *state = stage->plan->state;
    return (float *)((char *)stage->buffer[BUFFER_WORKSPACE] + state->partitions_offset) +
           partition * round_up(view_count_elements(&state->taps), LANES);
}

/* Returns the mask of the positions that `subfilter` uses. Positions are ordered as
 * [inner point][outer point]. */
static uint64_t get_position_mask(const struct gradient_pass *pass,
                                  const struct gradient_subfilter *subfilter)
{
    uint64_t mask = 0;
    for (int j = 0; j < subfilter->point_count[pass->inner_axis]; j++)
        mask |= ((UINT64_C(1) << subfilter->point_count[pass->outer_axis]) - 1)
                << j * pass->axis[pass->outer_axis].point_count;
    return mask;
}

static int64_t count_pack_groups(const struct outer_product_gradient *state, int64_t pack)
{
    return min64(state->group_count - pack * state->groups_per_pack, state->groups_per_pack);
}

static int64_t count_unit_filters(const struct unit *unit, int64_t pack)
{
    return min64(count_pack_groups(unit->state, pack) * unit->state->filter_count,
                 unit->vectors.end * LANES) -
           unit->vectors.begin * LANES;
}

static void write_block(struct unit *unit, const struct gradient_subfilter *subfilter, int64_t pack,
                        int64_t block, const vf *partial_sums)
{
    const struct outer_product_gradient *state = unit->state;
    const struct gradient_pass *pass = unit->pass;
    const struct axis *axis = state->taps.axis;
    const int64_t filter = unit->vectors.begin * LANES, channel = block * pass->block_channels;
    struct gradient_row row = {
        .partial_sums = partial_sums,
        .pitch = unit->partial_sums_pitch,
        .filter_count = count_unit_filters(unit, pack),
        .destination = unit->result + pack * state->groups_per_pack * axis[FILTER_G].stride +
                       channel * axis[FILTER_I].stride + filter,
        .inner_step =
            pass->axis[pass->inner_axis].tap_step * axis[FILTER_D + pass->inner_axis].stride,
        .outer_step =
            pass->axis[pass->outer_axis].tap_step * axis[FILTER_D + pass->outer_axis].stride};
    for (int i = 0; i < SPATIAL_RANK; i++)
        row.destination += subfilter->first[i] * axis[FILTER_D + i].stride;
    const float *inverse_x_scales = nullptr;
    if (pass == &state->winograd) {
        inverse_x_scales = gradient_guard_get_inverse_scales(unit->stage, SLOT_A) +
                           pack * state->groups_per_pack * state->channel_count;
        row.inverse_dy_scales = gradient_guard_get_inverse_scales(unit->stage, SLOT_B) +
                                pack * state->groups_per_pack * state->filter_count + filter;
        row.max_sum_of_squares = unit->max_sum_of_squares;
    }
    for (int64_t i = channel; i < min64(state->channel_count, channel + pass->block_channels);
         i++) {
        if (inverse_x_scales)
            row.inverse_x_scales =
                state->groups_per_pack > 1
                    ? vf_permute(vf_load(inverse_x_scales + i), unit->group_lanes & (LANES - 1))
                    : vf_splat(inverse_x_scales[i]);
        if (!gradient_write_taps(pass, subfilter, &row))
            gradient_guard_reject(unit->stage);
        row.partial_sums += get_length(unit->vectors);
        row.destination += axis[FILTER_I].stride;
    }
}

/* Returns the address of the start of tile `index` in operand `slot`, or of its end if `end` is
 * true. */
static uintptr_t get_tile_boundary(const struct unit *unit, enum slot slot, int64_t index, bool end)
{
    const struct problem *p = &unit->stage->plan->problem;
    const struct axis *axis = p->view[slot].axis;
    const struct gradient_tile tile = gradient_find_tile(unit->pass, index);
    int64_t offset = tile.image * axis[AXIS_N].stride + (end ? axis[AXIS_C].size : 0);
    for (int i = 0; i < SPATIAL_RANK; i++) {
        const struct gradient_axis *tiling = &unit->pass->axis[i];
        int64_t position = tile.first[i] + (end ? (tiling->outputs - 1) * tiling->spacing : 0);
        if (slot == SLOT_A)
            position =
                get_window_origin(p, i, position) + (end ? get_receptive_field(p, i, 1) - 1 : 0);
        offset += max64(min64(position, axis[AXIS_D + i].size - 1), 0) * axis[AXIS_D + i].stride;
    }
    return (uintptr_t)((const float *)unit->stage->buffer[slot] + offset);
}

/* Sets the prefetchers in `args` to read the next chunk's pixels sequentially, and for the first
 * chunk also its own x. The transforms read scattered cache lines, which gets a third of the memory
 * bandwidth. */
static void init_prefetchers(const struct unit *unit, struct range chunk, int64_t next_end,
                             bool first, struct outer_product_args *args)
{
    const int64_t steps = get_length(chunk) * get_length(unit->packs) * get_length(unit->blocks) *
                          unit->position_count *
                          ceil_div(gradient_count_rows(unit->state, unit->pass, 0),
                                   outer_product_get_max_rows(args->vector_count)) *
                          ceil_div(args->vector_count, OUTER_PRODUCT_MAX_VECTORS);
    for (int slot = SLOT_A; slot <= SLOT_B; slot++) {
        const bool includes_chunk = first && slot == SLOT_A;
        const uintptr_t begin = get_tile_boundary(
            unit, slot, includes_chunk ? chunk.begin : chunk.end - 1, !includes_chunk);
        args->prefetchers[slot] =
            make_prefetcher(begin, get_tile_boundary(unit, slot, next_end - 1, true), steps);
    }
}

/* Transforms dy unless it is read in place. Returns the address at which the first pack reads
 * it. */
static const float *prepare_dy(const struct unit *unit, struct range packs, struct range chunk,
                               struct outer_product_args *args)
{
    const struct outer_product_gradient *state = unit->state;
    const int64_t width = state->groups_per_pack * state->filter_count,
                  first = packs.begin * width + unit->vectors.begin * LANES,
                  filter_count =
                      (get_length(packs) - 1) * width + count_unit_filters(unit, packs.end - 1);
    args->y_tile = unit->pass->dy_step ? unit->pass->dy_step : LANES;
    args->y_vector = unit->pass->dy_step ? LANES : args->buffer_vectors * LANES;
    if (unit->pass->dy_step)
        return (const float *)unit->stage->buffer[SLOT_B] + chunk.begin * args->y_tile + first;
    for (int64_t done = 0; done < filter_count; done += GRADIENT_TRANSFORM_CHANNELS)
        gradient_transform_dy(
            unit->pass, &unit->largest_subfilter,
            (struct gradient_source){unit->y_pixels, args->tile_count, first + done,
                                     min64(filter_count - done, GRADIENT_TRANSFORM_CHANNELS)},
            unit->y + done / LANES * args->buffer_vectors);
    return (const float *)unit->y;
}

/* Transforms one channel block of one pack, or several complete packs, and accumulates the
 * products. */
static void accumulate_block(struct unit *unit, const struct gradient_subfilter *subfilter,
                             struct range packs, int64_t block, const float *y, bool is_last_chunk,
                             struct outer_product_args *args)
{
    const struct outer_product_gradient *state = unit->state;
    const struct gradient_pass *pass = unit->pass;
    const int64_t width = state->groups_per_pack * state->channel_count,
                  remaining = count_pack_groups(state, packs.end - 1) * state->channel_count -
                              block * pass->block_channels,
                  channel_count = min64(remaining, pass->block_channels);
    const struct gradient_source source = {args->pixels, args->tile_count,
                                           packs.begin * width + block * pass->block_channels,
                                           (get_length(packs) - 1) * width + channel_count};
    gradient_transform_x(pass, subfilter, source, unit->x);
    args->row_count = gradient_count_rows(state, pass, block);
    args->next_channel = source.channel + source.channel_count;
    args->next_channel_count = min64(remaining - channel_count, pass->block_channels);
    for (int64_t i = 0; i < get_length(packs); i++, args->partial_sums += unit->partial_sums_step) {
        args->x = unit->x + i * (width / LANES) * args->buffer_vectors;
        args->y = y + i * args->vector_count * args->y_vector;
        outer_product_accumulate(args);
        if (is_last_chunk)
            write_block(unit, subfilter, packs.begin + i, block, args->partial_sums);
    }
}

static void accumulate_chunk(struct unit *unit, struct range chunk, struct range partition)
{
    const struct gradient_pass *pass = unit->pass;
    const int64_t count = get_length(chunk), pitch = gradient_get_pitch(count);
    if (!pass->dy_step)
        gradient_list_pixels(unit->stage, pass, nullptr, chunk.begin, count, unit->y_pixels);
    struct outer_product_args args = {
        .partial_sums = unit->partial_sums,
        .tile_count = count,
        .pitch = pitch,
        .buffer_vectors = pass->position_count * pitch,
        .vector_count = get_length(unit->vectors),
        .partial_sums_pitch = unit->partial_sums_pitch,
        .is_first_chunk = chunk.begin == partition.begin,
        .group_lanes = unit->state->groups_per_pack > 1 ? &unit->group_lanes : nullptr,
        .pixel_count = count * pass->position_count};
    init_prefetchers(unit, chunk, min64(chunk.end + count, partition.end), args.is_first_chunk,
                     &args);
    for (int64_t pack = unit->packs.begin; pack < unit->packs.end;
         pack += pass->packs_per_transform) {
        const struct range packs = {pack, min64(pack + pass->packs_per_transform, unit->packs.end)};
        const float *y = prepare_dy(unit, packs, chunk, &args), **pixels = unit->x_pixels;
        for (int64_t n = unit->subfilters.begin; n < unit->subfilters.end; n++) {
            const struct gradient_subfilter subfilter =
                gradient_get_subfilter(&unit->stage->plan->problem, pass, n);
            if (pack == unit->packs.begin)
                gradient_list_pixels(unit->stage, pass, &subfilter, chunk.begin, count, pixels);
            args.pixels = pixels;
            args.position_mask = get_position_mask(pass, &subfilter);
            const int64_t first_block = n * pass->block_count,
                          end = min64(unit->blocks.end - first_block, pass->block_count);
            for (int64_t block = max64(unit->blocks.begin - first_block, 0); block < end; block++)
                accumulate_block(unit, &subfilter, packs, block, y, chunk.end == partition.end,
                                 &args);
            /* Later packs reuse the pixel lists. */
            pixels += get_length(unit->packs) > 1 ? args.pixel_count : 0;
        }
    }
}

static void accumulate_unit(struct unit *unit, int64_t index, vf *scratch)
{
    const struct outer_product_gradient *state = unit->state;
    const struct gradient_pass *pass = unit->pass;
    unit->blocks = decode_next_range(&index, pass->block_range_count,
                                     pass->subfilter_count * pass->block_count);
    unit->vectors = decode_next_range(&index, pass->vector_range_count, state->filter_vectors);
    unit->packs = decode_next_range(&index, pass->pack_range_count, state->pack_count);
    unit->result =
        pass->partition_count > 1 ? get_partition(unit->stage, index) : get_result(unit->stage);
    unit->subfilters = (struct range){unit->blocks.begin / pass->block_count,
                                      ceil_div(unit->blocks.end, pass->block_count)};
    const struct range tiles = decode_next_range(&index, pass->partition_count, pass->tile_count);
    const int64_t chunk_count = ceil_div(get_length(tiles), pass->chunk_tiles),
                  buffer_vectors = pass->position_count * gradient_get_pitch(pass->chunk_tiles);

    unit->partial_sums_pitch =
        gradient_get_pitch(gradient_count_rows(state, pass, 0) * get_length(unit->vectors));
    unit->partial_sums_step = chunk_count > 1 ? pass->position_count * unit->partial_sums_pitch : 0;
    unit->x = scratch;
    unit->y = unit->x + pass->packs_per_transform * pass->block_channels / LANES * buffer_vectors;
    unit->partial_sums =
        unit->y + pass->packs_per_transform * get_length(unit->vectors) * buffer_vectors;
    unit->y_pixels =
        (const float **)(unit->partial_sums + pass->position_count * unit->partial_sums_pitch +
                         (get_length(unit->packs) * get_length(unit->blocks) - 1) *
                             unit->partial_sums_step);
    unit->x_pixels = unit->y_pixels + buffer_vectors + GRADIENT_LIST_PADDING;
    for (int64_t i = 0; i < chunk_count; i++)
        accumulate_chunk(
            unit,
            (struct range){tiles.begin + get_task_begin(i, chunk_count, get_length(tiles)),
                           tiles.begin + get_task_begin(i + 1, chunk_count, get_length(tiles))},
            tiles);
}

void gradient_accumulate_units(const struct bound_stage *stage, const struct gradient_pass *pass,
                               int64_t task, void *scratch)
{
    const struct outer_product_gradient *state = stage->plan->state;
    struct unit unit = {.stage = stage, .state = state, .pass = pass};
    if (pass == &state->winograd) {
        /* The errors of the partitions are independent, so their sums of squares add up. */
        unit.max_sum_of_squares =
            gradient_guard_get_max_sum_of_squares(stage) / (float)pass->partition_count;
        if (unit.max_sum_of_squares == 0)
            return;
    }
    unit.largest_subfilter = gradient_get_subfilter(&stage->plan->problem, pass, 0);
    unit.position_count = __builtin_popcountll(get_position_mask(pass, &unit.largest_subfilter));
    for (int lane = 0; lane < LANES; lane++)
        unit.group_lanes[lane] = (int32_t)(lane / state->filter_count * state->channel_count);
    const int64_t unit_count = gradient_count_units(pass);
    for (int64_t index = get_task_begin(task, stage->task_count, unit_count);
         index < get_task_begin(task + 1, stage->task_count, unit_count); index++)
        accumulate_unit(&unit, index, scratch);
}

void gradient_reduce_partitions(const struct bound_stage *stage, const struct gradient_pass *pass,
                                int64_t task)
{
    const struct outer_product_gradient *state = stage->plan->state;
    const int64_t elements = view_count_elements(&state->taps), vectors = ceil_div(elements, LANES),
                  end = get_task_begin(task + 1, stage->task_count, vectors);
    const vf *partitions = (const vf *)get_partition(stage, 0);
    float *result = get_result(stage);
    for (int64_t v = get_task_begin(task, stage->task_count, vectors); v < end; v++)
        vf_store_up_to(result + v * LANES,
                       vf_sum_compensated(partitions + v, vectors, pass->partition_count),
                       elements - v * LANES);
}
