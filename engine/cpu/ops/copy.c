/* The `copy` solver: copies between any two views, converting the type and applying the
 * epilogue. */
#include <stdlib.h>

#include "engine/cpu/device.h"
#include "engine/cpu/ops/epilogue.h"
#include "engine/cpu/simd/load_store.h"
#include "engine/cpu/simd/prefetch.h"

/* Each blocked axis becomes two loops, and up to two loops of size 1 are added as padding. */
constexpr int MAX_LOOPS = MAX_RANK + 5;
constexpr int TILE_ELEMENTS = 4096;
constexpr int MAX_TRANSPOSE_LENGTH = 128;
constexpr int MAX_PERMUTED_CHANNELS = 4;

struct loop {
    int64_t size, stride[SLOT_COUNT];
};

/* loops[0] runs along the output's rows. If `transposes`, loops[1] runs along the input's rows. */
struct copy {
    struct loop loops[MAX_LOOPS];
    int loop_count;
    enum dtype dtype[SLOT_COUNT];
    bool transposes, has_no_epilogue, has_few_channels;
    int64_t tile_size[2]; /* along the first two loops */
    int64_t tile_count;
    /* 1 if tiles are ordered along loops[1] first. A transposition is partitioned by pixels, like
     * the adjacent convolution, so that each thread finds its data in its own cache. */
    int rows_first;
};

static void add_loop(struct copy *copy, struct loop loop)
{
    if (loop.size == 1)
        return;
    int index = copy->loop_count++;
    for (;
         index > 0 && llabs(copy->loops[index - 1].stride[SLOT_OUT]) > llabs(loop.stride[SLOT_OUT]);
         index--)
        copy->loops[index] = copy->loops[index - 1];
    copy->loops[index] = loop;
}

static void list_loops(struct copy *copy, const struct problem *p)
{
    for (int i = 0; i < p->view[SLOT_OUT].rank; i++) {
        int64_t block = 1;
        for (int slot = 0; slot < SLOT_COUNT; slot++)
            if (copy->dtype[slot] && p->view[slot].axis[i].blocked)
                block = AXIS_BLOCK_SIZE;
        struct loop inner = {.size = block},
                    outer = {.size = p->view[SLOT_OUT].axis[i].size / block};
        for (int slot = 0; slot < SLOT_COUNT; slot++) {
            inner.stride[slot] = copy->dtype[slot] ? axis_get_offset(&p->view[slot].axis[i], 1) : 0;
            outer.stride[slot] =
                copy->dtype[slot] ? axis_get_offset(&p->view[slot].axis[i], block) : 0;
        }
        add_loop(copy, inner);
        add_loop(copy, outer);
    }
}

static void merge_loops(struct copy *copy)
{
    int merged_count = 0;
    for (int i = 0; i < copy->loop_count; i++) {
        bool is_mergeable = merged_count > 0;
        for (int slot = 0; slot < SLOT_COUNT && is_mergeable; slot++)
            is_mergeable =
                copy->loops[i].stride[slot] ==
                copy->loops[merged_count - 1].stride[slot] * copy->loops[merged_count - 1].size;
        if (is_mergeable)
            copy->loops[merged_count - 1].size *= copy->loops[i].size;
        else
            copy->loops[merged_count++] = copy->loops[i];
    }
    for (; merged_count < 2; merged_count++)
        copy->loops[merged_count] = (struct loop){.size = 1};
    copy->loop_count = merged_count;
}

static void find_transposition(struct copy *copy)
{
    for (int i = 1; i < copy->loop_count && copy->loops[0].stride[SLOT_A] != 1 && !copy->transposes;
         i++) {
        struct loop loop = copy->loops[i];
        if (loop.stride[SLOT_A] == 1) {
            copy->loops[i] = copy->loops[1];
            copy->loops[1] = loop;
            copy->transposes = true;
        }
    }
}

/* A rectangle in the first two loops. */
struct work_tile {
    char *data[SLOT_COUNT];
    int64_t length, row_count;
};

static struct strided_row get_row(const struct copy *copy, const struct work_tile *tile,
                                  enum slot slot, int64_t row)
{
    int64_t offset = row * copy->loops[1].stride[slot] * dtype_get_size(copy->dtype[slot]);
    return (struct strided_row){tile->data[slot] ? tile->data[slot] + offset : nullptr,
                                copy->dtype[slot], copy->loops[0].stride[slot]};
}

