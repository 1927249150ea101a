#include "engine/cpu/gemm/pack_b.h"

#include "engine/cpu/simd/load_store.h"

struct pack_state {
    const struct panel_source *source;
    enum dtype dtype; /* the type to load: bfloat16 that stays bfloat16 is loaded as int16 */
    const char *matrix;
    int64_t first_column, column_count, k_pack_size, row_vectors;
};

static int64_t count_taps(const struct panel_source *source)
{
    return source->tap[0].size * source->tap[1].size * source->tap[2].size;
}

static int64_t get_tap_offset(const struct panel_source *source, int64_t tap)
{
    int64_t offset = 0;
    for (int i = TAP_AXES - 1; i >= 0; tap /= source->tap[i--].size)
        offset += tap % source->tap[i].size * source->tap[i].stride;
    return offset;
}

/* Returns whether each column is contiguous with the taps innermost, as in PyTorch's filters. */
static bool are_taps_innermost(const struct panel_source *source)
{
    int64_t stride = 1;
    for (int i = TAP_AXES - 1; i >= 0; stride *= source->tap[i--].size)
        if (!axis_has_stride(&source->tap[i], stride))
            return false;
    return stride > 1 && axis_has_stride(&source->inner_k, stride) && !source->column.blocked;
}

/* Stores element `index` of a tap in its K-pack. The first element of a K-pack must be stored
 * first. */
KERNEL void store_element(const struct pack_state *packing, vf *tap_rows, int64_t index, vf value)
{
    if (packing->k_pack_size == 1) {
        tap_rows[index * packing->row_vectors] = value;
        return;
    }
    int bits = packing->k_pack_size == 2 ? 16 : 8,
        position = (int)(index & (packing->k_pack_size - 1));
    vf *k_pack = &tap_rows[(index >> (bits == 16 ? 1 : 2)) * packing->row_vectors];
    vu part = ((vu)value & (UINT32_MAX >> (32 - bits))) << (position * bits);
    *k_pack = (vf)(position ? (vu)*k_pack | part : part);
}

static vf load_blocked_columns(const struct pack_state *packing, int64_t offset, int64_t column)
{
    vf staged = {};
    int64_t size = dtype_get_size(packing->dtype);
    for (int64_t i = 0; i < min64(packing->column_count - column, LANES); i++) {
        int64_t index =
            offset + axis_get_offset(&packing->source->column, packing->first_column + column + i);
        memcpy((char *)&staged + i * size, packing->matrix + index * size, (size_t)size);
    }
    return lanes_load_full(packing->dtype, &staged);
}

/* Packs the complete K-packs of contiguous rows of a narrow type. Returns the number of source rows
 * packed. */
KERNEL int64_t pack_narrow_rows(const struct pack_state *packing, int64_t offset, int64_t row_count,
                                enum dtype dtype, int k_pack_size, vf *destination)
{
    const int bits = 32 / k_pack_size;
    const int64_t stride = packing->source->inner_k.stride, column_count = packing->column_count;
    const char *matrix = packing->matrix;
    int64_t row = 0;
    for (offset += packing->first_column; row + k_pack_size <= row_count;
         row += k_pack_size, offset += k_pack_size * stride) {
        for (int64_t column = 0; column < column_count; column += LANES) {
            vu k_pack = {};
            UNROLLED_FOR (int i = 0; i < k_pack_size; i++)
                k_pack |= ((vu)lanes_load(dtype, matrix, offset + i * stride + column, 1,
                                          column_count - column) &
                           (UINT32_MAX >> (32 - bits)))
                          << (i * bits);
            *destination++ = (vf)k_pack;
        }
    }
    return row;
}

