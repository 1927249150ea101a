#include "server/jobs/scheduler.h"

#include <math.h>
#include <stdlib.h>

#include "server/jobs/batcher.h"

static constexpr int64_t TICK_NS = 2 * MILLISECOND_NS;
/* A tick visits every running job, so the interval grows with their number. That keeps the fraction
 * of the event loop's time spent in ticks constant. */
static constexpr int64_t TICK_INTERVAL_PER_JOB_NS = 5000;
/* An entity that becomes active starts this much virtual time before the others. That runs a short
 * job first, and compensates a client that sends one job at a time for the gaps between them. */
static constexpr double TENANT_CREDIT_NS = 40.0 * MILLISECOND_NS;
static constexpr double FLOW_CREDIT_NS = 5.0 * MILLISECOND_NS;
/* Each priority level adds this to the ratio between a flow's weight and the default weight. */
static constexpr int WEIGHT_PER_PRIORITY = 8;
/* Workspaces above this size run one at a time unless their sum is within the tenant's memory limit
 * divided by WORKSPACE_QUOTA_DIVISOR. */
static constexpr int64_t SMALL_WORKSPACE_BYTES = INT64_C(1) << 20;
static constexpr int WORKSPACE_QUOTA_DIVISOR = 4;

/* A scheduling key has the tenant's relative virtual time, in microseconds, in its high bits, and
 * the flow's, in nanoseconds, in its low bits. */
static constexpr int TENANT_KEY_BITS = 22;
static constexpr int FLOW_KEY_BITS = 40;

static struct sched_entity *get_entity(struct link *link)
{
    return CONTAINER_OF(link, struct sched_entity, link);
}

static void activate_entity(struct run_queue *run_queue, struct sched_entity *entity,
                            double credit_ns)
{
    entity->virtual_time_ns = fmax(entity->virtual_time_ns, run_queue->clock_ns - credit_ns);
    list_append(&run_queue->active, &entity->link);
}

static void deactivate_entity(struct run_queue *run_queue, struct sched_entity *entity)
{
    list_remove(&entity->link);
    if (!list_is_empty(&run_queue->active))
        return;
    run_queue->clock_ns = run_queue->min_virtual_time_ns =
        fmax(run_queue->min_virtual_time_ns, entity->virtual_time_ns);
    run_queue->spent_ns = 0;
}

static void charge_entity(struct run_queue *run_queue, struct sched_entity *entity, double used_ns)
{
    entity->virtual_time_ns += used_ns / entity->weight;
    run_queue->spent_ns += used_ns;
}

/* Updates the minimum virtual time. While newly active entities keep it from rising, the clock
 * still advances, so that they cannot starve the entities that were active before. */
static void advance_run_queue(struct run_queue *run_queue)
{
    if (list_is_empty(&run_queue->active))
        return;
    double min_time_ns = INFINITY;
    double weight = 0;
    LIST_EACH (link, &run_queue->active) {
        min_time_ns = fmin(min_time_ns, get_entity(link)->virtual_time_ns);
        weight += get_entity(link)->weight;
    }
    if (min_time_ns > run_queue->min_virtual_time_ns)
        run_queue->clock_ns = run_queue->min_virtual_time_ns = min_time_ns;
    else
        run_queue->clock_ns += run_queue->spent_ns / weight;
    run_queue->spent_ns = 0;
}

/* Returns the virtual time of `entity` above the minimum, in units of `unit_ns`, as a saturated and
 * biased integer of `bit_count` bits. */
static int64_t get_relative_virtual_time(const struct run_queue *run_queue,
                                         const struct sched_entity *entity, double unit_ns,
                                         int bit_count)
{
    double half = (double)(INT64_C(1) << (bit_count - 1));
    double lead = (entity->virtual_time_ns - run_queue->min_virtual_time_ns) / unit_ns;
    return (int64_t)(half + fmin(fmax(lead, -half), half - 1));
}

static void update_tenant_key(const struct scheduler *scheduler, struct tenant_queue *queue)
{
    queue->schedule_key =
        get_relative_virtual_time(&scheduler->tenants, &queue->entity, 1000, TENANT_KEY_BITS)
        << FLOW_KEY_BITS;
}

static bool exceeds_fair_share(const struct run_queue *run_queue, const struct sched_entity *entity)
{
    return (entity->virtual_time_ns - run_queue->min_virtual_time_ns) * entity->weight > TICK_NS;
}

static void update_job_key(const struct flow *flow, struct job *engine_job)
{
    const struct scheduler *scheduler = flow->scheduler;
    const struct tenant_queue *queue = flow->queue;
    engine_job->schedule_key =
        queue->schedule_key +
        get_relative_virtual_time(&queue->flows, &flow->entity, 1, FLOW_KEY_BITS);
    engine_job->over_fair_share = scheduler->active_flow_count > 1 &&
                                  (exceeds_fair_share(&scheduler->tenants, &queue->entity) ||
                                   exceeds_fair_share(&queue->flows, &flow->entity));
}

