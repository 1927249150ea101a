/* One-shot timers that share one libuv timer, so that their owners can be freed without waiting for
 * uv_close. */
#ifndef SERVER_UTIL_TIMER_H
#define SERVER_UTIL_TIMER_H

#include <uv.h>

#include "common/clock.h"
#include "common/interval_tree.h"
#include "server/util/list.h"

struct timer_queue {
    uv_timer_t handle;
    struct interval_tree pending;
    int64_t last_sequence; /* orders timers that expire at the same time */
};

struct timer {
    struct interval expiration; /* begins at the expiration time, in nanoseconds */
    void (*callback)(struct timer *timer);
};

void timer_queue_init(struct timer_queue *queue, uv_loop_t *loop);

void timer_init(struct timer *timer, void (*callback)(struct timer *timer));
/* Schedules `timer` to expire at `when_ns` on the clock of clock_get_ns, replacing any earlier
 * expiration time. */
void timer_schedule(struct timer_queue *queue, struct timer *timer, int64_t when_ns);

static inline void timer_cancel(struct timer *timer)
{
    interval_remove(&timer->expiration);
}

static inline bool timer_is_scheduled(const struct timer *timer)
{
    return timer->expiration.tree != nullptr;
}

#endif
