#include "client/lib/transport/connection_pool.h"

static bool has_caller_capacity(const void *context)
{
    const struct convd_client *client = context;
    if (client->connection_count < MAX_CALLER_CONNECTIONS)
        return true;
    int idle_count = 0;
    for (const struct connection *connection = client->idle_connections; connection;
         connection = connection->next_idle)
        idle_count++;
    return client->connection_count - idle_count < MAX_CALLER_CONNECTIONS;
}

int connection_pool_acquire(const struct call_timeout *timeout, enum acquire_mode mode,
                            struct connection **acquired)
{
    struct convd_client *client = timeout->client;
    bool available = mode == ACQUIRE_RESERVED
                         ? client->idle_connections || client->connection_count < MAX_CONNECTIONS
                         : has_caller_capacity(client);
    if (!available) {
        int code =
            mode == ACQUIRE_BLOCKING
                ? timeout_wait_until(timeout, has_caller_capacity, client)
                : set_last_error(CONVD_QUEUE_FULL, "all %d connections of this client are busy",
                                 client->connection_count);
        if (code)
            return code;
    }
    struct connection *connection = client->idle_connections;
    if (connection)
        client->idle_connections = connection->next_idle;
    else if ((connection = connection_create((uint32_t)client->connection_count)))
        client->connections[client->connection_count++] = connection;
    else
        return set_no_memory_error();
    if (connection->session != client->session)
        connection_close(connection);
    *acquired = connection;
    return CONVD_OK;
}

void connection_pool_release(struct convd_client *client, struct connection *connection)
{
    if (connection->session != client->session)
        connection_close(connection);
    connection->next_idle = client->idle_connections;
    client->idle_connections = connection;
    if (client->connection_count >= MAX_CALLER_CONNECTIONS)
        pthread_cond_broadcast(&client->changed);
}

void connection_pool_reset(struct convd_client *client)
{
    client->idle_connections = nullptr;
    for (int i = 0; i < client->connection_count; i++) {
        struct connection *connection = client->connections[i];
        connection_close(connection);
        connection->next_idle = client->idle_connections;
        client->idle_connections = connection;
    }
}

void client_end_session(struct convd_client *client, uint64_t session)
{
    if (session != client->session)
        return;
    client_start_session(client);
    for (int i = 0; i < client->connection_count; i++)
        connection_shutdown(client->connections[i]);
    pthread_cond_broadcast(&client->changed);
    pthread_cond_signal(&client->background_thread_cond);
}
