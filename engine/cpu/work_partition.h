/* Decodes the index of a work unit, which is a mixed-radix number with one digit for each
 * partitioned dimension. */
#ifndef ENGINE_CPU_WORK_PARTITION_H
#define ENGINE_CPU_WORK_PARTITION_H

#include "engine/cpu/conv_tiling.h"

struct range {
    int64_t begin, end;
};

/* Removes the lowest digit, in base `range_count`, from `*unit_index`. Returns the range of the
 * `item_count` items that it selects. */
static inline struct range decode_next_range(int64_t *unit_index, int64_t range_count,
                                             int64_t item_count)
{
    const int64_t index = *unit_index % range_count;
    *unit_index /= range_count;
    return (struct range){get_part_begin(item_count, range_count, index),
                          get_part_begin(item_count, range_count, index + 1)};
}

#endif
