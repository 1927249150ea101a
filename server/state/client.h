/* A client owns handles and jobs. It consists of one or more local connections, or of a lease on
 * the network. */
#ifndef SERVER_STATE_CLIENT_H
#define SERVER_STATE_CLIENT_H

#include "proto/convd.pb-c.h"
#include "server/state/tenant.h"

/* A local and a remote client are distinct even if their `bytes` are equal. */
struct client_key {
    uint8_t bytes[CONVD__CONSTANT__CLIENT_KEY_BYTES];
    bool remote;
};

struct client {
    struct link link;
    struct server *server;
    struct tenant *tenant;
    struct client_key key;
    bool has_key, has_ended;
    int reference_count;
    int connection_count;

    int64_t last_request_ns;
    struct timer lease_timer;

    struct tree_map handles;
    uint64_t last_handle;
    struct tree_map reply_cache;
    struct link deferred_replies;

    struct tree_map jobs;               /* by ID, until their results are collected */
    struct link unfinished_jobs;        /* in order of arrival */
    int64_t job_count;                  /* its contribution to the tenant's `job_count` */
    struct interval_tree reads, writes; /* see jobs/dependencies.c */
    struct link results; /* submitted jobs that have completed and are not collected */
    struct link waiters;
    struct link flows;
    struct trace *trace; /* or NULL */
};

int client_compare_keys(const void *a, const void *b);

/* Returns the client of `tenant` that has `key`, or NULL. */
struct client *client_find(const struct tenant *tenant, const struct client_key *key);

/* Creates a client of `tenant`. `key` is NULL or has CLIENT_KEY_BYTES bytes. The client has one
 * reference, which client_end releases. */
enum convd_error client_create(struct tenant *tenant, const uint8_t *key, bool remote,
                               struct client **created, struct error *error);

/* Cancels the jobs of `client` and frees its resources. Does nothing if it has ended. */
void client_end(struct client *client);

/* Adds a reference, which keeps the structure valid after client_end. */
struct client *client_retain(struct client *client);
void client_release(struct client *client);

/* Adds `delta` to the unfinished job counts of `client` and of its tenant. */
void client_adjust_job_count(struct client *client, int delta);

/* Returns true if the tenant is below its job limit, or `client` is below an equal share of it. The
 * second case keeps one client that fills the queue from starving the tenant's other clients. */
bool client_may_add_job(const struct client *client);

/* Extends the lease of a remote `client`. Does nothing for a local one. */
void client_renew_lease(struct client *client);
int64_t client_get_lease_ns(const struct server *server);

/* Returns true for a remote client without a key, which lasts for one request. */
static inline bool client_is_transient(const struct client *client)
{
    return client->key.remote && !client->has_key;
}

#endif
