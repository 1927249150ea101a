/* The kernels that axis_op.h describes, for both the CPU and GPUs. Each computes the items from
 * `first` up to `end` of one line. See elements.h for what must be defined first. */
#ifndef ENGINE_AXIS_OPS_KERNELS_H
#define ENGINE_AXIS_OPS_KERNELS_H

#include "engine/axis_ops/elements.h"

/* The operands of one line, and the range of its items to compute. */
struct line_task {
    struct axis_op op;
    struct line a, b, bias, residual, out;
    int64_t pass, first, end;
};

AXIS_FUNCTION void check_indices(const struct line_task t)
{
    for (int64_t i = t.first; i < t.end; i++) {
        /* A client can rewrite its operand at any time, so each index is read once. */
        int64_t index = t.a.dtype == DTYPE_I64 ? ELEMENT(volatile int64_t, t.a, i)
                                               : ELEMENT(volatile int32_t, t.a, i);
        if (index < -t.op.size || index >= t.op.size) {
            index = index < -INDEX_FAULT_MAX_INDEX ? -INDEX_FAULT_MAX_INDEX
                                                   : get_smaller(index, INDEX_FAULT_MAX_INDEX);
            if (t.residual.data)
                store_first_fault((int64_t *)t.residual.data,
                                  index * INDEX_FAULT_ID_COUNT + t.op.check_id);
            index = 0;
        }
        ELEMENT(int64_t, t.out, i) = (t.b.dtype ? ELEMENT(int64_t, t.b, i) * t.op.size : 0) +
                                     (index < 0 ? index + t.op.size : index);
    }
}

AXIS_FUNCTION void gather_elements(const struct line_task t)
{
    for (int64_t i = t.first; i < t.end; i++)
        copy_element(t.out, i, t.a, ELEMENT(int64_t, t.b, i));
}

/* Pass 0 copies A. Each later pass has one item, which applies the next updates. */
AXIS_FUNCTION void scatter_elements(const struct line_task t)
{
    if (!t.pass) {
        for (int64_t i = t.first; i < t.end; i++)
            copy_element(t.out, i, t.a, i);
        return;
    }
    const int64_t end = get_smaller(t.pass * SCATTER_PASS_LENGTH, t.b.length);
    for (int64_t i = (t.pass - 1) * SCATTER_PASS_LENGTH; i < end; i++) {
        const int64_t index = ELEMENT(int64_t, t.b, i);
        if (t.op.combiner == COMBINER_REPLACE)
            copy_element(t.out, index, t.bias, i);
        else
            write_number(t.out, index,
                         combine_numbers(t.op, t.op.combiner, read_number(t.out, index),
                                         read_number(t.bias, i)));
    }
}

AXIS_FUNCTION struct number load_term(const struct line_task t, int64_t index, double center)
{
    struct number term = read_number(t.a, index);
    term.real -= center;
    if (t.op.term == TERM_SQUARE)
        return combine_numbers(t.op, COMBINER_PRODUCT, term, term);
    if (t.op.term == TERM_ABSOLUTE && term.real < 0)
        return combine_numbers(t.op, COMBINER_PRODUCT, term, make_integer(-1));
    return term;
}

/* Stores the output of a chunk whose terms combine to `total`. */
AXIS_FUNCTION void finish_reduction(struct axis_op op, struct line out, int64_t chunk,
                                    struct number total)
{
    if (op.size > 1)
        total = op.uses_integers ? make_integer(total.integer / op.size)
                                 : make_real(total.real / (double)op.size);
    if (op.finish != FINISH_NONE)
        total.real = op.finish == FINISH_SQRT ? sqrt(total.real) : log(total.real);
    if (!op.uses_integers && has_integers(out))
        total.integer = fabs(total.real) < 0x1p63 ? (int64_t)total.real : INT64_MIN;
    write_number(out, chunk, total);
}

AXIS_FUNCTION void reduce_chunks(const struct line_task t)
{
    const double center = t.b.dtype ? read_number(t.b, 0).real : 0;
    for (int64_t chunk = t.first; chunk < t.end; chunk++) {
        const int64_t first = chunk * t.op.chunk_length,
                      end = get_smaller(first + t.op.chunk_length, t.a.length);
        struct number total = make_integer(0);
        for (int64_t i = first; i < end; i++) {
            const struct number term = load_term(t, i, center);
            total = i == first ? term : combine_numbers(t.op, t.op.combiner, total, term);
        }
        finish_reduction(t.op, t.out, chunk, total);
    }
}