static void pack_rows(struct pack_state packing, int64_t offset, int64_t begin, int64_t end,
                      vf *destination)
{
    const struct axis column_axis = packing.source->column, k_axis = packing.source->inner_k;
    bool is_plain_copy = packing.dtype == DTYPE_F32 && axis_has_stride(&column_axis, 1) &&
                         packing.column_count == PANEL_COLUMNS;
    int64_t i = begin, first = offset + begin * k_axis.stride;
    if (packing.k_pack_size > 1 && axis_has_stride(&column_axis, 1) && !k_axis.blocked)
        i += packing.dtype == DTYPE_I16
                 ? pack_narrow_rows(&packing, first, end - begin, DTYPE_I16, 2, destination)
             : packing.k_pack_size == 2
                 ? pack_narrow_rows(&packing, first, end - begin, DTYPE_I8, 2, destination)
                 : pack_narrow_rows(&packing, first, end - begin, DTYPE_I8, 4, destination);
    for (; i < end; i++) {
        int64_t row = offset + axis_get_offset(&k_axis, i);
        if (is_plain_copy) {
            memcpy(destination + (i - begin) * TILE_VECTORS,
                   (const float *)packing.matrix + row + packing.first_column,
                   sizeof(vf) * TILE_VECTORS);
            continue;
        }
        for (int64_t column = 0; column < packing.column_count; column += LANES)
            store_element(
                &packing, destination + column / LANES, i - begin,
                column_axis.blocked
                    ? load_blocked_columns(&packing, row, column)
                    : lanes_load(packing.dtype, packing.matrix,
                                 row + (packing.first_column + column) * column_axis.stride,
                                 column_axis.stride, packing.column_count - column));
    }
}

/* Packs columns of `length` contiguous elements, in which `tap_count` taps are interleaved. */
static void pack_contiguous_columns(struct pack_state packing, int64_t offset, int64_t length,
                                    int64_t tap_count, vf *destination)
{
    int64_t stride = packing.source->column.stride;
    int64_t tap_vectors = ceil_div(length / tap_count, packing.k_pack_size) * packing.row_vectors;
    /* Long enough for reads to stream, and short enough for rows to be filled within L1. */
    const int64_t chunk_length = 16 * (int64_t)LANES;
    for (int64_t first = 0; first < length; first += chunk_length) {
        for (int64_t column = 0; column < packing.column_count; column += LANES) {
            int64_t line = offset + (packing.first_column + column) * stride,
                    tap = first % tap_count, index = first / tap_count;
            for (int64_t i = first; i < min64(first + chunk_length, length); i += LANES) {
                vf transposed[LANES];
                int count = (int)min64(length - i, LANES);
                lanes_load_transposed(
                    packing.dtype, packing.matrix + (line + i) * dtype_get_size(packing.dtype),
                    stride, (int)min64(packing.column_count - column, LANES), count, transposed);
                for (int j = 0; j < count; j++) {
                    store_element(&packing, destination + tap * tap_vectors + column / LANES, index,
                                  transposed[j]);
                    if (++tap == tap_count) {
                        tap = 0;
                        index++;
                    }
                }
            }
        }
    }
}

static bool are_columns_contiguous(const struct panel_source *source)
{
    return source->inner_k.size > 1 && axis_has_stride(&source->inner_k, 1) &&
           !source->column.blocked && source->column.stride != 1;
}

void pack_panel(const struct panel_source *source, enum k_pack_format format, const void *matrix,
                int64_t first_column, int64_t column_count, int64_t begin, int64_t end, void *panel)
{
    if (source->im2col_problem) {
        im2col_pack_panel(source->im2col_problem, matrix, first_column, column_count, begin, end,
                          panel);
        return;
    }
    struct pack_state packing = {source,
                                 format == K_PACK_BF16_PAIR ? DTYPE_I16 : source->dtype,
                                 matrix,
                                 first_column,
                                 column_count,
                                 get_k_pack_size(format),
                                 ceil_div(column_count, LANES)};
    int64_t tap_depth = ceil_div(source->inner_k.size, packing.k_pack_size),
            tap_count = count_taps(source);
    if (!begin && end == tap_count * tap_depth && are_taps_innermost(source)) {
        pack_contiguous_columns(packing, 0, tap_count * source->inner_k.size, tap_count, panel);
        return;
    }
    for (int64_t k = begin, depth; k < end; k += depth) {
        depth = min64(tap_depth - k % tap_depth, end - k);
        int64_t first = k % tap_depth * packing.k_pack_size,
                last = min64(first + depth * packing.k_pack_size, source->inner_k.size);
        int64_t offset = get_tap_offset(source, k / tap_depth);
        vf *destination = (vf *)panel + (k - begin) * packing.row_vectors;
        if (are_columns_contiguous(source))
            pack_contiguous_columns(packing, offset + first, last - first, 1, destination);
        else
            pack_rows(packing, offset, first, last, destination);
    }
}

double estimate_pack_ns(const struct panel_source *source)
{
    if (source->im2col_problem)
        return estimate_im2col_ns(source->im2col_problem);
    return axis_has_stride(&source->column, 1)                            ? 0.12
           : are_columns_contiguous(source) || are_taps_innermost(source) ? 0.2
                                                                          : 0.7;
}
