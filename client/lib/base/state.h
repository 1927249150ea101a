/* The client object that all layers of libconvd share, and the state lock. That one lock protects
 * all clients and their memory, so that fork sees a consistent state. It is never held while
 * waiting for the daemon. */
#ifndef CLIENT_LIB_BASE_STATE_H
#define CLIENT_LIB_BASE_STATE_H

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "client/lib/base/endpoint.h"
#include "client/lib/base/error.h"
#include "common/clock.h"
#include "common/interval_tree.h"
#include "proto/convd.pb-c.h"

/* Each call in progress has its own connection. The library reserves a few more for itself. */
constexpr int MAX_CALLER_CONNECTIONS = 64;
constexpr int MAX_CONNECTIONS = MAX_CALLER_CONNECTIONS + 4;

constexpr int ALLOCATOR_BIN_COUNT = 64;

/* The state of memory/allocator.c for one client. */
struct allocator {
    /* Free blocks by the base-2 logarithm of their size, most recently freed first. */
    LIST_HEAD(, block) bins[ALLOCATOR_BIN_COUNT];
    size_t bytes; /* total size of the arenas that are not retired */
};

/* An arena in the memory of a remote daemon. */
struct remote_arena {
    uint64_t handle;
    int64_t bytes;
};

/* Functions of higher layers that lower layers call. client.c supplies them. */
struct client_callbacks {
    /* The body of the background thread. Its argument is the client. */
    void *(*run_background_thread)(void *client);
    /* Releases all idle memory, and returns whether there was any. Requires the state lock. */
    bool (*release_idle_memory)(struct convd_client *client);
    /* Frees a client whose last reference is gone. Requires the state lock. */
    void (*destroy)(struct convd_client *client);
};

struct convd_client {
    /* Constant after convd_connect. */
    const struct client_callbacks *callbacks;
    struct endpoint endpoint;
    struct tls_context *tls_context;
    char *token, *tenant;
    int64_t connect_timeout_ns, reconnect_timeout_ns, timeout_ns;
    bool (*interrupted)(void);

    LIST_ENTRY(convd_client) link;
    int reference_count; /* held by the caller, futures, models and the background thread */
    atomic_bool closed;
    /* Broadcast when a connection becomes idle, or a job, session or background thread ends. */
    pthread_cond_t changed;

    /* A session is one client as the daemon sees it, and handles are valid until it ends. Session
     * numbers are unique in this process, and their upper 32 bits identify the convd_client. */
    _Atomic uint64_t session;
    uint8_t key[CONVD__CONSTANT__CLIENT_KEY_BYTES];
    _Atomic uint64_t instance; /* 0 until the daemon has replied in this session */
    int64_t lease_ns;
    atomic_bool unresponsive; /* the last request got no reply */
    uint64_t *releases;       /* handles that the next request releases */
    size_t release_count, release_capacity;
    struct remote_arena cached_arena;
    int64_t cached_arena_idle_since_ns;

    struct connection *connections[MAX_CONNECTIONS], *idle_connections;
    int connection_count;

    _Atomic uint64_t last_job_id;
    TAILQ_HEAD(, convd_future) futures; /* unfinished futures, oldest first */
    struct interval_tree futures_by_id;
    struct interval_tree pending_writes; /* see jobs/pending_writes.h */
    atomic_int pending_write_count;

    struct allocator allocator;

    LIST_HEAD(, convd_model) models;
    struct graph_holder *holder_for_child; /* during a fork */

    bool background_thread_running;
    pthread_cond_t background_thread_cond;
};

void state_lock(void);
void state_unlock(void);

/* The functions below require the state lock. */

/* Waits until `condition` is signaled, or until the monotonic time `deadline_ns`. */
void state_wait(pthread_cond_t *condition, int64_t deadline_ns);

/* Drops one reference to `client`, and frees it with the last. */
void client_unreference(struct convd_client *client);

/* Advances the session number and generates a new key. Closes `client` if that fails. */
void client_start_session(struct convd_client *client);

/* Queues `handle` for release by the next request. Does nothing if `handle` is 0 or `session` has
 * ended. */
void client_queue_release(struct convd_client *client, uint64_t session, uint64_t handle);

/* Signals the background thread to look for work, and starts it if it is not running. */
int client_wake_background_thread(struct convd_client *client);

#endif
