/* Hierarchical weighted fair queuing of one device's time: between tenants by weight, and within a
 * tenant between flows. A flow is one client's jobs of one priority, in order.
 *
 * At both levels, the entity with the least virtual time goes first. The device itself picks the
 * job with the lowest scheduling key between any two of its tasks. So the scheduler submits the
 * first few jobs of every flow, and converts the time that they have used into new keys at every
 * tick. */
#ifndef SERVER_JOBS_SCHEDULER_H
#define SERVER_JOBS_SCHEDULER_H

#include "server/state/scheduler_state.h"

struct client;
struct server_job;

void scheduler_init(struct scheduler *scheduler, struct device *device, int index,
                    struct timer_queue *timers);

/* Returns the flow of `client` for these parameters, or NULL if memory runs out. The client frees
 * its flows when its last reference is released. */
struct flow *scheduler_find_or_create_flow(struct scheduler *scheduler, struct client *client,
                                           int priority, enum flow_kind kind);
/* Returns the highest priority among the `flows` that have jobs, or 0 if that is higher. */
int flows_get_max_active_priority(const struct link *flows);

/* Charges the time that running jobs have used. That is otherwise postponed while only one flow is
 * active. */
void scheduler_update_accounting(struct scheduler *scheduler);
/* Returns the number of jobs that have not been submitted to the device yet. */
int64_t scheduler_get_queued_count(const struct scheduler *scheduler);

/* Queues `job`, which has its plan and flow, and depends on no unfinished job. */
void scheduler_add(struct server_job *job);

/* Removes `job`, which is still queued or has completed on the device. */
void scheduler_remove(struct server_job *job);

#endif
