#include "server/state/request_context.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Fits any error, and any reply to a request with side effects other than job results. So a failed
 * allocation never hides a side effect from the client. */
static constexpr int SMALL_REPLY_BYTES = 512;
/* Entries for lanes below this are bounded by the connection limit. The others are charged to the
 * tenant. */
static constexpr int UNCHARGED_LANE_COUNT = 16;

/* The last request ID and reply on one of a client's connections, which the protocol calls a
 * lane. */
struct reply_cache_entry {
    uint64_t lane, id;
    struct deferred_reply *deferred_reply; /* while that request is pending */
    struct message_buffer *large_reply;
    size_t reply_size;
    uint8_t small_reply[SMALL_REPLY_BYTES];
};

static void send_bytes(const struct reply_destination *destination, const uint8_t *bytes,
                       size_t size)
{
    if (destination->connection)
        framed_socket_send(&destination->connection->framed_socket, &destination->route, bytes,
                           size);
}

static void send_small_reply(const struct reply_destination *destination, const Convd__Reply *reply)
{
    uint8_t uncached[SMALL_REPLY_BYTES];
    struct reply_cache_entry *entry = destination->cache_entry;
    uint8_t *bytes = entry ? entry->small_reply : uncached;
    size_t size = convd__reply__pack(reply, bytes);
    if (entry)
        entry->reply_size = size;
    send_bytes(destination, bytes, size);
}

static void send_error(const struct reply_destination *destination, const struct error *error)
{
    static_assert(sizeof error->message + 32 <= SMALL_REPLY_BYTES, "an error must fit");
    Convd__Reply reply = CONVD__REPLY__INIT;
    reply.error = (Convd__ErrorCode)error->code;
    reply.message = (char *)error->message;
    reply.instance = destination->instance;
    send_small_reply(destination, &reply);
}

void request_send_error(const struct request_context *context)
{
    struct tenant *tenant = context->tenant;
    int64_t *error_counts =
        tenant ? tenant->counters.error_counts : context->server->unauthenticated_error_counts;
    error_counts[context->error.code]++;
    if (tenant)
        tenant->was_active = true;
    send_error(&context->destination, &context->error);
}

static bool send_reply(const struct reply_destination *destination, struct tenant *tenant,
                       Convd__Reply *reply)
{
    reply->instance = destination->instance;
    size_t size = convd__reply__get_packed_size(reply);
    if (size <= SMALL_REPLY_BYTES) {
        send_small_reply(destination, reply);
        return true;
    }

    struct reply_cache_entry *entry = destination->cache_entry;
    struct message_buffer *buffer = message_buffer_create(entry ? &tenant->account : nullptr, size);
    if (!buffer) {
        struct error error;
        if (errno == EDQUOT)
            tenant_set_memory_error(tenant, "the reply", size, &error);
        else
            (void)SET_NO_MEMORY_ERROR(&error);
        send_error(destination, &error);
        return false;
    }
    convd__reply__pack(reply, buffer->bytes);
    send_bytes(destination, buffer->bytes, size);
    if (entry) {
        entry->large_reply = buffer;
        entry->reply_size = size;
    } else {
        message_buffer_free(buffer);
    }
    return true;
}

bool request_send_reply(struct request_context *context, Convd__Reply *reply)
{
    context->answered = true;
    return send_reply(&context->destination, context->tenant, reply);
}

void request_defer_reply(struct request_context *context, struct deferred_reply *deferred,
                         void (*on_abandoned)(struct deferred_reply *deferred))
{
    context->answered = true;
    deferred->destination = context->destination;
    deferred->client = context->client;
    deferred->on_abandoned = on_abandoned;
    list_append(&context->client->deferred_replies, &deferred->in_client);
    list_append(&deferred->destination.connection->deferred_replies, &deferred->in_connection);
    if (deferred->destination.cache_entry)
        deferred->destination.cache_entry->deferred_reply = deferred;
    context->tenant->deferred_reply_count++;
}

static void detach_deferred_reply(struct deferred_reply *deferred)
{
    list_remove(&deferred->in_client);
    list_remove(&deferred->in_connection);
    if (deferred->destination.cache_entry)
        deferred->destination.cache_entry->deferred_reply = nullptr;
    deferred->client->tenant->deferred_reply_count--;
    client_renew_lease(deferred->client);
    deferred->client = nullptr;
}