static void write_row(const struct bound_stage *stage, const struct work_tile *tile, int64_t row,
                      struct strided_row source)
{
    const struct copy *copy = stage->plan->state;
    struct strided_row out = get_row(copy, tile, SLOT_OUT, row);
    if (copy->has_no_epilogue && source.dtype == out.dtype && source.stride == 1 && out.stride == 1)
        memcpy(out.data, source.data, (size_t)(tile->length * dtype_get_size(out.dtype)));
    else
        epilogue_apply_row(&(struct epilogue_operands){
            &stage->plan->problem.activation, tile->length, source,
            get_row(copy, tile, SLOT_BIAS, row), get_row(copy, tile, SLOT_RESIDUAL, row), out});
}

/* Transposes `tile` and stores it directly from registers, which requires that there is no
 * epilogue. */
KERNEL void transpose_in_registers(const struct copy *copy, const struct work_tile *tile,
                                   enum dtype source_dtype, enum dtype destination_dtype,
                                   bool unrolled)
{
    int64_t source_stride = copy->loops[0].stride[SLOT_A],
            destination_stride = copy->loops[1].stride[SLOT_OUT];
    int64_t length = tile->length, row_count = tile->row_count;
    const char *source = tile->data[SLOT_A];
    char *destination = tile->data[SLOT_OUT];
    for (int64_t row = 0; row < row_count; row += LANES) {
        for (int64_t i = 0; i < length; i += LANES) {
            vf block[LANES];
            if (!unrolled) {
                lanes_load_transposed(
                    source_dtype, source + (i * source_stride + row) * dtype_get_size(source_dtype),
                    source_stride, (int)min64(length - i, LANES),
                    (int)min64(row_count - row, LANES), block);
            } else {
                UNROLLED_FOR (int j = 0; j < LANES; j++)
                    block[j] = i + j < length
                                   ? lanes_load(source_dtype, source, (i + j) * source_stride + row,
                                                1, row_count - row)
                                   : vf_splat(0);
                vf_transpose(block);
            }
            if (!unrolled) {
                for (int j = 0; j < min64(row_count - row, LANES); j++)
                    lanes_store(destination_dtype, destination, (row + j) * destination_stride + i,
                                1, length - i, block[j]);
            } else {
                UNROLLED_FOR (int j = 0; j < LANES; j++)
                    if (row + j < row_count)
                        lanes_store(destination_dtype, destination,
                                    (row + j) * destination_stride + i, 1, length - i, block[j]);
            }
        }
    }
}

/* Transposes a tile with few channels, as between planar and interleaved RGB. LANES pixels fill the
 * same number of vectors on both sides, so each output vector is a permutation of the input
 * vectors. */
static void transpose_few_channels(const struct copy *copy, const struct work_tile *tile)
{
    bool interleaves = copy->loops[0].size <= MAX_PERMUTED_CHANNELS;
    int64_t channel_count = interleaves ? tile->length : tile->row_count,
            pixel_count = interleaves ? tile->row_count : tile->length;
    int64_t plane = interleaves ? copy->loops[0].stride[SLOT_A] : copy->loops[1].stride[SLOT_OUT];
    vi indices[MAX_PERMUTED_CHANNELS];
    for (int i = 0; i < channel_count * LANES; i++)
        indices[i / LANES][i % LANES] =
            (int32_t)(interleaves ? i % channel_count * LANES + i / channel_count
                                  : i % LANES * channel_count + i / LANES);
    for (int64_t pixel = 0; pixel < pixel_count; pixel += LANES) {
        int64_t remaining = pixel_count - pixel;
        vf in[MAX_PERMUTED_CHANNELS] = {};
        UNROLLED_FOR (int64_t c = 0; c < MAX_PERMUTED_CHANNELS; c++) {
            int64_t count = interleaves ? remaining : remaining * channel_count - c * LANES;
            if (c < channel_count && count > 0)
                in[c] = lanes_load(
                    copy->dtype[SLOT_A], tile->data[SLOT_A],
                    interleaves ? c * plane + pixel : pixel * channel_count + c * LANES, 1, count);
        }
        for (int64_t c = 0; c < channel_count; c++) {
            int64_t count = interleaves ? remaining * channel_count - c * LANES : remaining;
            vi lanes = indices[c] & (2 * LANES - 1);
            vf out = vf_select(indices[c] < 2 * LANES, vf_permute_two(in[0], in[1], lanes),
                               vf_permute_two(in[2], in[3], lanes));
            if (count > 0)
                lanes_store(copy->dtype[SLOT_OUT], tile->data[SLOT_OUT],
                            interleaves ? pixel * channel_count + c * LANES : c * plane + pixel, 1,
                            count, out);
        }
    }
}

