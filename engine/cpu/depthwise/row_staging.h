/* Stages rows of an operand as flat arrays. Floating-point types are converted to f32; integers
 * keep their type. */
#ifndef ENGINE_CPU_DEPTHWISE_ROW_STAGING_H
#define ENGINE_CPU_DEPTHWISE_ROW_STAGING_H

#include "engine/cpu/simd/simd.h"
#include "engine/shape/view.h"

struct flat_rows {
    enum dtype stored_dtype, staged_dtype;
    int64_t end; /* of the operand's span, in bytes; full vectors may be read up to it */
    int64_t row_count, row_step;     /* the step is in elements */
    int64_t pixel_count, pixel_size; /* pixels per row, and elements per pixel */
    /* Pixel i of row r is staged in row r * phase_count + i % phase_count. */
    int64_t phase_count;
    int64_t pitch; /* of staged rows, in bytes; a multiple of the vector size */
};

/* Copies `rows`, from element `offset` of `base` on, to `staged`. May write up to one vector of
 * zeros after each staged row. */
#define flat_rows_load ISA_NAME(flat_rows_load)
void flat_rows_load(char *staged, const void *base, int64_t offset, const struct flat_rows *rows);

/* Copies `rows` from `staged` to element `offset` of `base`. `rows->phase_count` must be 1. */
#define flat_rows_store ISA_NAME(flat_rows_store)
void flat_rows_store(const char *staged, void *base, int64_t offset, const struct flat_rows *rows);

/* Returns whether pixels of `pixel_bytes` bytes are deinterleaved by vector shuffles, rather than
 * one at a time. */
static inline bool flat_rows_can_shuffle(int64_t phase_count, int64_t pixel_bytes)
{
    return phase_count == 2 && pixel_bytes != 2 && (int64_t)sizeof(vf) % pixel_bytes == 0;
}

#endif
