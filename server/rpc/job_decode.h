/* Decodes and validates a protobuf Job into the engine's types. */
#ifndef SERVER_RPC_JOB_DECODE_H
#define SERVER_RPC_JOB_DECODE_H

#include "server/jobs/decoded_job.h"

/* Decodes `job`, which may be NULL, and validates everything but the operands' memory. B counts as
 * resident if it is a tensor or `resident_b` is set. */
enum convd_error decode_job(const struct client *client, const Convd__Job *job, bool resident_b,
                            struct decoded_job *decoded, struct error *error);

/* Checks, after decode_job, that every operand is aligned and within its memory, and that no output
 * overlaps another operand. Sets each source's `arena` and `span`. */
enum convd_error decode_memory(const struct client *client, struct decoded_job *decoded,
                               struct error *error);

/* Returns the deadline of `job` on the clock of `arrival_ns`, or 0 if it has none. */
int64_t compute_deadline(const Convd__Job *job, int64_t arrival_ns);

/* Returns true if `message`, which may be NULL, has fields that this daemon does not know. Such a
 * request is rejected, so that no field is silently ignored. */
bool has_unknown_fields(const void *message);
enum convd_error set_unknown_field_error(struct error *error, const char *message_name);

/* Copies up to `capacity` values. Returns the unclamped `count`, for the engine to reject if it is
 * too high. */
int decode_list(int64_t *destination, size_t capacity, const int64_t *values, size_t count);
void decode_per_axis(struct per_axis *destination, const int64_t *values, size_t count);

/* Initializes `operand` with the type and shape of `array`, into which it then points. */
void encode_array(Convd__Operand *operand, const struct tensor_desc *array);

static inline bool spans_overlap(struct span a, struct span b)
{
    return max64(a.begin, b.begin) < min64(a.end, b.end);
}

#endif
