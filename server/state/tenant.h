/* A tenant owns limits, a share of each device, clients and names. It lives as long as the server,
 * because memory that is charged to it may outlive all its clients. */
#ifndef SERVER_STATE_TENANT_H
#define SERVER_STATE_TENANT_H

#include "engine/tensor.h"
#include "server/state/server_state.h"
#include "server/util/tree_map.h"

/* The memory that is charged for each handle and name. */
static constexpr int BOOKKEEPING_BYTES = 512;

struct tenant {
    struct link link;
    struct server *server;
    char name[TENANT_NAME_SIZE];
    bool is_configured; /* by a section of the current configuration */
    uid_t user;
    char token[TOKEN_SIZE];
    int token_generation;

    struct tenant_limits limits;
    struct quota_account account;
    bool has_default_quota; /* no `memory` setting applies to it */
    int64_t job_count, connection_count, arena_count, deferred_reply_count;
    int64_t busy_client_count; /* clients with unfinished jobs */
    bool was_active;           /* it has had a client or a rejected request */
    bool has_metrics_row;

    int iteration_read_count; /* see read_throttle.h */
    struct link throttled_connections;

    struct link clients;
    struct link unfinished_jobs; /* including those of clients that have ended */
    struct link batch_queues;
    struct link models;           /* see model_registry.h */
    struct link tuning_requests;  /* the first is enumerating plans, and the others wait */
    struct link version_requests; /* see rpc/graph_version.c */
    struct tree_map clients_by_key, names, transient_names;
    struct tenant_queue queues[MAX_DEVICES];
    struct tenant_counters counters;
};

/* Creates every tenant that `config` names, so that tenants_configure cannot fail. Returns false if
 * memory runs out. */
[[nodiscard]] bool tenants_reserve(struct server *server, const struct config *config);
/* Sets every tenant's credentials and limits from the configuration of `server`. */
void tenants_configure(struct server *server);
void tenants_free(struct server *server);

/* Compares `token` with the zero-padded `secret` in constant time. An empty `secret` matches
 * nothing. */
bool token_matches(const char secret[TOKEN_SIZE], const char *token);

/* Returns the tenant of the Unix `user`, or NULL if memory runs out. */
struct tenant *tenant_find_or_create_for_user(struct server *server, uid_t user);
/* Returns the tenant that has `token`, or NULL. */
struct tenant *tenant_find_by_token(struct server *server, const char *token);
/* Returns the tenant called `name`, or NULL. */
struct tenant *tenant_find_by_name(struct server *server, const char *name);
/* Returns the tenant that `name` denotes: a section of the configuration, or uid:N. Returns NULL if
 * there is none. */
struct tenant *tenant_resolve_name(struct server *server, const char *name);

/* Sets `error` to `code`, with a message that names `limit` and the `setting` that raises it.
 * Returns `code`. */
enum convd_error tenant_set_limit_error(const struct tenant *tenant, enum convd_error code,
                                        const char *setting, int64_t limit, struct error *error);
/* Sets `error` for `bytes` that exceed the tenant's quota or the host's budget, and returns its
 * code. `purpose` names the allocation in the message. */
enum convd_error tenant_set_memory_error(const struct tenant *tenant, const char *purpose,
                                         uint64_t bytes, struct error *error);

/* Checks that `bytes` of long-lived memory on `device`, or on the host if that is NULL, leave free
 * the part of the budget that is reserved for tenants that use little memory. */
enum convd_error tenant_check_reserve(struct tenant *tenant, struct device *device,
                                      const char *purpose, int64_t bytes, struct error *error);

/* Allocates `size` bytes and charges `charged_bytes` to `tenant`. Returns NULL with `error` set on
 * failure. */
[[nodiscard]] void *tenant_allocate(struct tenant *tenant, const char *purpose, size_t size,
                                    int64_t charged_bytes, struct error *error);
void tenant_deallocate(struct tenant *tenant, void *memory, int64_t charged_bytes);

/* Creates an uninitialized tensor on `device`, charged to `tenant`. */
enum convd_error tenant_create_tensor(struct tenant *tenant, struct device *device,
                                      const struct tensor_desc *array, struct tensor **tensor,
                                      struct error *error);

#endif
