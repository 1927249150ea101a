/* Copies strided arrays, for memory that the daemon cannot access. */
#ifndef CLIENT_LIB_MEMORY_STRIDED_COPY_H
#define CLIENT_LIB_MEMORY_STRIDED_COPY_H

#include "engine/shape/tensor_desc.h"

/* The smallest layout of an array that keeps its axis order, so that channels-last and broadcast
 * axes are preserved. */
struct compact_layout {
    struct tensor_desc array;
    int64_t bytes;
    int64_t first_offset; /* byte offset of element [0, ..., 0] */
    bool is_compact;      /* the source array already has this layout */
};

/* Computes the compact `layout` of `array`, which must be valid and not empty. */
void compute_compact_layout(const struct tensor_desc *array, struct compact_layout *layout);

/* Copies between arrays of the same type and shape. `destination` and `source` point to their first
 * elements, at any alignment. */
void copy_strided_array(char *destination, const struct tensor_desc *destination_array,
                        const char *source, const struct tensor_desc *source_array);

#endif
