#include "server/transport/message_buffer.h"

#include <errno.h>
#include <stdlib.h>

struct message_buffer *message_buffer_create(struct quota_account *account, size_t capacity)
{
    if (!message_charge_quota(account, (int64_t)capacity)) {
        errno = EDQUOT;
        return nullptr;
    }
    struct message_buffer *buffer = malloc(sizeof *buffer + capacity);
    if (!buffer) {
        quota_refund(account, (int64_t)capacity);
        errno = ENOMEM;
        return nullptr;
    }
    *buffer = (struct message_buffer){.account = account, .capacity = capacity};
    return buffer;
}

void message_buffer_free(struct message_buffer *buffer)
{
    if (!buffer)
        return;
    quota_refund(buffer->account, (int64_t)buffer->capacity);
    free(buffer);
}