AXIS_FUNCTION void scan_chunks(const struct line_task t)
{
    for (int64_t chunk = t.first; chunk < t.end; chunk++) {
        const int64_t end = get_smaller((chunk + 1) * t.op.chunk_length, t.a.length);
        struct number total = chunk ? read_number(t.b, chunk - 1)
                              : t.op.combiner == COMBINER_LOG_SUM_EXP
                                  ? make_real(-INFINITY)
                                  : make_integer(t.op.combiner == COMBINER_PRODUCT);
        for (int64_t i = chunk * t.op.chunk_length; i < end; i++) {
            const struct number previous = total;
            total = combine_numbers(t.op, t.op.combiner, total, read_number(t.a, i));
            write_number(t.out, i, t.op.is_exclusive ? previous : total);
        }
    }
}

/* An insertion sort that drops all but the first `size` candidates. */
AXIS_FUNCTION void select_from_chunks(const struct line_task t)
{
    const int64_t length = t.b.dtype ? t.b.length : t.a.length;
    for (int64_t chunk = t.first; chunk < t.end; chunk++) {
        const int64_t end = get_smaller((chunk + 1) * t.op.chunk_length, length);
        int64_t keys[MAX_SELECTED_COUNT], indices[MAX_SELECTED_COUNT];
        int count = 0;
        for (int64_t i = chunk * t.op.chunk_length; i < end; i++) {
            const int64_t index = t.b.dtype ? ELEMENT(int64_t, t.b, i) : i,
                          key = load_sort_key(t.op, t.a, index);
            int rank = count;
            for (; rank && (t.op.prefers_last ? key >= keys[rank - 1] : key > keys[rank - 1]);
                 rank--) {
                if (rank < t.op.size) {
                    keys[rank] = keys[rank - 1];
                    indices[rank] = indices[rank - 1];
                }
            }
            if (rank < t.op.size) {
                keys[rank] = key;
                indices[rank] = index;
                count += count < t.op.size;
            }
        }
        for (int rank = 0; rank < count; rank++)
            ELEMENT(int64_t, t.out, chunk *t.op.size + rank) = indices[rank];
    }
}

AXIS_FUNCTION int64_t load_candidate_key(const struct line_task t, int64_t position)
{
    return load_sort_key(t.op, t.a, ELEMENT(int64_t, t.b, position));
}

/* An item is one output. A binary search finds how many of the outputs before it come from each
 * half of its chunk. */
AXIS_FUNCTION void merge_chunks(const struct line_task t)
{
    for (int64_t i = t.first; i < t.end;) {
        const int64_t chunk = i / t.op.size, rank = i % t.op.size;
        const int64_t begin = chunk * t.op.chunk_length,
                      middle = get_smaller(begin + t.op.chunk_length / 2, t.b.length),
                      end = get_smaller(begin + t.op.chunk_length, t.b.length);
        int64_t left = begin + rank - get_smaller(rank, end - middle);
        for (int64_t high = get_smaller(begin + rank, middle); left < high;) {
            const int64_t pivot = (left + high) / 2;
            if (load_candidate_key(t, pivot) >=
                load_candidate_key(t, middle + rank - (pivot - begin) - 1))
                left = pivot + 1;
            else
                high = pivot;
        }
        int64_t right = middle + rank - (left - begin);
        for (const int64_t output_end = get_smaller((chunk + 1) * t.op.size, t.end); i < output_end;
             i++) {
            const bool takes_left =
                right == end ||
                (left < middle && load_candidate_key(t, left) >= load_candidate_key(t, right));
            ELEMENT(int64_t, t.out, i) = ELEMENT(int64_t, t.b, takes_left ? left : right);
            left += takes_left;
            right += !takes_left;
        }
    }
}

/* An exponential search from the previous result. */
AXIS_FUNCTION void search_counts(const struct line_task t)
{
    const int64_t last = t.a.length - 1, total = ELEMENT(int64_t, t.a, last);
    int64_t low = 0;
    for (int64_t i = t.first; i < t.end; i++) {
        int64_t high = low;
        for (int64_t step = 1; i < total && high < last && ELEMENT(int64_t, t.a, high) <= i;
             step *= 2) {
            low = high + 1;
            high = get_smaller(high + step, last);
        }
        while (low < high) {
            const int64_t pivot = (low + high) / 2;
            if (ELEMENT(int64_t, t.a, pivot) <= i)
                low = pivot + 1;
            else
                high = pivot;
        }
        ELEMENT(int64_t, t.out, i) =
            i < total ? low / ELEMENT(int64_t, t.b, 0) % ELEMENT(int64_t, t.b, 1) : 0;
    }
}

struct box {
    float low[2], high[2];
};