static void charge_time(struct server_job *job)
{
    struct flow *flow = job->flow;
    int64_t used_ns = server_job_charge_device_time(job);
    charge_entity(&flow->queue->flows, &flow->entity, (double)used_ns);
    charge_entity(&flow->scheduler->tenants, &flow->queue->entity, (double)used_ns);
}

static void charge_queue(struct tenant_queue *queue)
{
    LIST_EACH (flow, &queue->flows.active)
        LIST_EACH (job, &CONTAINER_OF(flow, struct flow, entity.link)->running)
            charge_time(CONTAINER_OF(job, struct server_job, in_queue));
    advance_run_queue(&queue->flows);
}

static void update_tenant_keys(const struct scheduler *scheduler, struct tenant_queue *queue)
{
    update_tenant_key(scheduler, queue);
    LIST_EACH (link, &queue->flows.active) {
        const struct flow *flow = CONTAINER_OF(link, struct flow, entity.link);
        LIST_EACH (job, &flow->running)
            update_job_key(flow,
                           batcher_get_device_job(CONTAINER_OF(job, struct server_job, in_queue)));
    }
}

/* Charges device time, updates the scheduling keys and schedules the next tick. */
static void run_tick(struct scheduler *scheduler)
{
    int64_t interval_ns = max64(TICK_NS, scheduler->running_count * TICK_INTERVAL_PER_JOB_NS);
    timer_schedule(scheduler->timers, &scheduler->tick, clock_get_ns() + interval_ns);
    LIST_EACH (link, &scheduler->tenants.active)
        charge_queue(CONTAINER_OF(link, struct tenant_queue, entity.link));
    advance_run_queue(&scheduler->tenants);
    LIST_EACH (link, &scheduler->tenants.active)
        update_tenant_keys(scheduler, CONTAINER_OF(link, struct tenant_queue, entity.link));
    if (scheduler->active_flow_count > 1)
        scheduler->device->ops->reorder(scheduler->device);
}

static void on_tick(struct timer *timer)
{
    struct scheduler *scheduler = CONTAINER_OF(timer, struct scheduler, tick);
    if (scheduler->active_flow_count > 1)
        run_tick(scheduler);
}

void scheduler_update_accounting(struct scheduler *scheduler)
{
    /* A single active flow needs no ticks, so its time may not have been charged yet. */
    if (scheduler->active_flow_count > 0 && !timer_is_scheduled(&scheduler->tick))
        run_tick(scheduler);
}

int64_t scheduler_get_queued_count(const struct scheduler *scheduler)
{
    int64_t queued_count = 0;
    LIST_EACH (link, &scheduler->tenants.active)
        queued_count += CONTAINER_OF(link, struct tenant_queue, entity.link)->queued_count;
    return queued_count;
}

static void activate_flow(struct flow *flow)
{
    struct scheduler *scheduler = flow->scheduler;
    struct tenant_queue *queue = flow->queue;
    scheduler_update_accounting(scheduler);
    if (list_is_empty(&queue->flows.active)) {
        scheduler->max_weight = fmax(scheduler->max_weight, queue->entity.weight);
        activate_entity(&scheduler->tenants, &queue->entity,
                        TENANT_CREDIT_NS / scheduler->max_weight);
        update_tenant_key(scheduler, queue);
    }
    int credit_count = (flow->priority >= 0) + (flow->priority > 0);
    activate_entity(&queue->flows, &flow->entity, credit_count * FLOW_CREDIT_NS);
    scheduler->active_flow_count++;
}

static void deactivate_flow_if_empty(struct flow *flow)
{
    if (flow->running_count > 0 || !list_is_empty(&flow->waiting))
        return;
    deactivate_entity(&flow->queue->flows, &flow->entity);
    if (list_is_empty(&flow->queue->flows.active))
        deactivate_entity(&flow->scheduler->tenants, &flow->queue->entity);
    flow->scheduler->active_flow_count--;
}

/* Returns the size of a resident filter's packed weights if `job` must create them. No quota covers
 * that memory until the job has completed. */
static int64_t get_uncached_packed_bytes(const struct server_job *job)
{
    const struct plan *plan = job->engine_job.plan;
    struct tensor *filter =
        job->engine_job.operand[plan->problem.swaps_operands ? SLOT_A : SLOT_B].tensor;
    if (!plan->problem.constant_b || !filter || plan->packed_bytes <= SMALL_WORKSPACE_BYTES)
        return 0;
    struct device_buffer *packed =
        tensor_cache_lookup(filter, plan->device, plan->packing_key, plan->packing_key_size);
    int64_t bytes = packed ? 0 : plan->packed_bytes;
    device_buffer_release(packed);
    return bytes;
}

static int64_t get_large_workspace_bytes(const struct server_job *job)
{
    int64_t bytes = plan_get_job_bytes(job->engine_job.plan) + get_uncached_packed_bytes(job);
    return bytes > SMALL_WORKSPACE_BYTES ? bytes : 0;
}

