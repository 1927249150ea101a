#include "server/util/timer.h"

#include "engine/shape/view.h"

static void run_expired_timers(uv_timer_t *handle);

static void schedule_next_expiration(struct timer_queue *queue)
{
    const struct interval *first = interval_tree_get_first(&queue->pending);
    if (!first)
        return;
    int64_t wait_ns = first->begin - clock_get_ns();
    /* With a timeout of 0, libuv would run the timer again without polling in between. */
    uv_update_time(queue->handle.loop);
    uv_timer_start(&queue->handle, run_expired_timers, max64(1, ceil_div(wait_ns, MILLISECOND_NS)),
                   0);
}

static void run_expired_timers(uv_timer_t *handle)
{
    struct timer_queue *queue = CONTAINER_OF(handle, struct timer_queue, handle);
    int64_t now_ns = clock_get_ns();
    struct interval *first;
    while ((first = interval_tree_get_first(&queue->pending)) && first->begin <= now_ns) {
        struct timer *timer = CONTAINER_OF(first, struct timer, expiration);
        timer_cancel(timer);
        timer->callback(timer);
    }
    schedule_next_expiration(queue);
}

void timer_queue_init(struct timer_queue *queue, uv_loop_t *loop)
{
    *queue = (struct timer_queue){};
    uv_timer_init(loop, &queue->handle);
}

void timer_init(struct timer *timer, void (*callback)(struct timer *timer))
{
    *timer = (struct timer){.callback = callback};
}

void timer_schedule(struct timer_queue *queue, struct timer *timer, int64_t when_ns)
{
    timer_cancel(timer);
    timer->expiration =
        (struct interval){.begin = when_ns, .end = when_ns, .sequence = ++queue->last_sequence};
    interval_tree_insert(&queue->pending, &timer->expiration);
    if (interval_tree_get_first(&queue->pending) == &timer->expiration)
        schedule_next_expiration(queue);
}