static void transpose_with_epilogue(const struct bound_stage *stage, const struct work_tile *tile)
{
    const struct copy *copy = stage->plan->state;
    enum dtype dtype = copy->dtype[SLOT_A],
               wide_dtype = dtype_is_integer(dtype) ? DTYPE_I32 : DTYPE_F32;
    int64_t stride = copy->loops[0].stride[SLOT_A];
    for (int64_t row = 0; row < tile->row_count; row += LANES) {
        int row_count = (int)min64(tile->row_count - row, LANES);
        vf transposed[LANES][MAX_TRANSPOSE_LENGTH / LANES], columns[LANES];
        for (int64_t i = 0; i < tile->length; i += LANES) {
            lanes_load_transposed(dtype,
                                  tile->data[SLOT_A] + (i * stride + row) * dtype_get_size(dtype),
                                  stride, (int)min64(tile->length - i, LANES), row_count, columns);
            for (int j = 0; j < row_count; j++)
                transposed[j][i / LANES] = columns[j];
        }
        for (int j = 0; j < row_count; j++)
            write_row(stage, tile, row + j, (struct strided_row){transposed[j], wide_dtype, 1});
    }
}

static struct work_tile get_work_tile(const struct bound_stage *stage, int64_t index)
{
    const struct copy *copy = stage->plan->state;
    int64_t offset[SLOT_COUNT] = {}, sizes[2] = {};
    for (int n = 0; n < copy->loop_count; n++) {
        int i = n < 2 ? n ^ copy->rows_first : n;
        const struct loop *loop = &copy->loops[i];
        int64_t step = i < 2 ? copy->tile_size[i] : 1, step_count = ceil_div(loop->size, step);
        int64_t first = index % step_count * step;
        index /= step_count;
        if (i < 2)
            sizes[i] = min64(step, loop->size - first);
        for (int slot = 0; slot < SLOT_COUNT; slot++)
            offset[slot] += first * loop->stride[slot];
    }
    struct work_tile tile = {.length = sizes[0], .row_count = sizes[1]};
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        if (copy->dtype[slot])
            tile.data[slot] =
                (char *)stage->buffer[slot] + offset[slot] * dtype_get_size(copy->dtype[slot]);
    return tile;
}

static void copy_tiles(const struct bound_stage *stage, int64_t task, void *)
{
    const struct copy *copy = stage->plan->state;
    enum dtype source_dtype = copy->dtype[SLOT_A], destination_dtype = copy->dtype[SLOT_OUT];
    bool is_direct_transposition =
        copy->transposes && copy->has_no_epilogue && copy->loops[0].stride[SLOT_OUT] == 1;
    int64_t end = get_task_begin(task + 1, stage->task_count, copy->tile_count);
    for (int64_t index = get_task_begin(task, stage->task_count, copy->tile_count); index < end;
         index++) {
        struct work_tile tile = get_work_tile(stage, index);
        if (copy->has_few_channels)
            transpose_few_channels(copy, &tile);
        else if (is_direct_transposition && dtype_get_size(source_dtype) == 4 &&
                 dtype_get_size(destination_dtype) == 4)
            transpose_in_registers(copy, &tile, DTYPE_F32, DTYPE_F32, true);
        else if (is_direct_transposition && source_dtype == DTYPE_I16 &&
                 destination_dtype == DTYPE_I16)
            transpose_in_registers(copy, &tile, DTYPE_I16, DTYPE_I16, true);
        else if (is_direct_transposition && source_dtype == DTYPE_I8 &&
                 destination_dtype == DTYPE_I8)
            transpose_in_registers(copy, &tile, DTYPE_I8, DTYPE_I8, true);
        else if (is_direct_transposition)
            transpose_in_registers(copy, &tile, source_dtype, destination_dtype, false);
        else if (copy->transposes)
            transpose_with_epilogue(stage, &tile);
        else
            for (int64_t row = 0; row < tile.row_count; row++)
                write_row(stage, &tile, row, get_row(copy, &tile, SLOT_A, row));
    }
}