static bool must_wait_for_memory(const struct flow *flow, const struct server_job *job)
{
    const struct tenant_queue *queue = flow->queue;
    struct quota_account *account = &job->client->tenant->account;
    int64_t large_bytes = job->large_workspace_bytes;
    if (large_bytes > 0 && !list_is_empty(&queue->waiting_for_memory) &&
        queue->waiting_for_memory.next != &flow->in_waiting_for_memory)
        return true;
    if (large_bytes > 0 && queue->large_workspace_bytes > 0 &&
        queue->large_workspace_bytes + large_bytes > account->limit_bytes / WORKSPACE_QUOTA_DIVISOR)
        return true;
    return queue->running_count > 0 &&
           !quota_ensure_capacity(account, plan_get_job_bytes(job->engine_job.plan));
}

/* Submits as many jobs of `flow` as keep all the device's workers busy. */
static void dispatch_flow(struct flow *flow)
{
    struct scheduler *scheduler = flow->scheduler;
    struct tenant_queue *queue = flow->queue;
    while (!list_is_empty(&flow->waiting) &&
           flow->running_count < 2 * scheduler->device->worker_count) {
        struct server_job *job = CONTAINER_OF(flow->waiting.next, struct server_job, in_queue);
        job->large_workspace_bytes = get_large_workspace_bytes(job);
        if (must_wait_for_memory(flow, job)) {
            if (!list_is_member(&flow->in_waiting_for_memory))
                list_append(&queue->waiting_for_memory, &flow->in_waiting_for_memory);
            return;
        }
        list_remove(&flow->in_waiting_for_memory);
        list_remove(&job->in_queue);
        list_append(&flow->running, &job->in_queue);
        flow->running_count++;
        queue->running_count++;
        queue->queued_count--;
        if (scheduler->running_count++ == 0)
            scheduler->busy_since_ns = clock_get_ns();
        queue->large_workspace_bytes += job->large_workspace_bytes;
        scheduler->waiting_ns -= job->cost_ns;
        update_job_key(flow, &job->engine_job);
        job->engine_job.high_priority =
            flow->priority > 0 || (flow->priority == 0 && job->cost_ns < TICK_NS);
        server_job_start(job);
    }
    list_remove(&flow->in_waiting_for_memory);
}

static void dispatch_memory_waiters(struct tenant_queue *queue)
{
    while (!list_is_empty(&queue->waiting_for_memory)) {
        struct link *first = queue->waiting_for_memory.next;
        dispatch_flow(CONTAINER_OF(first, struct flow, in_waiting_for_memory));
        if (queue->waiting_for_memory.next == first)
            return;
    }
}

void scheduler_add(struct server_job *job)
{
    struct flow *flow = job->flow;
    if (!list_is_member(&flow->entity.link))
        activate_flow(flow);
    job->state = JOB_QUEUED;
    list_append(&flow->waiting, &job->in_queue);
    flow->queue->queued_count++;
    flow->scheduler->waiting_ns += job->cost_ns;
    dispatch_flow(flow);
}

void scheduler_remove(struct server_job *job)
{
    struct flow *flow = job->flow;
    list_remove(&job->in_queue);
    if (job->state == JOB_QUEUED) {
        flow->queue->queued_count--;
        flow->scheduler->waiting_ns -= job->cost_ns;
    } else {
        charge_time(job);
        flow->running_count--;
        flow->queue->running_count--;
        flow->scheduler->running_count--;
        flow->queue->large_workspace_bytes -= job->large_workspace_bytes;
    }
    dispatch_memory_waiters(flow->queue);
    dispatch_flow(flow);
    deactivate_flow_if_empty(flow);
}

struct flow *scheduler_find_or_create_flow(struct scheduler *scheduler, struct client *client,
                                           int priority, enum flow_kind kind)
{
    LIST_EACH (link, &client->flows) {
        struct flow *flow = CONTAINER_OF(link, struct flow, in_client);
        if (flow->scheduler == scheduler && flow->priority == priority && flow->kind == kind)
            return flow;
    }
    struct flow *flow = malloc(sizeof *flow);
    if (!flow)
        return nullptr;
    double ratio = 1 + WEIGHT_PER_PRIORITY * abs(priority);
    *flow = (struct flow){
        .entity = {.weight = priority < 0 ? 1 / ratio : ratio, .virtual_time_ns = -INFINITY},
        .scheduler = scheduler,
        .queue = &client->tenant->queues[scheduler->index],
        .priority = priority,
        .kind = kind};
    list_init(&flow->entity.link);
    list_init(&flow->in_waiting_for_memory);
    list_init(&flow->waiting);
    list_init(&flow->running);
    list_append(&client->flows, &flow->in_client);
    return flow;
}

int flows_get_max_active_priority(const struct link *flows)
{
    int max_priority = 0;
    LIST_EACH (link, flows) {
        const struct flow *flow = CONTAINER_OF(link, struct flow, in_client);
        if (list_is_member(&flow->entity.link) && flow->priority > max_priority)
            max_priority = flow->priority;
    }
    return max_priority;
}

void scheduler_init(struct scheduler *scheduler, struct device *device, int index,
                    struct timer_queue *timers)
{
    *scheduler = (struct scheduler){.device = device, .index = index, .timers = timers};
    list_init(&scheduler->tenants.active);
    timer_init(&scheduler->tick, on_tick);
}
