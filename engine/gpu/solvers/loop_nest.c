#include "engine/gpu/solvers/loop_nest.h"

#include <stdlib.h>

void loop_nest_append(struct loop_nest *nest, struct loop loop)
{
    if (loop.size == 1)
        return;
    nest->loop[nest->rank++] = loop;
    nest->iteration_count *= loop.size;
}

void loop_nest_append_all(struct loop_nest *nest, const struct loop_nest *source)
{
    for (int i = 0; i < source->rank; i++)
        loop_nest_append(nest, source->loop[i]);
}

static bool can_merge_loops(const struct loop *inner, const struct loop *outer)
{
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        if (outer->stride[slot] != inner->stride[slot] * inner->size)
            return false;
    for (int axis = 0; axis < SPATIAL_RANK; axis++)
        if (outer->step[axis] != inner->step[axis] * inner->size)
            return false;
    return true;
}

static int64_t get_sort_key(const struct loop *loop, enum slot slot)
{
    return loop->stride[slot] ? llabs(loop->stride[slot]) : INT64_MAX;
}

void loop_nest_sort(struct loop_nest *nest, enum slot slot)
{
    struct loop *loops = nest->loop;
    for (int i = 1; i < nest->rank; i++) {
        for (int j = i; j > 0 && get_sort_key(&loops[j], slot) < get_sort_key(&loops[j - 1], slot);
             j--) {
            struct loop inner = loops[j];
            loops[j] = loops[j - 1];
            loops[j - 1] = inner;
        }
    }
    int merged_count = 0;
    for (int i = 0; i < nest->rank; i++) {
        if (merged_count && can_merge_loops(&loops[merged_count - 1], &loops[i]))
            loops[merged_count - 1].size *= loops[i].size;
        else
            loops[merged_count++] = loops[i];
    }
    nest->rank = merged_count;
}

int64_t loop_nest_get_inner_stride(const struct loop_nest *nest, enum slot slot)
{
    return nest->rank ? get_sort_key(&nest->loop[0], slot) : INT64_MAX;
}

bool loop_nest_vectorize(struct loop_nest *nest, const struct problem *p)
{
    struct loop *inner = &nest->loop[0];
    bool is_possible =
        nest->rank > 0 && inner->size % VECTOR_WIDTH == 0 && inner->stride[SLOT_OUT] == 1;
    for (int slot = 0; is_possible && slot < SLOT_COUNT; slot++) {
        is_possible = !problem_has_operand(p, slot) || p->view[slot].dtype == DTYPE_F32;
        if (!inner->stride[slot])
            continue;
        is_possible &= inner->stride[slot] == 1 && problem_is_aligned(p, slot);
        for (int i = 1; i < nest->rank; i++)
            is_possible &= nest->loop[i].stride[slot] % VECTOR_WIDTH == 0;
    }
    if (!is_possible)
        return false;
    inner->size /= VECTOR_WIDTH;
    nest->iteration_count /= VECTOR_WIDTH;
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        inner->stride[slot] *= VECTOR_WIDTH;
    return true;
}

bool loop_nest_from_views(struct loop_nest *nest, const struct view *views)
{
    *nest = EMPTY_LOOP_NEST;
    for (int i = 0; i < views[SLOT_OUT].rank; i++) {
        int64_t block_size = 1, size = views[SLOT_OUT].axis[i].size;
        for (int slot = 0; slot < SLOT_COUNT; slot++)
            if (views[slot].axis[i].blocked)
                block_size = AXIS_BLOCK_SIZE;
        if (size % block_size || nest->rank + (block_size > 1) >= MAX_RANK)
            return false;
        struct loop lanes = {.size = block_size}, blocks = {.size = size / block_size};
        for (int slot = 0; slot < SLOT_COUNT; slot++) {
            lanes.stride[slot] = axis_get_offset(&views[slot].axis[i], 1);
            blocks.stride[slot] = axis_get_offset(&views[slot].axis[i], block_size);
        }
        loop_nest_append(nest, lanes);
        loop_nest_append(nest, blocks);
    }
    loop_nest_sort(nest, SLOT_OUT);
    return true;
}