static const char *check_support(const struct device *, const struct problem *p)
{
    return p->op == OP_COPY || !problem_get_reduction_size(p)
               ? nullptr
               : "the operation is not a copy, and its reduction size is not 0";
}

static double estimate_work_ns(const struct copy *copy, const struct problem *p)
{
    double elements = (double)view_count_elements(&p->view[SLOT_OUT]),
           length = (double)copy->loops[0].size;
    double bytes = 0;
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        bytes += copy->dtype[slot] && slot != SLOT_BIAS
                     ? elements * (double)dtype_get_size(copy->dtype[slot])
                     : 0;
    double strided_operand_count = (copy->loops[0].stride[SLOT_A] > 1 && !copy->transposes) +
                                   (copy->loops[0].stride[SLOT_OUT] != 1);
    double row_ns = copy->has_few_channels                      ? 0.2
                    : copy->transposes && copy->has_no_epilogue ? 2
                                                                : 8;
    /* Large copies miss the cache, so a batch is faster to convert one item at a time. */
    return cpu_estimate_stream_ns(bytes) * (bytes > 16e6       ? 1.5
                                            : copy->transposes ? 0.9
                                                               : 0.6) +
           elements * (strided_operand_count * 0.7 + row_ns / length);
}

static bool build(struct search *, struct plan *plan)
{
    const struct problem *p = &plan->problem;
    struct copy *copy = plan->state;
    if (!view_count_elements(&p->view[SLOT_OUT]))
        return true;
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        copy->dtype[slot] = p->op == OP_COPY || slot > SLOT_B ? p->view[slot].dtype : DTYPE_NONE;
    copy->has_no_epilogue = p->op == OP_COPY && !problem_has_operand(p, SLOT_BIAS) &&
                            !problem_has_operand(p, SLOT_RESIDUAL) && !p->activation.kind;
    /* Copy half-precision types as integers, which preserves every bit of a NaN. */
    if (copy->has_no_epilogue && copy->dtype[SLOT_A] == copy->dtype[SLOT_OUT] &&
        dtype_get_size(copy->dtype[SLOT_A]) == 2)
        copy->dtype[SLOT_A] = copy->dtype[SLOT_OUT] = DTYPE_I16;
    list_loops(copy, p);
    merge_loops(copy);
    find_transposition(copy);

    const struct loop *loops = copy->loops;
    copy->has_few_channels =
        copy->transposes && copy->has_no_epilogue && loops[0].stride[SLOT_OUT] == 1 &&
        (loops[0].size <= MAX_PERMUTED_CHANNELS
             ? loops[1].stride[SLOT_OUT] == loops[0].size
             : loops[1].size <= MAX_PERMUTED_CHANNELS && loops[0].stride[SLOT_A] == loops[1].size);
    copy->tile_size[0] =
        min64(copy->loops[0].size,
              copy->transposes && !copy->has_few_channels ? MAX_TRANSPOSE_LENGTH : TILE_ELEMENTS);
    copy->tile_size[1] = round_up(TILE_ELEMENTS / copy->tile_size[0], copy->transposes ? LANES : 1);
    copy->rows_first = copy->transposes && copy->loops[0].size > copy->loops[1].size;
    copy->tile_count = 1;
    for (int i = 0; i < copy->loop_count; i++)
        copy->tile_count *= ceil_div(copy->loops[i].size, i < 2 ? copy->tile_size[i] : 1);
    double work = estimate_work_ns(copy, p) + cpu_estimate_epilogue_ns(plan);
    /* In the worst case, each element of a strided row is in a different cache line. */
    const bool is_strided =
        (llabs(loops[0].stride[SLOT_A]) > 1 && !copy->transposes) || loops[0].stride[SLOT_OUT] != 1;
    double max_work = cpu_estimate_cold_stream_ns((double)view_count_elements(&p->view[SLOT_OUT]) *
                                                  (is_strided ? CACHE_LINE_BYTES : 4));
    cpu_add_stage(plan, PHASE_RUN, copy_tiles,
                  cpu_count_tasks_for_worst_case(plan->device, work, max_work, copy->tile_count),
                  work);
    return true;
}

const struct solver ISA_NAME(solver_copy) = {.name = "copy",
                                             .check_support = check_support,
                                             .build = build,
                                             .state_size = sizeof(struct copy),
                                             .supports_empty_operands = true};
