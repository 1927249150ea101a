/* An operand in memory, in any layout and with any strides, addressed in PyTorch's order. */
#ifndef TESTS_SUPPORT_C_OPERAND_H
#define TESTS_SUPPORT_C_OPERAND_H

#include "tests/support/c/guarded_buffer.h"
#include "tests/support/c/layer_spec.h"
#include "tests/support/c/random.h"

struct operand {
    struct tensor_desc array;
    int64_t
        index_stride[MAX_RANK]; /* the step in the logical index for a step on each array axis */
    int64_t elements;

    /* Set by operand_allocate. */
    struct guarded_buffer memory;
    unsigned char *first;
    int64_t *offsets; /* of each element, in bytes from `first` */
};

/* Each returns a dense operand without memory. LAYOUT_ANY is treated as NCHW. */
struct operand operand_make(const struct shape *shape, enum dtype dtype, enum layout layout);
struct operand operand_make_filter(const struct shape *shape, enum dtype dtype,
                                   enum filter_layout layout);

/* Gives `operand` random strides like those from slicing, transposing, flipping and, if
 * `may_broadcast`, broadcasting. */
void operand_scramble_strides(struct operand *operand, struct random *random, bool may_broadcast);

/* Allocates poisoned memory for `operand`. See guarded_buffer_create for `margin` and `at_start`.
 */
void operand_allocate(struct operand *operand, int64_t margin, bool at_start);
void operand_destroy(struct operand *operand);

double operand_get(const struct operand *operand, int64_t index);
void operand_set(const struct operand *operand, int64_t index, double value);

/* Poisons the elements of `operand`. Returns whether the memory around and between them was still
 * poisoned. */
bool operand_poison(const struct operand *operand);

#endif