AXIS_FUNCTION struct box load_box(const struct line_task t, int64_t rank)
{
    const int64_t first = 4 * ELEMENT(int64_t, t.b, rank);
    struct box box;
    for (int i = 0; i < 2; i++) {
        const float a = ELEMENT(float, t.a, first + i), b = ELEMENT(float, t.a, first + 2 + i);
        box.low[i] = t.op.has_box_centers ? a - b / 2 : a < b ? a : b;
        box.high[i] = t.op.has_box_centers ? a + b / 2 : a < b ? b : a;
    }
    return box;
}

AXIS_FUNCTION bool exceeds_iou(struct box a, struct box b, float threshold)
{
    float intersection = 1, area_a = 1, area_b = 1;
    for (int i = 0; i < 2; i++) {
        const float overlap = (a.high[i] < b.high[i] ? a.high[i] : b.high[i]) -
                              (a.low[i] > b.low[i] ? a.low[i] : b.low[i]);
        if (overlap <= 0)
            return false;
        intersection *= overlap;
        area_a *= a.high[i] - a.low[i];
        area_b *= b.high[i] - b.low[i];
    }
    return intersection > 0 && intersection / (area_a + area_b - intersection) > threshold;
}

/* Clears the candidates from `first` up to `end` that the one at `rank` suppresses. */
AXIS_FUNCTION void suppress_overlaps(const struct line_task t, int64_t rank, int64_t first,
                                     int64_t end)
{
    const struct box selected = load_box(t, rank);
    const float threshold = ELEMENT(float, t.residual, 0);
    for (int64_t i = first; i < end; i++)
        if (ELEMENT(int32_t, t.out, i) && exceeds_iou(load_box(t, i), selected, threshold))
            ELEMENT(int32_t, t.out, i) = 0;
}

/* Pass 0 marks the candidates. Then each block of them has two passes: one item selects its boxes
 * in order, and an item for each later candidate compares that with them. */
AXIS_FUNCTION void suppress_boxes(const struct line_task t)
{
    if (!t.pass) {
        for (int64_t i = t.first; i < t.end; i++)
            ELEMENT(int32_t, t.out, i) = i < t.b.length && ELEMENT(uint8_t, t.bias, i);
        return;
    }
    const int64_t begin = (t.pass - 1) / 2 * SUPPRESSION_BLOCK_LENGTH,
                  end = get_smaller(begin + SUPPRESSION_BLOCK_LENGTH, t.b.length);
    const bool selects = t.pass % 2;
    int32_t *count = &ELEMENT(int32_t, t.out, t.b.length);
    for (int64_t rank = begin; rank < end && (selects || *count < t.op.size); rank++) {
        if (!ELEMENT(int32_t, t.out, rank))
            continue;
        if (selects && *count == t.op.size) {
            ELEMENT(int32_t, t.out, rank) = 0;
            continue;
        }
        if (selects)
            ++*count;
        suppress_overlaps(t, rank, selects ? rank + 1 : end + t.first, selects ? end : end + t.end);
    }
}

/* Lists each kernel with its function, in the order of enum axis_kernel. */
#define AXIS_KERNEL_FUNCTIONS(X)                                                                   \
    X(AXIS_CHECK_INDICES, check_indices)                                                           \
    X(AXIS_GATHER, gather_elements)                                                                \
    X(AXIS_SCATTER, scatter_elements)                                                              \
    X(AXIS_REDUCE, reduce_chunks)                                                                  \
    X(AXIS_SCAN, scan_chunks)                                                                      \
    X(AXIS_SELECT, select_from_chunks)                                                             \
    X(AXIS_MERGE, merge_chunks)                                                                    \
    X(AXIS_SEARCH, search_counts)                                                                  \
    X(AXIS_SUPPRESS, suppress_boxes)

/* Returns the task for the line at `offsets`, in bytes, from the operands at `data`. */
AXIS_FUNCTION struct line_task make_line_task(const struct axis_loops *loops, void *const *data,
                                              const int64_t *offsets, int64_t pass, int64_t first,
                                              int64_t end)
{
    struct line lines[SLOT_COUNT];
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        lines[slot] = loops->lines[slot];
        lines[slot].data = data[slot] ? (char *)data[slot] + offsets[slot] : nullptr;
    }
    const struct line_task task = {loops->op,
                                   lines[SLOT_A],
                                   lines[SLOT_B],
                                   lines[SLOT_BIAS],
                                   lines[SLOT_RESIDUAL],
                                   lines[SLOT_OUT],
                                   pass,
                                   first,
                                   end};
    return task;
}

#endif
