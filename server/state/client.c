#include "server/state/client.h"

#include <stdlib.h>
#include <string.h>

#include "server/state/handle_table.h"
#include "server/state/request_context.h"

static constexpr int DEFAULT_LEASE_SECONDS = 30;

int client_compare_keys(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct client_key));
}

struct client *client_find(const struct tenant *tenant, const struct client_key *key)
{
    struct client_key *found = tree_map_find(&tenant->clients_by_key, key);
    return found ? CONTAINER_OF(found, struct client, key) : nullptr;
}

int64_t client_get_lease_ns(const struct server *server)
{
    int64_t seconds = server->config->lease_seconds;
    return (seconds ? seconds : DEFAULT_LEASE_SECONDS) * SECOND_NS;
}

/* Returns true if `client` is blocked on a reply that will come. With a single socket, it cannot
 * renew its lease meanwhile. */
static bool is_waiting_for_reply(const struct client *client)
{
    LIST_EACH (link, &client->deferred_replies)
        if (!CONTAINER_OF(link, struct deferred_reply, in_client)->has_no_timeout)
            return true;
    return !list_is_empty(&client->deferred_replies) && !list_is_empty(&client->unfinished_jobs);
}

static void check_lease(struct timer *timer)
{
    struct client *client = CONTAINER_OF(timer, struct client, lease_timer);
    int64_t now_ns = clock_get_ns();
    if (is_waiting_for_reply(client))
        client->last_request_ns = now_ns;
    else if (client_is_transient(client))
        client->last_request_ns = 0;

    int64_t expiration_ns = client->last_request_ns + client_get_lease_ns(client->server);
    if (client->last_request_ns > 0 && expiration_ns > now_ns)
        timer_schedule(&client->server->timers, timer, expiration_ns);
    else
        client_end(client);
}

void client_renew_lease(struct client *client)
{
    if (!client->key.remote || client->has_ended)
        return;
    int64_t now_ns = clock_get_ns();
    client->last_request_ns = now_ns;
    if (client_is_transient(client))
        timer_schedule(&client->server->timers, &client->lease_timer, now_ns);
    else if (!timer_is_scheduled(&client->lease_timer))
        timer_schedule(&client->server->timers, &client->lease_timer,
                       now_ns + client_get_lease_ns(client->server));
}

enum convd_error client_create(struct tenant *tenant, const uint8_t *key, bool remote,
                               struct client **created, struct error *error)
{
    if (remote && tenant->connection_count >= tenant->limits.connections)
        return tenant_set_limit_error(tenant, CONVD_QUOTA_EXCEEDED, "connections",
                                      tenant->limits.connections, error);
    struct client *client = malloc(sizeof *client);
    if (!client)
        return SET_NO_MEMORY_ERROR(error);
    *client = (struct client){.server = tenant->server,
                              .tenant = tenant,
                              .key.remote = remote,
                              .has_key = key != nullptr,
                              .reference_count = 1,
                              .handles.compare = tree_map_compare_ids,
                              .reply_cache.compare = tree_map_compare_ids,
                              .jobs.compare = tree_map_compare_ids};
    if (key) {
        memcpy(client->key.bytes, key, sizeof client->key.bytes);
        if (!tree_map_insert(&tenant->clients_by_key, &client->key)) {
            free(client);
            return SET_NO_MEMORY_ERROR(error);
        }
    }
    timer_init(&client->lease_timer, check_lease);
    list_init(&client->deferred_replies);
    list_init(&client->unfinished_jobs);
    list_init(&client->results);
    list_init(&client->waiters);
    list_init(&client->flows);
    list_append(&tenant->clients, &client->link);
    tenant->connection_count += remote;
    tenant->was_active = true;
    tenant->server->client_count++;
    *created = client;
    return CONVD_OK;
}

void client_end(struct client *client)
{
    if (client->has_ended)
        return;
    client->has_ended = true;
    list_remove(&client->link);
    if (client->has_key)
        tree_map_remove(&client->tenant->clients_by_key, &client->key);
    client->tenant->connection_count -= client->key.remote;
    client->server->client_count--;
    timer_cancel(&client->lease_timer);

    requests_end_for_client(client);
    client->server->on_client_end(client);
    handles_release_all(client);
    server_record_activity(client->server);
    client_release(client);
}

void client_adjust_job_count(struct client *client, int delta)
{
    struct tenant *tenant = client->tenant;
    tenant->busy_client_count -= client->job_count > 0;
    client->job_count += delta;
    tenant->busy_client_count += client->job_count > 0;
    tenant->job_count += delta;
}

bool client_may_add_job(const struct client *client)
{
    const struct tenant *tenant = client->tenant;
    int64_t sharing_client_count = tenant->busy_client_count + (client->job_count == 0);
    return tenant->job_count < tenant->limits.jobs ||
           client->job_count < tenant->limits.jobs / sharing_client_count;
}

struct client *client_retain(struct client *client)
{
    client->reference_count++;
    return client;
}

void client_release(struct client *client)
{
    if (--client->reference_count > 0)
        return;
    for (struct link *link; (link = list_pop_front(&client->flows));)
        free(CONTAINER_OF(link, struct flow, in_client));
    free(client);
}
