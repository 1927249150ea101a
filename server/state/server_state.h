/* The state that all parts of the daemon share. Only the event loop thread accesses it, apart from
 * the atomic fields and those that are constant after start-up. server/server.h creates it. */
#ifndef SERVER_STATE_SERVER_STATE_H
#define SERVER_STATE_SERVER_STATE_H

#include "engine/reclaim.h"
#include "server/config/config.h"
#include "server/state/counters.h"
#include "server/state/scheduler_state.h"
#include "server/util/timer.h"

struct client;
struct connection;
struct frame;
struct graph_compilation;

struct server {
    uv_loop_t *loop;
    struct timer_queue timers;
    const struct config *config;
    char disabled_solvers[2 * CONFIG_TEXT_SIZE + 1]; /* separated by commas */
    uint64_t instance;
    int64_t started_ns;

    struct device *devices[MAX_DEVICES];
    struct scheduler schedulers[MAX_DEVICES];
    int device_count;
    struct device *host_device; /* stores models' weights: the CPU, if it is one of `devices` */
    int64_t host_memory_bytes;  /* available to the process once its devices were open */
    struct tuning_store *tuning_store;

    struct link retired_models; /* see model_registry.h */
    struct link tenants, graph_compilations, connections, traces;
    struct graph_compilation *starved_compilation; /* see jobs/graph_compilation.h */
    int64_t client_count, unfinished_job_count, pending_work_count;
    int64_t http_exchange_count; /* HTTP requests whose responses have not been sent in full */
    int64_t last_job_number, last_model_number;
    int64_t unauthenticated_error_counts[ERROR_CODE_COUNT]; /* of requests without a tenant */
    int metrics_row_count, model_metrics_row_count;

    /* Completed jobs, which any thread pushes and the event loop collects. */
    struct server_job *_Atomic completed_jobs;
    struct link aborted_jobs; /* before they reached a device; event loop only */
    uv_async_t completion_signal;

    /* The client whose job the event loop handled last, and when. The pointer is only compared. */
    const void *last_served;
    int64_t last_served_ns;

    int64_t last_activity_ns;
    struct timer idle_timer, expiry_timer;
    struct reclaim_request trim_request;
    atomic_bool is_trimming; /* while it is set, `trim_request` owns the next two fields */
    bool trims_pools;
    int64_t expiry_ns;
    uv_idle_t throttle_idle; /* see read_throttle.h */
    bool loop_is_shared;     /* by more than one tenant */

    bool loading;          /* missing names may still be published */
    bool stopping;         /* rejects new jobs */
    bool socket_activated; /* systemd keeps the local sockets for the next daemon */
    bool restarting;       /* has drained, and redirects local clients to the next daemon */
    bool relay_stalled;    /* it has missed its heartbeats; see relay.h */
    bool device_lost;

    /* Set by server_create, so that this directory need not depend on jobs/ or rpc/. */
    void (*on_frame)(struct connection *connection, const struct frame *frame);
    void (*on_client_end)(struct client *client); /* aborts its jobs and frees its results */
    /* Optional. Called when `device_lost` has been set, unless the daemon is stopping already. */
    void (*on_device_lost)(struct server *server);
    void *owner;
};

/* Initializes the timers that release pooled memory while `server` is idle, and the GPUs' cache
 * entries that have been unused for `gpu_idle_seconds`. */
void server_init_idle_timers(struct server *server);

/* Records that memory may have been freed, so that the pools are trimmed once `server` is idle. */
void server_record_activity(struct server *server);

/* Logs `cause` and starts the shutdown, unless a lost device has been recorded already. */
void server_record_device_lost(struct server *server, const char *cause);

#endif
