/* The fair queuing state that the server, tenants and clients own. jobs/scheduler.h has the
 * algorithm. */
#ifndef SERVER_STATE_SCHEDULER_STATE_H
#define SERVER_STATE_SCHEDULER_STATE_H

#include "engine/job.h"
#include "server/util/timer.h"

static constexpr int MAX_DEVICES = 16;

/* A tenant or a flow, as the unit of fair queuing. */
struct sched_entity {
    struct link link; /* in its run queue, while it has jobs */
    double weight;
    double virtual_time_ns; /* device time divided by weight */
};

/* The entities that compete at one level of the hierarchy. */
struct run_queue {
    struct link active;
    double min_virtual_time_ns; /* the minimum virtual time of an active entity at the last tick */
    double clock_ns;            /* about the virtual time at which an idle entity restarts */
    double spent_ns;            /* since the last tick */
};

/* The jobs of one tenant on one device. */
struct tenant_queue {
    struct sched_entity entity;
    struct run_queue flows;
    int64_t schedule_key;
    int64_t queued_count, running_count, large_workspace_bytes;
    struct link waiting_for_memory; /* flows whose next job waits for memory */
};

struct scheduler {
    struct device *device;
    int index;
    struct run_queue tenants;
    double max_weight; /* the largest tenant weight seen on this device */
    int64_t active_flow_count;
    int64_t running_count;      /* jobs submitted to the device */
    int64_t busy_since_ns;      /* when `running_count` last became nonzero */
    _Atomic int64_t waiting_ns; /* the estimated cost of the queued jobs */
    struct timer_queue *timers;
    struct timer tick;
};

/* Setup work, such as packing a graph's filters, does not queue behind a client's jobs. */
enum flow_kind { FLOW_JOBS, FLOW_SETUP };

/* One client's jobs of one priority and kind on one device, in order. */
struct flow {
    struct sched_entity entity;
    struct link in_client, in_waiting_for_memory;
    struct scheduler *scheduler;
    struct tenant_queue *queue;
    int priority;
    enum flow_kind kind;
    struct link waiting, running;
    int running_count;
};

#endif
