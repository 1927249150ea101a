/* A buffer for a message in transit, charged to a tenant. */
#ifndef SERVER_TRANSPORT_MESSAGE_BUFFER_H
#define SERVER_TRANSPORT_MESSAGE_BUFFER_H

#include "engine/tensor.h"
#include "server/util/list.h"

/* Messages may exceed an account's limit by this margin, so that a tenant at its limit can still
 * collect results and free memory. */
static constexpr int64_t MESSAGE_QUOTA_MARGIN_BYTES = INT64_C(32) << 20;

[[nodiscard]] static inline bool message_charge_quota(struct quota_account *account, int64_t bytes)
{
    return quota_charge_with_margin(account, bytes, MESSAGE_QUOTA_MARGIN_BYTES);
}

struct message_buffer {
    struct link link;
    struct quota_account *account;
    size_t capacity;
    size_t start, end; /* the range of `bytes` in use */
    uint8_t bytes[];
};

/* Allocates a buffer of `capacity` bytes and charges it to `account`, unless that is NULL.
 * Returns NULL, with errno set to EDQUOT or ENOMEM, on failure. */
[[nodiscard]] struct message_buffer *message_buffer_create(struct quota_account *account,
                                                           size_t capacity);
void message_buffer_free(struct message_buffer *buffer); /* accepts NULL */

#endif