bool deferred_reply_send(struct deferred_reply *deferred, Convd__Reply *reply)
{
    if (!deferred_reply_is_pending(deferred))
        return false;
    bool sent = send_reply(&deferred->destination, deferred->client->tenant, reply);
    detach_deferred_reply(deferred);
    return sent;
}

void deferred_reply_send_error(struct deferred_reply *deferred, const struct error *error)
{
    if (!deferred_reply_is_pending(deferred))
        return;
    send_error(&deferred->destination, error);
    detach_deferred_reply(deferred);
}

static void abandon_deferred_reply(struct deferred_reply *deferred)
{
    detach_deferred_reply(deferred);
    if (deferred->on_abandoned)
        deferred->on_abandoned(deferred);
}

void deferred_replies_disconnect(struct connection *connection)
{
    for (struct link *link; (link = list_pop_front(&connection->deferred_replies));) {
        struct deferred_reply *deferred = CONTAINER_OF(link, struct deferred_reply, in_connection);
        deferred->destination.connection = nullptr;
        if (!deferred->destination.cache_entry)
            abandon_deferred_reply(deferred);
    }
}

static void answer_duplicate(struct request_context *context, const struct reply_cache_entry *entry)
{
    context->answered = true;
    struct deferred_reply *deferred = entry->deferred_reply;
    if (!deferred) {
        send_bytes(&context->destination,
                   entry->large_reply ? entry->large_reply->bytes : entry->small_reply,
                   entry->reply_size);
        return;
    }
    deferred->destination.connection = context->destination.connection;
    deferred->destination.route = context->destination.route;
    list_remove(&deferred->in_connection);
    list_append(&deferred->destination.connection->deferred_replies, &deferred->in_connection);
}

static int64_t get_entry_charge(uint64_t lane)
{
    return lane < UNCHARGED_LANE_COUNT ? 0 : (int64_t)sizeof(struct reply_cache_entry);
}

static struct reply_cache_entry *add_cache_entry(struct client *client, uint64_t lane)
{
    struct quota_account *account = &client->tenant->account;
    if (!message_charge_quota(account, get_entry_charge(lane)))
        return nullptr;
    struct reply_cache_entry *entry = calloc(1, sizeof *entry);
    if (entry)
        entry->lane = lane;
    if (!entry || !tree_map_insert(&client->reply_cache, entry)) {
        quota_refund(account, get_entry_charge(lane));
        free(entry);
        return nullptr;
    }
    return entry;
}

enum convd_error request_check_duplicate(struct request_context *context, bool is_idempotent)
{
    uint64_t id = context->request->id;
    uint64_t lane = context->request->lane;
    if (id == 0)
        return CONVD_OK;
    if (lane >= CONVD__CONSTANT__MAX_LANES)
        return SET_ERROR(&context->error, CONVD_INVALID_ARGUMENT,
                         "lane is %" PRIu64 ", but must be below %d", lane,
                         CONVD__CONSTANT__MAX_LANES);
    struct reply_cache_entry *entry = tree_map_find(&context->client->reply_cache, &lane);
    if (!entry && !(entry = add_cache_entry(context->client, lane)))
        return SET_NO_MEMORY_ERROR(&context->error);

    if (id > entry->id) {
        if (entry->deferred_reply)
            abandon_deferred_reply(entry->deferred_reply);
        message_buffer_free(entry->large_reply);
        entry->large_reply = nullptr;
        entry->reply_size = 0;
        entry->id = id;
        context->destination.cache_entry = is_idempotent ? nullptr : entry;
    } else if (id < entry->id) {
        return SET_ERROR(&context->error, CONVD_PROTOCOL,
                         "request %" PRIu64 " came after %" PRIu64 " on lane %" PRIu64, id,
                         entry->id, lane);
    } else if (!is_idempotent) {
        answer_duplicate(context, entry);
    }
    return CONVD_OK;
}

void requests_end_for_client(struct client *client)
{
    struct error error = {CONVD_CLIENT_LOST, "the client has ended, and its handles are released"};
    while (!list_is_empty(&client->deferred_replies)) {
        struct deferred_reply *deferred = CONTAINER_OF(list_pop_front(&client->deferred_replies),
                                                       struct deferred_reply, in_client);
        send_error(&deferred->destination, &error);
        abandon_deferred_reply(deferred);
    }
    for (struct reply_cache_entry *entry; (entry = tree_map_get_any(&client->reply_cache));) {
        tree_map_remove(&client->reply_cache, entry);
        quota_refund(&client->tenant->account, get_entry_charge(entry->lane));
        message_buffer_free(entry->large_reply);
        free(entry);
    }
}
