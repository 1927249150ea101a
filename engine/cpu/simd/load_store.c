#include "engine/cpu/simd/load_store.h"

KERNEL void move_elements(void *destination, int64_t destination_stride, const void *source,
                          int64_t source_stride, int count, int64_t size)
{
    for (int i = 0; i < count; i++)
        memcpy((char *)destination + i * destination_stride * size,
               (const char *)source + i * source_stride * size, (size_t)size);
}

KERNEL void move_typed_elements(enum dtype dtype, void *destination, int64_t destination_stride,
                                const void *source, int64_t source_stride, int count)
{
    if (dtype_get_size(dtype) == 4)
        move_elements(destination, destination_stride, source, source_stride, count, 4);
    else if (dtype_get_size(dtype) == 2)
        move_elements(destination, destination_stride, source, source_stride, count, 2);
    else
        move_elements(destination, destination_stride, source, source_stride, count, 1);
}

vf lanes_gather(enum dtype dtype, const void *source, int64_t stride, int count)
{
    vf staged = {};
    move_typed_elements(dtype, &staged, 1, source, stride, count);
    return lanes_load_full(dtype, &staged);
}

void lanes_scatter(enum dtype dtype, void *destination, int64_t stride, int count, vf value)
{
    vf staged = lanes_narrow(dtype, value);
    move_typed_elements(dtype, destination, stride, &staged, 1, count);
}

void lanes_load_transposed(enum dtype dtype, const void *source, int64_t line_stride,
                           int line_count, int length, vf *columns)
{
    vf block[LANES];
    if (dtype_get_size(dtype) == 4) {
        UNROLLED_FOR (int i = 0; i < LANES; i++)
            block[i] = i < line_count
                           ? vf_load_up_to((const float *)source + i * line_stride, length)
                           : (vf){};
    } else {
        for (int i = 0; i < LANES; i++)
            columns[i] =
                i < line_count ? lanes_load(dtype, source, i * line_stride, 1, length) : (vf){};
        UNROLLED_FOR (int i = 0; i < LANES; i++)
            block[i] = columns[i];
    }
    vf_transpose(block);
    UNROLLED_FOR (int i = 0; i < LANES; i++)
        columns[i] = block[i];
}
