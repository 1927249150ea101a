#include "engine/cpu/depthwise/row_staging.h"

#include "engine/cpu/simd/load_store.h"

typedef int8_t byte_vector __attribute__((vector_size(sizeof(vf))));
typedef uint16_t uint16_vector __attribute__((vector_size(sizeof(vf))));

KERNEL vf load_full_vector(const char *source, enum dtype stored_dtype)
{
    return lanes_load_full(dtype_is_integer(stored_dtype) ? DTYPE_I32 : stored_dtype, source);
}

/* Loads `count` elements from element `offset`. Lanes from `count` on are zero; `count` may be
 * negative. */
KERNEL vf load_vector(const void *base, int64_t offset, int64_t count, int64_t end,
                      enum dtype stored_dtype, enum dtype staged_dtype)
{
    const int64_t lane_count = (int64_t)sizeof(vf) / dtype_get_size(staged_dtype),
                  size = dtype_get_size(stored_dtype);
    if (count <= 0)
        return (vf){0};
    if (stored_dtype == DTYPE_F32)
        return lanes_load(stored_dtype, base, offset, 1, count);
    const char *source = (const char *)base + offset * size;
    if (count >= lane_count)
        return load_full_vector(source, stored_dtype);
    if ((offset + lane_count) * size <= end) {
        /* Not every instruction set can mask the bytes of a load. */
        const byte_vector byte_indices = (byte_vector)(vi_lane_indices() * 0x04040404 + 0x03020100);
        return (vf)((byte_vector)load_full_vector(source, stored_dtype) &
                    (byte_indices < (int8_t)(count * dtype_get_size(staged_dtype))));
    }
    char tail[sizeof(vf)] = {};
    memcpy(tail, source, (size_t)(count * size));
    return load_full_vector(tail, stored_dtype);
}

KERNEL void load_run(char *destination, const void *base, int64_t offset, int64_t count,
                     int64_t end, enum dtype stored_dtype, enum dtype staged_dtype)
{
    const int64_t lane_count = (int64_t)sizeof(vf) / dtype_get_size(staged_dtype);
    for (; count >= lane_count;
         count -= lane_count, offset += lane_count, destination += sizeof(vf)) {
        const vf value = load_vector(base, offset, lane_count, end, stored_dtype, staged_dtype);
        memcpy(destination, &value, sizeof value);
    }
    if (count > 0) {
        const vf value = load_vector(base, offset, count, end, stored_dtype, staged_dtype);
        memcpy(destination, &value, sizeof value);
    }
}

KERNEL vf pack_low_bytes(uint16_vector a, uint16_vector b)
{
    typedef uint16_t double_uint16_vector __attribute__((vector_size(2 * sizeof(vf))));
    const union {
        uint16_vector half[2];
        double_uint16_vector both;
    } joined = {{a, b}};
    return (vf) __builtin_convertvector(joined.both, byte_vector);
}

KERNEL void load_two_phases(char *destination, const void *base, int64_t offset,
                            struct flat_rows rows, enum dtype stored_dtype, enum dtype staged_dtype)
{
    const int64_t lane_count = (int64_t)sizeof(vf) / dtype_get_size(staged_dtype);
    const int32_t word_count = (int32_t)(rows.pixel_size * dtype_get_size(staged_dtype) / 4);
    const vi even = vi_lane_indices() + (vi_lane_indices() & -word_count), odd = even + word_count;
    for (int64_t r = 0; r < rows.row_count;
         r++, offset += rows.row_step, destination += 2 * rows.pitch) {
        vf *evens = (vf *)destination, *odds = (vf *)(destination + rows.pitch);
        for (int64_t i = 0, remaining = rows.pixel_count * rows.pixel_size; remaining > 0;
             i += 2 * lane_count, remaining -= 2 * lane_count) {
            const vf a =
                load_vector(base, offset + i, remaining, rows.end, stored_dtype, staged_dtype);
            const vf b = load_vector(base, offset + i + lane_count, remaining - lane_count,
                                     rows.end, stored_dtype, staged_dtype);
            const bool has_byte_pixels = staged_dtype == DTYPE_I8 && rows.pixel_size == 1;
            *evens++ = has_byte_pixels ? pack_low_bytes((uint16_vector)a, (uint16_vector)b)
                                       : vf_permute_two(a, b, even);
            *odds++ = has_byte_pixels ? pack_low_bytes((uint16_vector)a >> 8, (uint16_vector)b >> 8)
                                      : vf_permute_two(a, b, odd);
        }
    }
}

KERNEL void load_rows(char *destination, const void *base, int64_t offset, struct flat_rows rows,
                      enum dtype stored_dtype, enum dtype staged_dtype)
{
    const int64_t pixel_bytes = rows.pixel_size * dtype_get_size(staged_dtype);
    if (rows.phase_count == 1) {
        for (int64_t r = 0; r < rows.row_count;
             r++, offset += rows.row_step, destination += rows.pitch)
            load_run(destination, base, offset, rows.pixel_count * rows.pixel_size, rows.end,
                     stored_dtype, staged_dtype);
    } else if (flat_rows_can_shuffle(rows.phase_count, pixel_bytes)) {
        load_two_phases(destination, base, offset, rows, stored_dtype, staged_dtype);
    } else {
        for (int64_t r = 0; r < rows.row_count; r++, offset += rows.row_step) {
            for (int64_t phase = 0; phase < rows.phase_count; phase++, destination += rows.pitch) {
                char *staged_pixel = destination;
                for (int64_t i = phase; i < rows.pixel_count;
                     i += rows.phase_count, staged_pixel += pixel_bytes)
                    load_run(staged_pixel, base, offset + i * rows.pixel_size, rows.pixel_size,
                             rows.end, stored_dtype, staged_dtype);
            }
        }
    }
}

void flat_rows_load(char *staged, const void *base, int64_t offset, const struct flat_rows *rows)
{
    if (rows->stored_dtype == DTYPE_I8)
        load_rows(staged, base, offset, *rows, DTYPE_I8, DTYPE_I8);
    else if (rows->stored_dtype == DTYPE_I16)
        load_rows(staged, base, offset, *rows, DTYPE_I16, DTYPE_I16);
    else if (rows->stored_dtype == DTYPE_F16)
        load_rows(staged, base, offset, *rows, DTYPE_F16, DTYPE_F32);
    else if (rows->stored_dtype == DTYPE_BF16)
        load_rows(staged, base, offset, *rows, DTYPE_BF16, DTYPE_F32);
    else /* 32-bit integers are copied as f32 bit patterns */
        load_rows(staged, base, offset, *rows, DTYPE_F32, DTYPE_F32);
}

KERNEL void store_half_precision(const vf *source, void *base, enum dtype stored_dtype,
                                 int64_t offset, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES)
        lanes_store(stored_dtype, base, offset + i, 1, count - i, *source++);
}

void flat_rows_store(const char *staged, void *base, int64_t offset, const struct flat_rows *rows)
{
    const int64_t count = rows->pixel_count * rows->pixel_size,
                  size = dtype_get_size(rows->stored_dtype);
    for (int64_t r = 0; r < rows->row_count; r++, offset += rows->row_step, staged += rows->pitch) {
        if (rows->stored_dtype == rows->staged_dtype)
            memcpy((char *)base + offset * size, staged, (size_t)(count * size));
        else if (rows->stored_dtype == DTYPE_F16)
            store_half_precision((const vf *)staged, base, DTYPE_F16, offset, count);
        else
            store_half_precision((const vf *)staged, base, DTYPE_BF16, offset, count);
    }
}
