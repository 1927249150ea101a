/* Validates a caller's job with the engine's shape rules, and encodes it as a message. */
#ifndef CLIENT_LIB_JOBS_JOB_H
#define CLIENT_LIB_JOBS_JOB_H

#include <stdio.h>

#include "client/lib/transport/rpc.h"
#include "engine/shape/job_spec.h"

#define SET_INVALID_ARGUMENT(...) set_last_error(CONVD_INVALID_ARGUMENT, __VA_ARGS__)
/* Copies the string `source` into the array `destination`, truncated to fit. */
#define COPY_TEXT(destination, source)                                                             \
    (void)snprintf(destination, sizeof(destination), "%s", source)

struct convd_operands;

/* A validated job. It points into itself, so it must not be moved. */
struct checked_job {
    const struct convd_job *job;
    /* Inputs, then outputs. An operator's are its slots, of which some are absent. */
    int input_count, operand_count;
    struct checked_operand {
        const struct convd_array *source;
        const char *name; /* of a model's input, if the caller named it */
        struct tensor_desc *array;
        Convd__Operand message;
    } *operands;
    struct tensor_desc *results; /* for each output: the caller's array, or the one to allocate */
    Convd__Operand **messages;   /* for a model: points to each operand's message */
    uint64_t graph;              /* a model's handle */
    bool has_dynamic_shapes;     /* so that `results` has only the caller's arrays */
    /* For a job with a model: sets `graph` and `results` in the call's session. */
    int (*bind_model)(struct rpc_call *call, struct checked_job *checked);

    /* For an operator. */
    struct job_spec spec;
    struct tensor_desc result;
    struct checked_operand slots[SLOT_COUNT];
};

static inline int job_get_output_count(const struct checked_job *checked)
{
    return checked->operand_count - checked->input_count;
}

/* Validates `job`, except for its operands' memory. `operands`, unless NULL, replaces the operands
 * of a model's job. `checked` points into both. Call checked_job_free afterwards, even on
 * failure. */
int job_check(const struct convd_job *job, const struct convd_operands *operands,
              struct checked_job *checked);
void checked_job_free(struct checked_job *checked);

struct operand_label {
    char text[128];
};

/* Returns the name of operand `index` in error messages, which may point into `label`. */
const char *job_get_operand_name(const struct checked_job *checked, int index,
                                 struct operand_label *label);

/* Checks that the operands have memory, and that no output overlaps another operand. */
int job_check_memory(const struct checked_job *checked);

/* Points into itself and into its checked job, so neither may move. */
struct job_message {
    Convd__Job job;
    Convd__Activation activation;
    Convd__PlanOptions options;
};

/* Encodes the job, with each operand's type, shape and strides, or its tensor handle. */
int job_encode(const struct rpc_call *call, struct checked_job *checked,
               struct job_message *message);

/* Fails unless `handle` belongs to the call's session. `name` is for the error message. */
int job_check_handle(const struct rpc_call *call, const char *name, struct convd_handle handle);

/* Converts `array`, whose first element is at `data`, to the public type. */
struct convd_array make_public_array(const struct tensor_desc *array, void *data);
/* Sets `array` to a type and shape from a reply, in C order. Returns false if they are invalid. */
bool decode_dense_array(Convd__Dtype dtype, const int64_t *shape, size_t rank,
                        struct tensor_desc *array);
/* Decodes the resident `tensor` that `operand`, a part of the call's reply, describes. */
int decode_resident_tensor(const struct rpc_call *call, const Convd__Operand *operand,
                           struct convd_array *tensor);

/* A range of the caller's addresses. */
struct extent {
    const char *begin, *end;
};

/* Returns the addresses that `array` spans if its first element is at `first`, or an empty
 * extent. */
struct extent get_extent(const struct tensor_desc *array, const void *first);

static inline bool extents_overlap(struct extent a, struct extent b)
{
    return (uintptr_t)a.begin < (uintptr_t)b.end && (uintptr_t)b.begin < (uintptr_t)a.end;
}

#endif
